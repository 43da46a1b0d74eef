package rules

import (
	"fmt"

	"connectguard/internal/envoy"
	"connectguard/internal/text"
)

// EnvoyTooOld is the rule against an Envoy that Consul turns away.
var EnvoyTooOld = Rule{
	ID:      "envoy-too-old",
	Summary: "Envoy's major.minor is below the oldest line that the local Consul agent lists.",
	AtStart: "`on_old_envoy`",
	Cause: "The job or the node's meta pins an image, which Nomad never checks, or Consul was upgraded under a running sidecar. " +
		"Consul refuses to configure that Envoy, but the process keeps running, so the allocation looks healthy.",
	Confirm: "The sidecar's log says that its version is too old. `curl 127.0.0.1:8500/v1/agent/self` has the list in `xDS.SupportedProxies`.",
	Fix: "Remove the pin from `sidecar_task` or from the node meta `connect.sidecar_image` and `connect.gateway_image`, " +
		"or write the version as `${NOMAD_envoy_version}`. For sidecars that already run, use `connectguard refresh`.",
}

// EnvoyUnlisted is the rule for an Envoy that Consul accepts but does not list.
var EnvoyUnlisted = Rule{
	ID:      "envoy-unlisted",
	Summary: "Envoy is newer than Consul's list, or in a gap of it.",
	AtStart: "warn",
	Cause:   "Consul lets this version connect but was not tested with it, and may send it configuration that it no longer takes.",
	Confirm: "Compare `envoy --version` with `xDS.SupportedProxies` in `curl 127.0.0.1:8500/v1/agent/self`.",
	Fix:     "Use a listed version, or upgrade Consul.",
}

// EnvoyUnknown is the rule for a proxy whose version cannot be learned.
var EnvoyUnknown = Rule{
	ID:      "envoy-unknown",
	Summary: "The proxy's Envoy version cannot be determined.",
	AtStart: "warn",
	Cause: "The image's tag does not prove a version, and the image did not answer `--version` as Envoy does. " +
		"It may be another proxy altogether, which is fine.",
	Confirm: "`docker run --rm --network none <image> --version`",
	Fix:     "Make the image's entrypoint pass `--version` on to Envoy, or exempt the job from this rule if it runs no Envoy.",
}

// EnvoyFacts is what is known about the Envoy of one sidecar or gateway.
type EnvoyFacts struct {
	Kind    Kind
	Service string
	// Source is the image or the binary.
	Source string
	// Version is zero when unknown, and Unknown then says why.
	Version envoy.Version
	Unknown string
	// Supported is the list of the Consul agent that the proxy talks to.
	Supported envoy.List
}

// CheckEnvoy applies EnvoyTooOld, EnvoyUnlisted and EnvoyUnknown. Without a
// list only the last can fire; the caller must report why it has none.
func CheckEnvoy(f EnvoyFacts) (Finding, bool) {
	subject := f.Kind.Describe(f.Service)
	source := text.Clip(f.Source, 2*maxNameBytes)
	finding := Finding{Severity: Warning, Subject: subject, Value: f.Version.String()}
	switch {
	case !f.Version.Known():
		finding.Rule = EnvoyUnknown.ID
		finding.Message = fmt.Sprintf("%s runs %s, whose Envoy version is unknown: %s", subject, source, f.Unknown)
		finding.Fix = "make it answer --version as Envoy does, or exempt the job from envoy-unknown"
	case len(f.Supported) == 0, f.Supported.Supports(f.Version):
		return Finding{}, false
	case f.Supported.Rejects(f.Version):
		finding.Rule, finding.Severity = EnvoyTooOld.ID, Error
		finding.Message = fmt.Sprintf("%s uses Envoy %s (%s), which Consul rejects: it supports %s", subject, f.Version, source, f.Supported)
		finding.Fix = fmt.Sprintf("remove the image pin from the job or the node's meta, or pin Envoy %s", f.Supported[0])
	default:
		finding.Rule = EnvoyUnlisted.ID
		finding.Message = fmt.Sprintf("%s uses Envoy %s (%s), which Consul accepts but does not list among %s", subject, f.Version, source, f.Supported)
		finding.Fix = fmt.Sprintf("use Envoy %s, or a Consul that lists %s", f.Supported[0], f.Version.Line())
	}
	return finding, true
}
