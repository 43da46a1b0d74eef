// Command connectguard is a Nomad plugin, its daemon and its CLI in one binary.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"connectguard/internal/cli"
	"connectguard/internal/daemon"
	"connectguard/internal/sidecar"
	"connectguard/plugin"
)

func main() {
	os.Exit(run())
}

func run() int {
	switch {
	case len(os.Args) > 1 && os.Args[1] == daemon.Command:
		if err := daemon.Run(context.Background()); err != nil {
			fmt.Fprintln(os.Stderr, "connectguard:", err)
			return 2
		}
		return 0
	case len(os.Args) > 1 && os.Args[1] == sidecar.Command:
		return sidecar.Main(os.Args[2:])
	case len(os.Args) == 1 && plugin.Launched():
		plugin.Serve()
		return 0
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return cli.Run(ctx, os.Args, os.Stdin, os.Stdout, os.Stderr)
}
