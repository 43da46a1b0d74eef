// Package lint checks job files against the gates' rules, with no cluster. It
// judges what a job says; what a job leaves to its node is for `doctor`. What
// a job says but lint cannot resolve is reported as skipped, never as a pass.
package lint

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"connectguard/hook/rules"
	"connectguard/internal/envoy"
	"connectguard/internal/report"
)

// BadJob is the id of the faults in a job that no rule names.
var BadJob = rules.Rule{
	ID:      "bad-job",
	Summary: "A job's Connect task cannot start as it is written, or a setting meant for it has no effect.",
	AtStart: "`lint` only",
	Cause: "A sidecar needs a `bridge` or `cni/*` network. Naming another driver in `sidecar_task` discards Nomad's default config, the image included. " +
		"The `connectguard` driver runs only sidecars and gateways, and takes only `version`, `log_level` and `concurrency`. " +
		"`connect.sidecar_image` is read from a node's meta, never from a job's.",
	Confirm: "`nomad job run` rejects the job, or `nomad alloc status` shows the task failing validation or running another image.",
	Fix:     "Change the line that the finding names.",
}

// Options are the same for every file of a run.
type Options struct {
	// Vars are name=value pairs and VarFiles are paths, as `nomad job run` takes them.
	Vars, VarFiles []string
	// Target is the Envoy versions to judge pins against. Without it they are skipped.
	Target envoy.List
	// Progress, if set, is called from any goroutine after each file.
	Progress func(done, total int)
}

// Result is what a run found. Each of Unread is also among the report's skipped checks.
type Result struct {
	report.Report
	Unread []*FileError
}

// FileError is a file from which no job could be read.
type FileError struct {
	File string
	// Line is 0 when the fault has none.
	Line int
	// Problem gives the cause and what to try.
	Problem string
}

func (e *FileError) Error() string {
	if e.Line == 0 {
		return e.File + ": " + e.Problem
	}
	return fmt.Sprintf("%s:%d: %s", e.File, e.Line, e.Problem)
}

// maxParallel bounds the nomad processes, each of which takes some 100 MiB.
const maxParallel = 4

// Run checks every source. It fails only for wrong options or when ctx ends.
func Run(ctx context.Context, sources []*Source, options Options) (Result, error) {
	if err := checkVariables(sources, options); err != nil {
		return Result{}, err
	}
	reports, faults := make([]report.Report, len(sources)), make([]*FileError, len(sources))
	var group errgroup.Group
	var done atomic.Int64
	group.SetLimit(min(maxParallel, runtime.GOMAXPROCS(0)))
	for i, source := range sources {
		group.Go(func() error {
			if job, lines, fault := source.parse(ctx, options, len(sources) > 1); fault != nil {
				faults[i] = fault
			} else {
				reports[i] = checkJob(job, source.Name, lines, options.Target)
			}
			if options.Progress != nil {
				options.Progress(int(done.Add(1)), len(sources))
			}
			return ctx.Err()
		})
	}
	if group.Wait() != nil {
		return Result{}, errors.New("interrupted before every job was checked")
	}

	var result Result
	for i, fault := range faults {
		result.Findings = append(result.Findings, reports[i].Findings...)
		result.Skipped = append(result.Skipped, reports[i].Skipped...)
		if fault != nil {
			result.Unread = append(result.Unread, fault)
			result.Skipped = append(result.Skipped, report.Skipped{Rule: rules.CouldNotCheck.ID, Reason: fault.Problem, File: fault.File, Line: fault.Line})
		}
	}
	return result, nil
}

// checkVariables keeps a mistyped -var from letting a job pass on its default.
// It quotes no value, as one may be a secret.
func checkVariables(sources []*Source, options Options) error {
	for _, path := range options.VarFiles {
		if _, fault := readFile(path); fault != nil {
			return fmt.Errorf("-var-file %w", fault)
		}
	}
	if len(options.VarFiles) > 0 && !slices.ContainsFunc(sources, func(s *Source) bool { return !s.isAPIJob() }) {
		return errors.New("-var-file: a job in the API's JSON form has no variables; leave the flag out")
	}
	for _, pair := range options.Vars {
		name, _, found := strings.Cut(pair, "=")
		if !found || name == "" {
			return errors.New("-var must have the form name=value")
		}
		if !slices.ContainsFunc(sources, func(s *Source) bool { return s.mayDeclare(name) }) {
			return fmt.Errorf("-var %s: no job declares this variable; check its spelling", name)
		}
	}
	return nil
}
