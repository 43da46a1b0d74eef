package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	consul "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-version"
	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

// Where a host's Consul agent is reached. It listens on the host's IP too.
const (
	ConsulAddress     = "127.0.0.1:8500"
	ConsulGRPCAddress = "127.0.0.1:8502"
)

const (
	hiddenConsulPort = 8499
	// standInPort serves the agent's API without TLS to the Envoy stand-in,
	// apart from the traffic that tests record and disturb.
	standInPort = 8498
	// shimVersion is new enough for Nomad, and from before gRPC got a second port.
	shimVersion = "1.13.9"
)

// DefaultEnvoyVersions is the list that the shim starts with.
var DefaultEnvoyVersions = []string{"1.35.3", "1.34.7", "1.33.9", "1.32.12"}

// Consul is a host's Consul agent.
type Consul struct {
	agent
	// API talks to the agent itself, past Proxy, with the management token.
	API *consul.Client
	// Proxy is at ConsulAddress if Consul needs the shim, or with Options.ProxyConsul.
	Proxy *Proxy
	// DirectAddress is the agent's own port, behind Proxy if there is one.
	DirectAddress string
	// ExtraHCL is a further config file, written at each start.
	ExtraHCL string

	port   int
	envoys atomic.Pointer[[]string]
	front  *http.Server
}

var consulVersion = sync.OnceValues(func() (*version.Version, error) {
	out, err := output(exec.Command(sandbox.Consul, "version"))
	if err != nil {
		return nil, err
	}
	line, _, _ := strings.Cut(out, "\n")
	return version.NewVersion(strings.TrimPrefix(line, "Consul "))
})

func consulOlderThan(release string) bool {
	have, err := consulVersion()
	return err == nil && have.Core().LessThan(version.Must(version.NewVersion(release)))
}

func (c *Cluster) consulScheme() string {
	if c.Secrets != nil {
		return "https"
	}
	return "http"
}

func (c *Consul) prepare() error {
	if _, err := consulVersion(); err != nil {
		return fmt.Errorf("reading Consul's version: %w", err)
	}
	cluster, needsShim := c.host.cluster, consulOlderThan("1.9")
	proxied := needsShim || cluster.options.ProxyConsul
	c.port = 8500
	if proxied {
		c.port = hiddenConsulPort
	}
	c.DirectAddress = fmt.Sprintf("127.0.0.1:%d", c.port)
	direct := &url.URL{Scheme: cluster.consulScheme(), Host: c.DirectAddress}
	if proxied {
		c.Proxy = newProxy(direct, c.host.Transport())
		c.Proxy.edits = map[string]func([]byte) ([]byte, error){"/v1/agent/self": c.editSelf}
	}
	if needsShim {
		c.envoys.Store(&DefaultEnvoyVersions)
	}
	if _, err := c.host.serve("tcp", fmt.Sprintf(":%d", standInPort), newProxy(direct, c.host.Transport()), nil); err != nil {
		return err
	}
	var err error
	c.API, err = c.client(c.DirectAddress)
	return err
}

// Client returns an API client that dials address from this host, with the management token.
func (c *Consul) Client(t T, address string) *consul.Client {
	t.Helper()
	client, err := c.client(address)
	must(t, err)
	return client
}

func (c *Consul) client(address string) (*consul.Client, error) {
	config := &consul.Config{
		Address: address, Scheme: c.host.cluster.consulScheme(),
		HttpClient: &http.Client{Transport: c.host.Transport()},
	}
	if secrets := c.host.cluster.Secrets; secrets != nil {
		config.Token = secrets.ConsulToken
	}
	return consul.NewClient(config)
}

// SetEnvoyVersions changes the list that the agent reports, as an upgrade of
// Consul would. With no versions, the whole xDS block is left out.
func (c *Consul) SetEnvoyVersions(t T, versions ...string) {
	t.Helper()
	if c.Proxy == nil {
		t.Fatalf("changing the Envoy list needs Options.ProxyConsul")
	}
	c.envoys.Store(&versions)
}

// editSelf is the shim: it gives /v1/agent/self the fields of a newer Consul.
func (c *Consul) editSelf(body []byte) (_ []byte, err error) {
	if consulOlderThan("1.9") {
		if body, err = sjson.SetBytes(body, "Config.Version", shimVersion); err != nil {
			return nil, err
		}
	}
	envoys, port := c.envoys.Load(), gjson.GetBytes(body, "DebugConfig.GRPCPort").Int()
	switch {
	case envoys == nil:
		return body, nil
	case len(*envoys) == 0:
		return sjson.DeleteBytes(body, "xDS")
	case gjson.GetBytes(body, "xDS").IsObject():
		return sjson.SetBytes(body, "xDS.SupportedProxies.envoy", *envoys)
	case port <= 0: // Consul has no xDS block when gRPC is off
		return body, nil
	default:
		return sjson.SetBytes(body, "xDS", map[string]any{"SupportedProxies": map[string]any{"envoy": *envoys}, "Port": port})
	}
}

// ConfigDir returns the directory of the agent's config files.
func (c *Consul) ConfigDir() string { return filepath.Join(c.host.Dir, "consul.d") }

func (c *Consul) config() string {
	h := c.host
	hcl := fmt.Sprintf(`node_name = %q
data_dir = "/var/lib/consul"
bind_addr = %q
client_addr = "0.0.0.0"
disable_update_check = true
disable_coordinates = true
leave_on_terminate = false
connect { enabled = true }
performance { raft_multiplier = 1 }
`, h.Name, h.IP)
	if h == h.cluster.Host1 {
		hcl += "server = true\nbootstrap = true\n"
	} else {
		hcl += fmt.Sprintf("retry_join = [%q]\nretry_interval = \"200ms\"\n", IP1)
	}
	s := h.cluster.Secrets
	if s == nil {
		return hcl + fmt.Sprintf("ports {\n  http = %d\n  grpc = 8502\n}\n", c.port)
	}
	grpcKey, tokenKey := "grpc_tls", "initial_management"
	if consulOlderThan("1.14") {
		grpcKey = "grpc"
	}
	if consulOlderThan("1.11") {
		tokenKey = "master"
	}
	return hcl + fmt.Sprintf(`ports {
  http = -1
  https = %d
  %s = 8502
}
ca_file = %q
cert_file = %q
key_file = %q
verify_incoming_https = true
verify_incoming_rpc = true
verify_outgoing = true
acl {
  enabled = true
  default_policy = "deny"
  tokens {
    %s = %[7]q
    agent = %[7]q
  }
}
`, c.port, grpcKey, s.CAFile, s.CertFile, s.KeyFile, tokenKey, s.ConsulToken)
}

// Start starts a stopped agent, and waits until its HTTP port answers. It does
// not wait for a leader, which a test may be withholding.
func (c *Consul) Start(t T) {
	t.Helper()
	must(t, c.start())
}

// Stop ends the agent cleanly. Its port then refuses connections, shim or not.
func (c *Consul) Stop(t T) {
	t.Helper()
	c.closeFront()
	must(t, c.stop(syscall.SIGTERM))
}

// Kill is Stop with SIGKILL.
func (c *Consul) Kill(t T) {
	t.Helper()
	c.closeFront()
	must(t, c.stop(syscall.SIGKILL))
}

func (c *Consul) closeFront() {
	if c.front != nil {
		_ = c.front.Close()
	}
}

func (c *Consul) start() error {
	err := errors.Join(
		writeFile(filepath.Join(c.ConfigDir(), "agent.hcl"), c.config(), 0o600),
		writeFile(filepath.Join(c.ConfigDir(), "extra.hcl"), c.ExtraHCL, 0o600))
	if err != nil {
		return err
	}
	err = c.launch(Command{Args: []string{"consul", "agent", "-config-dir", c.ConfigDir()}}, func() error {
		_, err := c.API.Status().Leader()
		if errors.As(err, new(*url.Error)) {
			return err
		}
		return nil
	})
	if err != nil || c.Proxy == nil {
		return err
	}
	var serverTLS *tls.Config
	if secrets := c.host.cluster.Secrets; secrets != nil {
		serverTLS = secrets.TLSConfig()
	}
	c.closeFront()
	c.front, err = c.host.serve("tcp", ":8500", c.Proxy, serverTLS)
	return err
}

// startConsul starts the client after the server has a leader, as an agent
// whose first sync fails waits many seconds before the next.
func (c *Cluster) startConsul() error {
	for _, h := range c.Hosts {
		if err := h.Consul.start(); err != nil {
			return err
		}
		if err := h.Consul.await(h.Consul.joined); err != nil {
			return err
		}
	}
	return nil
}

func (c *Consul) joined() error {
	node, _, err := c.API.Catalog().Node(c.host.Name, nil)
	if err != nil {
		return err
	}
	if node == nil {
		return errors.New("the node is not in the catalog")
	}
	return nil
}

// Lookup asks the agent's DNS port for a name's addresses, such as "api.connect.consul".
func (c *Consul) Lookup(name string) ([]string, error) {
	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return c.host.DialContext(ctx, network, "127.0.0.1:8600")
	}}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	return resolver.LookupHost(ctx, strings.TrimSuffix(name, ".")+".")
}
