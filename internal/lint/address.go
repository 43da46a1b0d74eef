package lint

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"

	"connectguard/hook/rules"
)

// checkAddress judges the address that peers will dial, as far as the job chooses it.
func (c *checker) checkAddress(s service) {
	switch {
	case s.kind == rules.IngressGateway: // no peer dials it
	case s.kind == rules.Sidecar: // address and address_mode belong to its parent
		c.checkHostNetwork(s, cmp.Or(s.Connect.SidecarService.Port, "connect-proxy-"+s.name))
	case s.Address != "":
		c.checkWrittenAddress(s)
	case s.AddressMode == "alloc" && s.networkMode() == "bridge":
		c.add(s.path.to("address_mode", "AddressMode"), rules.Finding{
			Rule: rules.UnroutableAddress.ID, Severity: rules.Error, Subject: s.subject(), Value: s.AddressMode,
			Message: s.subject() + " advertises its address on Nomad's bridge, where other nodes cannot reach it",
			Fix:     "remove address_mode, and give the service a labelled port",
		})
	case strings.HasPrefix(s.AddressMode, "alloc"):
		c.skip(s.path.to("address_mode", "AddressMode"), rules.UnroutableAddress,
			"%s advertises its own address in network %q, which only the node knows", s.subject(), s.networkMode())
	case s.kind == rules.TerminatingGateway:
		c.checkHostNetwork(s, cmp.Or(s.PortLabel, "connect-terminating-"+s.name))
	default:
		c.checkHostNetwork(s, s.PortLabel)
	}
}

func (c *checker) checkWrittenAddress(s service) {
	at := s.path.to("address", "Address")
	address := c.interpolate(s.Address, s.group.Meta)
	if unresolved(address) {
		c.skip(at, rules.LoopbackAddress, "%s advertises %s, which only its node can resolve", s.subject(), address)
		return
	}
	port, _ := strconv.Atoi(s.PortLabel)
	if declared, _ := portOf(s, s.PortLabel); declared != nil {
		port = declared.Value
	}
	finding, found := rules.CheckAddress(rules.AddressFacts{Kind: s.kind, Service: s.name, Address: address, Port: port, HostMode: s.networkMode() == "host"})
	if !found {
		return
	}
	if port == 0 { // it is dynamic
		finding.Message, finding.Value = strings.Replace(finding.Message, finding.Value, address, 1), address
	}
	finding.Fix = "set the service's address to a routable IP address, or remove it" // the node plays no part
	c.add(at, finding)
}

var loopbackName = regexp.MustCompile(`(?i)^(lo|lo0|local)$|loopback|localhost`)

// checkHostNetwork can go only by the name: each node says what a host network is.
func (c *checker) checkHostNetwork(s service, label string) {
	port, at := portOf(s, label)
	if port == nil || port.HostNetwork == "" || port.HostNetwork == "default" {
		return
	}
	at = at.to("host_network", "HostNetwork")
	if !loopbackName.MatchString(port.HostNetwork) {
		c.skip(at, rules.LoopbackAddress, "%s advertises its address on host network %q, which each node defines", s.subject(), port.HostNetwork)
		return
	}
	c.add(at, rules.Finding{
		Rule: rules.LoopbackAddress.ID, Severity: rules.Warning, Subject: s.subject(), Value: port.HostNetwork,
		Message: fmt.Sprintf("%s advertises its address on host network %q; if that is loopback, as its name says, callers would dial themselves", s.subject(), port.HostNetwork),
		Fix:     "put the port on a host network that other nodes can reach",
	})
}

func portOf(s service, label string) (*api.Port, path) {
	if len(s.group.Networks) == 0 || s.group.Networks[0] == nil {
		return nil, nil
	}
	network := s.group.Networks[0]
	for field, ports := range map[string][]api.Port{"ReservedPorts": network.ReservedPorts, "DynamicPorts": network.DynamicPorts} {
		for i, port := range ports {
			if port.Label == label {
				return &port, s.groupPath.to("network", "Networks").at("port", field, i, label)
			}
		}
	}
	return nil, nil
}
