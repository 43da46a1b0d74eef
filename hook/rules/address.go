package rules

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"connectguard/internal/text"
)

// LoopbackAddress is the rule against advertising loopback to the mesh.
var LoopbackAddress = Rule{
	ID:      "loopback-address",
	Summary: "The address that peers dial is, or resolves to, loopback.",
	AtStart: "`on_bad_address`",
	Cause: "Nomad registers a sidecar at the host IP of its port, which comes from the client's `network_interface` " +
		"or from the port's `host_network`. When that is loopback, as it is under `-dev`, every caller dials itself. " +
		"Health checks run on the same host, so they pass. An entry with no address takes its Consul node's.",
	Confirm: "`curl 127.0.0.1:8500/v1/health/connect/<service>` shows `Service.Address`, or `Node.Address` when that is empty.",
	Fix:     "Set `client.network_interface` to a routable interface, restart Nomad, and replace the allocation.",
}

// UnroutableAddress is the rule against other addresses that peers cannot dial.
var UnroutableAddress = Rule{
	ID:      "unroutable-address",
	Summary: "That address is unspecified, link-local, multicast, a host name, or on this host's Nomad or Docker bridge.",
	AtStart: "`on_bad_address`",
	Cause: "The address means something else, or nothing, on another host, and Envoy takes no host names as endpoints. " +
		"A private range, or an address that is on no local interface, is not wrong in itself and does not fire this rule.",
	Confirm: "Compare the address in `curl 127.0.0.1:8500/v1/health/connect/<service>` with `ip address` on its node.",
	Fix:     "Set `client.network_interface`, or the port's `host_network`, to an interface that other nodes can reach.",
}

// Bridge is a container network that exists on one host only.
type Bridge struct {
	Name   string
	Subnet netip.Prefix
}

// AddressFacts is what is known about the address of one mesh entry.
type AddressFacts struct {
	Kind    Kind
	Service string
	// Address and Port are the entry's own. An empty address means the node's.
	Address     string
	Port        int
	NodeAddress string
	// HostMode is set when the task has no network namespace of its group.
	HostMode bool
	// Resolved holds what a host name resolves to, where that is known.
	Resolved []netip.Addr
	// Bridges are those of the entry's host, where they are known.
	Bridges []Bridge
	// Local are the addresses on that host's other interfaces. One of them is
	// fine even when a bridge's subnet happens to cover it.
	Local []netip.Addr
	// ParentAddress is the address of a sidecar's own service, if it has one.
	ParentAddress string
}

// Dialed is the address that peers dial.
func (f AddressFacts) Dialed() string {
	if f.Address != "" {
		return f.Address
	}
	return f.NodeAddress
}

// CheckAddress applies LoopbackAddress and UnroutableAddress.
func CheckAddress(f AddressFacts) (Finding, bool) {
	// Mesh peers never dial an ingress gateway, and a front proxy on the same
	// host is a good reason to keep one on loopback.
	if f.Kind == IngressGateway || f.Dialed() == "" {
		return Finding{}, false
	}
	rule, why := f.fault()
	if rule == "" {
		return Finding{}, false
	}

	subject := f.Kind.Describe(f.Service)
	dialed := net.JoinHostPort(text.Clip(f.Dialed(), maxNameBytes), strconv.Itoa(f.Port))
	finding := Finding{
		Rule: rule, Severity: Error, Subject: subject, Value: dialed,
		Message: fmt.Sprintf("%s advertises %s, %s", subject, dialed, why),
		Fix:     "set client.network_interface, or the port's host_network, to a routable interface",
	}
	_, isIP := parseIP(f.Dialed())
	switch {
	case f.Address == "":
		finding.Message = fmt.Sprintf("%s has no address and so takes its Consul node's, %s, %s", subject, dialed, why)
		finding.Fix = "set the Consul agent's advertise_addr to a routable address, or give the service a labelled port"
	case !isIP:
		finding.Fix = "set the service's address to a routable IP address, or remove it"
	}

	switch {
	case f.Kind == Native && rule == LoopbackAddress.ID && f.HostMode:
		finding.Severity = Warning
		finding.Message += ": it works on one host only"
	case f.Kind == Native && rule == UnroutableAddress.ID && !isIP:
		finding.Severity = Warning
		finding.Message += ": only native callers can reach it"
	case f.Kind == Sidecar && isLoopback(f.ParentAddress, nil):
		name := text.Clip(f.Service, maxNameBytes)
		finding.Message += fmt.Sprintf(" (%s.service.consul gives %s as well; the mesh's name is %s.connect.consul)",
			name, text.Clip(f.ParentAddress, maxNameBytes), name)
	}
	return finding, true
}

// fault returns the rule that the dialed address breaks, and a clause that says how.
func (f AddressFacts) fault() (ID, string) {
	ip, isIP := parseIP(f.Dialed())
	unroutable := UnroutableAddress.ID
	switch {
	case isLoopback(f.Dialed(), f.Resolved):
		return LoopbackAddress.ID, "so callers would dial themselves"
	case !isIP:
		return unroutable, "a host name, which Envoy does not take as an endpoint"
	case ip.IsUnspecified():
		return unroutable, "which names no host"
	case ip.IsMulticast(), ip == netip.AddrFrom4([4]byte{255, 255, 255, 255}):
		return unroutable, "a multicast or broadcast address, which takes no connections"
	case ip.IsLinkLocalUnicast():
		return unroutable, "a link-local address, which other nodes cannot route to"
	case slices.Contains(f.Local, ip):
		return "", ""
	}
	for _, bridge := range f.Bridges {
		if bridge.Subnet.Contains(ip) {
			return unroutable, fmt.Sprintf("which is on this host's %s bridge, where other nodes cannot reach it", bridge.Name)
		}
	}
	return "", ""
}

// IsHostName reports whether an address needs a lookup before CheckAddress can
// tell if it is loopback.
func IsHostName(address string) bool {
	_, isIP := parseIP(address)
	return address != "" && !isIP && !isLoopback(address, nil)
}

func isLoopback(address string, resolved []netip.Addr) bool {
	if ip, ok := parseIP(address); ok {
		return ip.IsLoopback()
	}
	name := strings.TrimSuffix(strings.ToLower(address), ".")
	if name == "localhost" || strings.HasSuffix(name, ".localhost") {
		return true
	}
	return len(resolved) > 0 && !slices.ContainsFunc(resolved, func(ip netip.Addr) bool { return !ip.Unmap().IsLoopback() })
}

func parseIP(address string) (netip.Addr, bool) {
	ip, err := netip.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(address, "["), "]"))
	return ip.WithZone("").Unmap(), err == nil
}
