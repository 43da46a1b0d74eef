package driver

import (
	"fmt"
	"os"
	"strings"

	"github.com/hashicorp/go-hclog"

	"connectguard/internal/agentcheck"
	"connectguard/internal/nomadconfig"
)

// agentConsulBlock reads the consul block of the Nomad agent that started this
// process, which tells its plugins nothing of it. It is nil when in doubt.
func agentConsulBlock(log hclog.Logger) *agentcheck.NomadConsul {
	commandLine, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", os.Getppid()))
	paths := configPaths(strings.Split(string(commandLine), "\x00"))
	if len(paths) == 0 {
		return nil
	}
	agent, err := nomadconfig.Load(paths, os.Getenv)
	if err != nil {
		log.Debug("cannot read Nomad's config, so its gRPC settings go unchecked", "error", err)
		return nil
	}
	return agentcheck.NomadConsulOf(agent, os.Getenv)
}

// configPaths returns the -config arguments of `nomad agent`, or none if a flag
// may override what they say about Consul.
func configPaths(args []string) []string {
	var paths []string
	for i, arg := range args {
		name, value, joined := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		switch {
		case !strings.HasPrefix(arg, "-"):
		case strings.HasPrefix(name, "consul-"):
			return nil
		case name == "config" && joined:
			paths = append(paths, value)
		case name == "config" && i+1 < len(args):
			paths = append(paths, args[i+1])
		}
	}
	return paths
}
