package setup

import (
	"fmt"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"
)

// diffLine is a line of a diff: its mark, and its text with the line break.
type diffLine struct {
	mark byte
	text string
}

// compare returns every line of both texts, marked.
func compare(before, after string) []diffLine {
	var lines []diffLine
	add := func(mark byte, text string) {
		for line := range strings.Lines(text) {
			lines = append(lines, diffLine{mark, line})
		}
	}
	done := 0
	for _, edit := range udiff.Lines(before, after) {
		add(' ', before[done:edit.Start])
		add('-', before[edit.Start:edit.End])
		add('+', edit.New)
		done = edit.End
	}
	add(' ', before[done:])
	return lines
}

// hunks writes the changed lines with some context. The diff library can too,
// but without context it writes headers that patch rejects.
func hunks(lines []diffLine, context int) string {
	shown := func(i int) bool {
		return slices.ContainsFunc(lines[max(0, i-context):min(len(lines), i+context+1)], func(l diffLine) bool { return l.mark != ' ' })
	}
	var out strings.Builder
	for i, oldDone, newDone := 0, 0, 0; i < len(lines); {
		if !shown(i) {
			i, oldDone, newDone = i+1, oldDone+1, newDone+1
			continue
		}
		var body strings.Builder
		oldCount, newCount := 0, 0
		for ; i < len(lines) && shown(i); i++ {
			body.WriteString(string(lines[i].mark) + lines[i].text)
			if !strings.HasSuffix(lines[i].text, "\n") {
				body.WriteString("\n\\ No newline at end of file\n")
			}
			if lines[i].mark != '+' {
				oldCount++
			}
			if lines[i].mark != '-' {
				newCount++
			}
		}
		// An empty range is named by the line before it.
		fmt.Fprintf(&out, "@@ -%d,%d +%d,%d @@\n%s", oldDone+min(oldCount, 1), oldCount, newDone+min(newCount, 1), newCount, &body)
		oldDone, newDone = oldDone+oldCount, newDone+newCount
	}
	return out.String()
}
