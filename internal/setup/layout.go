package setup

import (
	"encoding/json"
	"fmt"
	"strings"

	"connectguard/internal/nomadconfig"
)

// layout is a file's way of indenting.
type layout struct{ unit string }

func newLayout(node *nomadconfig.Node) layout {
	for _, inner := range descendants(node.File.Root) {
		if unit, first := startsLine(node.File.Text, inner.KeyStart); first && unit != "" {
			return layout{unit}
		}
	}
	return layout{"  "}
}

func descendants(node *nomadconfig.Node) []*nomadconfig.Node {
	var all []*nomadconfig.Node
	for _, child := range node.Children {
		all = append(append(all, child), descendants(child)...)
	}
	return all
}

// startsLine returns the indentation of an offset's line, and whether nothing else is before the offset.
func startsLine(text string, offset int) (indent string, first bool) {
	before := text[strings.LastIndexByte(text[:offset], '\n')+1 : offset]
	rest := strings.TrimLeft(before, " \t")
	return before[:len(before)-len(rest)], rest == ""
}

// indents returns the indentation of a block's first line and of its members.
func indents(parent *nomadconfig.Node) (outer, inner string) {
	outer, _ = startsLine(parent.File.Text, parent.Start)
	for _, child := range parent.Children {
		if indent, first := startsLine(parent.File.Text, child.KeyStart); first {
			return outer, indent
		}
	}
	return outer, outer + newLayout(parent).unit
}

func appendHCL(root *nomadconfig.Node, members []member) edit {
	text, gap := root.File.Text, "\n"
	if !strings.HasSuffix(text, "\n") {
		gap = "\n\n"
	}
	return edit{len(text), len(text), gap + newLayout(root).hcl(members, "")}
}

// insertHCL adds lines at the end of a block, and first unfolds a block of one line.
func insertHCL(parent *nomadconfig.Node, members []member) []edit {
	text, brace := parent.File.Text, parent.End-1
	outer, inner := indents(parent)
	lines := newLayout(parent).hcl(members, inner)
	if indent, first := startsLine(text, brace); first {
		return []edit{{brace - len(indent), brace - len(indent), lines}}
	}
	edits := []edit{{len(strings.TrimRight(text[:brace], " \t")), brace, "\n" + lines + outer}}
	if body := text[parent.Start+1 : brace]; len(parent.Children) > 0 && !strings.Contains(body, "\n") {
		edits = append(edits, edit{parent.Start + 1, brace - len(strings.TrimLeft(body, " \t")), "\n" + inner})
	}
	return edits
}

func insertJSON(parent *nomadconfig.Node, members []member) edit {
	outer, inner := indents(parent)
	lines := newLayout(parent).json(members, inner)
	if len(parent.Children) == 0 {
		return edit{parent.Start + 1, parent.End - 1, "\n" + lines + "\n" + outer}
	}
	before := strings.TrimRight(parent.File.Text[:parent.End-1], " \t\r\n")
	if !strings.HasSuffix(before, ",") { // Nomad allows a trailing one
		return edit{len(before), len(before), ",\n" + lines}
	}
	return edit{len(before), len(before), "\n" + lines}
}

// addElement repeats a JSON block, and puts the first in a list if it is not in one.
func addElement(last *nomadconfig.Node, m member) []edit {
	indent, _ := indents(last)
	element := ",\n" + indent + newLayout(last).jsonObject(m.jsonMembers(), indent)
	if last.InList {
		return []edit{{last.End, last.End, element}}
	}
	return []edit{{last.Start, last.Start, "["}, {last.End, last.End, element + "]"}}
}

// hcl writes whole lines, aligned as `nomad fmt` would.
func (l layout) hcl(members []member, indent string) string {
	width := 0
	for _, m := range members {
		if m.value != "" {
			width = max(width, len(m.hclKey()))
		}
	}
	var out strings.Builder
	for i, m := range members {
		if m.value != "" {
			fmt.Fprintf(&out, "%s%-*s = %s\n", indent, width, m.hclKey(), quote(m.value))
			continue
		}
		if i > 0 {
			out.WriteString("\n")
		}
		head := m.key
		if m.label != "" {
			head += " " + quote(m.label)
		}
		fmt.Fprintf(&out, "%s%s {\n%s%s}\n", indent, head, l.hcl(m.members, indent+l.unit), indent)
	}
	return out.String()
}

func (m member) hclKey() string {
	if strings.Contains(m.key, ".") {
		return quote(m.key)
	}
	return m.key
}

// json writes an object's members, with no line break after the last.
func (l layout) json(members []member, indent string) string {
	lines := make([]string, len(members))
	for i, m := range members {
		value := quote(m.value)
		if m.value == "" {
			value = l.jsonObject(m.jsonMembers(), indent)
		}
		lines[i] = indent + quote(m.key) + ": " + value
	}
	return strings.Join(lines, ",\n")
}

func (l layout) jsonObject(members []member, indent string) string {
	return "{\n" + l.json(members, indent+l.unit) + "\n" + indent + "}"
}

// quote writes a string that HCL and JSON read alike.
func quote(s string) string {
	quoted, _ := json.Marshal(s) // a string always encodes
	return string(quoted)
}
