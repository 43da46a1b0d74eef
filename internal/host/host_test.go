package host

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestReadNetworkSeesLoopback(t *testing.T) {
	network, err := ReadNetwork()
	if err != nil || !slices.Contains(network.Local, netip.MustParseAddr("127.0.0.1")) {
		t.Errorf("the network is %+v (%v)", network, err)
	}
}

func TestClassify(t *testing.T) {
	var addresses []address
	for _, pair := range []string{"eth0 172.18.1.102/24", "nomad 172.26.64.1/20", "br-0123456789ab 172.19.0.1/16", "br-lan 10.0.0.2/8", "docker0 192.0.2.2/24"} {
		device, prefix, _ := strings.Cut(pair, " ")
		addresses = append(addresses, address{device, netip.MustParsePrefix(prefix)})
	}
	want := "{[{nomad 172.26.64.0/20} {br-0123456789ab 172.19.0.0/16}] [172.18.1.102 10.0.0.2 192.0.2.2] [192.0.2.2]}"
	if got := fmt.Sprint(classify(addresses, "docker0")); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestDefaultDevice(t *testing.T) {
	const v4 = `Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT
wlan0 00000000 016433C6 0003 0 0 600 00000000 0 0 0
eth0 00000000 016433C6 0003 0 0 100 00000000 0 0 0
tun0 00000000 00000000 0001 0 0 0 00000080 0 0 0
`
	zero := strings.Repeat("0", 32)
	v6 := fmt.Sprintf("%[1]s 00 %[1]s 00 %[1]s 00000001 0 0 00200200 lo\n%[1]s 00 %[1]s 00 %[1]s 00000400 0 0 00000003 eth1\n", zero)
	if got := ipv4Routes.defaultDevice(strings.NewReader(v4)); got != "eth0" {
		t.Errorf("the IPv4 default is %q, want eth0", got)
	}
	if got := ipv6Routes.defaultDevice(strings.NewReader(v6)); got != "eth1" {
		t.Errorf("the IPv6 default is %q, want eth1", got)
	}
}

func record(config, hostIP string) []byte {
	content, _ := json.Marshal(map[string]any{
		"networkName": "net", "config": []byte(config), "result": map[string]any{"ips": []any{map[string]string{"address": "172.26.64.2/20"}}},
		"capabilityArgs": map[string]any{"portMappings": []portMapping{{21000, "udp", ""}, {21000, "tcp", hostIP}}},
	})
	return content
}

const mapsPorts = `{"plugins": [{"type": "bridge"}, {"capabilities": {"portMappings": true}}]}`

func TestReaches(t *testing.T) {
	for _, row := range []struct{ config, hostIP, to, want string }{
		{mapsPorts, "", "198.51.100.12:21000", "<nil>"},
		{mapsPorts, "0.0.0.0", "198.51.100.12:21000", "<nil>"},
		{mapsPorts, "198.51.100.12", "198.51.100.12:21000", "<nil>"},
		{`{"capabilities": {"portMappings": true}}`, "", "198.51.100.12:21000", "<nil>"},
		{mapsPorts, "127.0.0.1", "198.51.100.12:21000", "mapped on 127.0.0.1 only"},
		{mapsPorts, "", "198.51.100.12:21001", "not mapped"},
		{mapsPorts, "", "[2001:db8::1]:21000", "same family"},
		{`{"plugins": [{"type": "macvlan"}]}`, "", "198.51.100.12:21000", "portMappings capability"},
	} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "net-id-eth0"), record(row.config, row.hostIP), 0o600); err != nil {
			t.Fatal(err)
		}
		ports, err := ReadPorts(dir, "id")
		if got := fmt.Sprint(ports.Reaches(netip.MustParseAddrPort(row.to))); err != nil || !strings.Contains(got, row.want) {
			t.Errorf("%+v gives %s (%v)", row, got, err)
		}
	}
}

func FuzzPorts(f *testing.F) {
	f.Add(record(mapsPorts, "127.0.0.1"))
	f.Fuzz(func(t *testing.T, content []byte) {
		ports, _ := parsePorts(content)
		if ports.Reaches(netip.MustParseAddrPort("198.51.100.12:21000")) == nil && !strings.Contains(string(content), "21000") {
			t.Errorf("%q maps a port that it does not name", content)
		}
	})
}
