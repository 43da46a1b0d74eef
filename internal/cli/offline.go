package cli

import "github.com/urfave/cli/v3"

// offlineCommands are those that need no cluster.
func offlineCommands() []*cli.Command { return nil }
