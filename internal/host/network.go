// Package host reads this machine's network: its addresses and bridges, its
// default route, and the ports that CNI mapped for an allocation.
package host

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"regexp"
	"syscall"

	"golang.org/x/sys/unix"

	"connectguard/hook/rules"
)

// containerBridge matches the names that Nomad, Docker and Podman give their bridges.
var containerBridge = regexp.MustCompile(`^(nomad|docker0|docker_gwbridge|br-[0-9a-f]{12}|(cni-)?podman\d+)$`)

// Network is this host's addresses.
type Network struct {
	Bridges []rules.Bridge
	// Local are the addresses on every other interface, less link-local ones.
	Local []netip.Addr
	// Default are those on the interface of the default route, IPv4 first.
	Default []netip.Addr
}

// ReadNetwork asks the kernel. It avoids net.Interfaces, which lists every
// container's veth again for each interface whose addresses are wanted.
func ReadNetwork() (Network, error) {
	addresses, err := readAddresses()
	if err != nil {
		return Network{}, fmt.Errorf("list this host's addresses: %w", err)
	}
	return classify(addresses, defaultInterface()), nil
}

type address struct {
	device string
	prefix netip.Prefix
}

func classify(addresses []address, defaultDevice string) Network {
	var network Network
	for _, a := range addresses {
		// A bridge that holds the default route is joined to the LAN.
		if containerBridge.MatchString(a.device) && a.device != defaultDevice {
			network.Bridges = append(network.Bridges, rules.Bridge{Name: a.device, Subnet: a.prefix.Masked()})
			continue
		}
		network.Local = append(network.Local, a.prefix.Addr())
		if a.device == defaultDevice {
			network.Default = append(network.Default, a.prefix.Addr())
		}
	}
	return network
}

func readAddresses() ([]address, error) {
	dump, err := syscall.NetlinkRIB(syscall.RTM_GETADDR, syscall.AF_UNSPEC) // IPv4 comes first
	if err != nil {
		return nil, err
	}
	messages, err := syscall.ParseNetlinkMessage(dump)
	if err != nil {
		return nil, err
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(socket)

	var addresses []address
	for _, message := range messages {
		if message.Header.Type != syscall.RTM_NEWADDR || len(message.Data) < syscall.SizeofIfAddrmsg {
			continue
		}
		if ip := localAddress(&message); ip.IsValid() && !ip.IsLinkLocalUnicast() {
			bits, index := int(message.Data[1]), binary.NativeEndian.Uint32(message.Data[4:]) // of struct ifaddrmsg
			addresses = append(addresses, address{deviceName(socket, index), netip.PrefixFrom(ip, bits)})
		}
	}
	return addresses, nil
}

func localAddress(message *syscall.NetlinkMessage) netip.Addr {
	var ip netip.Addr
	attributes, _ := syscall.ParseNetlinkRouteAttr(message)
	for _, attribute := range attributes {
		// On a point-to-point link IFA_ADDRESS is the peer's, and IFA_LOCAL ours.
		if kind := attribute.Attr.Type; kind == syscall.IFA_LOCAL || (kind == syscall.IFA_ADDRESS && !ip.IsValid()) {
			ip, _ = netip.AddrFromSlice(attribute.Value)
		}
	}
	return ip
}

// deviceName is empty for a device that has just gone.
func deviceName(socket int, index uint32) string {
	request, err := unix.NewIfreq("")
	if err != nil {
		return ""
	}
	request.SetUint32(index)
	if unix.IoctlIfreq(socket, unix.SIOCGIFNAME, request) != nil {
		return ""
	}
	return request.Name()
}
