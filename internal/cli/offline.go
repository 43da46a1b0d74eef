package cli

import "github.com/urfave/cli/v3"

// offlineCommands are those that need no cluster.
func offlineCommands() []*cli.Command {
	commands := []*cli.Command{setupCommand(), validateCommand(), lintCommand(), explainCommand()}
	for _, command := range commands {
		command.HideHelpCommand = true // "help" and "h" may be names of files
	}
	return commands
}
