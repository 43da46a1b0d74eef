package refresh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/nomad/api"

	"connectguard/hook/rules"
	"connectguard/internal/remote"
	"connectguard/internal/survey"
	"connectguard/internal/text"
)

const (
	pollPause = 500 * time.Millisecond
	// confirmWithin allows for a gate's event, which arrives a moment after the start.
	confirmWithin = 10 * time.Second
)

// hopeless marks an error that waiting will not mend.
type hopeless struct{ error }

// refresh deals with one target. An error means that the run must stop.
func (r *refresher) refresh(ctx context.Context, t *target, doing func(string)) error {
	doing("checking the rest of its group")
	err := await(ctx, r.options.Timeout, 0, func() error { return r.groupSettled(ctx, t) })
	if err != nil {
		return fmt.Errorf("mend the rest of its group first, as it was left alone for that: %w", err)
	}
	if err := r.replan(ctx, t); err != nil || t.item.Outcome != Planned {
		return err
	}

	doing(string(t.item.Action))
	call, cancel := context.WithTimeout(ctx, r.options.Timeout)
	defer cancel()
	act := r.Nomad.Restart
	if t.item.Action == Replace {
		act = r.Nomad.Stop
	}
	if err := act(call, t.Ref()); err != nil {
		return err
	}

	doing("waiting for health")
	var next *survey.Proxy
	err = await(ctx, r.options.Timeout, r.options.MinHealthy, func() (err error) {
		previous := next
		if next, err = r.successor(ctx, t); err != nil {
			next = previous
			return err
		}
		if previous != nil && next.State().Restarts != previous.State().Restarts {
			return hopeless{fmt.Errorf("it exited again: %s", lastEvent(next.State()))}
		}
		// An app that was failing before is not the sidecar's doing.
		return r.healthy(ctx, next, t.Entry.AliasFailing != "")
	})
	if err != nil {
		return fmt.Errorf("see `nomad alloc status -namespace %s %.8s`: after the %s, %w", t.Alloc.Namespace, cmp.Or(next, t.Proxy).Alloc.ID, t.item.Action, err)
	}
	doing("confirming the version")
	return await(ctx, confirmWithin, 0, func() error { return r.confirm(ctx, t) })
}

// await polls until check has passed for a whole period.
func await(ctx context.Context, timeout, period time.Duration, check func() error) error {
	deadline := time.Now().Add(timeout)
	for passingSince := (time.Time{}); ; {
		err := check()
		switch now := time.Now(); {
		case errors.As(err, new(hopeless)):
			return err
		case err != nil && now.After(deadline):
			return fmt.Errorf("%w (waited %s)", err, timeout)
		case err != nil:
			passingSince = time.Time{}
		case passingSince.IsZero():
			passingSince = now
		}
		if err == nil && time.Since(passingSince) >= period {
			return nil
		}
		if err := remote.Pause(ctx, pollPause); err != nil {
			return err
		}
	}
}

// groupSettled holds back while another proxy of the group is down. That covers
// the one that an earlier run broke, or left starting.
func (r *refresher) groupSettled(ctx context.Context, t *target) error {
	allocs, err := r.ReadAllocs(ctx, t.Alloc.Namespace, t.Alloc.JobID)
	if err != nil {
		return err
	}
	job, _ := r.Group(t.Alloc)
	counted := job.Type == api.JobTypeService || job.Type == api.JobTypeBatch // the others have one on each node
	newest := map[string]*survey.Alloc{}                                      // of each place in the group
	for _, alloc := range allocs {
		place := alloc.Name
		if !counted {
			place = alloc.NodeID
		}
		if alloc.TaskGroup == t.Alloc.TaskGroup && alloc.NextAllocation == "" && (newest[place] == nil || newest[place].CreateTime < alloc.CreateTime) {
			newest[place] = alloc
		}
	}
	for _, alloc := range newest {
		if counted && !alloc.Wanted() && alloc.DesiredTransition.Migrate {
			return fmt.Errorf("allocation %.8s was stopped and has no replacement", alloc.ID)
		}
		if !alloc.Wanted() || alloc.ClientStatus == api.AllocClientStatusComplete || alloc.ClientStatus == api.AllocClientStatusLost {
			continue
		}
		if err := r.ReadJobOf(ctx, alloc); err != nil {
			return err
		}
		for _, proxy := range r.ProxiesOf(alloc) {
			if err := r.proxySettled(ctx, proxy); err != nil {
				return fmt.Errorf("in allocation %.8s, %w", alloc.ID, err)
			}
		}
	}
	return nil
}

func (r *refresher) proxySettled(ctx context.Context, proxy *survey.Proxy) error {
	// One that is too old may well be unhealthy, for the very reason that we are here.
	if slices.ContainsFunc(r.targets, func(t *target) bool { return sameRun(t.Proxy, proxy) }) {
		return nil
	}
	if err := running(proxy); err != nil {
		return err
	}
	if time.Since(proxy.State().StartedAt) < r.options.MinHealthy { // its checks may still show the last run
		return fmt.Errorf("task %s has only just started", proxy.Task.Name)
	}
	return r.healthy(ctx, proxy, true)
}

func sameRun(a, b *survey.Proxy) bool {
	return a.Ref() == b.Ref() && b.State().Running() && a.State().StartedAt.Equal(b.State().StartedAt)
}

// replan judges the target again by what is true now: the plan may be hours old.
func (r *refresher) replan(ctx context.Context, t *target) error {
	allocs, err := r.ReadAllocs(ctx, t.Alloc.Namespace, t.Alloc.JobID)
	if err != nil {
		return err
	}
	now := *t.Proxy
	if i := slices.IndexFunc(allocs, func(a *survey.Alloc) bool { return a.ID == t.Alloc.ID && a.Wanted() }); i >= 0 {
		now.Alloc = allocs[i]
	}
	if now.Alloc == t.Alloc || !sameRun(t.Proxy, &now) {
		t.item.Outcome, t.item.Detail = Gone, "it was stopped or restarted meanwhile; another run judges what took its place"
		return nil
	}
	if now.Node, err = r.ReadNode(ctx, t.Alloc.NodeID); err != nil {
		return err
	}
	if now.Entry, err = r.entryOf(ctx, &now); err != nil {
		return err
	}
	t.Proxy = &now
	if r.plan(t); t.item.Outcome != Planned || t.item.Action != Replace {
		return nil
	}
	// The new allocation gets the job's newest version, which nothing here has judged.
	job, err := r.ReadJob(ctx, t.Alloc.Namespace, t.Alloc.JobID)
	if err == nil && job.Version != now.Alloc.JobVersion {
		t.item.Action, t.item.Outcome, t.item.To = None, Blocked, ""
		t.item.Detail = fmt.Sprintf("finish or revert the job's deployment first: the allocation runs version %d, and the job is at %d", now.Alloc.JobVersion, job.Version)
	}
	return err
}

// successor returns the target's next run once it runs.
func (r *refresher) successor(ctx context.Context, t *target) (*survey.Proxy, error) {
	allocs, err := r.ReadAllocs(ctx, t.Alloc.Namespace, t.Alloc.JobID)
	if err != nil {
		return nil, err
	}
	find := func(id string) int { return slices.IndexFunc(allocs, func(a *survey.Alloc) bool { return a.ID == id }) }
	i := find(t.Alloc.ID)
	if i >= 0 && t.item.Action == Replace {
		i = find(allocs[i].NextAllocation)
	}
	if i < 0 {
		return nil, errors.New("no new allocation was placed")
	}
	next := *t.Proxy
	next.Alloc, next.Node, next.Envoy = allocs[i], r.Nodes[allocs[i].NodeID], survey.Evidence{}
	if sameRun(t.Proxy, &next) {
		return nil, errors.New("the task has not restarted")
	}
	return &next, running(&next)
}

func running(proxy *survey.Proxy) error {
	switch state := proxy.State(); {
	case state.Failed, proxy.Alloc.ClientStatus == api.AllocClientStatusFailed:
		return hopeless{fmt.Errorf("task %s has failed: %s", proxy.Task.Name, lastEvent(state))}
	case !proxy.Alloc.Wanted():
		return hopeless{errors.New("the allocation was stopped")}
	case !state.Running():
		return fmt.Errorf("task %s does not run: %s", proxy.Task.Name, lastEvent(state))
	}
	return nil
}

// lastEvent returns the event that best says what is wrong.
func lastEvent(state survey.TaskState) string {
	message := "it has no events"
	for _, event := range state.Events {
		if event.Type != api.TaskNotRestarting && event.Type != api.TaskRestarting && event.Type != api.TaskStarted && event.Type != api.TaskKilling {
			message = event.DisplayMessage
		}
	}
	return text.Clip(message, 600)
}

// entryOf reads a proxy's entry as it is now. It is nil if there is none.
func (r *refresher) entryOf(ctx context.Context, proxy *survey.Proxy) (*survey.Entry, error) {
	name := proxy.Service
	if proxy.Entry != nil {
		name = proxy.Entry.Service
	} else if proxy.Kind == rules.Sidecar {
		name += "-sidecar-proxy"
	}
	entries, _, err := r.ReadService(ctx, name)
	return proxy.EntryAmong(entries), err
}

func (r *refresher) healthy(ctx context.Context, proxy *survey.Proxy, ignoreApp bool) error {
	entry, err := r.entryOf(ctx, proxy)
	switch {
	case err != nil:
		return err
	case entry == nil:
		return fmt.Errorf("the catalog has no entry for task %s", proxy.Task.Name)
	case entry.NodeState == rules.NodeGone:
		return errors.New("the node's Consul agent has failed")
	case entry.Failing != "", entry.AliasFailing != "" && !ignoreApp:
		return fmt.Errorf("the check %q is critical", cmp.Or(entry.Failing, entry.AliasFailing))
	}
	return nil
}

// confirm finds out which Envoy the new run has.
func (r *refresher) confirm(ctx context.Context, t *target) error {
	next, err := r.successor(ctx, t)
	if err != nil {
		return err
	}
	r.visit(ctx, next)
	if err := r.FindVersions(ctx, []*survey.Proxy{next}, survey.VersionOptions{Exec: r.options.Exec}); err != nil {
		return err
	}
	supported, err := r.Supported(next.Node)
	version := next.Envoy.Version
	if next.Task.Driver == survey.GuardDriver && next.Envoy.Fine { // it has just made its choice, by this list
		version, _ = next.Task.Fresh(next.Node, supported.List)
	}
	switch {
	case err != nil || !version.Known():
		return fmt.Errorf("check its version yourself: it is healthy after the %s, but %w", t.item.Action,
			cmp.Or(err, next.Envoy.Err, errors.New("nothing shows which Envoy it runs")))
	case supported.List.Rejects(version):
		return hopeless{fmt.Errorf("look for a pin in the job and the node's meta: after the %s it runs Envoy %s, which is still too old", t.item.Action, version)}
	}
	t.item.Outcome, t.item.To = Refreshed, version.String()
	if next.Alloc.ID != t.Alloc.ID {
		t.item.Detail = fmt.Sprintf("now allocation %.8s on %s", next.Alloc.ID, next.Alloc.NodeName)
	}
	return nil
}
