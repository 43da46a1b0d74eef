package rules

import (
	"fmt"

	"connectguard/internal/text"
)

// XDSUnreachable is the rule for a gRPC port that Envoy cannot use.
var XDSUnreachable = Rule{
	ID:      "xds-unreachable",
	Summary: "Consul's gRPC port is off, closed, or has TLS settings that Envoy cannot meet.",
	AtStart: "warn",
	Cause: "Envoy gets its whole configuration from the local Consul agent's gRPC port. Client agents open none by default. " +
		"Envoy uses TLS there only if Nomad has `grpc_ca_file`, shows no client certificate, and offers at most TLS 1.2.",
	Confirm: "`curl 127.0.0.1:8500/v1/agent/self` has no `xDS` block, or the sidecar's log repeats that its gRPC config stream closed: " +
		"`connection termination` suggests plaintext sent to TLS, `BAD_CERTIFICATE` a demand for a client certificate, and `PROTOCOL_VERSION` TLS 1.3.",
	Fix: "Set `ports.grpc = 8502` in the Consul agent's config and `consul.grpc_address` in Nomad's. " +
		"For TLS, set Nomad's `consul.grpc_ca_file`, and in Consul's `tls.grpc` block `verify_incoming = false` and `tls_min_version = \"TLSv1_2\"`.",
}

// GRPCOff reports a Consul agent that has no gRPC port.
func GRPCOff(subject string) Finding {
	return Finding{
		Rule: XDSUnreachable.ID, Severity: Error, Subject: subject, Value: "off",
		Message: "the Consul agent's gRPC port is off, so " + subject + " gets no Envoy configuration",
		Fix:     "set ports.grpc = 8502 (or ports.grpc_tls) in the Consul agent's config and restart it",
	}
}

// GRPCState is what answers at a gRPC address.
type GRPCState int

// The states.
const (
	// GRPCClosed takes no connection.
	GRPCClosed GRPCState = iota
	// GRPCForeign takes connections but does not speak HTTP/2.
	GRPCForeign
	GRPCPlaintext
	// GRPCTLS is TLS that Envoy can meet, given the right CA.
	GRPCTLS
	// GRPCUntrusted is TLS with a certificate that Envoy's CA did not sign.
	GRPCUntrusted
	GRPCWantsClientCert
	GRPCOnlyTLS13
)

// GRPCFacts is what is known about the gRPC address that a node's Envoys dial.
type GRPCFacts struct {
	Agent   string
	Address string
	State   GRPCState
	// Cause is the error behind GRPCClosed or GRPCUntrusted.
	Cause string
	// Listeners are the addresses on which the agent says that it serves gRPC.
	Listeners []string
	// EnvoyTLS says whether Nomad has Envoy use TLS. It is nil when unknown.
	EnvoyTLS *bool
}

// CheckGRPC applies XDSUnreachable to an agent whose gRPC port is on.
func CheckGRPC(f GRPCFacts) (Finding, bool) {
	subject := DescribeAgent(f.Agent)
	port := fmt.Sprintf("the gRPC address %s of %s", text.Clip(f.Address, maxNameBytes), subject)
	cause := text.Clip(f.Cause, maxNameBytes)
	pointAtAgent := "set consul.grpc_address in Nomad's config to where the agent listens"
	if len(f.Listeners) > 0 {
		pointAtAgent += " (" + Enumerate(f.Listeners) + ")"
	}

	var value, what, fix string
	switch {
	case f.State == GRPCClosed:
		value, what, fix = "closed", "takes no connection ("+cause+")", pointAtAgent+", and open that port in the firewall"
	case f.State == GRPCForeign:
		value, what, fix = "not-grpc", "answers, but not as gRPC", pointAtAgent
	case f.State == GRPCWantsClientCert:
		value, what = "client-cert", "demands a client certificate, which Envoy's bootstrap never holds"
		fix = "set tls.grpc.verify_incoming = false in the Consul agent's config (before Consul 1.12, use verify_incoming_rpc in place of verify_incoming)"
	case f.State == GRPCOnlyTLS13:
		value, what = "tls13", "takes only TLS 1.3, and Envoy offers at most TLS 1.2 to it"
		fix = `set tls.grpc.tls_min_version = "TLSv1_2" in the Consul agent's config`
	case f.EnvoyTLS == nil:
		return Finding{}, false
	case f.State != GRPCPlaintext && !*f.EnvoyTLS:
		value, what = "no-ca", "has TLS, but Nomad has no grpc_ca_file and so has Envoy send plaintext"
		fix = "set consul.grpc_ca_file in Nomad's config to Consul's CA certificate (before Consul 1.14, set ssl = true and ca_file)"
	case f.State == GRPCPlaintext && *f.EnvoyTLS:
		value, what = "no-tls", "is plaintext, but Nomad has Envoy use TLS"
		fix = "set consul.grpc_address in Nomad's config to the agent's ports.grpc_tls, or remove consul.grpc_ca_file"
	case f.State == GRPCUntrusted:
		value, what = "wrong-ca", "shows a certificate that the CA in Nomad's config does not vouch for ("+cause+")"
		fix = "set consul.grpc_ca_file in Nomad's config to the CA that signed the agent's certificate, and renew that certificate if it has expired"
	default:
		return Finding{}, false
	}
	return Finding{
		Rule: XDSUnreachable.ID, Severity: Error, Subject: subject, Value: value,
		Message: fmt.Sprintf("%s %s, so sidecars get no Envoy configuration", port, what), Fix: fix,
	}, true
}
