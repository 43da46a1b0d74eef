package hook

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
	"connectguard/internal/consul"
	"connectguard/internal/envoy"
)

// admit judges a starting task and publishes the result. check may be nil.
func (g *Guard) admit(ctx context.Context, door Door, task Task, check *imageCheck) []Decision {
	started := time.Now()
	var known []*api.AgentService
	if task.sign == maybeNative {
		// Most such tasks only talk to Consul. They get one quick look, and
		// neither a wait nor a finding when it shows nothing.
		if known, _ = safely(g.log, func() ([]*api.AgentService, error) { return g.entries(ctx, task) }); len(known) == 0 {
			return nil
		}
	}

	decisions := g.judgeSafely(ctx, task, known, check)
	g.publish(Admission{Door: door, Task: task.TaskRef, Decisions: decisions, Took: time.Since(started)})
	return decisions
}

// judgeSafely makes a panic cost one decision.
func (g *Guard) judgeSafely(ctx context.Context, task Task, entries []*api.AgentService, check *imageCheck) []Decision {
	decisions, err := safely(g.log, func() ([]Decision, error) { return g.judge(ctx, task, entries, check), nil })
	if err != nil {
		kind, service := task.describe(entries)
		return g.unchecked(task.TaskRef, kind.Describe(service), "start", err)
	}
	return decisions
}

func (g *Guard) judge(ctx context.Context, task Task, entries []*api.AgentService, check *imageCheck) []Decision {
	agent := sync.OnceValues(func() (consul.Agent, error) { return retried(ctx, g.patience, g.Agent) })
	var identified func() (rules.EnvoyFacts, error)
	if check != nil && !g.exempt(task.TaskRef, rules.EnvoyTooOld.ID, rules.EnvoyUnlisted.ID, rules.EnvoyUnknown.ID) {
		identified = async(g.log, func() (rules.EnvoyFacts, error) { return check.identify(ctx) })
		go func() { _, _ = agent() }()
	}

	var decisions []Decision
	var addressErr, envoyErr error
	if !g.exempt(task.TaskRef, rules.LoopbackAddress.ID, rules.UnroutableAddress.ID) {
		if len(entries) == 0 {
			entries, addressErr = retried(ctx, g.patience, func(ctx context.Context) ([]*api.AgentService, error) { return g.entries(ctx, task) })
		}
		if addressErr == nil && check != nil { // in the daemon, which alone writes the ledger
			g.recallRewrite(task, entries[0])
		}
		if addressErr == nil {
			decisions, addressErr = g.judgeEntries(ctx, task, entries, agent, g.host.network)
		}
	}

	kind, service := task.describe(entries)
	if identified != nil && refusal(decisions) == nil { // a refused task needs no image
		var facts rules.EnvoyFacts
		if facts, envoyErr = identified(); envoyErr == nil {
			facts.Kind, facts.Service = kind, service
			var more []Decision
			more, envoyErr = g.judgeEnvoy(ctx, task.TaskRef, facts, agent, check)
			decisions = append(decisions, more...)
		}
		if g.exempt(task.TaskRef, rules.EnvoyTooOld.ID) {
			envoyErr = nil // nothing that we could have learned would stop this task
		}
	}

	// A task keeps ten events, so one outage gets one of them.
	subject := kind.Describe(service)
	switch {
	case addressErr != nil && envoyErr != nil:
		return append(decisions, g.unchecked(task.TaskRef, subject, "address and Envoy version", addressErr)...)
	case addressErr != nil:
		return append(decisions, g.unchecked(task.TaskRef, subject, "address", addressErr)...)
	case envoyErr != nil:
		return append(decisions, g.unchecked(task.TaskRef, subject, "Envoy version", envoyErr)...)
	}
	return decisions
}

func (g *Guard) judgeEnvoy(ctx context.Context, task TaskRef, facts rules.EnvoyFacts, agent func() (consul.Agent, error), check *imageCheck) ([]Decision, error) {
	self, err := agent()
	if err != nil {
		return nil, err
	}
	facts.Supported = self.Envoy
	finding, found := rules.CheckEnvoy(facts)
	switch {
	case self.GRPCOff:
		finding, found = rules.GRPCOff(facts.Kind.Describe(facts.Service)), true
	case len(self.Envoy) == 0 && !found:
		return nil, ErrNoEnvoyList
	}

	switch {
	case !found, g.exempt(task, finding.Rule):
		return nil, nil
	case finding.Rule == rules.EnvoyTooOld.ID:
		return []Decision{check.enforce(ctx, finding, facts)}, nil
	}
	return []Decision{{Finding: finding, Action: Warned, Outcome: "Left as it is", Envoy: versionDetail(facts.Version)}}, nil
}

func versionDetail(v envoy.Version) string {
	if v.Known() {
		return v.String()
	}
	return ""
}

// replacementImage is the image that the decisions put in place of the job's, if any.
func replacementImage(decisions []Decision) (string, bool) {
	i := slices.IndexFunc(decisions, func(d Decision) bool { return d.Action == Rewritten && d.Finding.Rule == rules.EnvoyTooOld.ID })
	if i < 0 {
		return "", false
	}
	return decisions[i].Replacement, true
}
