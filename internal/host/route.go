package host

import (
	"bufio"
	"cmp"
	"io"
	"os"
	"strconv"
	"strings"
)

// maxRouteBytes keeps a router's full table from being read at every task start.
// The kernel lists the IPv4 default route first.
const maxRouteBytes = 1 << 20

// routeTable says which columns of a table under /proc/net hold what.
type routeTable struct {
	path                              string
	device, destination, mask, metric int
	metricBase                        int
}

var (
	ipv4Routes = routeTable{path: "/proc/net/route", device: 0, destination: 1, mask: 7, metric: 6, metricBase: 10}
	ipv6Routes = routeTable{path: "/proc/net/ipv6_route", device: 9, destination: 0, mask: 1, metric: 5, metricBase: 16}
)

// defaultInterface is empty when the host has no default route.
func defaultInterface() string {
	for _, table := range []routeTable{ipv4Routes, ipv6Routes} {
		file, err := os.Open(table.path)
		if err != nil {
			continue
		}
		device := table.defaultDevice(io.LimitReader(file, maxRouteBytes))
		_ = file.Close()
		if device != "" {
			return device
		}
	}
	return ""
}

func (t routeTable) defaultDevice(routes io.Reader) string {
	best, bestMetric := "", uint64(0)
	for lines := bufio.NewScanner(routes); lines.Scan(); {
		fields := strings.Fields(lines.Text())
		if len(fields) < 10 || cmp.Or(strings.Trim(fields[t.destination], "0"), strings.Trim(fields[t.mask], "0")) != "" {
			continue
		}
		device := fields[t.device]
		metric, err := strconv.ParseUint(fields[t.metric], t.metricBase, 64)
		// The kernel lists its "unreachable" defaults on lo or on no device.
		if err == nil && device != "lo" && device != "*" && (best == "" || metric < bestMetric) {
			best, bestMetric = device, metric
		}
	}
	return best
}
