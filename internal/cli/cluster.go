package cli

import "github.com/urfave/cli/v3"

// clusterCommands are those that call Nomad's and Consul's APIs.
func clusterCommands() []*cli.Command { return nil }
