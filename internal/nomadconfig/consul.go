package nomadconfig

import (
	"fmt"
	"net"
	"strings"

	"github.com/hashicorp/go-sockaddr/template"

	"connectguard/internal/config"
)

// DefaultConsulGate is where `setup` puts the Consul gate.
const DefaultConsulGate config.Endpoint = "127.0.0.1:8510"

// Consul is how Nomad reaches its default Consul cluster.
type Consul struct {
	// Blocks are the consul blocks for that cluster, in merge order.
	Blocks []*Node
	// OtherClusters are the blocks that name another one.
	OtherClusters []*Node

	Address, GRPCAddress      Setting
	SSL, VerifySSL            Setting
	CAFile, CertFile, KeyFile Setting
	// HasToken says that Nomad uses a token, which is not kept.
	HasToken bool
}

func (a *Agent) readConsul() Consul {
	var c Consul
	for _, block := range a.All("consul") {
		if name := block.Last("name"); name == nil || name.Value == "" || name.Value == "default" {
			c.Blocks = append(c.Blocks, block)
		} else {
			c.OtherClusters = append(c.OtherClusters, block)
		}
	}
	c.Address = a.orEnv(lastSet(c.Blocks, "address"), "CONSUL_HTTP_ADDR", "127.0.0.1:8500")
	c.GRPCAddress = lastSet(c.Blocks, "grpc_address")
	c.SSL = a.orEnv(lastSet(c.Blocks, "ssl"), "CONSUL_HTTP_SSL", "false")
	c.VerifySSL = a.orEnv(lastSet(c.Blocks, "verify_ssl"), "CONSUL_HTTP_SSL_VERIFY", "true")
	c.CAFile = a.orEnv(lastSet(c.Blocks, "ca_file"), "CONSUL_CACERT", "")
	c.CertFile, c.KeyFile = lastSet(c.Blocks, "cert_file"), lastSet(c.Blocks, "key_file")
	c.HasToken = a.orEnv(lastSet(c.Blocks, "token"), "CONSUL_HTTP_TOKEN", a.getenv("CONSUL_HTTP_TOKEN_FILE")).Value != ""
	return c
}

// Endpoint is the address that Nomad dials, with https:// if it uses TLS. A
// go-sockaddr template is run against this host's interfaces.
func (c Consul) Endpoint() (config.Endpoint, error) {
	endpoint, err := c.Address.Endpoint()
	if endpoint.Network() == "unix" || err != nil {
		return endpoint, err
	}
	// Like any URL's, the port defaults to the scheme's.
	tls, port := endpoint.TLS() || c.SSL.True(), "80"
	if tls {
		port = "443"
	}
	if _, _, err := net.SplitHostPort(endpoint.Addr()); err != nil && !strings.Contains(endpoint.Addr(), "/") {
		endpoint = config.Endpoint(strings.TrimSuffix(string(endpoint), "/") + ":" + port)
	}
	if tls {
		endpoint = config.Endpoint("https://" + endpoint.Addr())
	}
	return endpoint, nil
}

// IsTemplate reports whether the value depends on the host's interfaces.
func (s Setting) IsTemplate() bool { return strings.Contains(s.Value, "{{") }

// Endpoint reads the value as an address that may be a go-sockaddr template.
func (s Setting) Endpoint() (config.Endpoint, error) {
	if !s.IsTemplate() {
		return config.Endpoint(s.Value), nil
	}
	address, err := template.Parse(s.Value)
	address = strings.TrimSpace(address)
	if err != nil || address == "" || strings.HasPrefix(address, ":") || strings.Contains(address, " ") {
		return "", fmt.Errorf("the template %q does not give one address on this host", s.Value)
	}
	return config.Endpoint(address), nil
}
