package cli

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/urfave/cli/v3"

	"connectguard/hook/rules"
	"connectguard/internal/report"
)

func TestExitStatusIsTheSameInEveryFormat(t *testing.T) {
	unreachable := errors.New("unreachable")
	with := func(severity rules.Severity) report.Report {
		return report.Report{Findings: []report.Finding{{Finding: rules.Finding{Severity: severity}}}}
	}
	for name, c := range map[string]struct {
		report          report.Report
		unchecked, want error
	}{
		"clean":                     {},
		"warning":                   {report: with(rules.Warning)},
		"error":                     {report: with(rules.Error), want: errFindings},
		"nothing checked":           {unchecked: unreachable, want: unreachable},
		"an error wins over a miss": {report: with(rules.Error), unchecked: unreachable, want: errFindings},
	} {
		for _, format := range []string{formatText, formatJSON} {
			command := &cli.Command{Writer: &strings.Builder{}, Flags: []cli.Flag{formatFlag()}}
			if err := command.Set("format", format); err != nil {
				t.Fatal(err)
			}
			if got := printReport(command, c.report, c.unchecked); !errors.Is(got, c.want) {
				t.Errorf("%s as %s: got %v, want %v", name, format, got, c.want)
			}
		}
	}
}

func TestProgress(t *testing.T) {
	for name, c := range map[string]struct {
		redraw bool
		work   time.Duration
		want   string
	}{
		"quick work is silent":    {redraw: true, work: time.Second / 2},
		"a log gets each once":    {work: 3500 * time.Millisecond, want: "job 1[2J\n"},
		"a terminal is left bare": {redraw: true, work: 1500 * time.Millisecond, want: "\r\x1b[Kjob 1[2J\r\x1b[K"},
	} {
		synctest.Test(t, func(t *testing.T) {
			var out strings.Builder
			p := newProgress(&out, c.redraw, time.Second)
			p.Set("job %d%s", 1, "\x1b[2J")
			time.Sleep(c.work)
			p.Done()
			p.Done()
			if out.String() != c.want {
				t.Errorf("%s: got %q, want %q", name, out.String(), c.want)
			}
		})
	}
}
