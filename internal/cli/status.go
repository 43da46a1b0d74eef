package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v3"

	"connectguard/hook"
	"connectguard/internal/config"
	"connectguard/internal/daemon"
	"connectguard/internal/nomadconfig"
	"connectguard/internal/text"
)

// daemonCommands are those that talk to this node's daemon.
func daemonCommands() []*cli.Command { return []*cli.Command{statusCommand(), stopCommand()} }

func stateDirFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "state-dir", Usage: "the plugin's state_dir", DefaultText: config.DefaultStateDir},
		&cli.StringSliceFlag{Name: "config", Usage: "read state_dir from the Nomad config at `PATH`"},
	}
}

func stateDirOf(command *cli.Command) (string, error) {
	if command.Args().Present() {
		return "", fmt.Errorf("unexpected argument %q; name a directory with -state-dir", command.Args().First())
	}
	dir, paths := command.String("state-dir"), command.StringSlice("config")
	if dir != "" || len(paths) == 0 {
		return cmp.Or(dir, config.DefaultStateDir), nil
	}
	agent, err := nomadconfig.Load(paths, os.Getenv)
	if err != nil {
		return "", err
	}
	if agent.Guard == nil {
		return "", errors.New(`that config has no valid plugin "connectguard" block; see ` + "`connectguard validate`")
	}
	return agent.Guard.StateDir, nil
}

// explainDaemonError adds what to try.
func explainDaemonError(err error) error {
	switch {
	case errors.Is(err, daemon.ErrNotRunning):
		return fmt.Errorf("%w: Nomad starts one if a gate is configured; use -state-dir if state_dir is set", err)
	case errors.Is(err, os.ErrPermission):
		return fmt.Errorf("%w; run this as Nomad's user", err)
	}
	return err
}

func statusCommand() *cli.Command {
	return &cli.Command{
		Name:  "status",
		Usage: "show this node's daemon, its streams, and the allocations that depend on a rewrite",
		Description: "Exits with 2 if no daemon answers.\n\nExamples:\n\n" +
			"  connectguard status\n  connectguard status -config /etc/nomad.d -format json",
		Flags: append(stateDirFlags(), formatFlag()),
		Action: func(_ context.Context, command *cli.Command) error {
			dir, err := stateDirOf(command)
			if err != nil {
				return err
			}
			status, err := daemon.Query(dir)
			if err != nil {
				return explainDaemonError(err)
			}
			state := nodeState{status, hook.Rewrites(dir)}
			if command.String("format") == "json" {
				encoder := json.NewEncoder(command.Root().Writer)
				encoder.SetIndent("", "  ")
				return encoder.Encode(state)
			}
			return state.write(command.Root().Writer)
		},
	}
}

type nodeState struct {
	daemon.Status
	Rewrites []hook.Rewrite `json:"rewrites"`
}

func (s nodeState) write(out io.Writer) error {
	state := "serving; the plugin holds copies of its streams"
	switch {
	case s.Draining:
		state = "draining; it ends when its streams do"
	case !s.Kept:
		state = "serving; no plugin holds copies of its streams, so Nomad is stopped or starting"
	}
	ago := func(t time.Time) string {
		if t.IsZero() {
			return "never"
		}
		return time.Since(t).Round(time.Second).String() + " ago"
	}

	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "Version\t%s (%s)\nProcess\t%d, started %s\nState\t%s\nOpen streams\t%d\n", s.Version, s.ID, s.PID, ago(s.Started), state, s.Streams)
	fmt.Fprint(table, "\nGATE\tLISTEN\tUPSTREAM\tCONNECTIONS\tLAST REQUEST\n")
	for _, g := range s.Gates {
		fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%s\n", g.Name, text.Line(string(g.Listen)), text.Line(string(g.Upstream)), g.Connections, ago(g.LastRequest))
	}
	if len(s.Rewrites) == 0 {
		fmt.Fprint(table, "\nNo allocation depends on a rewritten address.\n")
		return table.Flush()
	}
	fmt.Fprint(table, "\nThese allocations depend on a rewritten address:\nALLOCATION\tNAMESPACE\tJOB\tSERVICE\tFROM\tTO\n")
	for _, r := range s.Rewrites {
		fmt.Fprintf(table, "%.8s\t%s\t%s\t%s\t%s\t%s\n", r.Allocation, text.Line(r.Namespace), text.Line(r.Job), text.Line(r.Service), text.Line(r.From), r.To)
	}
	return table.Flush()
}
