package nomadconfig

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// The names of the plugin blocks that matter here.
const (
	GuardPlugin  = "connectguard"
	DockerPlugin = "docker"
	PodmanPlugin = "nomad-driver-podman"
)

// Plugin is the plugin block that is in force for one name.
type Plugin struct {
	Name string
	Node *Node
	// Replaced are the earlier blocks whose config this one discards.
	Replaced []*Node

	args   []string
	config map[string]any
}

// Misread reports whether the block has a config of which Nomad sees nothing. That
// happens in JSON when the config object holds nothing but objects.
func (p *Plugin) Misread() bool {
	return p != nil && p.config == nil && slices.ContainsFunc(p.Node.All("config"), func(n *Node) bool { return len(n.Children) > 0 })
}

// mergePlugins never merges two configs. Within a file the last block wins;
// across files, the last one whose config is not empty.
func mergePlugins(files []*File) map[string]*Plugin {
	merged := map[string]*Plugin{}
	configured := map[string][]*Node{}
	for _, file := range files {
		lastInFile := map[string]pluginBlock{}
		for _, block := range file.plugins {
			lastInFile[block.Name] = block
		}
		for name, block := range lastInFile {
			nodes := slices.DeleteFunc(file.Root.All("plugin", name), func(n *Node) bool { return n.Key != name })
			next := &Plugin{Name: name, Node: file.Root.nearest([]string{"plugin"}), args: block.Args, config: block.Config}
			for _, node := range nodes {
				next.Node = node
				if settings := node.Last("config"); settings != nil && len(settings.Children) > 0 {
					configured[name] = append(configured[name], node)
				}
			}
			if earlier := merged[name]; earlier != nil {
				if len(next.args) == 0 {
					next.args = earlier.args
				}
				if len(next.config) == 0 {
					next.Node, next.config = earlier.Node, earlier.config
				}
			}
			merged[name] = next
		}
	}
	for name, plugin := range merged {
		plugin.Replaced = slices.DeleteFunc(configured[name], func(n *Node) bool { return n == plugin.Node })
	}
	return merged
}

// external finds an external plugin's block. Its name is that of the binary,
// which operators do rename, so any name that holds the word will do.
func (a *Agent) external(usual, word string) *Plugin {
	found := a.plugins[usual]
	for _, name := range slices.Sorted(maps.Keys(a.plugins)) {
		if strings.Contains(name, word) {
			found = cmp.Or(found, a.plugins[name])
		}
	}
	return found
}
