package setup

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"connectguard/internal/config"
	"connectguard/internal/nomadconfig"
)

func (o Options) check() error {
	if (o.ListenCertFile == "") != (o.ListenKeyFile == "") {
		return errors.New("give -listen-cert-file and -listen-key-file together")
	}
	for _, path := range []string{o.TokenFile, o.ListenCertFile, o.ListenKeyFile} {
		if path != "" && !filepath.IsAbs(path) {
			return fmt.Errorf("%q goes into the agent's config, so give it as an absolute path", path)
		}
	}
	_, port, _ := net.SplitHostPort(o.GRPCAddress)
	if _, err := strconv.ParseUint(port, 10, 16); err != nil && o.GRPCAddress != "" && !strings.HasPrefix(o.GRPCAddress, "unix://") {
		return fmt.Errorf("-grpc-address %q must be host:port, such as 127.0.0.1:8502", o.GRPCAddress)
	}
	return nil
}

// consulBlock carries Nomad's way to Consul over into our block. It never
// copies a token: Nomad's may write, and a diff ends up in logs.
func (p *planner) consulBlock(stateDir string) member {
	nomad := p.Consul
	upstream, err := nomad.Endpoint()
	if err != nil {
		p.err = fmt.Errorf("%s: %w; run setup on the node itself", nomad.Address.Node, err)
		return member{}
	}
	if nomad.Address.IsTemplate() {
		p.note("consul.address is a template, and connectguard's takes none. It gives %q on this host, so the diff fits this node only.", upstream)
	}
	p.noteEnv(nomad.Address, nomad.SSL)

	c := config.Consul{Address: upstream, Listen: nomadconfig.DefaultConsulGate}
	if upstream.Network() == "unix" {
		c.Listen = config.Endpoint("unix://" + filepath.Join(stateDir, "consul.sock"))
	}
	c.Listen = cmp.Or(config.Endpoint(p.options.ConsulListen), c.Listen)
	if upstream.Socket() == c.Listen.Socket() && !p.wrote("consul", "address") {
		p.err = fmt.Errorf("consul.address is %q already, which is where the gate would listen; set it to Consul's own address, or choose another with -consul-listen", upstream)
	}
	if upstream.TLS() {
		p.noteEnv(nomad.CAFile)
		c.CAFile, c.CertFile, c.KeyFile = nomad.CAFile.Value, nomad.CertFile.Value, nomad.KeyFile.Value
		if err := p.secureGate(&c); err != nil {
			p.note("The Consul gate stays off: %v. Without it a bad address can be refused, but not rewritten.", err)
			c.Listen, c.ListenCertFile, c.ListenKeyFile = "", "", ""
		}
	}
	return block("consul", setting("listen", string(c.Listen)), setting("address", string(c.Address)), setting("token_file", p.options.TokenFile),
		setting("ca_file", c.CAFile), setting("cert_file", c.CertFile), setting("key_file", c.KeyFile),
		setting("listen_cert_file", c.ListenCertFile), setting("listen_key_file", c.ListenKeyFile))
}

// secureGate gives the gate a certificate that Nomad will trust. Nomad's own
// client certificate often is one: Consul's tooling issues them for loopback too.
func (p *planner) secureGate(c *config.Consul) error {
	switch {
	case !p.Consul.VerifySSL.True():
		return errors.New("connectguard always verifies Consul's certificate, and verify_ssl is off; set it, with a ca_file, and run setup again")
	case c.CertFile != "" && c.CAFile == "":
		return errors.New("it must verify its callers as Consul does, which takes a ca_file in Nomad's consul block")
	}
	const advice = "run setup again with -listen-cert-file and -listen-key-file"
	c.ListenCertFile, c.ListenKeyFile = cmp.Or(p.options.ListenCertFile, c.CertFile), cmp.Or(p.options.ListenKeyFile, c.KeyFile)
	host, port, _ := net.SplitHostPort(c.Listen.Addr())
	c.Listen = config.Endpoint("https://" + c.Listen.Addr())
	roots, caErr := c.ReadCA()
	cert, certErr := c.ReadListenCert()
	if err := cmp.Or(caErr, certErr); err != nil {
		if p.options.ListenCertFile != "" { // this may not be the node; validate checks them there
			return nil
		}
		return fmt.Errorf("it needs a server certificate, and Nomad's could not be tried (%w); %s", err, advice)
	}

	err := nomadconfig.VerifyCert(cert, roots, host, x509.ExtKeyUsageServerAuth)
	if err != nil && host == "127.0.0.1" && nomadconfig.VerifyCert(cert, roots, "localhost", x509.ExtKeyUsageServerAuth) == nil {
		c.Listen, err = config.Endpoint("https://"+net.JoinHostPort("localhost", port)), nil
	}
	if err != nil {
		return fmt.Errorf("it needs a server certificate for %s that Nomad trusts (%w); %s", host, err, advice)
	}
	return nil
}

func (p *planner) wireConsul(gate config.Gate) {
	address := nomadconfig.NomadSpelling(gate.Listen)
	current, _ := p.Consul.Endpoint()
	if current.Socket() == gate.Listen.Socket() {
		address = ""
	} else if gate.Listen.TLS() && !p.Consul.SSL.True() {
		address = string(gate.Listen)
	}
	grpc := p.grpcAddress(gate)
	if written := p.Consul.GRPCAddress.Node; written != nil {
		p.put(p.parentOf(written), setting(written.Key, grpc))
		grpc = ""
	}

	settings := []member{setting("address", address), setting("grpc_address", grpc)}
	home := p.home()
	atHome := slices.IndexFunc(p.Consul.Blocks, func(b *nomadconfig.Node) bool { return b.File == home.File })
	switch {
	case p.Consul.Address.Node != nil:
		p.put(p.parentOf(p.Consul.Address.Node), settings...)
	case atHome >= 0:
		p.put(p.Consul.Blocks[atHome], settings...)
	default: // consul blocks merge, so one in a file that servers share can stay as it is
		p.put(home, block("consul", settings...).another())
	}
}

// grpcAddress is what to write, or nothing. Without one, Nomad takes the host of
// its consul.address, which becomes the gate's, and the port that Consul reports.
func (p *planner) grpcAddress(gate config.Gate) string {
	if p.options.GRPCAddress != "" || p.Consul.GRPCAddress.Value != "" {
		return p.options.GRPCAddress
	}
	gateHost, _, _ := net.SplitHostPort(gate.Listen.Addr())
	consulHost, _, _ := net.SplitHostPort(gate.Upstream.Addr())
	if gate.Upstream.TLS() && p.Consul.SSL.True() && config.Endpoint(net.JoinHostPort(gateHost, "1")).Socket() == config.Endpoint(net.JoinHostPort(consulHost, "1")).Socket() {
		return "" // no port is usual with TLS, and what Nomad derives stays right
	}
	usual := nomadconfig.UsualGRPCAddress(gate.Upstream)
	p.note("grpc_address = %q is Consul's usual gRPC port, and a wrong one cuts off every new sidecar. "+
		"Compare it with consul.grpc in `nomad node status -self -verbose`; -grpc-address sets another.", usual)
	return usual
}
