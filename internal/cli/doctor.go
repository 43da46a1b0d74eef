package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/urfave/cli/v3"

	"connectguard/internal/config"
	"connectguard/internal/doctor"
	"connectguard/internal/nomadconfig"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:  "doctor",
		Usage: "find what is wrong with a cluster's mesh, and how to fix it",
		Description: `Checks addresses, Envoy versions, Consul agents and stale entries through Nomad's
and Consul's APIs. It changes nothing, needs nothing installed on the nodes, and
works with Consul alone. What it could not check is listed with the reason.

Examples:
  connectguard doctor
  connectguard doctor -config /etc/nomad.d    # on a node: its wiring and gRPC settings too
  connectguard doctor -target-consul 1.22     # what would that upgrade break?
  connectguard doctor -format json`,
		Flags: slices.Concat([]cli.Flag{
			&cli.StringSliceFlag{Name: "config", TakesFile: true, Usage: "check this node in depth, by its Nomad config at `PATH`; repeatable"},
			envFileFlag(),
			&cli.StringFlag{Name: "unit", Value: "nomad.service", Usage: "with -config, the systemd `UNIT` that runs Nomad"},
			&cli.BoolFlag{Name: "one-agent", Usage: "connect to no Consul agent but the one that is addressed"},
			noExecFlag(),
			formatFlag(),
		}, targetFlags(), clusterFlags()),
		Action: runDoctor,
	}
}

func runDoctor(ctx context.Context, command *cli.Command) (err error) {
	options := doctor.Options{Exec: !command.Bool("no-exec"), OneAgent: command.Bool("one-agent")}
	if options.Target, err = targetList(command); err != nil {
		return err
	}
	var ownAgent config.Consul
	if options.Host, err = loadHost(command); err != nil {
		return err
	} else if options.Host != nil {
		ownAgent = options.Host.Consul()
	}
	cluster, err := connect(command, ownAgent)
	if err != nil {
		return err
	}

	progress := startProgress(command)
	cluster.Progress = progress.Set
	found, err := doctor.Run(ctx, cluster, options)
	progress.Done()
	if err != nil && !errors.As(err, new(doctor.Unchecked)) {
		return interrupted(err)
	}
	return printReport(command, found, err)
}

// loadHost reads -config. It returns nil if that was not given.
func loadHost(command *cli.Command) (_ *doctor.Host, err error) {
	if !command.IsSet("config") {
		if command.IsSet("env-file") || command.IsSet("unit") {
			return nil, errors.New("-env-file and -unit describe this node's Nomad agent; give its config with -config PATH too")
		}
		return nil, nil
	}
	host := &doctor.Host{Getenv: os.Getenv, Unit: command.String("unit")}
	if command.IsSet("env-file") {
		if host.Getenv, err = nomadconfig.ReadEnvFile(command.String("env-file")); err != nil {
			return nil, fmt.Errorf("-env-file: %w", err)
		}
	}
	if host.Agent, err = nomadconfig.Load(command.StringSlice("config"), host.Getenv); err != nil {
		return nil, fmt.Errorf("-config: %w", err)
	}
	return host, nil
}
