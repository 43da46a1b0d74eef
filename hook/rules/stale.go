package rules

import (
	"fmt"

	"connectguard/internal/text"
)

// NodeState is what stands behind a node of the Consul catalog.
type NodeState int

// The states of a node.
const (
	// NodeAlive has an agent that gossips.
	NodeAlive NodeState = iota
	// NodeGone had an agent, and the servers say that it has failed.
	NodeGone
	// NodeAgentless was registered straight into the catalog.
	NodeAgentless
	// NodeExternal is agentless and says that it stands for something outside Consul.
	NodeExternal
	// NodeVirtual belongs to Consul's controller for Kubernetes.
	NodeVirtual
)

// AllocState is what Nomad says of the allocation that an entry was made for.
type AllocState int

// The states of an allocation.
const (
	// AllocNotAsked is for an entry that is not Nomad's, or a Nomad that cannot be read.
	AllocNotAsked AllocState = iota
	// AllocUnlisted may be collected, hidden by ACLs, or another cluster's.
	AllocUnlisted
	AllocLive
	// AllocLost is on a client that stopped answering, where it may still run.
	AllocLost
	AllocFinished
)

// EntryFacts is what is known about one entry of the catalog.
type EntryFacts struct {
	ServiceID, Service string
	Node               NodeState
	Alloc              AllocState
	// HasClient says that some Nomad client uses the node's agent, and
	// ForeignClient that it belongs to another cluster than the one that was read.
	HasClient, ForeignClient bool
	// ParentGone is set when Consul confirmed that a sidecar's parent does not
	// exist. ParentGuessed says that only the sidecar's id suggests a parent.
	ParentGone, ParentGuessed bool
	// Failing says that a check of the entry is critical. Answering says that one
	// which tries the service itself passes.
	Failing, Answering bool
	// MovedTo is the virtual node that has a newer entry for the same pod.
	MovedTo string
}

// CheckEntry applies StaleEntry. An Error rests on positive proof that the entry
// is dead, and is all that prune removes unasked. A Warning is a suspicion.
func CheckEntry(f EntryFacts) (Finding, bool) {
	severity, why := f.staleness()
	if why == "" {
		return Finding{}, false
	}
	subject := fmt.Sprintf("entry %q of service %q", text.Clip(f.ServiceID, 2*maxNameBytes), text.Clip(f.Service, maxNameBytes))
	finding := Finding{
		Rule: StaleEntry.ID, Severity: severity, Subject: subject, Value: f.ServiceID,
		Message: subject + " " + why, Fix: "run `connectguard prune -apply`",
	}
	if severity == Warning {
		finding.Fix = "if it is dead, run `connectguard prune -apply -node NODE -service-id ID`"
	}
	return finding, true
}

func (f EntryFacts) staleness() (Severity, string) {
	switch {
	case f.Node == NodeVirtual && f.Failing && f.MovedTo != "":
		return Warning, fmt.Sprintf("is critical, and its pod has a newer entry on node %q", text.Clip(f.MovedTo, maxNameBytes))
	case f.Node == NodeVirtual && f.Failing && f.ParentGone:
		return Warning, "is critical, and is the sidecar of a service that is no longer registered"
	case f.Node == NodeVirtual, f.Node == NodeExternal:
		return "", ""
	case f.Alloc == AllocFinished:
		return Error, "belongs to an allocation that has finished"
	case f.Alloc == AllocLive && f.Node == NodeGone:
		return Warning, "is on a node whose Consul agent has failed, but Nomad has its allocation as running: start that agent again"
	case f.Alloc == AllocLive:
		return "", ""
	case f.Node == NodeGone:
		return Error, "is on a node that is gone: its Consul agent has failed"
	case f.ParentGone && f.ParentGuessed && f.Answering:
		return "", ""
	case f.ParentGone && (f.ParentGuessed || f.Answering || f.ForeignClient):
		return Warning, "is a sidecar with no parent, but may still be in use"
	case f.ParentGone:
		return Error, "is the sidecar of a service that is no longer registered"
	case f.Alloc == AllocLost:
		return Warning, "belongs to an allocation that Nomad has lost, which may still run"
	// A client would have removed an entry that it does not know.
	case f.Alloc == AllocUnlisted && f.Failing && !f.HasClient:
		return Warning, "is critical, and this Nomad lists no such allocation; it may be another cluster's, or hidden by ACLs"
	}
	return "", ""
}
