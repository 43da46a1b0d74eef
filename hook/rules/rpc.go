package rules

import (
	"fmt"

	"connectguard/internal/text"
)

// RPCFails reports an agent that answers for itself but cannot call a server.
// The servers are the host:port of each one that is alive in its gossip.
func RPCFails(agent string, servers []string, cause string) Finding {
	subject := DescribeAgent(agent)
	finding := Finding{Rule: ConsulRPC.ID, Severity: Error, Subject: subject, Value: "rpc"}
	cause = text.Clip(cause, 2*maxNameBytes)
	if len(servers) == 0 {
		finding.Message = fmt.Sprintf("%s cannot call a server and shows none alive in its gossip, so nothing that it registers reaches the catalog (%s)", subject, cause)
		finding.Fix = "check retry_join in the agent's config, and open ports 8301 (TCP and UDP) and 8300 (TCP) to every Consul server"
		return finding
	}
	finding.Message = fmt.Sprintf("%s gossips but cannot call a server at %s, so nothing that it registers reaches the catalog (%s)", subject, Enumerate(servers), cause)
	finding.Fix = fmt.Sprintf("open TCP from this node to %s; if it is open, compare the agent's TLS settings with the servers'", Enumerate(servers))
	return finding
}

// NoLeader reports servers that answer but have elected no leader. That is the
// servers' fault and not the node's, and elections end, so it is a warning.
func NoLeader(agent string) Finding {
	subject := DescribeAgent(agent)
	return Finding{
		Rule: ConsulRPC.ID, Severity: Warning, Subject: subject, Value: "no-leader",
		Message: subject + " reaches a server, but the servers have no leader, so nothing that it registers reaches the catalog",
		Fix:     "restore a quorum of Consul servers; `consul operator raft list-peers -stale` shows them",
	}
}

// NotInCatalog reports an agent that cannot be asked, and whose node has long run
// proxies that the catalog does not show.
func NotInCatalog(agent string, services []string) Finding {
	subject := DescribeAgent(agent)
	return Finding{
		Rule: ConsulRPC.ID, Severity: Warning, Subject: subject, Value: "not-synced",
		Message: fmt.Sprintf("%s gossips, but the proxies of %s that run on its node are not in the catalog", subject, Enumerate(services)),
		Fix:     "run `connectguard doctor` on that node for the cause; most often TCP port 8300 to the Consul servers is blocked",
	}
}

// NameTaken is the Value of the finding about an agent whose name another node holds.
const NameTaken = "name-taken"

// SyncFacts compares an agent that reaches the leader with its node in the catalog.
type SyncFacts struct {
	Agent, AgentID string
	// CatalogID and CatalogAddress are those of the node that has the agent's name.
	CatalogID, CatalogAddress string
	// Services counts the agent's services, and Missing names those that have
	// been out of the catalog for longer than a sync takes.
	Services int
	Missing  []string
}

// CheckSync applies the second half of ConsulRPC.
func CheckSync(f SyncFacts) (Finding, bool) {
	subject := DescribeAgent(f.Agent)
	finding := Finding{Rule: ConsulRPC.ID, Severity: Error, Subject: subject}
	switch {
	case f.AgentID != "" && f.CatalogID != "" && f.AgentID != f.CatalogID:
		finding.Value = NameTaken
		finding.Message = fmt.Sprintf("%s has node id %s, but in the catalog node id %s at %s holds that name, so none of its services sync",
			subject, text.Clip(f.AgentID, maxNameBytes), text.Clip(f.CatalogID, maxNameBytes), text.Clip(f.CatalogAddress, maxNameBytes))
		finding.Fix = "give this agent a node_name of its own; or, if the other node is gone for good, remove it with `consul force-leave -prune`"
	case len(f.Missing) > 0:
		finding.Value = "not-synced"
		finding.Message = fmt.Sprintf("%s reaches the leader, but the catalog lacks %d of its %d services (%s)", subject, len(f.Missing), f.Services, Enumerate(f.Missing))
		finding.Fix = "look for \"failed to sync\" or \"blocked by ACLs\" in the agent's log: its agent token needs node:write, and each service's token service:write"
		if len(f.Missing) < f.Services { // the node syncs, so the fault is those services' own
			finding.Severity = Warning
		}
	default:
		return Finding{}, false
	}
	return finding, true
}
