package agentcheck

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
	"connectguard/internal/consul"
)

const (
	// resyncEvery is how often an unchanged agent is compared with the catalog.
	resyncEvery = time.Minute
	// maxStaleness is how far behind a server may be for its answer to count.
	maxStaleness = 5 * time.Second
	memberAlive  = 1
)

type leaderAnswer struct {
	address string
	err     error
}

// syncState is what the last comparison with the catalog showed.
type syncState struct {
	missingSince map[string]time.Time
	settling     bool
	// matched is the node id and the service ids that were all there at matchedAt.
	matched   []string
	matchedAt time.Time
}

func (c *Checker) askLeader(ctx context.Context) (answer leaderAnswer) {
	_, answer.err = c.get(ctx, "/v1/status/leader", api.QueryOptions{}, &answer.address)
	return answer
}

func (c *Checker) checkRPC(ctx context.Context, agent agentState, leader leaderAnswer) verdict {
	if leader.err == nil && leader.address != "" {
		return c.checkSync(ctx, agent)
	}
	c.sync = syncState{}
	agentAnswers := agent.selfErr == nil || consul.Denied(agent.selfErr)
	switch {
	case leader.err == nil:
		return judged(rules.NoLeader(agent.name()), true)
	// A firewall that drops packets makes the call hang instead of fail.
	case consul.HasStatus(leader.err, http.StatusInternalServerError) && !consul.HasStatus(agent.selfErr, http.StatusInternalServerError),
		errors.Is(leader.err, context.DeadlineExceeded) && agentAnswers:
		return judged(rules.RPCFails(agent.name(), c.servers(ctx), leader.err.Error()), true)
	}
	return verdict{err: leader.err}
}

// members is the agent's own view of gossip, so it costs the servers nothing.
func (c *Checker) members(ctx context.Context) []api.AgentMember {
	var members []api.AgentMember
	_, _ = c.get(ctx, "/v1/agent/members", api.QueryOptions{}, &members) // callers treat none as unknown
	return members
}

// servers returns the RPC address of each server that is alive.
func (c *Checker) servers(ctx context.Context) []string {
	var servers []string
	for _, member := range c.members(ctx) {
		if member.IsConsulServer() && member.Status == memberAlive {
			servers = append(servers, net.JoinHostPort(member.Addr, cmp.Or(member.Tags["port"], "8300")))
		}
	}
	slices.Sort(servers)
	return servers
}

func (c *Checker) checkSync(ctx context.Context, agent agentState) verdict {
	if err := cmp.Or(agent.selfErr, agent.servicesErr); err != nil {
		return verdict{err: fmt.Errorf("the leader answers, but the agent cannot be compared with the catalog: %w", err)}
	}
	now, name := c.now(), agent.self.Config.NodeName
	ids := slices.Sorted(maps.Keys(agent.services))
	current := append([]string{agent.self.Config.NodeID}, ids...)
	if slices.Equal(current, c.sync.matched) && now.Sub(c.sync.matchedAt) < resyncEvery {
		return verdict{}
	}

	var catalog struct {
		Node     *struct{ ID, Address string }
		Services map[string]struct{}
	}
	meta, err := c.get(ctx, "/v1/catalog/node/"+name, api.QueryOptions{AllowStale: true}, &catalog)
	switch {
	case err != nil:
		return verdict{err: err}
	case meta.LastContact > maxStaleness:
		return verdict{err: fmt.Errorf("the Consul server that answered is %s behind its leader", meta.LastContact.Round(time.Second))}
	// ACLs hide a node from the catalog and from the members alike.
	case catalog.Node == nil && !slices.ContainsFunc(c.members(ctx), func(m api.AgentMember) bool { return m.Name == name }):
		return verdict{err: fmt.Errorf("the catalog does not show node %q; the token needs node:read on it", name)}
	}

	facts := rules.SyncFacts{Agent: name, AgentID: agent.self.Config.NodeID, Services: len(ids)}
	if catalog.Node != nil {
		facts.CatalogID, facts.CatalogAddress = catalog.Node.ID, catalog.Node.Address
	}
	next := syncState{missingSince: map[string]time.Time{}}
	for _, id := range ids {
		if _, synced := catalog.Services[id]; synced {
			continue
		}
		since, seen := c.sync.missingSince[id]
		if !seen {
			since = now
		}
		next.missingSince[id] = since
		if now.Sub(since) >= c.options.SyncGrace {
			facts.Missing = append(facts.Missing, agent.services[id].Service)
		} else {
			facts.Services-- // no verdict on it yet, either way
			next.settling = true
		}
	}
	finding, found := rules.CheckSync(facts)
	if !found && !next.settling {
		next.matched, next.matchedAt = current, now
	}
	next.settling = next.settling && !found
	c.sync = next
	return judged(finding, found)
}
