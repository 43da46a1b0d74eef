package survey

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"connectguard/hook/rules"
	"connectguard/internal/consul"
	"connectguard/internal/remote"
	"connectguard/internal/report"
)

// Stale is an entry that is dead, or suspected to be.
type Stale struct {
	*Entry
	Finding report.Finding
	// ParentGone says that the verdict rests on the catalog lacking this sidecar's parent.
	ParentGone bool
}

// Proven reports whether there is positive proof that the entry is dead.
func (s Stale) Proven() bool { return s.Finding.Severity == rules.Error }

// FindStale applies stale-entry to the catalog.
func (s *Survey) FindStale(ctx context.Context) ([]Stale, error) {
	var parents []remote.EntryRef
	for _, entry := range s.Entries {
		if parent, ok := entry.Parent(); ok && s.entries[parent] == nil {
			parents = append(parents, parent)
		}
	}
	gone, err := s.Consul.Absent(ctx, parents)
	if err != nil {
		return nil, err
	}

	ours, clients, newest := s.clientsAndPods()
	var stale []Stale
	var refs []remote.EntryRef
	for _, entry := range s.Entries {
		if entry.ID == "consul" { // a server's own, which the leader keeps
			continue
		}
		parent, hasParent := entry.Parent()
		facts := rules.EntryFacts{
			ServiceID: entry.ID, Service: entry.Service, Node: entry.NodeState, Alloc: s.allocState(entry),
			HasClient: ours[entry.Node] || clients[entry.Node], ForeignClient: s.Nodes != nil && clients[entry.Node] && !ours[entry.Node] && entry.AllocID != "",
			ParentGone: hasParent && gone[parent], ParentGuessed: entry.ParentID == "" && entry.AllocID == "",
			Failing: entry.Failing != "" || entry.AliasFailing != "", Answering: entry.Answering,
		}
		if facts.Node == rules.NodeGone && s.Members[entry.Node].Alive { // it is back, and the catalog will follow
			facts.Node = rules.NodeAlive
		}
		if twin := newest[entry.pod()]; twin != nil && twin.Node != entry.Node {
			facts.MovedTo = twin.Node
		}
		if finding, found := rules.CheckEntry(facts); found {
			stale, refs = append(stale, Stale{entry, s.Place(entry, finding), facts.ParentGone && facts.Alloc != rules.AllocFinished}), append(refs, entry.EntryRef)
		}
	}

	// An allocation that ended while we read has taken its entries with it.
	if gone, err = s.Consul.Absent(ctx, refs); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(stale, func(s Stale) bool { return gone[s.EntryRef] }), nil
}

// clientsAndPods returns the Consul nodes of this Nomad's clients, those with any
// live Nomad client, and the newest entry of each pod.
func (s *Survey) clientsAndPods() (ours, clients map[string]bool, newest map[podKey]*Entry) {
	ours, clients, newest = map[string]bool{}, map[string]bool{}, map[podKey]*Entry{}
	for _, node := range s.Nodes {
		ours[s.ConsulNode(node)] = true
	}
	for _, entry := range s.Entries {
		if entry.IsNomadClient() && entry.Failing == "" {
			clients[entry.Node] = true
		}
		if known := newest[entry.pod()]; entry.NodeState == rules.NodeVirtual && (known == nil || known.CreateIndex < entry.CreateIndex) {
			newest[entry.pod()] = entry
		}
	}
	return ours, clients, newest
}

type podKey struct{ service, pod string }

// pod falls back on the id, which Consul's controller makes from the pod's name.
func (e *Entry) pod() podKey { return podKey{e.Service, cmp.Or(e.Pod, e.ID)} }

// Parent names the service that a sidecar was registered with.
func (e *Entry) Parent() (remote.EntryRef, bool) {
	ref := e.EntryRef
	id, isSidecar := strings.CutSuffix(e.ID, consul.SidecarSuffix)
	ref.ID = cmp.Or(e.ParentID, id)
	return ref, isSidecar && e.Kind == rules.Sidecar && ref.ID != ""
}

func (s *Survey) allocState(entry *Entry) rules.AllocState {
	switch alloc := s.Allocs[entry.AllocID]; {
	case entry.AllocID == "" || s.AllocsErr != nil:
		return rules.AllocNotAsked
	case alloc == nil:
		return rules.AllocUnlisted
	default:
		return alloc.state()
	}
}

// Place says where a finding about an entry was made.
func (s *Survey) Place(entry *Entry, finding rules.Finding) report.Finding {
	placed := report.Finding{Finding: finding, Node: entry.Node, Allocation: entry.AllocID}
	if alloc := s.Allocs[entry.AllocID]; alloc != nil {
		placed.Namespace, placed.Job = alloc.Namespace, alloc.JobID
	}
	return placed
}
