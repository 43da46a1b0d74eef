package agentcheck

import (
	"cmp"

	"connectguard/internal/nomadconfig"
)

// NomadConsulOf picks Options.Nomad from an agent's config and environment.
func NomadConsulOf(agent *nomadconfig.Agent, getenv func(string) string) *NomadConsul {
	block := agent.Consul
	address, _ := block.Endpoint()
	grpcCAFile := ""
	for _, node := range block.Blocks {
		if setting := node.Last("grpc_ca_file"); setting != nil {
			grpcCAFile = cmp.Or(setting.Value, grpcCAFile)
		}
	}
	return &NomadConsul{
		Address: block.Address.Value, GRPCAddress: block.GRPCAddress.Value, SSL: block.SSL.True() || address.TLS(),
		CAFile: block.CAFile.Value, GRPCCAFile: cmp.Or(grpcCAFile, getenv("CONSUL_GRPC_CACERT")),
	}
}
