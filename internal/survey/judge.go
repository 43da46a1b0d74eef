package survey

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"connectguard/hook/rules"
	"connectguard/internal/envoy"
)

// DefaultBridge is the subnet of Nomad's bridge, unless a client's config moves it.
var DefaultBridge = netip.MustParsePrefix("172.26.64.0/20")

// CheckEnvoy applies the Envoy rules to a proxy whose version was looked for. It
// judges by target, or by the list of the proxy's own Consul agent if that is nil.
// The error says why there is no verdict.
func (s *Survey) CheckEnvoy(proxy *Proxy, target envoy.List) (finding rules.Finding, found bool, err error) {
	if proxy.Exempt(rules.EnvoyTooOld.ID) && target == nil {
		return rules.Finding{}, false, nil
	}
	supported := Supported{List: target}
	if target == nil {
		if supported, err = s.Supported(proxy.Node); err != nil {
			return rules.Finding{}, false, err
		}
	}
	evidence := proxy.Envoy
	if evidence.Fine || evidence.Err != nil {
		return rules.Finding{}, false, evidence.Err
	}
	finding, found = rules.CheckEnvoy(rules.EnvoyFacts{
		Kind: proxy.Kind, Service: proxy.Service, Source: cmp.Or(evidence.Source, proxy.Image()),
		Version: evidence.Version, Unknown: evidence.NotEnvoy, Supported: supported.List,
	})
	if finding.Rule == rules.EnvoyTooOld.ID {
		finding.Message = fmt.Sprintf("%s runs Envoy %s (%s), which %s", finding.Subject, evidence.Version, evidence.Source, Rejection(supported.List, target != nil))
		finding.Fix = proxy.remedy(supported.List, target != nil)
	}
	if supported.Documented && finding.Severity == rules.Error {
		finding.Severity = rules.Warning
		finding.Message += " (as documented for its release; the agent itself could not be asked)"
	}
	return finding, found && (finding.Rule == rules.EnvoyTooOld.ID || !proxy.Exempt(finding.Rule)), nil
}

// Rejection ends a sentence about a version that is below a list.
func Rejection(list envoy.List, isTarget bool) string {
	if isTarget {
		return "the target Consul would reject: it supports " + list.String()
	}
	return "Consul rejects: it supports " + list.String()
}

// remedy depends on where the old version came from.
func (p *Proxy) remedy(list envoy.List, isTarget bool) string {
	fresh, known := p.Task.Fresh(p.Node, list)
	switch {
	case p.Task.Driver == GuardDriver && !known:
		return fmt.Sprintf("install Envoy %s under the node's envoy_paths, let the task's version constraint allow it, and run `connectguard refresh -apply`", list[0])
	case p.Task.Driver != GuardDriver && (!known || list.Rejects(fresh)):
		if strings.Contains(p.Task.Image(), "${meta.") {
			return fmt.Sprintf("remove the pin from the node's meta, or pin Envoy %s, and run `connectguard refresh -apply -replace`", list[0])
		}
		return fmt.Sprintf("remove the pin from the job's sidecar_task, or give it Envoy %s, and run the job again", list[0])
	case isTarget:
		return "replace the allocation while Consul lists a version that the target takes too, or run `connectguard refresh -apply -replace` straight after the upgrade"
	case p.Task.Driver == GuardDriver, p.Guard().Rewrites(p.Task.Driver):
		return "run `connectguard refresh -apply`"
	}
	return "run `connectguard refresh -apply -replace`: a restart alone keeps the old image"
}

// CheckAddress applies the address rules to an entry. The bridge is the subnet
// of Nomad's on the entry's node.
func (s *Survey) CheckAddress(entry *Entry, bridge netip.Prefix) (rules.Finding, bool) {
	if entry.Kind == "" {
		return rules.Finding{}, false
	}
	facts := rules.AddressFacts{
		Kind: entry.Kind, Service: entry.Serves, Address: entry.Address, Port: entry.Port, NodeAddress: entry.NodeAddress,
		HostMode: true, // unless the job says otherwise: it is the milder case
	}
	if parent := s.Entry(entry, entry.ParentID); parent != nil {
		facts.ParentAddress = parent.Address
	}
	hosts := []string{entry.NodeAddress}
	var node *Node
	if alloc := s.Allocs[entry.AllocID]; alloc != nil {
		node = s.Nodes[alloc.NodeID]
		if _, group := s.Group(alloc); group != nil {
			facts.HostMode = group.HostMode()
		}
	}
	if node != nil {
		host, _, _ := net.SplitHostPort(node.HTTPAddr)
		hosts = append(hosts, host)
		if ip, err := netip.ParseAddr(node.Attributes["driver.docker.bridge_ip"]); err == nil {
			facts.Bridges = append(facts.Bridges, rules.Bridge{Name: "Docker", Subnet: netip.PrefixFrom(ip, ip.BitLen())})
		}
	}
	// If the node itself lives in the subnet, that is a LAN and the bridge is elsewhere.
	onLAN := false
	for _, host := range hosts {
		ip, err := netip.ParseAddr(host)
		onLAN = onLAN || (err == nil && ip != bridge.Addr().Next() && bridge.Contains(ip))
	}
	if entry.AllocID != "" && !onLAN {
		facts.Bridges = append(facts.Bridges, rules.Bridge{Name: "Nomad", Subnet: bridge})
	}
	if ip, err := netip.ParseAddr(entry.NodeAddress); err == nil && ip != bridge.Addr().Next() {
		facts.Local = append(facts.Local, ip) // other agents gossip with it
	}

	finding, found := rules.CheckAddress(facts)
	if alloc := s.Allocs[entry.AllocID]; found && node != nil && node.Guard.Exempt.Covers(alloc.Namespace, alloc.JobID, finding.Rule) {
		return rules.Finding{}, false
	}
	return finding, found
}
