package hook

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
	"connectguard/internal/consul"
	"connectguard/internal/host"
)

// patience is how long the doors wait for things.
type patience struct {
	// register bounds the Consul gate: Nomad waits 5 s for the whole call.
	register time.Duration
	// call bounds one read from Consul, and consul all tries at one fact.
	call, consul time.Duration
	firstRetry   time.Duration
	// probe includes the wait for a turn.
	probe time.Duration
	// replace bounds the search for an image: Nomad waits 5 min for a create.
	replace time.Duration
	// notice is how long a pull may take before the task is told of it.
	notice time.Duration
}

var defaultPatience = patience{
	register: 1500 * time.Millisecond,
	call:     2 * time.Second, consul: 5 * time.Second, firstRetry: 100 * time.Millisecond,
	probe: 40 * time.Second, replace: 3 * time.Minute, notice: 3 * time.Second,
}

const (
	consulTries   = 6
	addressMemory = 10 * time.Second
	lookupTimeout = 500 * time.Millisecond
	tokenFix      = "give connectguard's Consul token agent:read and node:read on this node, and service:read"
)

var errNoEntry = &factError{
	errors.New("the Consul agent does not show its entry, which ACLs may hide"),
	tokenFix + ", and check that consul.address is the agent that Nomad uses",
}

// ErrNoEnvoyList is why no version can be judged by an agent that has gRPC on.
var ErrNoEnvoyList error = &factError{consul.ErrNoEnvoyList, "upgrade Consul"}

// Agent reads what the local Consul agent says about itself. It is never cached:
// the first start after a Consul upgrade is the one that most needs the new list.
func (g *Guard) Agent(ctx context.Context) (consul.Agent, error) {
	agent, err := shared(ctx, g.log, &g.agentReads, "", func(ctx context.Context) (consul.Agent, error) {
		ctx, cancel := context.WithTimeout(ctx, g.patience.call)
		defer cancel()
		agent, err := consul.ReadAgent(ctx, g.consul)
		if err == nil {
			g.agentSeen.Store(&seenAddress{agent.Address, time.Now()})
		}
		return agent, err
	})
	return agent, g.consulError(err)
}

type seenAddress struct {
	address string
	at      time.Time
}

// agentAddress is the agent's address as last seen, to rewrite to. A stale one does
// no harm, as it is used only while it is this host's. Asking each time would cost a
// call for each service with an upstream at each of Nomad's syncs.
func (g *Guard) agentAddress(ctx context.Context) (string, error) {
	if seen := g.agentSeen.Load(); seen != nil && time.Since(seen.at) < addressMemory {
		return seen.address, nil
	}
	agent, err := g.Agent(ctx)
	return agent.Address, err
}

// entries reads the task's own Consul entries, of which there is at least one.
func (g *Guard) entries(ctx context.Context, task Task) ([]*api.AgentService, error) {
	ctx, cancel := context.WithTimeout(ctx, g.patience.call)
	defer cancel()
	services, err := consul.NomadServices(ctx, g.consul, task.AllocID, task.bootstrap.namespace)
	if err != nil {
		return nil, g.consulError(err)
	}
	entries := task.entries(services[task.AllocID])
	if len(entries) == 0 {
		return nil, errNoEntry
	}
	return entries, nil
}

func (g *Guard) consulError(err error) error {
	if _, known := errors.AsType[*factError](err); known || err == nil {
		return err
	}
	if consul.Denied(err) {
		return &factError{err, tokenFix}
	}
	if err == context.DeadlineExceeded { //nolint:errorlint // a wrapped one already names the call
		err = errors.New("the Consul agent did not answer in time")
	}
	return &factError{err, fmt.Sprintf("check the Consul agent at %s", g.config.Consul.Address)}
}

// retried tries again after any error: a new token is denied until it has
// replicated, and Nomad registers a service a moment after it queues it.
func retried[T any](ctx context.Context, p patience, read func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, p.consul)
	defer cancel()
	value, err := read(ctx)
	for try, pause := 1, p.firstRetry; err != nil && try < consulTries; try, pause = try+1, 2*pause {
		select {
		case <-ctx.Done():
			return value, err
		case <-time.After(pause):
		}
		value, err = read(ctx)
	}
	return value, err
}

// checkAddress adds this host's facts to an entry's and asks the rules. Without
// the host's network, the rules still catch all but a bridge's address.
func (g *Guard) checkAddress(ctx context.Context, facts rules.AddressFacts, readNetwork func() (host.Network, error)) (rules.Finding, bool) {
	if rules.IsHostName(facts.Dialed()) {
		ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
		defer cancel()
		facts.Resolved, _ = g.host.resolve(ctx, facts.Dialed()) // a name is a finding whatever it resolves to
	}
	if finding, found := rules.CheckAddress(facts); found {
		return finding, true
	}
	network, err := readNetwork()
	if err != nil {
		g.log.Warn("cannot tell which addresses are on a container bridge", "error", err)
	}
	facts.Bridges, facts.Local = network.Bridges, network.Local
	return rules.CheckAddress(facts)
}
