package main

import (
	"fmt"
	"net"
	"os"

	"github.com/tidwall/gjson"
)

type bootstrap struct {
	proxyID      string
	token        string
	adminAddress string

	grpcNetwork, grpcAddress string
	grpcTLS                  bool
	grpcCA                   string
}

// readBootstrap reads the forms that old and current Consul write.
func readBootstrap(path string) (bootstrap, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return bootstrap{}, err
	}
	file := gjson.ParseBytes(data)
	agent := file.Get(`static_resources.clusters.#(name=="local_agent")`)
	endpoint := first(agent, "hosts.0", "loadAssignment.endpoints.0.lbEndpoints.0.endpoint.address")
	tlsContext := first(agent, "tls_context", "transport_socket.typed_config")
	b := bootstrap{
		proxyID:      file.Get("node.id").String(),
		token:        file.Get(`dynamic_resources.ads_config.grpc_services.initial_metadata.#(key=="x-consul-token").value`).String(),
		adminAddress: socketAddress(file.Get("admin.address")),
		grpcNetwork:  "tcp",
		grpcAddress:  socketAddress(endpoint),
		grpcTLS:      tlsContext.Exists(),
		grpcCA:       tlsContext.Get("common_tls_context.validation_context.trusted_ca.inline_string").String(),
	}
	if pipe := endpoint.Get("pipe.path"); pipe.Exists() {
		b.grpcNetwork, b.grpcAddress = "unix", pipe.String()
	}
	if b.proxyID == "" || !endpoint.Exists() {
		return bootstrap{}, fmt.Errorf("%s has no node.id or no local_agent cluster", path)
	}
	return b, nil
}

func first(object gjson.Result, paths ...string) gjson.Result {
	for _, path := range paths {
		if value := object.Get(path); value.Exists() {
			return value
		}
	}
	return gjson.Result{}
}

func socketAddress(address gjson.Result) string {
	return net.JoinHostPort(address.Get("socket_address.address").String(), address.Get("socket_address.port_value").String())
}
