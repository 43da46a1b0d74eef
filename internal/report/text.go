package report

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"connectguard/hook/rules"
	"connectguard/internal/text"
)

const (
	maxPlaceBytes   = 300
	maxMessageBytes = 2000
	// maxNodesListed keeps one reason that holds for a whole cluster on a few lines.
	maxNodesListed = 8
	// shortID is as much of an allocation's id as Nomad's own CLI shows.
	shortID = 8
)

// WriteText prints the findings grouped by cause, errors first, then what was
// not checked and why, then a summary line.
func (r Report) WriteText(w io.Writer, style Style) error {
	var out strings.Builder
	type cause struct {
		severity rules.Severity
		rule     rules.ID
	}
	causes := groupBy(r.Findings, func(f Finding) cause { return cause{f.Severity, f.Rule} })
	slices.SortStableFunc(causes, func(a, b []Finding) int { return cmp.Compare(rank(a[0].Severity), rank(b[0].Severity)) })
	for _, findings := range causes {
		writeCause(&out, findings, style)
	}
	writeSkipped(&out, r.Skipped, style)
	out.WriteString(r.summary(style) + "\n")
	_, err := io.WriteString(w, out.String())
	return err
}

func rank(severity rules.Severity) int {
	if severity == rules.Error {
		return 0
	}
	return 1
}

func writeCause(out *strings.Builder, findings []Finding, style Style) {
	first := findings[0]
	paint := style.Yellow
	if first.Severity == rules.Error {
		paint = style.Red
	}
	fmt.Fprintf(out, "%s %s\n", paint(text.Line(string(first.Severity))+":"), style.Bold(text.Line(string(first.Rule))))
	for _, sameFix := range groupBy(findings, func(f Finding) string { return f.Fix }) {
		for _, f := range sameFix {
			fmt.Fprintf(out, "  %s%s\n", prefix(f.place(), style), text.Clip(f.Message, maxMessageBytes))
		}
		if fix := sameFix[0].Fix; fix != "" {
			fmt.Fprintf(out, "    %s %s\n", style.Green("Fix:"), text.Clip(fix, maxMessageBytes))
		}
	}
	out.WriteString("\n")
}

func writeSkipped(out *strings.Builder, all []Skipped, style Style) {
	if len(all) == 0 {
		return
	}
	out.WriteString(style.Bold("not checked:") + "\n")
	anyNode := func(s Skipped) Skipped { s.Node = ""; return s }
	for _, same := range groupBy(all, anyNode) {
		first := same[0]
		place := joinPlace(fileLine(first.File, first.Line), nodesOf(same))
		fmt.Fprintf(out, "  %s%s: %s\n", prefix(place, style), text.Line(string(first.Rule)), text.Clip(first.Reason, maxMessageBytes))
	}
	out.WriteString("\n")
}

func nodesOf(skipped []Skipped) string {
	var nodes []string
	for _, same := range groupBy(skipped, func(s Skipped) string { return s.Node }) {
		if node := same[0].Node; node != "" {
			nodes = append(nodes, text.Clip(node, maxPlaceBytes))
		}
	}
	switch {
	case len(nodes) <= 1:
		return labelled("node", strings.Join(nodes, ""))
	case len(nodes) > maxNodesListed:
		return fmt.Sprintf("nodes %s and %d more", strings.Join(nodes[:maxNodesListed], ", "), len(nodes)-maxNodesListed)
	}
	return "nodes " + strings.Join(nodes, ", ")
}

func (r Report) summary(style Style) string {
	errors := 0
	for _, f := range r.Findings {
		if f.Severity == rules.Error {
			errors++
		}
	}
	line := style.Green("No faults found")
	if len(r.Findings) > 0 {
		line = style.Bold(count(errors, "error") + ", " + count(len(r.Findings)-errors, "warning"))
	}
	if len(r.Skipped) > 0 {
		if len(r.Findings) == 0 {
			line = style.Yellow("No faults found in what was checked")
		}
		line += "; " + count(len(r.Skipped), "check") + " could not run"
	}
	if len(r.Findings) > 0 {
		return line + ". `connectguard explain ID` says more about each cause."
	}
	return line + "."
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}

// place says where a finding was made: a file's line, or else what the cluster calls it.
func (f Finding) place() string {
	if f.File != "" {
		return fileLine(f.File, f.Line)
	}
	job := f.Job
	if job != "" && f.Namespace != "" && f.Namespace != "default" {
		job = f.Namespace + "/" + job
	}
	return joinPlace(labelled("node", f.Node), labelled("job", job), labelled("alloc", f.Allocation[:min(len(f.Allocation), shortID)]))
}

func fileLine(file string, line int) string {
	if file == "" || line == 0 {
		return text.Line(file)
	}
	return text.Line(file) + ":" + strconv.Itoa(line)
}

func labelled(label, value string) string {
	if value == "" {
		return ""
	}
	return label + " " + text.Clip(value, maxPlaceBytes)
}

func joinPlace(parts ...string) string {
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ", ")
}

func prefix(place string, style Style) string {
	if place == "" {
		return ""
	}
	return style.Cyan(place+":") + " "
}

// groupBy keeps the order in which keys first appear, and the order within each.
func groupBy[T any, K comparable](items []T, key func(T) K) [][]T {
	var groups [][]T
	index := map[K]int{}
	for _, item := range items {
		k := key(item)
		i, seen := index[k]
		if !seen {
			i, index[k] = len(groups), len(groups)
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], item)
	}
	return groups
}
