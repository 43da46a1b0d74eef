package consul

import (
	"context"
	"errors"

	"github.com/hashicorp/consul/api"

	"connectguard/internal/envoy"
)

// Agent is what a Consul agent says about itself.
type Agent struct {
	NodeName string
	// Address is the one that the agent advertises, and so its node's.
	Address string
	Version string
	// Envoy is empty when gRPC is off or Consul is too old to have a list.
	Envoy envoy.List
	// GRPCOff is set only when the agent says that it has no gRPC port.
	GRPCOff bool
}

// ErrNoEnvoyList is why a version cannot be judged when an agent with gRPC on
// has no usable list.
var ErrNoEnvoyList = errors.New("the Consul agent lists no supported Envoy versions (Consul does from 1.9 on)")

// ReadAgent asks the agent about itself. It needs agent:read.
func ReadAgent(ctx context.Context, client *api.Client) (Agent, error) {
	var self struct {
		Config      struct{ NodeName, Version string }
		Member      struct{ Addr string }
		DebugConfig struct{ GRPCPort, GRPCTLSPort *int }
		XDS         *struct {
			SupportedProxies struct{ Envoy []any }
		}
	}
	if err := Get(ctx, client, "/v1/agent/self", api.QueryOptions{}, &self); err != nil {
		return Agent{}, err
	}

	agent := Agent{NodeName: self.Config.NodeName, Address: self.Member.Addr, Version: self.Config.Version}
	if self.XDS == nil {
		plain, secure := self.DebugConfig.GRPCPort, self.DebugConfig.GRPCTLSPort
		agent.GRPCOff = plain != nil && *plain <= 0 && (secure == nil || *secure <= 0)
		return agent, nil
	}
	var versions []string
	for _, item := range self.XDS.SupportedProxies.Envoy {
		if version, ok := item.(string); ok {
			versions = append(versions, version)
		}
	}
	agent.Envoy = envoy.NewList(versions)
	return agent, nil
}
