package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"

	"connectguard/hook/rules"
	"connectguard/internal/lint"
	"connectguard/internal/nomadconfig"
	"connectguard/internal/report"
)

// textWidth is where prose wraps.
const textWidth = 80

// manuals covers every id that a finding can have. docs/rules.md is made from it.
func manuals() []rules.Rule { return append(rules.All(), nomadconfig.BadConfig, lint.BadJob) }

func explainCommand() *cli.Command {
	return &cli.Command{
		Name:      "explain",
		Usage:     "give a finding's cause, how to confirm it, and the fix",
		ArgsUsage: "[ID]",
		Description: `Without an ID, lists them all.

Examples:
  connectguard explain
  connectguard explain loopback-address`,
		Action: runExplain,
	}
}

func runExplain(_ context.Context, command *cli.Command) error {
	out := command.Root().Writer
	var page string
	switch command.NArg() {
	case 0:
		page = listManuals(styleFor(out))
	case 1:
		rule, err := findManual(command.Args().First())
		if err != nil {
			return err
		}
		page = explain(rule, styleFor(out))
	default:
		return errors.New("name one id; `connectguard explain` lists them")
	}
	_, err := io.WriteString(out, page)
	return err
}

// findManual takes an id as it is pasted from an event, with its colon.
func findManual(written string) (rules.Rule, error) {
	id := strings.ReplaceAll(strings.ToLower(strings.Trim(written, ": ")), "_", "-")
	var similar []string
	for _, rule := range manuals() {
		if string(rule.ID) == id {
			return rule, nil
		}
		if slices.ContainsFunc(strings.Split(string(rule.ID), "-"), func(word string) bool { return slices.Contains(strings.Split(id, "-"), word) }) {
			similar = append(similar, string(rule.ID))
		}
	}
	if len(similar) > 0 {
		return rules.Rule{}, fmt.Errorf("no finding has the id %q; try %s", written, strings.Join(similar, " or "))
	}
	return rules.Rule{}, fmt.Errorf("no finding has the id %q; `connectguard explain` lists them", written)
}

func listManuals(style report.Style) string {
	var page strings.Builder
	for _, rule := range manuals() {
		fmt.Fprintf(&page, "%s\n%s", style.Bold(string(rule.ID)), wrap(rule.Summary, "  ", "  "))
	}
	return page.String() + "\n`connectguard explain ID` gives the cause and the fix.\n"
}

type section struct{ title, body string }

func sections(rule rules.Rule) []section {
	return []section{{"Cause", rule.Cause}, {"Confirm", rule.Confirm}, {"Fix", rule.Fix}, {"At task start", rule.AtStart}}
}

func explain(rule rules.Rule, style report.Style) string {
	page := style.Bold(string(rule.ID)) + "\n" + wrap(rule.Summary, "  ", "  ")
	for _, s := range sections(rule) {
		page += "\n" + style.Bold(s.title) + "\n" + wrap(s.body, "  ", "  ")
	}
	return page
}

// wrap breaks prose into lines, but never inside `code`, so that it can be copied.
func wrap(prose, firstIndent, indent string) string {
	var words []string
	for word := range strings.FieldsSeq(prose) {
		if last := len(words) - 1; last >= 0 && strings.Count(words[last], "`")%2 == 1 {
			words[last] += " " + word
		} else {
			words = append(words, word)
		}
	}
	lines := []string{firstIndent}
	for i, word := range words {
		switch last := len(lines) - 1; {
		case i == 0:
			lines[last] += word
		case len(lines[last])+1+len(word) > textWidth:
			lines = append(lines, indent+word)
		default:
			lines[last] += " " + word
		}
	}
	return strings.Join(lines, "\n") + "\n"
}
