package rules

// XDSUnreachable is the rule for a gRPC port that Envoy cannot use.
var XDSUnreachable = Rule{
	ID:      "xds-unreachable",
	Summary: "Consul's gRPC port is off, closed, or has TLS settings that Envoy cannot meet.",
	AtStart: "warn",
	Cause:   "Envoy gets its whole configuration from the local Consul agent's gRPC port. Client agents open none by default.",
	Confirm: "`curl 127.0.0.1:8500/v1/agent/self` has no `xDS` block, or the sidecar's log repeats that its gRPC config stream closed.",
	Fix:     "Set `ports.grpc = 8502` in the Consul agent's config and `consul.grpc_address` in Nomad's.",
}

// GRPCOff reports a Consul agent that has no gRPC port.
func GRPCOff(subject string) Finding {
	return Finding{
		Rule: XDSUnreachable.ID, Severity: Error, Subject: subject, Value: "off",
		Message: "the Consul agent's gRPC port is off, so " + subject + " gets no Envoy configuration",
		Fix:     "set ports.grpc = 8502 (or ports.grpc_tls) in the Consul agent's config and restart it",
	}
}
