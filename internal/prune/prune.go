// Package prune removes dead entries from Consul, and puts them back.
//
// It removes only what rules.CheckEntry proves dead, or suspects and the operator
// names. It saves each entry first, never removes a node, and keeps no state of
// its own, so a run that was cut off is finished by running it again.
package prune

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"connectguard/hook/rules"
	"connectguard/internal/remote"
	"connectguard/internal/report"
	"connectguard/internal/survey"
)

// Options say what to remove.
type Options struct {
	Apply bool
	// Node narrows the list to one Consul node. ServiceIDs narrow it further, and
	// let suspects go.
	Node       string
	ServiceIDs []string
	// Max is the most entries that one run may remove.
	Max int
	// Backup is the file that receives the entries before they go.
	Backup string
	// Watch is how long removed entries must stay gone.
	Watch time.Duration
}

// Outcome is what became of an entry. The values are a contract.
type Outcome string

// The outcomes.
const (
	// Dead would be removed by -apply, and Suspect only when named.
	Dead    Outcome = "dead"
	Suspect Outcome = "suspect"
	Removed Outcome = "removed"
	// Absent was named but is not in the catalog.
	Absent Outcome = "absent"
	// Returned was removed, and is in the catalog again or still.
	Returned Outcome = "returned"
	Failed   Outcome = "failed"
	// Saved would be put back by -restore -apply, and Present need not be.
	Saved    Outcome = "saved"
	Present  Outcome = "present"
	Restored Outcome = "restored"
)

// Item is one entry and what became of it.
type Item struct {
	Node      string  `json:"node"`
	ServiceID string  `json:"service_id"`
	Service   string  `json:"service,omitempty"`
	Outcome   Outcome `json:"outcome"`
	Detail    string  `json:"detail,omitempty"`
}

// Result is what a run did. Its findings are the entries that are left.
type Result struct {
	report.Report
	Entries []Item `json:"entries"`
	Backup  string `json:"backup,omitempty"`
}

// candidate is a stale entry on its way out.
type candidate struct {
	survey.Stale
	outcome Outcome
	detail  string
	// owner is the live agent that holds the entry, if one does.
	owner *remote.Consul
}

func (c *candidate) fail(err error) { c.outcome, c.detail = Failed, err.Error() }

// Run lists the stale entries and, with Apply, removes them. A Result with
// entries may come with an error, and then says how far the run got.
func Run(ctx context.Context, cluster survey.Cluster, options Options) (Result, error) {
	s, err := survey.Take(ctx, cluster, survey.Options{})
	if err != nil {
		return Result{}, err
	}
	if s.CatalogErr != nil {
		return Result{}, s.CatalogErr
	}
	stale, err := s.FindStale(ctx)
	if err != nil {
		return Result{}, err
	}
	result := Result{Report: report.Report{Skipped: gaps(s)}}
	candidates, err := choose(ctx, s, stale, options, &result)
	if err != nil {
		return Result{}, err
	}

	going := slices.DeleteFunc(slices.Clone(candidates), func(c *candidate) bool { return !c.Proven() && len(options.ServiceIDs) == 0 })
	if options.Apply && len(going) > options.Max {
		return Result{}, fmt.Errorf("%d entries would go, which is more than -max %d, so none was removed; read the list without -apply, then raise -max or narrow it with -node", len(going), options.Max)
	}
	if options.Apply && len(going) > 0 {
		result.Backup, err = remove(ctx, s, going, options)
	}

	for _, c := range candidates {
		result.Entries = append(result.Entries, Item{c.Node, c.ID, c.Service, c.outcome, c.detail})
		switch c.outcome {
		case Failed, Returned:
			c.Finding.Severity, c.Finding.Fix = rules.Error, c.detail
			fallthrough
		case Dead, Suspect:
			result.Findings = append(result.Findings, c.Finding)
		}
	}
	return result, err
}

// gaps says what the list may lack.
func gaps(s *survey.Survey) (skipped []report.Skipped) {
	if s.Hidden != "" {
		skipped = append(skipped, report.Skipped{Rule: rules.StaleEntry.ID, Reason: s.Hidden})
	}
	if s.AllocsErr != nil && slices.ContainsFunc(s.Entries, func(e *survey.Entry) bool { return e.AllocID != "" }) {
		skipped = append(skipped, report.Skipped{Rule: rules.StaleEntry.ID, Reason: "whether entries outlived their allocations: " + s.AllocsErr.Error()})
	}
	return skipped
}

// choose narrows the stale entries to those that the options name.
func choose(ctx context.Context, s *survey.Survey, stale []survey.Stale, options Options, result *Result) ([]*candidate, error) {
	var candidates []*candidate
	for _, entry := range stale {
		if (options.Node == "" || entry.Node == options.Node) && (len(options.ServiceIDs) == 0 || slices.Contains(options.ServiceIDs, entry.ID)) {
			outcome := Suspect
			if entry.Proven() {
				outcome = Dead
			}
			candidates = append(candidates, &candidate{Stale: entry, outcome: outcome})
		}
	}
	for _, id := range options.ServiceIDs {
		if slices.ContainsFunc(candidates, func(c *candidate) bool { return c.ID == id }) {
			continue
		}
		ref := remote.EntryRef{Node: options.Node, ID: id}
		absent, err := s.Consul.Absent(ctx, []remote.EntryRef{ref})
		if err != nil {
			return nil, err
		}
		if !absent[ref] {
			return nil, fmt.Errorf("entry %q on node %q is not listed as dead or suspect, so prune leaves it alone, and nothing was removed; `connectguard prune` shows the list", id, options.Node)
		}
		result.Entries = append(result.Entries, Item{Node: options.Node, ServiceID: id, Outcome: Absent, Detail: "the catalog has no such entry"})
	}
	return candidates, nil
}

// errInterrupted replaces the context's error, to say that nothing is half done.
var errInterrupted = errors.New("interrupted; run the same command again to go on")
