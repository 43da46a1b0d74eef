package cluster

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"syscall"

	nomad "github.com/hashicorp/nomad/api"
)

// Nomad is a Nomad client agent.
type Nomad struct {
	agent
	// Config is written at each start, so change it and call Restart.
	Config   NomadConfig
	API      *nomad.Client // of this agent, with the management token
	NodeName string
	NodeID   string // known after the first start
	Port     int    // HTTP; 4646 for a host's first client
	DataDir  string // on the host
}

func (h *Host) newNomad() *Nomad {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.nomadClients++
	var suffix string
	if h.nomadClients > 1 {
		suffix = fmt.Sprintf("-%d", h.nomadClients)
	}
	return &Nomad{
		agent:    agent{host: h, name: "nomad" + suffix},
		NodeName: h.Name + suffix, DataDir: "/var/lib/nomad" + suffix, Port: 4646 + 100*(h.nomadClients-1),
	}
}

// AddNomadClient starts a further client on the host, named like "host2-2".
func (h *Host) AddNomadClient(t T, config NomadConfig) *Nomad {
	t.Helper()
	n := h.newNomad()
	n.Config = config
	n.Start(t)
	return n
}

// ConfigDir returns the directory that holds client.hcl, and extra.hcl if there is any.
func (n *Nomad) ConfigDir() string { return filepath.Join(n.host.Dir, n.name+".d") }

// PluginDir returns the agent's plugin_dir.
func (n *Nomad) PluginDir() string { return filepath.Join(n.host.Dir, n.name+"-plugins") }

// Start starts the agent with Config, and waits until its node is ready.
func (n *Nomad) Start(t T) {
	t.Helper()
	must(t, n.start())
}

// Restart stops the agent cleanly if it runs, and starts it with Config.
func (n *Nomad) Restart(t T) {
	t.Helper()
	must(t, n.stop(syscall.SIGTERM))
	n.Start(t)
}

// StartFails starts an agent that must exit, and returns what it printed.
func (n *Nomad) StartFails(t T) string {
	t.Helper()
	err := n.start()
	if err == nil {
		t.Fatalf("Nomad on %s started, and should have failed", n.NodeName)
	}
	if !errors.Is(err, errExited) {
		must(t, err)
	}
	return n.Log()[n.logStart:]
}

// WriteConfig writes Config and installs the plugin, without starting the agent.
func (n *Nomad) WriteConfig(t T) {
	t.Helper()
	must(t, n.writeConfig())
}

// Node returns the server's record of this node, with its attributes and drivers.
func (n *Nomad) Node(t T) *nomad.Node {
	t.Helper()
	node, _, err := n.host.cluster.Nomad.Nodes().Info(n.NodeID, nil)
	must(t, err)
	return node
}

func (n *Nomad) writeConfig() error {
	if err := n.installPlugin(); err != nil || n.Config.KeepFiles {
		return err
	}
	hcl, err := n.hcl()
	if err != nil {
		return err
	}
	return writeNomadConfig(n.ConfigDir(), "client.hcl", hcl, n.Config.ExtraHCL)
}

func writeNomadConfig(dir, name, hcl, extra string) error {
	err := errors.Join(os.RemoveAll(dir), writeFile(filepath.Join(dir, name), hcl, 0o600))
	if err != nil || extra == "" {
		return err
	}
	return writeFile(filepath.Join(dir, "extra.hcl"), extra, 0o600)
}

func (n *Nomad) installPlugin() error {
	source, target := n.Config.Plugin, filepath.Join(n.PluginDir(), "connectguard")
	if source == "" && n.Config.Guard != nil {
		if sandbox.BinaryError != "" {
			return errors.New(sandbox.BinaryError)
		}
		source = sandbox.Binary
	}
	if source == "" {
		return errors.Join(os.RemoveAll(target), os.MkdirAll(n.PluginDir(), 0o755))
	}
	return copyProgram(source, target)
}

func (n *Nomad) start() (err error) {
	if err := n.writeConfig(); err != nil {
		return err
	}
	if n.API == nil {
		if n.API, err = n.host.nomadClient(n.Port); err != nil {
			return err
		}
	}
	return n.launch(Command{Args: []string{"nomad", "agent", "-config", n.ConfigDir()}, Env: n.Config.Env}, n.ready)
}

func (n *Nomad) ready() error {
	self, err := n.API.Agent().Self()
	if err != nil {
		return err
	}
	n.NodeID = self.Stats["client"]["node_id"]
	if ttl := self.Stats["client"]["heartbeat_ttl"]; ttl == "0s" { // the server's record may be the last run's
		return errors.New("this run has not registered yet")
	}
	node, _, err := n.host.cluster.Nomad.Nodes().Info(n.NodeID, nil)
	if err != nil {
		return err
	}
	if node.Status != nomad.NodeStatusReady {
		return fmt.Errorf("the node is %s", node.Status)
	}
	return nil
}

func (h *Host) nomadClient(port int) (*nomad.Client, error) {
	config := &nomad.Config{
		Address:    fmt.Sprintf("http://127.0.0.1:%d", port),
		HttpClient: &http.Client{Transport: h.Transport()},
	}
	if secrets := h.cluster.Secrets; secrets != nil {
		config.SecretID = secrets.NomadToken
	}
	return nomad.NewClient(config)
}

// NomadServerPort is the server's HTTP port on Host1, which leaves 4646 to the client.
const NomadServerPort = 4656

// NomadServer is the server agent on Host1.
type NomadServer struct{ agent }

// Start starts the server again after Stop or Kill.
func (s *NomadServer) Start(t T) {
	t.Helper()
	must(t, s.start())
}

func (s *NomadServer) start() error {
	c, dir := s.host.cluster, filepath.Join(s.host.Dir, s.name+".d")
	hcl := lines(
		s.commonHCL("server", "/var/lib/nomad-server", NomadServerPort),
		// The long grace keeps a stopped or starved client's allocations from being replaced.
		block("server", "enabled = true", "bootstrap_expect = 1", "num_schedulers = 1",
			setting("min_heartbeat_ttl", "2s"), setting("heartbeat_grace", "10m")),
		consulHCL(c.Secrets, ConsulAddress))
	if err := writeNomadConfig(dir, "agent.hcl", hcl, c.options.NomadServerHCL); err != nil {
		return err
	}
	return s.launch(Command{Args: []string{"nomad", "agent", "-config", dir}}, func() error {
		leader, err := c.Nomad.Status().Leader()
		if err == nil && leader == "" {
			return errors.New("there is no leader")
		}
		return err
	})
}

func (c *Cluster) startNomadServer() (err error) {
	if c.Nomad, err = c.Host1.nomadClient(NomadServerPort); err != nil {
		return err
	}
	c.NomadServer = &NomadServer{agent{host: c.Host1, name: "nomad-server"}}
	if err := c.NomadServer.start(); err != nil || c.Secrets == nil {
		return err
	}
	return c.NomadServer.await(func() error {
		_, _, err := c.Nomad.ACLTokens().BootstrapOpts(c.Secrets.NomadToken, nil)
		return err
	})
}
