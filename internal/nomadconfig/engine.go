package nomadconfig

import (
	"cmp"
	"slices"
	"strings"
)

// Engine is how one of Nomad's container drivers reaches its engine.
type Engine struct {
	// Enabled is false if the driver is not configured to load.
	Enabled  bool
	Endpoint Setting
	// TLS is a setting that turns TLS on, if there is one.
	TLS                    Setting
	AuthConfig, AuthHelper Setting
	// Plugin is the driver's block, or nil.
	Plugin *Plugin
	// Options is the client's options block, if its docker.* keys configure the
	// driver. Nomad ignores them as soon as the plugin block has a config.
	Options *Node
	// Socket is the Podman driver's default socket block, if it has such blocks.
	Socket *Node
}

func (a *Agent) readDocker() Engine {
	e := Engine{Enabled: a.allowsDriver("docker"), Plugin: a.plugins[DockerPlugin]}
	options := a.All("client", "options")
	setting := func(path ...string) Setting { return lastSet(options, "docker."+strings.Join(path, ".")) }
	if e.Plugin != nil && e.Plugin.config != nil {
		setting = func(path ...string) Setting { return lastSet(e.Plugin.Node.All("config"), path...) }
	} else {
		for _, block := range options {
			if slices.ContainsFunc(block.Children, func(n *Node) bool { return strings.HasPrefix(n.Key, "docker.") }) {
				e.Options = block
			}
		}
	}
	e.Endpoint = a.orEnv(setting("endpoint"), "DOCKER_HOST", "unix:///var/run/docker.sock")
	e.AuthConfig, e.AuthHelper = setting("auth", "config"), setting("auth", "helper")
	e.TLS = cmp.Or(setting("tls", "cert"), setting("tls", "key"), setting("tls", "ca"))
	if e.Endpoint.Node == nil { // the driver reads the environment only without an endpoint
		e.TLS = a.orEnv(e.TLS, "DOCKER_CERT_PATH", "")
	}
	return e
}

func (a *Agent) readPodman() Engine {
	e := Engine{Plugin: a.external(PodmanPlugin, "podman")}
	if e.Plugin == nil {
		return e
	}
	e.Enabled = a.allowsDriver("podman")
	settings := e.Plugin.Node.All("config")
	for _, socket := range e.Plugin.Node.All("config", "socket") {
		if name := socket.Last("name"); e.Socket == nil || name == nil || name.Value == "default" {
			e.Socket = socket
		}
	}
	e.Endpoint = cmp.Or(lastSet(e.Socket.All(), "socket_path"), lastSet(settings, "socket_path"), Setting{Value: "unix:///run/podman/podman.sock"})
	e.AuthConfig, e.AuthHelper = lastSet(settings, "auth", "config"), lastSet(settings, "auth", "helper")
	return e
}

// DriverFilter returns the client option that keeps a driver from loading, if one does.
func (a *Agent) DriverFilter(driver string) Setting {
	options := a.All("client", "options")
	lists := func(option Setting) bool {
		return slices.ContainsFunc(strings.Split(option.Value, ","), func(name string) bool { return strings.TrimSpace(name) == driver })
	}
	for _, key := range []string{"driver.denylist", "driver.blacklist"} {
		if denied := lastSet(options, key); lists(denied) {
			return denied
		}
	}
	if allowed, old := lastSet(options, "driver.allowlist"), lastSet(options, "driver.whitelist"); !lists(allowed) && !lists(old) {
		return cmp.Or(allowed, old)
	}
	return Setting{}
}

func (a *Agent) allowsDriver(driver string) bool { return a.DriverFilter(driver).Value == "" }
