package report

import (
	"regexp"
	"strconv"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"connectguard/hook/rules"
	"connectguard/internal/seeded"
)

func asText(t rapid.TB, r Report, style Style) string {
	t.Helper()
	var out strings.Builder
	if err := r.WriteText(&out, style); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func mixedReport() Report {
	finding := func(rule rules.ID, severity rules.Severity, message, fix string) rules.Finding {
		return rules.Finding{Rule: rule, Severity: severity, Message: message, Fix: fix}
	}
	r := Report{
		Findings: []Finding{
			{Finding: finding("envoy-unlisted", rules.Warning, "too new", "wait"), File: "web.nomad", Line: 7},
			{Finding: finding("envoy-too-old", rules.Error, "a is old", "unpin"), Node: "n1", Namespace: "default", Job: "a", Allocation: "0123456789"},
			{Finding: finding("envoy-too-old", rules.Error, "b is old", "refresh"), Node: "n2"},
			{Finding: finding("envoy-too-old", rules.Error, "c is old", "unpin"), Namespace: "prod", Job: "c"},
		},
		Skipped: []Skipped{{Rule: "envoy-too-old", Reason: "no tag", File: "api.nomad", Line: 3}},
	}
	for i := range 10 {
		r.Skipped = append(r.Skipped, Skipped{Rule: "consul-rpc", Node: "n" + strconv.Itoa(i), Reason: "403"})
	}
	return r
}

func TestTextGroupsByCauseWithErrorsFirst(t *testing.T) {
	want := `error: envoy-too-old
  node n1, job a, alloc 01234567: a is old
  job prod/c: c is old
    Fix: unpin
  node n2: b is old
    Fix: refresh

warning: envoy-unlisted
  web.nomad:7: too new
    Fix: wait

not checked:
  api.nomad:3: envoy-too-old: no tag
  nodes n0, n1, n2, n3, n4, n5, n6, n7 and 2 more: consul-rpc: 403

3 errors, 1 warning; 11 checks could not run. ` + "`connectguard explain ID`" + ` says more about each cause.
`
	if diff := cmp.Diff(want, asText(t, mixedReport(), Style{})); diff != "" {
		t.Error(diff)
	}
}

func TestTextNeverCallsASkippedCheckAPass(t *testing.T) {
	if got := asText(t, Report{}, Style{}); got != "No faults found.\n" {
		t.Errorf("clean report: %q", got)
	}
	got := asText(t, Report{Skipped: []Skipped{{Rule: "consul-rpc", Reason: "403"}}}, Style{})
	if !strings.HasSuffix(got, "No faults found in what was checked; 1 check could not run.\n") {
		t.Errorf("report with a skipped check: %q", got)
	}
}

func TestColorAddsNothingButColor(t *testing.T) {
	plain, colored := asText(t, mixedReport(), Style{}), asText(t, mixedReport(), Style{Color: true})
	if stripped := regexp.MustCompile("\x1b\\[\\d+m").ReplaceAllString(colored, ""); colored == plain || stripped != plain {
		t.Errorf("colored text:\n%s", colored)
	}
}

func TestForeignTextCannotActOnTheTerminal(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		s := "x" + rapid.StringOf(rapid.SampledFrom([]rune("a\x1b\r\n\a\u009b\u202e["))).Draw(t, "text")
		finding := rules.Finding{Rule: rules.ID(s), Severity: rules.Error, Message: s, Fix: s}
		got := asText(t, Report{
			Findings: []Finding{{Finding: finding, Node: s, Namespace: s, Job: s, Allocation: s}, {Finding: finding, File: s}},
			Skipped:  []Skipped{{Rule: rules.ID(s), Node: s, Reason: s, File: s}},
		}, Style{})
		acts := func(r rune) bool { return r != '\n' && unicode.In(r, unicode.Cc, unicode.Cf) }
		if strings.ContainsFunc(got, acts) || strings.Count(got, "\n") != 9 {
			t.Fatalf("%q", got)
		}
	})
}
