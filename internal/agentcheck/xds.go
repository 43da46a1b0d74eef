package agentcheck

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/go-sockaddr/template"
	"github.com/hashicorp/go-version"

	"connectguard/hook/rules"
	"connectguard/internal/config"
)

// ErrNomadUnknown is why xds-unreachable has no verdict on an agent whose only
// gRPC port has TLS, when Options.Nomad is not given.
var ErrNomadUnknown = errors.New("the Consul agent's gRPC port has TLS, and whether Nomad sets consul.grpc_ca_file is unknown")

// From this release on, TLS has a gRPC port of its own and Envoy a CA of its own.
var splitPorts = version.Must(version.NewVersion("1.14.0"))

type listener struct {
	address string
	tls     bool // only a first guess before Consul 1.14
}

func (c *Checker) checkXDS(ctx context.Context, agent agentState) verdict {
	if agent.selfErr != nil {
		return verdict{err: agent.selfErr}
	}
	listeners := agent.self.listeners()
	facts := rules.GRPCFacts{Agent: agent.name()}
	for _, l := range listeners {
		facts.Listeners = append(facts.Listeners, l.address)
	}
	switch {
	case len(listeners) == 0 && agent.self.DebugConfig.GRPCPort != nil:
		return judged(rules.GRPCOff("every sidecar on node "+strconv.Quote(agent.name())), true)
	case c.options.Nomad != nil:
		return c.checkAsEnvoy(ctx, agent.self, *c.options.Nomad, facts)
	}

	// Nomad may use any listener, so one that works is enough.
	onNode := c.isLocal(agent.self.Member.Addr)
	outcome := verdict{err: errors.New("the Consul agent's gRPC port cannot be tried from this host; run `connectguard doctor -config` on the node")}
	for _, l := range listeners {
		address, ok := reachAt(l.address, agent.self.Member.Addr, onNode)
		if !ok {
			continue
		}
		facts.Address = address
		facts.State, facts.Cause = c.probe(ctx, address, l.tls, nil)
		switch finding, found := rules.CheckGRPC(facts); {
		case ctx.Err() != nil:
			return verdict{err: fmt.Errorf("the gRPC address %s was not tried in time", address)}
		case facts.State == rules.GRPCPlaintext:
			return verdict{}
		case !found:
			outcome = verdict{err: ErrNomadUnknown}
		case errors.Is(outcome.err, ErrNomadUnknown):
		case onNode || facts.State > rules.GRPCForeign: // from afar, a firewall is no fault
			outcome = judged(finding, true)
		}
	}
	return outcome
}

// checkAsEnvoy connects where and how this host's Envoys do.
func (c *Checker) checkAsEnvoy(ctx context.Context, agent self, nomad NomadConsul, facts rules.GRPCFacts) verdict {
	secure := nomad.SSL || strings.HasPrefix(nomad.Address, "https://")
	envoyTLS, caFile, port := nomad.GRPCCAFile != "", nomad.GRPCCAFile, agent.DebugConfig.GRPCPort
	release, err := version.NewVersion(agent.Config.Version)
	switch split := err != nil || !release.Core().LessThan(splitPorts); {
	case !split:
		envoyTLS, caFile = envoyTLS || secure, cmp.Or(caFile, nomad.CAFile)
	case secure:
		port = agent.DebugConfig.GRPCTLSPort
	}

	address := nomad.GRPCAddress
	if address == "" {
		address = cmp.Or(nomad.Address, "127.0.0.1:8500")
	}
	if address, err = template.Parse(address); err != nil {
		return verdict{err: fmt.Errorf("the address in Nomad's consul block cannot be rendered: %w", err)}
	}
	if nomad.GRPCAddress == "" {
		host, _, err := net.SplitHostPort(config.Endpoint(address).Addr())
		if err != nil || (port != nil && *port <= 0) {
			facts.Address, facts.Cause = "derived from "+address, "Nomad has no grpc_address, and consul.address leads to no gRPC port"
			return judged(rules.CheckGRPC(facts))
		}
		address = net.JoinHostPort(host, "8502")
		if port != nil {
			address = net.JoinHostPort(host, strconv.Itoa(*port))
		}
	}

	var roots *x509.CertPool
	var caErr error
	if envoyTLS {
		roots, caErr = config.Consul{CAFile: caFile}.ReadCA()
	}
	facts.Address, facts.EnvoyTLS = address, &envoyTLS
	facts.State, facts.Cause = c.probe(ctx, address, envoyTLS, roots)
	finding, found := rules.CheckGRPC(facts)
	switch {
	case ctx.Err() != nil:
		return verdict{err: fmt.Errorf("the gRPC address %s was not tried in time", address)}
	case !found && caErr != nil:
		return verdict{err: fmt.Errorf("the agent's gRPC certificate cannot be verified: %s is not a readable file of PEM certificates", caFile)}
	}
	return judged(finding, found)
}

// listeners returns the agent's gRPC addresses, plaintext first.
func (s self) listeners() []listener {
	var all []listener
	add := func(addresses []string, port *int, tls bool) {
		for _, address := range addresses {
			all = append(all, listener{strings.TrimPrefix(address, "tcp://"), tls})
		}
		if len(addresses) == 0 && port != nil && *port > 0 {
			all = append(all, listener{net.JoinHostPort("127.0.0.1", strconv.Itoa(*port)), tls})
		}
	}
	add(s.DebugConfig.GRPCAddrs, s.DebugConfig.GRPCPort, false)
	add(s.DebugConfig.GRPCTLSAddrs, s.DebugConfig.GRPCTLSPort, true)
	if len(all) == 0 && s.XDS != nil {
		add(nil, &s.XDS.Port, false)
	}
	return slices.Compact(all)
}

// reachAt returns the address at which this host reaches one of the agent's listeners.
func reachAt(listen, agentAddress string, onNode bool) (string, bool) {
	host, port, err := net.SplitHostPort(listen)
	ip := net.ParseIP(host)
	switch {
	case err != nil, strings.HasPrefix(listen, "unix://"), ip.IsLoopback():
		return listen, onNode
	case ip.IsUnspecified() && onNode:
		return net.JoinHostPort("127.0.0.1", port), true
	case ip.IsUnspecified():
		return net.JoinHostPort(agentAddress, port), true
	}
	return listen, true
}
