package rules

import "fmt"

// GateBypassed is the rule against a gate that guards nothing.
var GateBypassed = Rule{
	ID:      "gate-bypassed",
	Summary: "A gate is configured but Nomad does not use it.",
	AtStart: "node attribute and `doctor` only",
	Cause: "Nomad's `consul.address`, or the `endpoint` of its Docker or Podman plugin, still points past the gate, " +
		"so tasks start unchecked. A second `plugin \"docker\"` block replaces the first one whole.",
	Confirm: "`connectguard status` shows when each gate last had a request. Nomad calls each at least every 30 seconds.",
	Fix:     "Apply the diff that `connectguard setup <config path>` prints, and restart Nomad.",
}

// Bypassed reports a gate that Nomad does not use. The setting is the one in
// Nomad's own config that must name the gate, and evidence says how we know.
func Bypassed(gate, listen, setting, evidence string) Finding {
	subject := gate + " gate"
	return Finding{
		Rule: GateBypassed.ID, Severity: Error, Subject: subject, Value: gate,
		Message: fmt.Sprintf("the %s listens on %s but %s, so tasks start unchecked", subject, listen, evidence),
		Fix:     fmt.Sprintf("set %s to %q and restart Nomad", setting, listen),
	}
}
