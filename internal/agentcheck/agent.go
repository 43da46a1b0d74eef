package agentcheck

import (
	"cmp"
	"context"

	"github.com/hashicorp/consul/api"

	"connectguard/internal/consul"
)

// agentState is what the agent says without calling a server.
type agentState struct {
	self        self
	selfErr     error
	services    map[string]service
	servicesErr error
}

// self is the part of /v1/agent/self that the checks need.
type self struct {
	Config      struct{ NodeName, NodeID, Version string }
	Member      struct{ Addr string }
	DebugConfig struct {
		GRPCPort, GRPCTLSPort   *int
		GRPCAddrs, GRPCTLSAddrs []string
	}
	XDS *struct{ Port int }
}

type service struct {
	Service, Address string
	Port             int
}

func (a agentState) name() string { return cmp.Or(a.self.Config.NodeName, "(name unknown)") }

func (c *Checker) readAgent(ctx context.Context) agentState {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var agent agentState
	agent.selfErr = consul.Get(ctx, c.client, "/v1/agent/self", api.QueryOptions{}, &agent.self)
	agent.servicesErr = consul.Get(ctx, c.client, "/v1/agent/services", api.QueryOptions{}, &agent.services)
	return agent
}

func (c *Checker) get(ctx context.Context, path string, options api.QueryOptions, out any) (*api.QueryMeta, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return consul.Query(ctx, c.client, path, options, out)
}
