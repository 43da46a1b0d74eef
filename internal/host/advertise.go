package host

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/hashicorp/go-sockaddr/template"
)

// Advertise evaluates the advertise setting: an IP address, or a go-sockaddr
// template that gives exactly one.
func Advertise(setting string) (netip.Addr, error) {
	value := setting
	if strings.Contains(setting, "{{") {
		var err error
		if value, err = template.Parse(setting); err != nil {
			return netip.Addr{}, fmt.Errorf("the advertise template failed: %w", err)
		}
	}
	ip, err := netip.ParseAddr(strings.TrimSpace(value))
	if err != nil {
		return netip.Addr{}, fmt.Errorf("advertise gives %q, which is not one IP address", value)
	}
	return ip.Unmap(), nil
}
