// Package cli is connectguard's command line.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"

	"github.com/urfave/cli/v3"

	"connectguard/internal/text"
	"connectguard/internal/version"
)

// The exit statuses, the same in every output format.
const (
	exitOK       = 0
	exitFindings = 1
	exitUsage    = 2 // also: nothing could be checked
)

// errFindings ends a command that has printed its findings with exitFindings.
var errFindings = errors.New("found faults")

// Run runs the command in args, where args[0] is the program, and returns the
// exit status. It stops early when ctx ends.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := &cli.Command{
		Name:  "connectguard",
		Usage: "keep Consul Connect tasks on Nomad from starting with a dead mesh",
		Description: "Put this binary in Nomad's plugin_dir to guard a node. The commands set that up\n" +
			"and find the faults around it. Run `connectguard help COMMAND` for examples.",
		Reader: stdin, Writer: stdout, ErrWriter: stderr,
		Commands:       commands(),
		Action:         unknownCommand,
		OnUsageError:   usageError,
		ExitErrHandler: func(context.Context, *cli.Command, error) {},
	}
	for _, command := range root.Commands {
		command.OnUsageError = usageError
		command.DisableSliceFlagSeparator = true // a comma is part of a value
	}
	if len(args) == 2 && (args[1] == "-version" || args[1] == "--version" || args[1] == "-v") {
		args = []string{args[0], "version"}
	}

	switch err := root.Run(ctx, args); {
	case err == nil:
		return exitOK
	case errors.Is(err, errFindings):
		return exitFindings
	default:
		fmt.Fprintln(stderr, "connectguard:", text.Line(err.Error()))
		return exitUsage
	}
}

func commands() []*cli.Command {
	var all []*cli.Command
	all = append(all, offlineCommands()...)
	all = append(all, daemonCommands()...)
	all = append(all, clusterCommands()...)
	return append(all, versionCommand())
}

func unknownCommand(_ context.Context, root *cli.Command) error {
	if !root.Args().Present() {
		_ = cli.ShowRootCommandHelp(root)
		return errors.New("name a command")
	}
	return fmt.Errorf("unknown command %q; run `connectguard help` for the list", root.Args().First())
}

func usageError(_ context.Context, command *cli.Command, err error, _ bool) error {
	return fmt.Errorf("%w; run `%s -help` for the flags", err, command.FullName())
}

func versionCommand() *cli.Command {
	return &cli.Command{
		Name:  "version",
		Usage: "print the version",
		Action: func(_ context.Context, command *cli.Command) error {
			_, err := fmt.Fprintf(command.Root().Writer, "connectguard %s (%s, %s/%s)\n", version.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
			return err
		},
	}
}
