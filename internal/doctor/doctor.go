// Package doctor checks a cluster through Nomad's and Consul's APIs. It needs
// nothing on the nodes, and no Nomad. It changes nothing, and whatever it cannot
// check goes into the report with the reason.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"connectguard/hook/rules"
	"connectguard/internal/envoy"
	"connectguard/internal/report"
	"connectguard/internal/survey"
)

// Options say what to check.
type Options struct {
	// Target is the list of the Consul to be upgraded to. Nil judges by each node's own.
	Target envoy.List
	// Exec allows `envoy --version` inside a task.
	Exec bool
	// OneAgent asks no Consul agent but the one that was addressed.
	OneAgent bool
	// Host is this node's config, to be checked in depth.
	Host *Host
	// SyncGrace overrides agentcheck.DefaultSyncGrace.
	SyncGrace time.Duration
}

// Unchecked is the error of a run that could check nothing. It comes with a report.
type Unchecked struct{ error }

type doctor struct {
	*survey.Survey
	options Options
	report  report.Report
	byNode  map[string][]*survey.Entry
}

// Run checks the cluster. The error is ctx's, or an Unchecked.
func Run(ctx context.Context, cluster survey.Cluster, options Options) (report.Report, error) {
	surveyed, err := survey.Take(ctx, cluster, survey.Options{Stale: true, Jobs: true})
	if err != nil {
		return report.Report{}, err
	}
	d := &doctor{Survey: surveyed, options: options, byNode: map[string][]*survey.Entry{}}
	for _, entry := range d.Entries {
		d.byNode[entry.Node] = append(d.byNode[entry.Node], entry)
	}
	d.checkHost(ctx)
	d.checkCatalog(ctx)
	d.checkAgents(ctx)
	d.checkGates()
	d.checkEnvoys(ctx)
	if err := ctx.Err(); err != nil {
		return report.Report{}, err
	}
	d.tidy()

	return d.report, d.unchecked()
}

// unchecked returns an Unchecked if there was nothing to judge by. Without
// Consul, Nomad is of use only with a target or with guards on its nodes.
func (d *doctor) unchecked() error {
	guarded := slices.ContainsFunc(d.ReadyNodes(), func(node *survey.Node) bool { return node.Guard.Running })
	switch {
	case d.CatalogErr == nil, d.Self.Err == nil, d.options.Host != nil, guarded, d.options.Target != nil && d.AllocsErr == nil:
		return nil
	case d.AllocsErr != nil:
		return Unchecked{fmt.Errorf("nothing could be checked: %w. Also, %w", d.CatalogErr, d.AllocsErr)}
	}
	return Unchecked{fmt.Errorf("nothing could be checked: %w", d.CatalogErr)}
}

func (d *doctor) add(node string, finding rules.Finding) {
	d.report.Findings = append(d.report.Findings, report.Finding{Finding: finding, Node: node})
}

func (d *doctor) skip(node string, why error, ids ...rules.ID) {
	for _, id := range ids {
		d.report.Skipped = append(d.report.Skipped, report.Skipped{Rule: id, Node: node, Reason: why.Error()})
	}
}

// tidy puts the report in the rules' order, and says each thing once.
func (d *doctor) tidy() {
	all := rules.All()
	rank := func(id rules.ID) int { return slices.IndexFunc(all, func(r rules.Rule) bool { return r.ID == id }) }
	slices.SortStableFunc(d.report.Findings, func(a, b report.Finding) int { return cmp.Compare(rank(a.Rule), rank(b.Rule)) })
	slices.SortFunc(d.report.Skipped, func(a, b report.Skipped) int {
		return cmp.Or(cmp.Compare(rank(a.Rule), rank(b.Rule)), strings.Compare(a.Reason, b.Reason), strings.Compare(a.Node, b.Node))
	})
	d.report.Skipped = slices.Compact(d.report.Skipped)
}

// checkCatalog applies the rules that the catalog alone decides.
func (d *doctor) checkCatalog(ctx context.Context) {
	ids := []rules.ID{rules.LoopbackAddress.ID, rules.UnroutableAddress.ID, rules.StaleEntry.ID, rules.DuplicateAddress.ID}
	if d.CatalogErr != nil {
		d.skip("", d.CatalogErr, ids...)
		return
	}
	if d.Hidden != "" {
		d.skip("", errors.New(d.Hidden), rules.CouldNotCheck.ID)
	}

	stale, err := d.FindStale(ctx)
	if err != nil {
		d.skip("", err, rules.StaleEntry.ID)
	}
	if d.AllocsErr != nil && slices.ContainsFunc(d.Entries, func(e *survey.Entry) bool { return e.AllocID != "" }) {
		d.skip("", fmt.Errorf("whether entries outlived their allocations: %w", d.AllocsErr), rules.StaleEntry.ID)
	}
	dead := map[*survey.Entry]bool{}
	for _, entry := range stale {
		dead[entry.Entry] = true
		d.report.Findings = append(d.report.Findings, entry.Finding)
	}

	var sidecars []rules.Advertised
	for _, entry := range d.Entries {
		if dead[entry] { // where a dead entry points is of no interest
			continue
		}
		if finding, found := d.CheckAddress(entry, d.bridgeOf(entry.Node)); found {
			d.report.Findings = append(d.report.Findings, d.Place(entry, finding))
		} else if entry.Kind == rules.Sidecar && entry.NodeState == rules.NodeAlive {
			sidecars = append(sidecars, rules.Advertised{Node: entry.Node, NodeAddress: entry.NodeAddress, Address: cmp.Or(entry.Address, entry.NodeAddress), Port: entry.Port})
		}
	}
	for _, finding := range rules.CheckDuplicates(sidecars) {
		d.add("", finding)
	}
}
