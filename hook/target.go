package hook

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"

	"connectguard/hook/rules"
	"connectguard/internal/host"
)

// findTarget returns the address to rewrite a sidecar to. It must pass the rules
// and already lead to the sidecar: the guard opens no port. If a fact fails, the
// last target stands, so that the entry does not flap.
func (g *Guard) findTarget(ctx context.Context, allocID string, sidecar *sidecarRequest, last string) (string, error) {
	network, networkErr := g.host.network()
	candidates, candidateErr := g.candidates(ctx, network)
	ports, portsErr := g.host.ports(allocID)
	if last != "" && cmp.Or(networkErr, candidateErr, portsErr) != nil {
		return last, nil
	}
	if portsErr != nil {
		return "", portsErr
	}

	var obstacles []string
	for _, ip := range candidates {
		err := usable(ip, network, ports, sidecar)
		if err == nil {
			return ip.String(), nil
		}
		obstacles = append(obstacles, err.Error())
	}
	switch err := cmp.Or(networkErr, candidateErr); {
	case len(obstacles) > 0:
		return "", errors.New(strings.Join(slices.Compact(obstacles), ", and "))
	case err != nil:
		return "", err
	}
	return "", errors.New("neither the Consul agent nor a default route gives a routable address of this host, and advertise is not set")
}

// candidates may return some addresses beside an error.
func (g *Guard) candidates(ctx context.Context, network host.Network) ([]netip.Addr, error) {
	if g.config.Advertise != "" {
		ip, err := shared(ctx, g.log, &g.agentReads, "advertise", func(context.Context) (netip.Addr, error) {
			return host.Advertise(g.config.Advertise) // a template may run `ip route`
		})
		if err != nil {
			return nil, err
		}
		return []netip.Addr{ip}, nil
	}

	address, err := g.agentAddress(ctx)
	if ip, _ := netip.ParseAddr(address); slices.Contains(network.Local, ip.Unmap()) && !ip.IsLoopback() {
		return append([]netip.Addr{ip.Unmap()}, network.Default...), nil
	}
	return network.Default, err
}

func usable(ip netip.Addr, network host.Network, ports host.Ports, sidecar *sidecarRequest) error {
	facts := rules.AddressFacts{Kind: rules.Sidecar, Address: ip.String(), Bridges: network.Bridges, Local: network.Local}
	if finding, bad := rules.CheckAddress(facts); bad {
		return fmt.Errorf("%s would be %s too", ip, finding.Rule)
	}
	if sidecar.Port < 1 || sidecar.Port > math.MaxUint16 {
		return errors.New("the sidecar has no port")
	}
	bind, _ := sidecar.Proxy.Config.BindAddress.(string)
	if bound, err := netip.ParseAddr(bind); err == nil && (bound.IsLoopback() || (bound.Is4() && !ip.Is4())) {
		return fmt.Errorf("the sidecar binds %s, which takes no calls to %s", bound, ip)
	}
	return ports.Reaches(netip.AddrPortFrom(ip, uint16(sidecar.Port)))
}
