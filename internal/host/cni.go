package host

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// CNIResults is where CNI records each network that it set up.
const CNIResults = "/var/lib/cni/results"

// Ports is how one allocation's ports are mapped on the host.
type Ports struct {
	network  string
	mapsAny  bool
	mappings []portMapping
	inside   []netip.Addr
}

type portMapping struct {
	HostPort int
	Protocol string
	HostIP   string
}

// ReadPorts reads CNI's record of an allocation from dir. The id must be a UUID.
func ReadPorts(dir, allocID string) (Ports, error) {
	content, err := os.ReadFile(filepath.Join(dir, "nomad-"+allocID+"-eth0"))
	if errors.Is(err, fs.ErrNotExist) { // a cni/* network has its own name
		if paths, _ := filepath.Glob(filepath.Join(dir, "*-"+allocID+"-eth0")); len(paths) > 0 {
			content, err = os.ReadFile(paths[0])
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return Ports{}, fmt.Errorf("%s has no record of the allocation's ports", dir)
	}
	if err != nil {
		return Ports{}, fmt.Errorf("read CNI's record of the allocation: %w", err)
	}
	return parsePorts(content)
}

func parsePorts(content []byte) (Ports, error) {
	type plugin struct{ Capabilities struct{ PortMappings bool } }
	var record struct {
		NetworkName    string
		Config         []byte
		CapabilityArgs struct{ PortMappings []portMapping }
		Result         struct{ IPs []struct{ Address string } }
	}
	var network struct {
		plugin
		Plugins []plugin
	}
	err := json.Unmarshal(content, &record)
	if err == nil {
		err = json.Unmarshal(record.Config, &network)
	}
	if err != nil {
		return Ports{}, fmt.Errorf("CNI's record of the allocation is unreadable: %w", err)
	}

	ports := Ports{network: record.NetworkName, mappings: record.CapabilityArgs.PortMappings}
	// Nomad always asks for the mappings; only a plugin with the capability makes them.
	ports.mapsAny = slices.ContainsFunc(append(network.Plugins, network.plugin), func(p plugin) bool { return p.Capabilities.PortMappings })
	for _, ip := range record.Result.IPs {
		if prefix, err := netip.ParsePrefix(ip.Address); err == nil {
			ports.inside = append(ports.inside, prefix.Addr().Unmap())
		}
	}
	return ports, nil
}

// Reaches returns nil if a TCP connection to the host at `to` ends in the
// allocation, and otherwise why not.
func (p Ports) Reaches(to netip.AddrPort) error {
	if !p.mapsAny {
		return fmt.Errorf("CNI network %q has no plugin with the portMappings capability", p.network)
	}
	sameFamily := func(ip netip.Addr) bool { return ip.Is4() == to.Addr().Is4() }
	if len(p.inside) > 0 && !slices.ContainsFunc(p.inside, sameFamily) {
		return fmt.Errorf("the allocation's network has no address of the same family as %s", to.Addr())
	}

	var elsewhere []string
	for _, mapping := range p.mappings {
		if mapping.HostPort != int(to.Port()) || strings.EqualFold(mapping.Protocol, "udp") {
			continue
		}
		ip, _ := netip.ParseAddr(mapping.HostIP)
		if ip = ip.Unmap(); mapping.HostIP == "" || ip == to.Addr() || (ip.IsUnspecified() && sameFamily(ip)) {
			return nil
		}
		elsewhere = append(elsewhere, mapping.HostIP)
	}
	if len(elsewhere) == 0 {
		return fmt.Errorf("port %d is not mapped on the host", to.Port())
	}
	return fmt.Errorf("port %d is mapped on %s only, not on %s, as happens on a client with a host_network block",
		to.Port(), strings.Join(elsewhere, ", "), to.Addr())
}
