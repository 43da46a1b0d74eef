package hook

import (
	"context"
	"slices"
	"time"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/envoy"
)

// Binary is the Envoy that the plugin has chosen for a task, and what it knew.
type Binary struct {
	Path    string
	Version envoy.Version
	// Supported is Consul's list, live or as last seen.
	Supported envoy.List
	// GRPCOff is Consul's own word, and NoList why Supported is empty otherwise.
	GRPCOff bool
	NoList  error
	// Fix says how the task would get a listed Envoy.
	Fix string
}

// AdmitBinary is the StartTask door: it applies the rules to a proxy that the
// plugin is about to run. Its only error is a *Refusal.
func (g *Guard) AdmitBinary(ctx context.Context, task Task, binary Binary) error {
	started := time.Now()
	kind, service := task.describe(nil)
	subject := kind.Describe(service)
	decisions := g.judgeSafely(ctx, task, nil, nil)

	facts := rules.EnvoyFacts{Kind: kind, Service: service, Source: binary.Path, Version: binary.Version, Supported: binary.Supported}
	finding, found := rules.CheckEnvoy(facts)
	finding.Fix = binary.Fix
	if binary.GRPCOff {
		finding, found = rules.GRPCOff(subject), true
	}
	// A task keeps ten events, so one outage gets one of them.
	toldOfOutage := slices.ContainsFunc(decisions, func(d Decision) bool { return d.Finding.Rule == rules.CouldNotCheck.ID })
	switch {
	case found && !g.exempt(task.TaskRef, finding.Rule):
		decisions = append(decisions, g.decideBinary(finding, binary.Version))
	case !found && len(binary.Supported) == 0 && !toldOfOutage && !g.exempt(task.TaskRef, rules.EnvoyTooOld.ID):
		decisions = append(decisions, g.unchecked(task.TaskRef, subject, "Envoy version", binary.NoList)...)
	}

	g.publish(Admission{Door: StartTaskDoor, Task: task.TaskRef, Decisions: decisions, Took: time.Since(started)})
	if refused := refusal(decisions); refused != nil {
		return refused
	}
	return nil
}

// decideBinary has nothing to rewrite to: the plugin has already chosen the best.
func (g *Guard) decideBinary(finding rules.Finding, version envoy.Version) Decision {
	d := Decision{Finding: finding, Action: Warned, Outcome: "Left as it is", Envoy: version.String()}
	switch {
	case finding.Rule != rules.EnvoyTooOld.ID:
	case g.config.OnOldEnvoy == config.Warn:
		d.Outcome = `Left as it is, as on_old_envoy is "warn"; it would be refused`
	default:
		d.Action, d.Outcome, d.Envoy = Refused, "Refused", ""
	}
	return d
}
