package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v3"

	"connectguard/internal/daemon"
)

func stopCommand() *cli.Command {
	return &cli.Command{
		Name:  "stop",
		Usage: "drain this node's daemon and end it",
		Description: "The daemon takes no new connections, and ends when its streams do: the logs of a task that\n" +
			"started through a gate pass through it until that task ends. While Nomad runs with gates, the\n" +
			"plugin starts a successor at once, so this is a restart.\n\nExamples:\n\n" +
			"  connectguard stop\n  connectguard stop -timeout 10m\n  connectguard stop -force",
		Flags: append(stateDirFlags(),
			&cli.DurationFlag{Name: "timeout", Value: 5 * time.Second, Usage: "how long to wait for the streams to end"},
			&cli.BoolFlag{Name: "force", Usage: "kill it now; running tasks lose their logs from then on"},
		),
		Action: func(ctx context.Context, command *cli.Command) error {
			dir, err := stateDirOf(command)
			if err != nil {
				return err
			}
			outcome := "The daemon was killed."
			if command.Bool("force") {
				err = daemon.Kill(dir)
			} else {
				outcome, err = drainDaemon(ctx, dir, command.Duration("timeout"))
			}
			if errors.Is(err, daemon.ErrNotRunning) {
				outcome, err = "No daemon is running in "+dir+".", nil
			}
			if err != nil {
				return explainDaemonError(err)
			}
			_, err = fmt.Fprintln(command.Root().Writer, outcome)
			return err
		},
	}
}

func drainDaemon(ctx context.Context, dir string, timeout time.Duration) (string, error) {
	before, err := daemon.Query(dir)
	if err == nil {
		_, err = daemon.Stop(dir)
	}
	if err != nil {
		return "", err
	}

	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		now, err := daemon.Query(dir)
		switch {
		case err == nil && now.PID != before.PID:
			return fmt.Sprintf("Nomad still uses the gates, so the plugin started a new daemon (pid %d), which took over every stream.\n"+
				"To end it for good, first take the gates out of Nomad's config and restart Nomad.", now.PID), nil
		case errors.Is(err, daemon.ErrNotRunning) && (!before.Kept || ctx.Err() != nil):
			return "The daemon has ended.", nil
		case ctx.Err() != nil && err != nil:
			return "", err
		case ctx.Err() != nil:
			return fmt.Sprintf("The daemon (pid %d) is draining, and ends by itself after its %d open streams.\n"+
				"They carry the logs of running tasks; -force would cut those off.", now.PID, now.Streams), nil
		}
		time.Sleep(50 * time.Millisecond)
	}
}
