// Package refresh gives sidecars whose Envoy is too old a supported one, one at
// a time. It touches none unless it can tell that it will come back supported,
// and it keeps no state, so a run that was cut off is finished by running it again.
package refresh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"connectguard/hook/rules"
	"connectguard/internal/report"
	"connectguard/internal/survey"
)

// Options say what to refresh, and how carefully.
type Options struct {
	Apply  bool
	Filter survey.Filter
	// Replace allows stopping a whole allocation where a restart would not help.
	Replace bool
	// Exec allows `envoy --version` inside a task.
	Exec bool
	// MinHealthy is how long a sidecar must stay healthy, and Timeout how long
	// all that may take for one.
	MinHealthy, Timeout time.Duration
	// Done is told of each sidecar that -apply has dealt with, as it goes.
	Done func(Item)
}

// Action is how a sidecar gets a new Envoy. The values are a contract.
type Action string

// The actions.
const (
	Restart Action = "restart"
	Replace Action = "replace"
	// None means that nothing which refresh may do would help.
	None Action = "none"
)

// Outcome is what became of a sidecar. The values are a contract.
type Outcome string

// The outcomes.
const (
	Planned   Outcome = "planned"
	Blocked   Outcome = "blocked"
	Refreshed Outcome = "refreshed"
	// Gone had stopped or been restarted by the time that its turn came.
	Gone   Outcome = "gone"
	Failed Outcome = "failed"
)

// Item is one too-old sidecar or gateway and what became of it.
type Item struct {
	Node       string  `json:"node"`
	Namespace  string  `json:"namespace"`
	Job        string  `json:"job"`
	Allocation string  `json:"allocation"`
	Task       string  `json:"task"`
	From       string  `json:"from"`
	To         string  `json:"to,omitempty"`
	Action     Action  `json:"action"`
	Outcome    Outcome `json:"outcome"`
	Detail     string  `json:"detail,omitempty"`
}

// Result is what a run did. Its findings are the sidecars that are still too old.
type Result struct {
	report.Report
	Sidecars []Item `json:"sidecars"`
}

var errInterrupted = errors.New("interrupted; run the same command again to go on")

type refresher struct {
	*survey.Survey
	options Options
	targets []*target
}

// target is a too-old proxy.
type target struct {
	*survey.Proxy
	finding rules.Finding
	item    Item
}

// Run lists the too-old sidecars and, with Apply, refreshes them. A Result with
// sidecars may come with an error, and then says how far the run got.
func Run(ctx context.Context, cluster survey.Cluster, options Options) (Result, error) {
	s, err := survey.Take(ctx, cluster, survey.Options{Jobs: true, Filter: options.Filter})
	if err != nil {
		return Result{}, err
	}
	if err := cmp.Or(s.AllocsErr, s.JobsErr, s.NodesErr, s.CatalogErr); err != nil {
		return Result{}, err
	}
	r := &refresher{Survey: s, options: options}
	var result Result
	if result.Skipped, err = r.find(ctx); err != nil {
		return Result{}, err
	}
	if options.Apply {
		err = r.apply(ctx)
	}
	for _, t := range r.targets {
		result.Sidecars = append(result.Sidecars, t.item)
		switch t.item.Outcome {
		case Planned:
			t.finding.Fix = "run `connectguard refresh -apply`"
			if t.item.Action == Replace {
				t.finding.Fix = "run `connectguard refresh -apply -replace`"
			}
		case Blocked, Failed:
			t.finding.Fix = t.item.Detail
		default:
			continue
		}
		result.Findings = append(result.Findings, t.Place(t.finding))
	}
	return result, err
}

// find fills in the targets, and returns the proxies that it could not judge.
func (r *refresher) find(ctx context.Context) (skipped []report.Skipped, err error) {
	if r.options.Filter != (survey.Filter{}) && len(r.Proxies) == 0 {
		return nil, errors.New("no running sidecar or gateway matches -namespace, -job and -node; check their spelling, and that the token has read-job there")
	}
	r.visit(ctx, r.Proxies...)
	if err := r.FindVersions(ctx, r.Proxies, survey.VersionOptions{Exec: r.options.Exec}); err != nil {
		return nil, err
	}
	for _, proxy := range r.Proxies {
		finding, found, err := r.CheckEnvoy(proxy, nil)
		if err != nil {
			reason := fmt.Sprintf("the Envoy of %s: %v", proxy.Service, err)
			skipped = append(skipped, report.Skipped{Rule: rules.EnvoyTooOld.ID, Node: proxy.Alloc.NodeName, Reason: reason})
		} else if found && finding.Rule == rules.EnvoyTooOld.ID {
			t := &target{Proxy: proxy, finding: finding, item: Item{
				Node: proxy.Alloc.NodeName, Namespace: proxy.Alloc.Namespace, Job: proxy.Alloc.JobID,
				Allocation: proxy.Alloc.ID, Task: proxy.Task.Name, From: proxy.Envoy.Version.String(),
			}}
			r.plan(t)
			r.targets = append(r.targets, t)
		}
	}
	if len(skipped) > 0 && len(skipped) == len(r.Proxies) {
		return nil, fmt.Errorf("no sidecar could be checked: %s", skipped[0].Reason)
	}
	return skipped, nil
}

// visit learns the Envoy list of the proxies' own Consul agents.
func (r *refresher) visit(ctx context.Context, proxies ...*survey.Proxy) {
	var nodes []string
	for _, proxy := range proxies {
		nodes = append(nodes, r.ConsulNode(proxy.Node))
	}
	slices.Sort(nodes)
	r.Visit(ctx, slices.Compact(nodes), nil)
}

func (r *refresher) apply(ctx context.Context) error {
	for i, t := range r.targets {
		if t.item.Outcome != Planned {
			continue
		}
		label := fmt.Sprintf("%d of %d, %s in %.8s", i+1, len(r.targets), t.Service, t.Alloc.ID)
		err := r.refresh(ctx, t, func(doing string) { r.Progress("%s: %s", label, doing) })
		if ctx.Err() != nil && err != nil {
			return errInterrupted
		}
		if err != nil {
			t.item.Outcome, t.item.Detail = Failed, err.Error()
		}
		r.options.Done(t.item)
		if err != nil {
			return nil // the first failure ends the run, and its finding says why
		}
	}
	return nil
}
