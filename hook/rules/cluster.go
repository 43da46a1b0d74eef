package rules

// SharedConsulAgent is the rule against two Nomad clients on one Consul agent.
var SharedConsulAgent = Rule{
	ID:      "shared-consul-agent",
	Summary: "Two Nomad clients use one Consul agent.",
	AtStart: "warn",
	Cause:   "Each client removes the Nomad services that it does not know, so the two keep removing each other's and services flap.",
	Confirm: "`curl 127.0.0.1:8500/v1/agent/services` lists more than one `_nomad-client-` entry, and a different Nomad client answers at each. " +
		"A client that crashed and came back at another address also has two entries, and is no fault.",
	Fix: "Run one Consul agent per Nomad client, and point each client's `consul.address` at its own.",
}

// ConsulRPC is the rule for an agent that gossips but cannot sync.
var ConsulRPC = Rule{
	ID:      "consul-rpc",
	Summary: "The agent gossips but cannot call a server, or its services do not reach the catalog.",
	AtStart: "warn",
	Cause: "Gossip uses port 8301 and RPC port 8300. With only the first open the agent looks alive, but nothing that it registers reaches the catalog. " +
		"The same happens when another node id holds the agent's name, as after a rebuild or a clone, or when its token may not write.",
	Confirm: "`consul members` works while `curl 127.0.0.1:8500/v1/status/leader` fails. " +
		"If the leader answers, compare `/v1/agent/services` with `/v1/catalog/node/<name>`, and the node ids in `/v1/agent/self` and there.",
	Fix: "Open TCP port 8300 from the node to every Consul server. For a name that is taken, give the agent a `node_name` of its own, " +
		"or remove the other node with `consul force-leave -prune`.",
}

// StaleEntry is the rule for a Consul entry that outlived what it stood for.
var StaleEntry = Rule{
	ID:      "stale-entry",
	Summary: "A Consul entry outlived its allocation, its parent, its pod or its node.",
	AtStart: "`doctor` only",
	Cause: "Only the agent or controller that made an entry removes it. When that is gone, the entry stays, " +
		"and Nomad never removes a sidecar whose parent is gone. On agentless Kubernetes a moved pod is then listed twice, " +
		"and the log says `Unknown service ID ... for check ID`. The finding is an error when there is proof that the entry is dead, and otherwise a warning.",
	Confirm: "`curl 127.0.0.1:8500/v1/health/service/<service>` lists an instance that no longer runs.",
	Fix:     "Run `connectguard prune`, then `connectguard prune -apply`. An entry that is only suspect goes when you add `-node` and `-service-id`.",
}

// DuplicateAddress is the rule against one sidecar address on several nodes.
var DuplicateAddress = Rule{
	ID:      "duplicate-address",
	Summary: "Several nodes advertise one sidecar address.",
	AtStart: "`doctor` only",
	Cause:   "Virtual machines often share one address on their NAT interface, and Nomad picks that interface because it has the default route.",
	Confirm: "`nomad node status -verbose <node>` shows the same `unique.network.ip-address` on each.",
	Fix:     "Set `client.network_interface` to the interface that the nodes share.",
}
