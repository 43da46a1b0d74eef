package survey

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-version"
	"golang.org/x/sync/errgroup"

	"connectguard/internal/consul"
	"connectguard/internal/envoy"
	"connectguard/internal/remote"
)

const (
	agentsAtOnce = 16
	agentTimeout = 10 * time.Second
	// maxSilent agents in a row mean a firewall, and waiting for the rest would take minutes.
	maxSilent = 3 * agentsAtOnce
)

// ErrUnreachable is why another agent could not be asked. Most listen on loopback only.
var ErrUnreachable = errors.New("the node's Consul agent does not answer from this host")

// Member is an agent as gossip knows it.
type Member struct {
	Address, Version string
	Alive, Server    bool
}

// Agent is what an agent said about itself, or why it did not.
type Agent struct {
	consul.Agent
	Err error
}

// Answered reports whether the agent is there, even if it denied the call.
func (a Agent) Answered() bool { return a.Err == nil || remote.Status(a.Err) != 0 }

func readAgent(ctx context.Context, agent *remote.Consul) Agent {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	self, err := consul.ReadAgent(ctx, agent.API)
	return Agent{self, agent.Explain(err)}
}

func (s *Survey) readGossip(ctx context.Context) {
	s.Members = map[string]Member{}
	if s.Self = readAgent(ctx, s.Consul); !s.Self.Answered() {
		return
	}
	var members []api.AgentMember
	_, _ = s.Consul.Get(ctx, "/v1/agent/members", api.QueryOptions{}, &members) // a node that is not shown is reported where it matters
	for _, member := range members {
		release, _, _ := strings.Cut(member.Tags["build"], ":")
		s.Members[member.Name] = Member{Address: member.Addr, Version: release, Alive: member.Status == 1, Server: member.IsConsulServer()}
	}
}

// Dial returns the API of a node's agent, and what it says about itself. Only
// members of gossip are dialed: anyone who may write a node chooses its address
// in the catalog, and the token must not follow that. Close the API after use.
func (s *Survey) Dial(ctx context.Context, node string) (*remote.Consul, Agent) {
	if s.Self.Err == nil && node == s.Self.NodeName {
		return s.Consul, s.Self
	}
	member := s.Members[node]
	if !member.Alive {
		return nil, Agent{Err: errors.New("the node's Consul agent is not shown as alive in gossip")}
	}
	client, err := s.Consul.Agent(member.Address)
	if err != nil {
		return nil, Agent{Err: err}
	}
	agent := readAgent(ctx, client)
	switch {
	case !agent.Answered():
		agent.Err = unreachable{agent.Err}
	case agent.Err == nil && agent.NodeName != node:
		agent = Agent{Err: fmt.Errorf("%w: another agent has its address and port", ErrUnreachable)}
	default:
		return client, agent
	}
	client.Close()
	return nil, agent
}

// unreachable words the failure the same for every node, so that reports group them.
type unreachable struct{ cause error }

func (u unreachable) Unwrap() []error { return []error{ErrUnreachable, u.cause} }

func (u unreachable) Error() string {
	if cause := u.cause.Error(); strings.Contains(cause, "tls:") || strings.Contains(cause, "x509:") {
		return ErrUnreachable.Error() + " with these TLS settings"
	}
	return ErrUnreachable.Error()
}

// Visit dials each node's agent, a few at a time, and remembers its Envoy list.
// It calls visit, if that is not nil, with those that answer.
func (s *Survey) Visit(ctx context.Context, nodes []string, visit func(node string, agent *remote.Consul)) {
	var group errgroup.Group
	group.SetLimit(agentsAtOnce)
	var silent atomic.Int32
	for i, node := range nodes {
		group.Go(func() error {
			s.Progress("asking Consul's agents: %d of %d", i+1, len(nodes))
			var client *remote.Consul
			agent := Agent{Err: ErrUnreachable}
			if silent.Load() < maxSilent || node == s.Self.NodeName {
				client, agent = s.Dial(ctx, node)
			}
			s.mu.Lock()
			s.agents[node] = agent
			s.mu.Unlock()
			if client == nil {
				if remote.TimedOut(agent.Err) {
					silent.Add(1)
				}
				return nil
			}
			defer client.Close()
			silent.Store(0)
			if visit != nil {
				visit(node, client)
			}
			return nil
		})
	}
	_ = group.Wait() // no visit fails
}

// Visited returns what Visit learned of a node's agent.
func (s *Survey) Visited(node string) (Agent, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	agent, visited := s.agents[node]
	return agent, visited
}

// LiveMembers returns the names of the agents that gossip, sorted.
func (s *Survey) LiveMembers() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.Members)), func(name string) bool { return !s.Members[name].Alive })
}

// Supported is the Envoy versions that a node's Consul agent takes.
type Supported struct {
	List envoy.List
	// Documented says that the list is the one documented for the agent's release,
	// from which a patch release may differ.
	Documented bool
}

// Supported returns the list of a Nomad node's Consul agent.
func (s *Survey) Supported(node *Node) (Supported, error) {
	if node == nil {
		return Supported{}, errors.New("the node, and so its Consul agent, is unknown; the Nomad token needs node:read")
	}
	name := s.ConsulNode(node)
	agent, _ := s.Visited(name)
	if name != "" && name == s.Self.NodeName {
		agent = s.Self
	}
	release := s.Members[name].Version
	switch {
	case len(agent.Envoy) > 0:
		return Supported{List: agent.Envoy}, nil
	case len(node.Guard.Supported) > 0:
		return Supported{List: node.Guard.Supported}, nil
	case agent.GRPCOff:
		return Supported{}, errors.New("the Consul agent lists no Envoy versions, as its gRPC port is off")
	case agent.NodeName != "":
		return Supported{}, consul.ErrNoEnvoyList
	// The list is compiled in, so one release has one list.
	case release != "" && release == s.Members[s.Self.NodeName].Version && len(s.Self.Envoy) > 0:
		return Supported{List: s.Self.Envoy}, nil
	}
	if list, err := envoy.ForConsul(release); err == nil {
		return Supported{List: list, Documented: true}, nil
	}
	if s.Self.Err != nil {
		return Supported{}, fmt.Errorf("the Envoy versions that Consul supports are unknown: %w", s.Self.Err)
	}
	return Supported{}, errors.New("the Envoy versions that the node's Consul agent supports are unknown; run this on the node")
}

// ConsulNode returns the name of a Nomad node's Consul agent, or nothing if it
// has none in the datacenter that was read.
func (s *Survey) ConsulNode(node *Node) string {
	if node == nil || (len(s.Entries) > 0 && !strings.EqualFold(node.ConsulDatacenter, s.Entries[0].Datacenter)) {
		return ""
	}
	return node.ConsulName
}

func atLeast(release, minimum string) bool {
	have, err := version.NewVersion(release)
	return err == nil && !have.Core().LessThan(version.Must(version.NewVersion(minimum)))
}
