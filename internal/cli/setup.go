package cli

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v3"

	"connectguard/internal/report"
	"connectguard/internal/setup"
	"connectguard/internal/text"
)

func setupCommand() *cli.Command {
	return &cli.Command{
		Name:      "setup",
		Usage:     "print the edit that a node's Nomad config needs, as a diff",
		ArgsUsage: "PATH...",
		Description: `Give the files and directories of the agent's -config flags, in the same order.
The diff goes to stdout and the next steps to stderr; nothing is changed. It keeps
the node's Consul and Docker settings, and starts in warn, which blocks nothing.

Examples:
  connectguard setup /etc/nomad.d
  connectguard setup /etc/nomad.d > guard.diff && patch -d / -p1 < guard.diff
  connectguard setup -grpc-address 127.0.0.1:9502 base.hcl client.json`,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "grpc-address", Usage: "Consul's gRPC port as `HOST:PORT`, if Nomad's config does not name it"},
			&cli.StringFlag{Name: "consul-listen", Usage: "put the Consul gate at `ADDRESS` and not at 127.0.0.1:8510"},
			&cli.StringFlag{Name: "consul-token-file", TakesFile: true, Usage: "`FILE` with connectguard's own Consul token, for ACLs"},
			&cli.StringFlag{Name: "listen-cert-file", TakesFile: true, Usage: "`FILE` with the Consul gate's certificate, for TLS"},
			&cli.StringFlag{Name: "listen-key-file", TakesFile: true, Usage: "`FILE` with that certificate's key"},
			envFileFlag(),
		},
		Action: runSetup,
	}
}

func runSetup(_ context.Context, command *cli.Command) error {
	agent, err := loadAgent(command)
	if err != nil {
		return err
	}
	plan, err := setup.Make(agent, setup.Options{
		GRPCAddress: command.String("grpc-address"), ConsulListen: command.String("consul-listen"), TokenFile: command.String("consul-token-file"),
		ListenCertFile: command.String("listen-cert-file"), ListenKeyFile: command.String("listen-key-file"),
	})
	if err != nil {
		return err
	}
	patch, err := setup.Diff(plan.Changes)
	if err != nil {
		return err
	}

	out, notes := command.Root().Writer, command.Root().ErrWriter
	diff := patch.Text
	if isTerminal(out) {
		diff = diffForTerminal(diff, styleFor(out))
	}
	if _, err := io.WriteString(out, diff); err != nil {
		return fmt.Errorf("print the diff: %w", err)
	}
	style := styleFor(notes)
	if len(plan.Changes) == 0 {
		fmt.Fprintln(notes, "This config needs no change.")
	}
	for _, note := range append(plan.Notes, patch.Notes...) {
		fmt.Fprint(notes, "\n"+style.Yellow("Note:")+strings.TrimPrefix(wrap(text.Line(note), "Note: ", "      "), "Note:"))
	}
	if len(plan.Changes) > 0 {
		fmt.Fprintln(notes, "\n"+style.Bold("Next:"))
		for i, step := range plan.Steps(patch.Command) {
			fmt.Fprint(notes, wrap(text.Line(step), fmt.Sprintf("  %d. ", i+1), "     "))
		}
	}
	return nil
}

// diffForTerminal is for reading only: it drops what the files hold of control characters.
func diffForTerminal(diff string, style report.Style) string {
	var out strings.Builder
	for line := range strings.Lines(diff) {
		body := strings.TrimLeft(line[1:], " \t")
		line = line[:len(line)-len(body)] + text.Line(body)
		switch {
		case strings.HasPrefix(line, "--- "), strings.HasPrefix(line, "+++ "):
			line = style.Bold(line)
		case strings.HasPrefix(line, "@@"):
			line = style.Cyan(line)
		case strings.HasPrefix(line, "+"):
			line = style.Green(line)
		case strings.HasPrefix(line, "-"):
			line = style.Red(line)
		}
		out.WriteString(line + "\n")
	}
	return out.String()
}
