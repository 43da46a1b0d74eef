package rules

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
)

// Advertised is where one live sidecar on a node with an agent is dialed.
type Advertised struct {
	Node, NodeAddress string
	Address           string
	Port              int
}

// CheckDuplicates applies DuplicateAddress. It leaves out what CheckAddress reports.
func CheckDuplicates(sidecars []Advertised) []Finding {
	byIP := map[netip.Addr][]Advertised{}
	for _, sidecar := range sidecars {
		ip, _ := parseIP(sidecar.Address)
		if rule, _ := (AddressFacts{Address: sidecar.Address}).fault(); rule == "" {
			byIP[ip] = append(byIP[ip], sidecar)
		}
	}

	var findings []Finding
	for _, ip := range slices.SortedFunc(maps.Keys(byIP), netip.Addr.Compare) {
		nodes, hosts, portOwner := map[string]bool{}, map[string]bool{}, map[int]string{}
		clash := false
		for _, sidecar := range byIP[ip] {
			nodes[sidecar.Node], hosts[sidecar.NodeAddress] = true, true
			owner, taken := portOwner[sidecar.Port]
			clash = clash || (taken && owner != sidecar.Node)
			portOwner[sidecar.Port] = sidecar.Node
		}
		if len(nodes) < 2 || len(hosts) < 2 { // several agents on one host may share its address
			continue
		}
		finding := Finding{
			Rule: DuplicateAddress.ID, Severity: Error, Subject: "address " + ip.String(), Value: ip.String(),
			Message: fmt.Sprintf("the nodes %s all advertise sidecars at %s, so callers reach one of them, or themselves", Enumerate(slices.Sorted(maps.Keys(nodes))), ip),
			Fix:     "set client.network_interface on each to an interface whose address is its own, and replace the allocations",
		}
		if !clash && !ip.IsPrivate() {
			finding.Severity = Warning
			finding.Message += ", unless a NAT forwards each port to its node"
		}
		findings = append(findings, finding)
	}
	return findings
}
