// Package nomadconfig reads a Nomad agent's config files as Nomad does, and
// says what in them would stop the agent or bypass a gate. It knows only the
// settings that bear on connectguard; the rest is for `nomad config validate`.
// It opens no connection.
package nomadconfig

import (
	"cmp"
	"path/filepath"
	"slices"
	"strconv"

	"connectguard/internal/config"
	"connectguard/internal/report"
)

// Agent is the merged config of one Nomad agent.
type Agent struct {
	Files []*File
	// Client and Server are the `enabled` settings that are true. Both are unset
	// when the command line gives the role.
	Client, Server     Setting
	DataDir, PluginDir Setting
	NetworkInterface   Setting
	Consul             Consul
	Docker, Podman     Engine

	// GuardBlock is connectguard's plugin block, or nil.
	GuardBlock *Plugin
	// Guard is that block with its defaults filled in; nil if it is absent or wrong.
	Guard *config.Config

	guardFaults []report.Finding
	plugins     map[string]*Plugin
	getenv      func(string) string
}

// Setting is a value and where it came from. A default has neither Node nor Env.
type Setting struct {
	Value string
	Node  *Node
	// Env names the environment variable that gave the value.
	Env string
}

// True reads the value as a boolean.
func (s Setting) True() bool {
	on, _ := strconv.ParseBool(s.Value)
	return on
}

// Load reads the paths as `nomad agent -config` would, with getenv as the
// agent's environment. A wrong setting is no error here: Check reports it.
func Load(paths []string, getenv func(string) string) (*Agent, error) {
	files, err := readFiles(paths)
	if err != nil {
		return nil, err
	}
	return merge(files, getenv), nil
}

// merge combines parsed files, of which the later ones win.
func merge(files []*File, getenv func(string) string) *Agent {
	a := &Agent{Files: files, getenv: getenv, plugins: mergePlugins(files)}
	a.Client, a.Server = a.role("client"), a.role("server")
	a.DataDir, a.PluginDir = lastSet(a.All(), "data_dir"), lastSet(a.All(), "plugin_dir")
	if a.PluginDir.Value == "" && a.DataDir.Value != "" {
		a.PluginDir = Setting{Value: filepath.Join(a.DataDir.Value, "plugins"), Node: a.DataDir.Node}
	}
	a.NetworkInterface = lastSet(a.All("client"), "network_interface")
	a.Consul, a.Docker, a.Podman = a.readConsul(), a.readDocker(), a.readPodman()
	a.readGuard()
	return a
}

// With returns the config as it would be if a file had other content.
func (a *Agent) With(path, content string) (*Agent, error) {
	changed, err := parse(path, content)
	if err != nil {
		return nil, err
	}
	files := slices.Clone(a.Files)
	for i, file := range files {
		if file.Path == path {
			files[i] = changed
		}
	}
	return merge(files, a.getenv), nil
}

// ServerOnly reports whether the agent runs no tasks, and so loads no plugins.
func (a *Agent) ServerOnly() bool { return a.Server.True() && !a.Client.True() }

// All returns the nodes at a path in every file, in merge order.
func (a *Agent) All(path ...string) []*Node {
	var found []*Node
	for _, file := range a.Files {
		found = append(found, file.Root.All(path...)...)
	}
	return found
}

// role is on if any file leaves it on: merging cannot turn one off.
func (a *Agent) role(block string) Setting {
	for _, file := range a.Files {
		if enabled := lastSet(file.Root.All(block), "enabled"); enabled.True() {
			return enabled
		}
	}
	return Setting{}
}

// lastSet merges one setting of several blocks: the last that is not empty wins.
func lastSet(blocks []*Node, path ...string) Setting {
	var setting Setting
	for _, block := range blocks {
		if node := block.Last(path...); node != nil && node.Value != "" {
			setting = Setting{Value: node.Value, Node: node}
		}
	}
	return setting
}

// orEnv falls back on an environment variable, and then on a default.
func (a *Agent) orEnv(written Setting, variable, fallback string) Setting {
	if value := a.getenv(variable); value != "" {
		return cmp.Or(written, Setting{Value: value, Env: variable})
	}
	return cmp.Or(written, Setting{Value: fallback})
}
