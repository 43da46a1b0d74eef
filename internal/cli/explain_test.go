package cli

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
)

var updateOffline = flag.Bool("update", false, "rewrite docs/rules.md and the scripts' expected output")

func rulePage() string {
	var page strings.Builder
	page.WriteString("# Rules\n\n<!-- Made from the code by: go test ./internal/cli -run TestRulePage -update -->\n\n" +
		"Every finding has one of these ids, and `connectguard explain ID` prints the same text.\n\n" +
		"| Id | Fires when | At task start |\n|---|---|---|\n")
	for _, rule := range manuals() {
		fmt.Fprintf(&page, "| [`%s`](#%[1]s) | %s | %s |\n", rule.ID, rule.Summary, rule.AtStart)
	}
	for _, rule := range manuals() {
		fmt.Fprintf(&page, "\n## %s\n\n%s", rule.ID, wrap(rule.Summary, "", ""))
		for _, s := range sections(rule) {
			page.WriteString("\n" + wrap("**"+s.title+":** "+s.body, "", ""))
		}
	}
	return page.String()
}

func TestRulePageIsCurrent(t *testing.T) {
	const path = "../../docs/rules.md"
	if *updateOffline {
		if err := os.WriteFile(path, []byte(rulePage()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if page, err := os.ReadFile(path); err != nil || string(page) != rulePage() {
		t.Errorf("docs/rules.md is out of date (%v); run: go test ./internal/cli -run TestRulePage -update", err)
	}
}

func TestExplainGivesAllOfEveryManual(t *testing.T) {
	for _, rule := range manuals() {
		var out strings.Builder
		status := Run(t.Context(), []string{"connectguard", "explain", string(rule.ID)}, nil, &out, &out)
		for _, part := range []string{rule.Summary, rule.Cause, rule.Confirm, rule.Fix, rule.AtStart} {
			if status != exitOK || part == "" || !strings.Contains(strings.Join(strings.Fields(out.String()), " "), part) {
				t.Errorf("explain %s gave status %d, without %q:\n%s", rule.ID, status, part, &out)
			}
		}
	}
}
