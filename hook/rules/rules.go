// Package rules says what is wrong with a Connect task, a node or a cluster.
// Facts go in and findings come out; nothing here does I/O or decides what to
// do about a finding. The gates, the watch and the CLI all ask these rules, so
// they cannot disagree.
//
// A false refusal is worse than a missed fault: a finding is an Error only when
// the facts prove that the mesh cannot work.
package rules

import (
	"fmt"

	"connectguard/internal/text"
)

// ID names a rule. IDs are a contract: never rename or reuse one.
type ID string

// Rule is the name and the manual of one check. `connectguard explain` and the
// docs both print it.
type Rule struct {
	ID ID
	// Summary says in one line when the rule fires.
	Summary string
	// AtStart says what happens to a task that starts while it fires.
	AtStart string
	// Cause says how the fault comes about and why it matters.
	Cause string
	// Confirm says how to see the fault without connectguard.
	Confirm string
	// Fix says what to change.
	Fix string
}

// All returns every rule, in the order of the docs.
func All() []Rule {
	return []Rule{
		LoopbackAddress, UnroutableAddress,
		EnvoyTooOld, EnvoyUnlisted, EnvoyUnknown,
		XDSUnreachable, SharedConsulAgent, ConsulRPC,
		StaleEntry, DuplicateAddress, GateBypassed,
		CouldNotCheck,
	}
}

// Lookup returns the rule with the given id.
func Lookup(id ID) (Rule, bool) {
	for _, rule := range All() {
		if rule.ID == id {
			return rule, true
		}
	}
	return Rule{}, false
}

// Severity says how sure a finding is that something is broken.
type Severity string

// The severities.
const (
	// Error means that the mesh cannot work.
	Error Severity = "error"
	// Warning means that it may not, or not everywhere.
	Warning Severity = "warning"
)

// Finding is one thing that a rule found wrong.
type Finding struct {
	Rule     ID       `json:"id"`
	Severity Severity `json:"severity"`
	// Subject names what is wrong, such as `sidecar of "api"`.
	Subject string `json:"subject"`
	// Value is the offending address or version. It tells a new fault from one
	// that was reported before in other words.
	Value string `json:"value,omitempty"`
	// Message says what is wrong and why it matters, without a full stop.
	Message string `json:"message"`
	// Fix says what to change, without a full stop.
	Fix string `json:"fix"`
}

// Jobs and remote APIs choose parts of every message, so each part is bounded.
const (
	maxNameBytes = 200
	maxPartBytes = 900
)

// Line is the finding as one line, with the action that was taken about it.
func (f Finding) Line(action string) string {
	return fmt.Sprintf("connectguard: %s: %s. %s. Fix: %s", f.Rule,
		text.Clip(f.Message, maxPartBytes), text.Clip(action, maxPartBytes), text.Clip(f.Fix, maxPartBytes))
}

// Kind is the part that a task plays in the mesh.
type Kind string

// The kinds of Connect task.
const (
	Sidecar            Kind = "sidecar"
	IngressGateway     Kind = "ingress gateway"
	TerminatingGateway Kind = "terminating gateway"
	MeshGateway        Kind = "mesh gateway"
	Native             Kind = "native service"
)

// Describe names the task of this kind that serves a service.
func (k Kind) Describe(service string) string {
	service = text.Clip(service, maxNameBytes)
	if k == Sidecar {
		return fmt.Sprintf("sidecar of %q", service)
	}
	return fmt.Sprintf("%s %q", k, service)
}
