package setup

import (
	"fmt"
	"slices"
	"strings"

	"connectguard/internal/nomadconfig"
)

// member is a setting or a block to write.
type member struct {
	key string
	// label makes the block `key "label" { ... }`.
	label string
	// value is a setting's. A member without one is a block.
	value   string
	members []member
	// repeats adds the block beside any of its key, and not into one.
	repeats bool
}

func setting(key, value string) member { return member{key: key, value: value} }

// block leaves out the settings that have no value, and the blocks that have no settings.
func block(key string, members ...member) member {
	return member{key: key, members: slices.DeleteFunc(members, member.empty)}
}

func pluginBlock(name string, settings ...member) member {
	return member{key: "plugin", label: name, repeats: true, members: []member{block("config", settings...)}}
}

func (m member) another() member {
	m.repeats = true
	return m
}

// jsonMembers is a block's content in JSON, where a label is an object of its own.
func (m member) jsonMembers() []member {
	if m.label != "" {
		return []member{{key: m.label, members: m.members}}
	}
	return m.members
}

func (m member) empty() bool { return m.value == "" && len(m.members) == 0 }

// put returns the text of parent's file with the members in parent. It changes a setting
// that is there and adds what is not; every other byte stays.
func put(parent *nomadconfig.Node, members ...member) (string, error) {
	var edits []edit
	if err := collect(&edits, parent, members); err != nil {
		return "", err
	}
	slices.SortStableFunc(edits, func(a, b edit) int { return a.start - b.start })
	text := parent.File.Text
	for _, e := range slices.Backward(edits) {
		if strings.Contains(parent.File.Text, "\r\n") {
			e.text = strings.ReplaceAll(e.text, "\n", "\r\n")
		}
		text = text[:e.start] + e.text + text[e.end:]
	}
	return text, nil
}

// edit replaces a range of a file.
type edit struct {
	start, end int
	text       string
}

func collect(edits *[]edit, parent *nomadconfig.Node, members []member) error {
	var missing []member
	for _, m := range members {
		existing := parent.Last(m.key)
		var err error
		switch {
		case m.empty():
		case existing == nil, m.repeats && !parent.File.JSON:
			missing = append(missing, m)
		case m.repeats && (existing.InList || m.label == ""):
			*edits = append(*edits, addElement(existing, m)...)
		case m.repeats:
			err = collect(edits, existing, m.jsonMembers())
		case m.value == "":
			err = collect(edits, existing, m.members)
		case existing.Value != m.value:
			*edits = append(*edits, edit{existing.Start, existing.End, quote(m.value)})
		}
		if err != nil {
			return err
		}
	}
	switch {
	case len(missing) == 0:
	case parent.File.JSON && parent.Block:
		*edits = append(*edits, insertJSON(parent, missing))
	case parent == parent.File.Root:
		*edits = append(*edits, appendHCL(parent, missing))
	case parent.Block:
		*edits = append(*edits, insertHCL(parent, missing)...)
	default:
		return fmt.Errorf("%s: %q is not a block that %q could be added to; write it as one", parent, parent.Key, missing[0].key)
	}
	return nil
}
