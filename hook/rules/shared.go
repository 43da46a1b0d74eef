package rules

import (
	"fmt"
	"net"
	"slices"
	"strings"

	"connectguard/internal/text"
)

// ClientEntry is one `_nomad-client-` entry on a Consul agent. Nomad never
// removes the entry of its former self, so two entries are not yet two clients.
type ClientEntry struct {
	// Endpoint is the host:port that the entry advertises.
	Endpoint string
	// Checked is the host:port at which its check passes, if it does. That is the
	// client's bind address, so by default 0.0.0.0 and the same for every client.
	Checked string
	// Answers is set when Endpoint takes connections.
	Answers bool
	// Local is set when Endpoint is on the host that gathered these facts.
	Local bool
}

// CheckClientEntries applies SharedConsulAgent to one agent's entries.
func CheckClientEntries(agent string, entries []ClientEntry) (Finding, bool) {
	var clients []ClientEntry
	add := func(entry ClientEntry, same func(a, b ClientEntry) bool) {
		if !slices.ContainsFunc(clients, func(known ClientEntry) bool { return same(known, entry) }) {
			clients = append(clients, entry)
		}
	}
	for _, entry := range entries {
		if entry.Answers || entry.checkedAlone() {
			add(entry, sameClient)
		}
	}
	// A check on the wildcard address proves a client on that port, but not whose.
	for _, entry := range entries {
		if entry.Checked != "" {
			add(entry, func(a, b ClientEntry) bool { return sameClient(a, b) || portOf(a.Endpoint) == portOf(b.Endpoint) })
		}
	}
	if len(clients) < 2 {
		return Finding{}, false
	}

	var names []string
	proven := false
	for _, client := range clients {
		names = append(names, client.Endpoint)
		first := clients[0]
		proven = proven || client.Local != first.Local || portOf(client.Endpoint) != portOf(first.Endpoint) ||
			(client.checkedAlone() && first.checkedAlone() && client.Checked != first.Checked)
	}
	finding := SharedAgent(agent, names)
	if !proven {
		finding.Severity = Warning
		finding.Message += ", unless these are addresses of one host"
	}
	return finding, true
}

// SharedAgent reports Nomad clients that are known to use one Consul agent.
func SharedAgent(agent string, clients []string) Finding {
	clients = slices.Sorted(slices.Values(clients))
	subject := DescribeAgent(agent)
	return Finding{
		Rule: SharedConsulAgent.ID, Severity: Error, Subject: subject, Value: strings.Join(clients, ","),
		Message: fmt.Sprintf("the Nomad clients %s use one %s, so each keeps removing the other's services", Enumerate(clients), subject),
		Fix:     "run one Consul agent per Nomad client, and point each client's consul.address at its own",
	}
}

// DescribeAgent names a Consul agent by its node.
func DescribeAgent(node string) string {
	return fmt.Sprintf("Consul agent %q", text.Clip(node, maxNameBytes))
}

// checkedAlone reports whether the check passes at one particular address.
func (e ClientEntry) checkedAlone() bool {
	host, _, err := net.SplitHostPort(e.Checked)
	ip, isIP := parseIP(host)
	return err == nil && host != "" && (!isIP || !ip.IsUnspecified())
}

func sameClient(a, b ClientEntry) bool {
	switch {
	case a.Endpoint == b.Endpoint:
		return true
	case a.checkedAlone() && b.checkedAlone():
		return a.Checked == b.Checked
	}
	return a.Local && b.Local && portOf(a.Endpoint) == portOf(b.Endpoint)
}

func portOf(endpoint string) string {
	_, port, _ := net.SplitHostPort(endpoint)
	return port
}

// Enumerate writes "a, b and c", and counts what is past the first few.
func Enumerate(items []string) string {
	const most = 7 // Consul advises no more servers than this
	var shown []string
	for _, item := range items[:min(len(items), most)] {
		shown = append(shown, text.Clip(item, maxNameBytes))
	}
	if len(items) > most {
		shown = append(shown, fmt.Sprintf("%d more", len(items)-most))
	}
	if last := len(shown) - 1; last > 0 {
		return strings.Join(shown[:last], ", ") + " and " + shown[last]
	}
	return strings.Join(shown, "")
}
