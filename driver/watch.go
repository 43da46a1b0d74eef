package driver

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"connectguard/hook"
	"connectguard/hook/rules"
	"connectguard/internal/agentcheck"
	"connectguard/internal/config"
	"connectguard/internal/consul"
)

const (
	// watchInterval lets the slowest finding settle within a minute.
	watchInterval = 7 * time.Second
	engineTimeout = 5 * time.Second
	reviewTimeout = 30 * time.Second
	// bypassSilence is beyond the 30 s at which Nomad syncs Consul and
	// fingerprints its drivers.
	bypassSilence = 40 * time.Second
	// sweepPasses is how often, in passes, leftover probes and free memory go.
	sweepPasses = 8
)

// watch finds what no door can see: faults of the node, and tasks that have
// gone wrong since they started. It only ever reports.
type watch struct {
	*node
	checker *agentcheck.Checker
	engines map[config.GateName]*hook.EngineDoor
	// known is the tasks that ran at the last review; nil before the first.
	known map[hook.TaskRef]bool
	// unclaimed counts the passes for which a faulty entry has had no known task.
	unclaimed map[hook.TaskRef]int
}

func newWatch(n *node) (*watch, error) {
	w := &watch{
		node: n, engines: map[config.GateName]*hook.EngineDoor{},
		checker: agentcheck.New(n.guard.Consul(), agentcheck.Options{Nomad: agentConsulBlock(n.log)}),
	}
	for _, gate := range n.config.AllGates() {
		// A call to Podman's socket may start its service, so only where it has a gate.
		if gate.Name == config.DockerGate || (gate.Name == config.PodmanGate && gate.Listen != "") {
			door, err := n.guard.Engine(gate.Name)
			if err != nil {
				return nil, err
			}
			w.engines[gate.Name] = door
		}
	}
	return w, nil
}

func (w *watch) run(ctx context.Context) {
	ticker := time.NewTicker(watchInterval)
	defer ticker.Stop()
	for count := 0; ; count++ {
		w.pass(ctx, count)
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

func (w *watch) pass(ctx context.Context, count int) {
	defer func() { // the plugin holds the daemon's streams, so it must not die of this
		if cause := recover(); cause != nil {
			w.log.Error("panic in the watch", "panic", cause, "stack", string(debug.Stack()))
		}
	}()
	agent, unchecked := w.guard.Agent(ctx)
	w.health.update(func(h *health) {
		h.upstreams[config.ConsulGate] = unchecked == nil || consul.Denied(unchecked)
		if unchecked == nil {
			h.supported = agent.Envoy
		}
	})
	if count == 0 {
		close(w.health.looked)
	}

	w.checkGates()
	syncErr := w.checkAgent(ctx, unchecked == nil)
	running := w.runningTasks(ctx, count%sweepPasses == 1)
	// Nomad drops the events of an allocation that it has yet to restore.
	if unchecked == nil && w.events.heardFor() > watchInterval/2 {
		unchecked = w.review(ctx, agent, running)
	}
	if unchecked = cmp.Or(unchecked, syncErr); unchecked == nil {
		w.health.observe(rules.CouldNotCheck.ID, nil)
	} else {
		w.health.observe(rules.CouldNotCheck.ID, new(hook.UncheckedNode(unchecked)))
	}

	w.guard.Repair()
	w.events.told.Repair()
	if count%sweepPasses == 1 {
		debug.FreeOSMemory()
	}
}

// checkAgent returns why consul-rpc has no verdict, if so. The other rules lack one
// on some healthy nodes for good, such as those that do not register with Consul.
func (w *watch) checkAgent(ctx context.Context, agentAnswers bool) error {
	result := w.checker.Check(ctx)
	for _, id := range agentcheck.Rules() {
		if i := slices.IndexFunc(result.Findings, func(f rules.Finding) bool { return f.Rule == id }); i >= 0 {
			w.health.observe(id, &result.Findings[i])
		} else if agentAnswers { // while it does not, what stood stands
			w.health.observe(id, nil)
		}
	}
	return result.Unchecked[rules.ConsulRPC.ID]
}

func (w *watch) checkGates() {
	seen := w.gates()
	// A crashed Nomad calls nothing, and that is no bypass.
	listening := min(w.events.heardFor(), time.Since(seen.Status.Started))
	for _, gate := range seen.Config.Gates() {
		for _, status := range seen.Status.Gates {
			switch {
			case status.Name != gate.Name:
			case status.Busy > 0 || time.Since(status.LastRequest) < bypassSilence:
				w.health.observeGate(gate.Name, nil)
			case seen.Up && listening > bypassSilence:
				evidence := fmt.Sprintf("has had no request for %s", bypassSilence)
				w.health.observeGate(gate.Name, new(rules.Bypassed(string(gate.Name), string(gate.Listen), gate.NomadSetting, evidence)))
			}
		}
	}
}

func (w *watch) runningTasks(ctx context.Context, sweep bool) []*hook.Running {
	running := w.tasks.running()
	for name, engine := range w.engines {
		ctx, cancel := context.WithTimeout(ctx, engineTimeout)
		found, err := engine.Running(ctx)
		if err == nil && sweep {
			_ = engine.SweepProbes(ctx) // the next sweep tries again
		}
		cancel()
		w.health.update(func(h *health) { h.upstreams[name] = err == nil })
		running = append(running, found...)
	}
	return running
}

// review returns why the running tasks could not all be checked, if so.
func (w *watch) review(ctx context.Context, agent consul.Agent, running []*hook.Running) error {
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	review, err := w.guard.Review(ctx, agent, running)
	if err != nil {
		return err
	}
	w.health.update(func(h *health) { h.envoys = review.Envoys })

	known := map[hook.TaskRef]bool{}
	for _, a := range review.Tasks {
		if known[a.Task] = true; w.known != nil && !w.known[a.Task] {
			w.tellNodeFindings(a.Task) // for a task that came through no door
		}
		w.report(a)
	}
	unclaimed := map[hook.TaskRef]int{}
	for _, a := range review.Unclaimed {
		// Give its task the time to start, and to be told under its real name.
		if unclaimed[a.Task] = w.unclaimed[a.Task] + 1; unclaimed[a.Task] > settlePasses {
			w.report(a)
		}
	}
	w.known, w.unclaimed = known, unclaimed

	if len(agent.Envoy) == 0 && !agent.GRPCOff {
		return cmp.Or(review.Hidden, hook.ErrNoEnvoyList)
	}
	return review.Hidden
}

// report logs and counts only what is news to the task.
func (w *watch) report(a hook.Admission) {
	a.Decisions = slices.DeleteFunc(a.Decisions, func(d hook.Decision) bool { return !w.events.tell(a.Task, d) || d.Echo })
	if len(a.Decisions) > 0 {
		a.Log(w.log)
		w.metrics.Observe(a)
	}
}
