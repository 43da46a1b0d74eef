// Package agentcheck judges one Consul agent by the rules shared-consul-agent,
// consul-rpc and xds-unreachable. The node watch and doctor both use it.
//
// It is made to run every few seconds on every node. A healthy agent costs the
// servers one status call per check, and one stale read of its own node when its
// services change or a minute has passed. A check holds at most two HTTP
// connections and one gRPC connection to the agent, ends within Timeout, and
// needs agent:read, node:read and service:read.
package agentcheck

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
)

const (
	// Timeout bounds one Check.
	Timeout = 8 * time.Second
	// DefaultSyncGrace is longer than the agent's 15 s pause after a failed sync.
	DefaultSyncGrace = 20 * time.Second

	callTimeout  = 3 * time.Second
	probeTimeout = 1500 * time.Millisecond
)

// NomadConsul is the part of Nomad's consul block that decides how Envoy reaches
// the agent. Its client certificate is not part of that: Nomad hands it to
// `consul connect envoy`, which does not put it in Envoy's bootstrap.
type NomadConsul struct {
	// Address and GRPCAddress are as written, and empty when unset.
	Address, GRPCAddress string
	SSL                  bool
	// CAFile and GRPCCAFile include what Nomad takes from CONSUL_CACERT and
	// CONSUL_GRPC_CACERT.
	CAFile, GRPCCAFile string
}

// Options are all optional.
type Options struct {
	// Nomad is the consul block of the Nomad client on this host. Without it, a
	// mismatch between that block and the agent goes unseen.
	Nomad *NomadConsul
	// SyncGrace is how long a service may be on the agent and not in the catalog.
	SyncGrace time.Duration
}

// Result is the outcome of one Check. A rule that is in neither list passed.
type Result struct {
	// Node is the agent's node name, if it could be had.
	Node string
	// Findings has at most one finding per rule. Its Value is the same for as long
	// as the fault is.
	Findings []rules.Finding
	// Unchecked says, per rule, why there is no verdict.
	Unchecked map[rules.ID]error
	// Settling is set while a service is out of the catalog but within SyncGrace.
	// That is normal after a registration, and a later Check decides.
	Settling bool
}

// Rules returns the rules that a Checker applies.
func Rules() []rules.ID {
	return []rules.ID{rules.XDSUnreachable.ID, rules.SharedConsulAgent.ID, rules.ConsulRPC.ID}
}

// Checker checks one agent. It remembers what had not synced at the last Check.
type Checker struct {
	client  *api.Client
	options Options

	now     func() time.Time
	dial    func(ctx context.Context, network, address string) (net.Conn, error)
	isLocal func(host string) bool

	mu   sync.Mutex // one Check at a time
	sync syncState
}

// New returns a Checker for the agent that client calls.
func New(client *api.Client, options Options) *Checker {
	if options.SyncGrace == 0 {
		options.SyncGrace = DefaultSyncGrace
	}
	return &Checker{client: client, options: options, now: time.Now, dial: new(net.Dialer).DialContext, isLocal: isLocal}
}

// verdict is one rule's outcome: a finding, why there is none, or neither.
type verdict struct {
	finding rules.Finding
	found   bool
	err     error
}

func judged(finding rules.Finding, found bool) verdict {
	return verdict{finding: finding, found: found}
}

// Check applies the three rules once.
func (c *Checker) Check(ctx context.Context) Result {
	c.mu.Lock()
	defer c.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()

	// A broken RPC path can make the agent deny a valid token, and the leader call
	// needs none, so it does not wait for the others.
	var (
		group            sync.WaitGroup
		leader           leaderAnswer
		xds, shared, rpc verdict
	)
	group.Go(func() { leader = c.askLeader(ctx) })
	agent := c.readAgent(ctx)
	group.Wait()

	c.sync.settling = false
	group.Go(func() { xds = c.checkXDS(ctx, agent) })
	group.Go(func() { shared = c.checkShared(ctx, agent) })
	rpc = c.checkRPC(ctx, agent, leader)
	group.Wait()

	result := Result{Node: agent.self.Config.NodeName, Unchecked: map[rules.ID]error{}, Settling: c.sync.settling}
	for i, outcome := range []verdict{xds, shared, rpc} {
		switch {
		case outcome.found:
			result.Findings = append(result.Findings, outcome.finding)
		case outcome.err != nil:
			result.Unchecked[Rules()[i]] = outcome.err
		}
	}
	return result
}

// isLocal reports whether an IP address is one of this host's.
func isLocal(host string) bool {
	ip, err := netip.ParseAddr(host)
	if err != nil {
		return host == "localhost"
	}
	if ip = ip.Unmap(); ip.IsLoopback() {
		return true
	}
	addresses, _ := net.InterfaceAddrs()
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil && prefix.Addr().Unmap() == ip {
			return true
		}
	}
	return false
}
