package rules

import (
	"net/netip"
	"strings"
	"testing"
	"unicode"

	"pgregory.net/rapid"

	"connectguard/internal/seeded"
)

func TestCheckAddress(t *testing.T) {
	loopback, unroutable := LoopbackAddress.ID, UnroutableAddress.ID
	ips := func(address string) []netip.Addr { return []netip.Addr{netip.MustParseAddr(address)} }
	for _, row := range []struct {
		facts    AddressFacts
		rule     ID
		severity Severity
		says     string
	}{
		{AddressFacts{Kind: Sidecar, Address: "127.0.0.1"}, loopback, Error, `sidecar of "api" advertises 127.0.0.1:21000, so callers would dial themselves`},
		{AddressFacts{Kind: Sidecar, Address: "127.0.1.1"}, loopback, Error, ""},
		{AddressFacts{Kind: Sidecar, Address: "::1"}, loopback, Error, "[::1]:21000"},
		{AddressFacts{Kind: Sidecar, Address: "::ffff:127.0.0.1"}, loopback, Error, ""},
		{AddressFacts{Kind: Sidecar, Address: "LocalHost."}, loopback, Error, ""},
		{AddressFacts{Kind: Sidecar, Address: "box", Resolved: ips("127.0.1.1")}, loopback, Error, ""},
		{AddressFacts{Kind: Sidecar, NodeAddress: "127.0.0.1"}, loopback, Error, "takes its Consul node's"},
		{AddressFacts{Kind: Sidecar, Address: "127.0.0.1", ParentAddress: "127.0.0.1"}, loopback, Error, "api.service.consul gives 127.0.0.1 as well; the mesh's name is api.connect.consul"},
		{AddressFacts{Kind: Sidecar, Address: "box", Resolved: ips("198.51.100.12")}, unroutable, Error, "host name"},
		{AddressFacts{Kind: Sidecar, Address: "0.0.0.0"}, unroutable, Error, ""},
		{AddressFacts{Kind: Sidecar, Address: "::"}, unroutable, Error, ""},
		{AddressFacts{Kind: Sidecar, Address: "fe80::1%eth0"}, unroutable, Error, "link-local"},
		{AddressFacts{Kind: Sidecar, Address: "169.254.1.1"}, unroutable, Error, "link-local"},
		{AddressFacts{Kind: Sidecar, Address: "239.1.1.1"}, unroutable, Error, "multicast"},
		{AddressFacts{Kind: Sidecar, Address: "172.26.64.1"}, unroutable, Error, "nomad bridge"},
		{facts: AddressFacts{Kind: Sidecar, Address: "172.26.64.9", Local: ips("172.26.64.9")}},
		{facts: AddressFacts{Kind: Sidecar, Address: "172.18.1.102"}},
		{facts: AddressFacts{Kind: Sidecar, Address: "fd00::12"}},
		{facts: AddressFacts{Kind: Sidecar, Address: "198.51.100.12", NodeAddress: "127.0.0.1", ParentAddress: "127.0.0.1"}},
		{facts: AddressFacts{Kind: IngressGateway, Address: "127.0.0.1"}},
		{AddressFacts{Kind: MeshGateway, Address: "127.0.0.1", HostMode: true}, loopback, Error, `mesh gateway "api"`},
		{AddressFacts{Kind: TerminatingGateway, Address: "127.0.0.1"}, loopback, Error, ""},
		{AddressFacts{Kind: Native, Address: "127.0.0.1"}, loopback, Error, ""},
		{AddressFacts{Kind: Native, Address: "127.0.0.1", HostMode: true}, loopback, Warning, "one host only"},
		{AddressFacts{Kind: Native, Address: "db.example.test"}, unroutable, Warning, "only native callers"},
	} {
		facts := row.facts
		facts.Service, facts.Port = "api", 21000
		facts.Bridges = []Bridge{{"nomad", netip.MustParsePrefix("172.26.64.0/20")}}
		got, found := CheckAddress(facts)
		if found != (row.rule != "") || got.Rule != row.rule || got.Severity != row.severity || !strings.Contains(got.Message, row.says) {
			t.Errorf("%+v gives %+v, want %s %s with %q", row.facts, got, row.severity, row.rule, row.says)
		}
	}
}

func TestAMessageIsOneBoundedLineWhateverTheNames(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		name := strings.Repeat(rapid.String().Draw(t, "name")+"\x1b[2J\n\u202e", rapid.IntRange(1, 500).Draw(t, "repeats"))
		finding, _ := CheckAddress(AddressFacts{Kind: Sidecar, Service: name, Address: name, ParentAddress: "::1"})
		line := finding.Line(name)
		if len(line) > 3000 || strings.ContainsFunc(line, func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Cf) }) {
			t.Fatalf("the line has %d bytes: %q", len(line), line)
		}
	})
}

func TestEveryRuleIsNamedOnceAndExplained(t *testing.T) {
	seen := map[ID]bool{}
	for _, rule := range All() {
		if seen[rule.ID] || rule.ID == "" || rule.Summary == "" || rule.AtStart == "" || rule.Cause == "" || rule.Confirm == "" || rule.Fix == "" {
			t.Errorf("rule %+v is incomplete or doubled", rule)
		}
		seen[rule.ID] = true
	}
}
