package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v3"

	"connectguard/internal/nomadconfig"
	"connectguard/internal/report"
)

func validateCommand() *cli.Command {
	return &cli.Command{
		Name:      "validate",
		Usage:     "check a node's Nomad config for what would stop the agent or bypass a gate",
		ArgsUsage: "PATH...",
		Description: `Give the files and directories of the agent's -config flags, in the same order.
This checks connectguard's block and its wiring, which ` + "`nomad config validate`" + `
does not; run that too, for Nomad's own settings.

Examples:
  connectguard validate /etc/nomad.d
  connectguard validate -env-file /etc/nomad.d/nomad.env /etc/nomad.d
  connectguard validate -off-node -format json base.hcl client.hcl`,
		Flags: []cli.Flag{
			envFileFlag(),
			&cli.BoolFlag{Name: "off-node", Usage: "do not look for the plugin's binary, tokens and certificates on this host"},
			formatFlag(),
		},
		Action: runValidate,
	}
}

func runValidate(_ context.Context, command *cli.Command) error {
	agent, err := loadAgent(command)
	if broken, ok := errors.AsType[*nomadconfig.SyntaxError](err); ok {
		return printReport(command, report.Report{Findings: []report.Finding{broken.Finding()}}, nil)
	}
	if err != nil {
		return err
	}

	found, host := agent.Check(), report.Report{}
	switch {
	case agent.ServerOnly():
	case agent.GuardBlock == nil:
		return printReport(command, found, fmt.Errorf(`there is no plugin "connectguard" block in %s, so this node is not guarded; `+
			"`connectguard setup` prints one", strings.Join(command.Args().Slice(), ", ")))
	case command.Bool("off-node"):
		host.Skipped = []report.Skipped{{Rule: nomadconfig.BadConfig.ID, Reason: "the plugin's binary, tokens and certificates, because of -off-node"}}
	default:
		host = agent.CheckHost()
	}
	found.Findings, found.Skipped = append(found.Findings, host.Findings...), append(found.Skipped, host.Skipped...)
	return printReport(command, found, nil)
}

func envFileFlag() cli.Flag {
	return &cli.StringFlag{Name: "env-file", TakesFile: true, Usage: "take the agent's environment from `FILE` (NAME=VALUE lines) and not from this shell; /dev/null for none"}
}

// loadAgent reads the Nomad config that the arguments name, with envFileFlag.
func loadAgent(command *cli.Command) (*nomadconfig.Agent, error) {
	if !command.Args().Present() {
		return nil, fmt.Errorf("name the agent's config, as in `%s /etc/nomad.d`", command.FullName())
	}
	getenv := os.Getenv
	if command.IsSet("env-file") {
		var err error
		if getenv, err = nomadconfig.ReadEnvFile(command.String("env-file")); err != nil {
			return nil, fmt.Errorf("-env-file: %w", err)
		}
	}
	return nomadconfig.Load(command.Args().Slice(), getenv)
}
