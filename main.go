// Command connectguard is a Nomad plugin, its daemon and its CLI in one binary.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"connectguard/internal/cli"
)

func main() {
	os.Exit(run())
}

func run() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return cli.Run(ctx, os.Args, os.Stdin, os.Stdout, os.Stderr)
}
