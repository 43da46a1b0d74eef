package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"connectguard/hook/rules"
	"connectguard/internal/agentcheck"
	"connectguard/internal/remote"
	"connectguard/internal/survey"
)

const (
	recheckPause = 500 * time.Millisecond
	// registerWithin is how long a running proxy may be missing from the catalog.
	registerWithin = time.Minute
)

// agentView is all that is known about one Consul node.
type agentView struct {
	name    string
	clients []*survey.Node
	proxies []*survey.Proxy
	entries []*survey.Entry
	// asked is the agent's own verdict, or nil if it could not be had.
	asked *agentcheck.Result
}

// checkAgents applies the rules about a Consul agent. It asks each agent that
// answers, and judges the others by their node's guard, Nomad and the catalog.
func (d *doctor) checkAgents(ctx context.Context) {
	views := map[string]*agentView{}
	view := func(name string) *agentView {
		if views[name] == nil {
			views[name] = &agentView{name: name, entries: d.byNode[name]}
		}
		return views[name]
	}
	for _, node := range d.ReadyNodes() {
		if name := d.ConsulNode(node); name != "" {
			view(name).clients = append(view(name).clients, node)
		} else if node.ConsulName != "" {
			d.skip(node.Name, fmt.Errorf("its Consul agent is in datacenter %q; point CONSUL_HTTP_ADDR at an agent there", node.ConsulDatacenter), agentcheck.Rules()...)
		}
	}
	for _, proxy := range d.Proxies {
		if name := d.ConsulNode(proxy.Node); name != "" {
			view(name).proxies = append(view(name).proxies, proxy)
		}
	}
	for _, name := range d.LiveMembers() {
		view(name)
	}
	for name, result := range d.askAgents(ctx) {
		view(name).asked = &result
	}
	if len(views) == 0 {
		d.skip("", d.Self.Err, agentcheck.Rules()...)
	}
	for _, name := range slices.Sorted(maps.Keys(views)) {
		d.judgeAgent(views[name])
	}
}

// askAgents checks each agent that answers, and again while one has services on
// their way to the catalog.
func (d *doctor) askAgents(ctx context.Context) map[string]agentcheck.Result {
	var mu sync.Mutex
	results := map[string]agentcheck.Result{}
	settling := map[string]func(){}
	check := func(name string, agent *remote.Consul, options agentcheck.Options) {
		options.SyncGrace = d.options.SyncGrace
		checker := agentcheck.New(agent.API, options)
		var again func()
		again = func() {
			defer agent.Close()
			result := checker.Check(ctx)
			for id, err := range result.Unchecked {
				if explained := agent.Explain(err); remote.Status(explained) != 0 {
					result.Unchecked[id] = explained
				}
			}
			mu.Lock()
			defer mu.Unlock()
			results[name], settling[name] = result, again
			if !result.Settling {
				delete(settling, name)
			}
		}
		again()
	}

	if d.Self.Answered() {
		check(d.Self.NodeName, d.Consul, agentcheck.Options{Nomad: d.nomadConsul()})
	}
	if !d.options.OneAgent {
		others := slices.DeleteFunc(d.LiveMembers(), func(name string) bool { return name == d.Self.NodeName })
		d.Visit(ctx, others, func(name string, agent *remote.Consul) { check(name, agent, agentcheck.Options{}) })
	}
	// A busy agent always has something on its way, so the wait has an end of its own.
	deadline := time.Now().Add(cmp.Or(d.options.SyncGrace, agentcheck.DefaultSyncGrace) + 2*recheckPause)
	for last := false; len(settling) > 0 && !last && remote.Pause(ctx, recheckPause) == nil; {
		last = time.Now().After(deadline)
		d.Progress("waiting for %d Consul agents to sync", len(settling))
		for _, again := range maps.Clone(settling) {
			again()
		}
	}
	return results
}

func (d *doctor) judgeAgent(view *agentView) {
	fromAfar := map[rules.ID]func(*agentView) (rules.Finding, bool, bool){
		rules.XDSUnreachable.ID: d.xdsFromAfar, rules.SharedConsulAgent.ID: d.sharedFromAfar, rules.ConsulRPC.ID: d.rpcFromAfar,
	}
	for _, id := range agentcheck.Rules() {
		direct, found, unchecked := d.direct(view, id)
		inferred, suspected, cleared := fromAfar[id](view)
		watched, standing, guarded := view.watched(id)
		switch {
		case id == rules.SharedConsulAgent.ID && view.nameTaken():
		case id == rules.SharedConsulAgent.ID && suspected && (inferred.Severity == rules.Error || !found):
			d.add(view.name, inferred) // Nomad knows the clients' names
		case found:
			if finding, matters := d.weigh(view, direct); matters {
				d.add(view.name, finding)
			}
		case standing: // the watch sees Nomad's config, which we may not
			d.add(view.name, watched)
		case unchecked == nil:
		case suspected:
			d.add(view.name, inferred)
		case !guarded && !cleared && d.concerns(view, id):
			d.skip(view.name, unchecked, id)
		}
	}
}

// direct returns the agent's own verdict on a rule, or why there is none.
func (d *doctor) direct(view *agentView, id rules.ID) (rules.Finding, bool, error) {
	if view.asked == nil {
		why := errors.New("the node's Consul agent is not shown as alive in gossip")
		switch agent, visited := d.Visited(view.name); {
		case visited:
			why = agent.Err
		case !d.Self.Answered():
			return rules.Finding{}, false, d.Self.Err
		case d.options.OneAgent:
			why = errors.New("-one-agent was given")
		}
		return rules.Finding{}, false, fmt.Errorf("%w; run doctor on the node, or install connectguard there", why)
	}
	for _, finding := range view.asked.Findings {
		switch {
		case finding.Rule != id:
		case id == rules.SharedConsulAgent.ID && finding.Severity == rules.Warning:
			return rules.Finding{}, false, fmt.Errorf("Nomad answers at %s, which may be addresses of one host; run doctor on the node", finding.Value) //nolint:staticcheck // a name
		default:
			return finding, true, nil
		}
	}
	err := view.asked.Unchecked[id]
	if errors.Is(err, agentcheck.ErrNomadUnknown) {
		err = fmt.Errorf("%w; run `connectguard doctor -config PATH` on the node", err)
	}
	return rules.Finding{}, false, err
}

func (v *agentView) nameTaken() bool {
	return v.asked != nil && slices.ContainsFunc(v.asked.Findings, func(f rules.Finding) bool { return f.Value == rules.NameTaken })
}

func (v *agentView) hasClient() bool {
	return len(v.clients) > 0 || slices.ContainsFunc(v.entries, (*survey.Entry).IsNomadClient)
}

func (v *agentView) hasProxies() bool {
	return len(v.proxies) > 0 || slices.ContainsFunc(v.entries, func(e *survey.Entry) bool { return e.Kind != "" && e.Kind != rules.Native })
}

// concerns reports whether a rule means anything on this agent. A server, or a
// node outside the mesh, has no use for a gRPC port.
func (d *doctor) concerns(view *agentView, id rules.ID) bool {
	switch id {
	case rules.XDSUnreachable.ID:
		return view.hasClient() || view.hasProxies() || (view.name == d.Self.NodeName && (d.options.Host != nil || !d.Members[view.name].Server))
	case rules.SharedConsulAgent.ID:
		return view.hasClient() || d.CatalogErr != nil || d.Hidden != ""
	}
	return true
}

// weigh lowers a gRPC fault to what it means on this node.
func (d *doctor) weigh(view *agentView, finding rules.Finding) (rules.Finding, bool) {
	inDepth := d.options.Host != nil && view.name == d.Self.NodeName
	if finding.Rule != rules.XDSUnreachable.ID || view.hasProxies() || inDepth {
		return finding, true
	}
	// Nomad keeps Connect tasks off a node whose port is off, but not off a broken one.
	if !view.hasClient() || finding.Value == rules.GRPCOff("").Value {
		finding.Severity = rules.Warning
	}
	return finding, d.concerns(view, finding.Rule)
}

// watched returns what the node's own guard has found.
func (v *agentView) watched(id rules.ID) (finding rules.Finding, standing, guarded bool) {
	for _, node := range v.clients {
		guarded = guarded || len(node.Guard.Supported) > 0 // it can read its agent
		if slices.Contains(node.Guard.Findings, id) {
			return standingFinding(node, id), true, true
		}
	}
	return rules.Finding{}, false, guarded
}

func (d *doctor) xdsFromAfar(view *agentView) (finding rules.Finding, suspected, cleared bool) {
	for _, node := range view.clients {
		if port, err := strconv.Atoi(node.Attributes["consul.grpc"]); err == nil && port <= 0 {
			finding = rules.GRPCOff("every sidecar on node " + strconv.Quote(node.Name))
			finding.Severity = rules.Warning // Nomad may have read this before a change
			finding.Message += " (as Nomad last saw it)"
			return finding, true, false
		}
	}
	return rules.Finding{}, false, false
}

func (d *doctor) sharedFromAfar(view *agentView) (finding rules.Finding, suspected, cleared bool) {
	var entries []rules.ClientEntry
	listed := map[string]bool{}
	for _, entry := range view.entries {
		if entry.IsNomadClient() {
			endpoint := net.JoinHostPort(entry.Address, strconv.Itoa(entry.Port))
			entries, listed[endpoint] = append(entries, rules.ClientEntry{Endpoint: endpoint, Checked: entry.CheckedAt}), true
		}
	}
	// A client that lost its data dir is two nodes for a moment, at one address.
	clients, seen := map[string]string{}, 0
	for _, node := range view.clients {
		if clients[node.HTTPAddr] == "" && listed[node.HTTPAddr] {
			seen++
		}
		clients[node.HTTPAddr] = fmt.Sprintf("%s (%s)", node.Name, node.HTTPAddr)
	}
	if len(clients) < 2 {
		finding, suspected = rules.CheckClientEntries(view.name, entries)
		return finding, suspected, len(listed) == 1 || len(clients) == 1
	}
	finding = rules.SharedAgent(view.name, slices.Collect(maps.Values(clients)))
	if seen == 1 { // through one agent, both would have reached the catalog
		finding.Severity = rules.Warning
		finding.Message += "; or two agents have that node name, and only one of them syncs"
	}
	return finding, true, false
}

// rpcFromAfar looks for proxies that have run for a while and are not in the catalog.
func (d *doctor) rpcFromAfar(view *agentView) (finding rules.Finding, suspected, cleared bool) {
	var missing []string
	for _, proxy := range view.proxies {
		if proxy.Entry == nil && time.Since(proxy.State().StartedAt) > registerWithin {
			missing = append(missing, proxy.Service)
		}
	}
	// Shared agents lose entries too, and Enterprise keeps some in other namespaces.
	if len(missing) == 0 || d.CatalogErr != nil || d.Hidden != "" || len(view.clients) != 1 || !d.Members[view.name].Alive ||
		view.clients[0].Attributes["consul.ft.namespaces"] == "true" {
		return rules.Finding{}, false, false
	}
	return rules.NotInCatalog(view.name, missing), true, false
}
