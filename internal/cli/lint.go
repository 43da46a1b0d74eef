package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/urfave/cli/v3"

	"connectguard/internal/lint"
)

// The values of -fail-on. Each includes those before it.
const (
	failOnError     = "error"
	failOnWarning   = "warning"
	failOnUnchecked = "unchecked"
)

func lintCommand() *cli.Command {
	return &cli.Command{
		Name:      "lint",
		Usage:     "check job files before they run, with no cluster or token",
		ArgsUsage: "JOB...",
		Description: `A JOB is a file in HCL or JSON, a directory to search for them, or - for stdin.
HCL needs the nomad program on PATH. Pinned Envoy versions are judged only
against a target. What cannot be resolved is listed as not checked.

Examples:
  connectguard lint -target-consul 1.21 jobs/
  connectguard lint -target-envoy 1.35.3,1.34.7 -var-file prod.hcl api.nomad.hcl
  nomad job inspect api | connectguard lint -target-consul 2.0 -
  connectguard lint -target-consul 1.21 -format sarif jobs/ > lint.sarif`,
		Flags: append(targetFlags(),
			&cli.StringSliceFlag{Name: "var", Usage: "set an HCL variable, as `NAME=VALUE`"},
			&cli.StringSliceFlag{Name: "var-file", Usage: "read HCL variables from `FILE`", TakesFile: true},
			choiceFlag("fail-on", "exit with 1 from `LEVEL` up", []string{failOnError, failOnWarning, failOnUnchecked}),
			formatFlag(formatSARIF),
		),
		Action: runLint,
	}
}

func runLint(ctx context.Context, command *cli.Command) error {
	if !command.Args().Present() {
		return errors.New("name a job file, a directory, or - for stdin, as in `connectguard lint -target-consul 1.21 api.nomad.hcl`")
	}
	target, err := targetList(command)
	if err != nil {
		return err
	}
	// Reading a terminal or a pipe cannot be cancelled, and Ctrl-C must still end the command.
	collected := make(chan []*lint.Source, 1)
	go func() { collected <- lint.Collect(command.Args().Slice(), command.Root().Reader) }()
	var sources []*lint.Source
	select {
	case sources = <-collected:
	case <-ctx.Done():
		return errors.New("interrupted while reading the jobs")
	}

	progress := startProgress(command)
	result, err := lint.Run(ctx, sources, lint.Options{
		Vars: command.StringSlice("var"), VarFiles: command.StringSlice("var-file"), Target: target,
		Progress: func(done, total int) { progress.Set("checked %d of %d jobs", done, total) },
	})
	progress.Done()
	if err != nil {
		return err
	}

	// For a single broken file, the error's one line says it all.
	if command.String("format") != formatText || len(sources) > 1 || len(result.Unread) == 0 {
		if err := writeReport(command, result.Report); err != nil {
			return err
		}
	}
	return lintOutcome(result, len(sources), command.String("fail-on"))
}

// lintOutcome never lets a file that could not be read pass.
func lintOutcome(result lint.Result, files int, failOn string) error {
	switch {
	case result.HasErrors():
		return errFindings
	case len(result.Unread) == 1:
		return result.Unread[0]
	case len(result.Unread) > 1:
		return fmt.Errorf("%d of %d files could not be checked; the first is %w", len(result.Unread), files, result.Unread[0])
	case failOn != failOnError && len(result.Findings) > 0, failOn == failOnUnchecked && len(result.Skipped) > 0:
		return errFindings
	}
	return nil
}
