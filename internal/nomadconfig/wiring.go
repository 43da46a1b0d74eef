package nomadconfig

import (
	"cmp"
	"fmt"
	"net"
	"path/filepath"
	"strings"

	"connectguard/hook/rules"
	"connectguard/internal/config"
)

// use is how Nomad reaches what one gate stands before.
type use struct {
	config.Gate
	setting Setting
	// dialed is empty when the setting cannot be resolved, or its driver does not load.
	dialed config.Endpoint
}

func (a *Agent) uses(guard config.Config) []use {
	var uses []use
	for _, gate := range guard.AllGates() {
		u := use{Gate: gate}
		if gate.Name == config.ConsulGate {
			u.setting = a.Consul.Address
			u.dialed, _ = a.Consul.Endpoint()
		} else if engine := a.Engine(gate.Name); engine.Enabled {
			u.setting, u.dialed = engine.Endpoint, config.Endpoint(engine.Endpoint.Value)
		}
		uses = append(uses, u)
	}
	return uses
}

// Engine returns the driver settings that belong to the Docker or the Podman gate.
func (a *Agent) Engine(gate config.GateName) Engine {
	if gate == config.PodmanGate {
		return a.Podman
	}
	return a.Docker
}

func (u use) reaches(endpoint config.Endpoint) bool {
	return u.dialed != "" && endpoint != "" && u.dialed.Socket() == endpoint.Socket()
}

// describe gives the setting's value, and its source if that is no line of a file.
func (u use) describe() string {
	described := fmt.Sprintf("%s is %q", u.NomadSetting, u.setting.Value)
	switch {
	case u.setting.Env != "":
		return described + " (from " + u.setting.Env + ")"
	case u.setting.Node == nil:
		return described + " (the default)"
	}
	return described
}

func (c *checker) checkWiring() {
	c.checkGatesOff(*c.Guard, "that gate has no listen setting")
	c.checkPortsFree()
	for _, u := range c.uses(*c.Guard) {
		listenNode := c.guardNode(string(u.Name), "listen")
		switch {
		case u.Name == config.ConsulGate && u.dialed == "":
			_, err := c.Consul.Endpoint()
			c.skip(rules.GateBypassed.ID, u.setting.Node, err.Error())
		case u.Listen == "":
			c.checkSameUpstream(u)
		case u.dialed == "":
			c.add(fault(rules.Warning, listenNode, fmt.Sprintf("the %s gate is on, but Nomad does not load that driver", u.Name), "remove the listen setting, or enable the driver"))
		case !u.reaches(u.Listen):
			c.add(placed(rules.Bypassed(string(u.Name), NomadSpelling(u.Listen), u.NomadSetting, u.describe()), cmp.Or(u.setting.Node, listenNode)))
		case u.Name == config.ConsulGate:
			c.checkConsulTLS(u)
			c.checkGRPCAddress(u)
		case c.Engine(u.Name).TLS.Value != "":
			c.add(fault(rules.Error, c.Engine(u.Name).TLS.Node, fmt.Sprintf("the driver would speak TLS to the %s gate, which has none, so no container could start", u.Name),
				"remove the tls block, and give the gate the engine's Unix socket as its endpoint"))
		}
	}
	if c.Consul.HasToken && c.Guard.Consul.Token == "" && c.Guard.Consul.TokenFile == "" {
		c.add(placed(rules.Finding{
			Rule: rules.CouldNotCheck.ID, Severity: rules.Warning, Subject: "connectguard's Consul token",
			Message: "Nomad has a Consul token and connectguard has none, so ACLs may hide what it needs to check a task",
			Fix:     "set consul.token_file to a token with agent:read on this node and service:read",
		}, c.guardNode("consul")))
	}
	for _, block := range c.Consul.OtherClusters {
		c.skip(rules.GateBypassed.ID, block, fmt.Sprintf("only the default Consul cluster is guarded, not %q", block.Last("name").Value))
	}
}

// NomadSpelling drops https://, which Nomad says with `ssl = true`: parts of it take no scheme.
func NomadSpelling(listen config.Endpoint) string {
	if listen.Network() == "tcp" {
		return listen.Addr()
	}
	return string(listen)
}

// checkGatesOff finds addresses that lead to where a gate would be, while none is.
func (c *checker) checkGatesOff(guard config.Config, why string) {
	for _, u := range c.uses(guard) {
		if u.Listen != "" || u.dialed == "" {
			continue
		}
		severity := rules.Error
		switch {
		case u.dialed.Network() == "unix" && (inDir(u.dialed, guard.StateDir) || inDir(u.dialed, config.DefaultStateDir)):
		case !u.reaches(DefaultConsulGate) || u.reaches(u.Upstream):
			continue
		case u.Upstream == "": // nothing here says that Consul itself is not on that port
			severity = rules.Warning
		}
		c.add(fault(severity, u.setting.Node, fmt.Sprintf("%s, the place of the %s gate, but %s, so nothing would answer", u.describe(), u.Name, why),
			fmt.Sprintf("point it at %s itself, or turn the gate on in a client's config", u.Name)))
	}
}

func inDir(socket config.Endpoint, dir string) bool {
	return socket.Socket() == config.Endpoint("unix://"+filepath.Join(dir, filepath.Base(socket.Addr()))).Socket()
}

// checkSameUpstream covers a node with no Consul gate, where the other doors still read Consul.
func (c *checker) checkSameUpstream(u use) {
	if u.Name != config.ConsulGate || u.reaches(DefaultConsulGate) || (u.reaches(u.Upstream) && u.dialed.TLS() == u.Upstream.TLS()) {
		return
	}
	c.add(fault(rules.Warning, c.guardNode("consul", "address"), fmt.Sprintf("connectguard reads Consul at %q, but Nomad registers services at %q", u.Upstream, u.dialed),
		"unless both are the same agent, set consul.address in connectguard's block to Nomad's"))
}

func (c *checker) checkServerOnly() {
	const why = "a server-only agent loads no plugins"
	guard := config.Config{StateDir: config.DefaultStateDir}
	if c.Guard != nil {
		guard = *c.Guard
	}
	u := c.uses(guard)[0]
	switch {
	case u.reaches(u.Listen):
		c.add(fault(rules.Error, u.setting.Node, fmt.Sprintf("%s, the Consul gate, but %s, so nothing would answer", u.describe(), why),
			fmt.Sprintf("set it to %q on servers", NomadSpelling(u.Upstream))))
	case c.GuardBlock != nil:
		c.add(fault(rules.Warning, c.GuardBlock.Node, "this block has no effect: "+why, "keep it in the clients' config only"))
	}
	if u.Listen == "" {
		server := checker{Agent: &Agent{Consul: c.Consul}} // its drivers do not matter
		server.checkGatesOff(guard, why)
		c.add(server.report.Findings...)
	}
}

// checkPortsFree keeps our listeners off the ports that the agent needs.
func (c *checker) checkPortsFree() {
	ports := map[string]string{cmp.Or(lastSet(c.All("ports"), "http").Value, "4646"): "http"}
	if c.Server.True() {
		ports[cmp.Or(lastSet(c.All("ports"), "rpc").Value, "4647")] = "rpc"
		ports[cmp.Or(lastSet(c.All("ports"), "serf").Value, "4648")] = "serf"
	}
	for _, listener := range [][2]string{{"consul.listen", c.Guard.Consul.Listen.Addr()}, {"metrics_listen", c.Guard.MetricsListen}} {
		key := listener[0]
		host, port, err := net.SplitHostPort(listener[1])
		if err != nil || ports[port] == "" {
			continue
		}
		bound := cmp.Or(lastSet(c.All("addresses"), ports[port]).Value, lastSet(c.All(), "bind_addr").Value, "0.0.0.0")
		if bound == "0.0.0.0" || bound == host || host == "" || host == "0.0.0.0" {
			problem := fmt.Sprintf("%s takes port %s, which is Nomad's own %s port", key, port, ports[port])
			finding := stopsAgent(c.guardNode(strings.Split(key, ".")...), problem, "choose another port")
			if key == "metrics_listen" { // it opens late, so either may lose
				finding.Message = problem + ", so the agent would not start or there would be no metrics"
			}
			c.add(finding)
		}
	}
}

func (c *checker) checkConsulTLS(u use) {
	at := cmp.Or(c.Consul.SSL.Node, u.setting.Node)
	switch {
	case u.Listen.TLS() && !u.dialed.TLS():
		c.add(fault(rules.Error, at, "the Consul gate speaks TLS and Nomad would not, so it could not reach Consul", "set ssl = true in Nomad's consul block"))
	case !u.Listen.TLS() && u.dialed.TLS():
		c.add(fault(rules.Error, at, "Nomad would speak TLS to the Consul gate, which has none, so it could not reach Consul",
			"give connectguard's consul block an https:// address, with listen_cert_file and listen_key_file"))
	case u.Listen.TLS() && c.Guard.Consul.CertFile != "" && c.Consul.CertFile.Value == "":
		c.add(fault(rules.Error, at, "the Consul gate has a cert_file and so demands a client certificate, but Nomad has none to show",
			"set cert_file and key_file in Nomad's consul block"))
	}
}

// checkGRPCAddress: without grpc_address, Nomad sends Envoy's traffic to the
// host of its consul.address, which is now the gate's.
func (c *checker) checkGRPCAddress(u use) {
	gateHost, _, _ := net.SplitHostPort(u.Listen.Addr())
	consulHost, _, _ := net.SplitHostPort(u.Upstream.Addr())
	finding := rules.Finding{
		Rule: rules.XDSUnreachable.ID, Severity: rules.Error, Subject: "Nomad's consul.grpc_address", Value: "grpc_address",
		Fix: fmt.Sprintf("set grpc_address in Nomad's consul block to Consul's gRPC port, such as %q", UsualGRPCAddress(u.Upstream)),
	}
	written, _ := c.Consul.GRPCAddress.Endpoint()
	switch {
	case written != "" && written.Socket() == u.Listen.Socket():
		finding.Message = "consul.grpc_address names the gate, which carries no gRPC, so Envoy would get no configuration"
	case c.Consul.GRPCAddress.Value != "":
		return
	case strings.Contains(u.setting.Value, "://"):
		finding.Message = fmt.Sprintf("consul.grpc_address is not set, and Nomad cannot derive it from %q, so no sidecar would get its configuration", u.setting.Value)
	case !u.Upstream.Local():
		finding.Message = fmt.Sprintf("consul.grpc_address is not set, so Nomad would look for Consul's gRPC port on the gate's host, %s, and not on %s", gateHost, consulHost)
	default:
		finding.Severity = rules.Warning
		finding.Message = "consul.grpc_address is not set, so Nomad derives it from the gate's address, which works only while Consul's gRPC port is on " + gateHost
	}
	c.add(placed(finding, cmp.Or(c.Consul.GRPCAddress.Node, u.setting.Node)))
}

// UsualGRPCAddress is where a Consul agent with this HTTP address has its gRPC port by convention.
func UsualGRPCAddress(consul config.Endpoint) string {
	host, _, err := net.SplitHostPort(consul.Addr())
	if err != nil || consul.Network() == "unix" {
		host = "127.0.0.1"
	}
	if consul.TLS() {
		return net.JoinHostPort(host, "8503")
	}
	return net.JoinHostPort(host, "8502")
}
