package agentcheck

import (
	"context"
	"errors"
	"maps"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
)

// ClientPrefix starts the id of the entry that a Nomad client makes for itself.
const ClientPrefix = "_nomad-client-"

// maxProbes bounds the connections that a pile of leftover entries can cause.
const maxProbes = 16

// A check's definition is not readable, but its output names the target.
var checkTarget = regexp.MustCompile(`^HTTP GET https?://([^/\s]+)/`)

// CheckedAt returns the host:port at which an HTTP check passes, if it does.
func CheckedAt(status, output string) string {
	if m := checkTarget.FindStringSubmatch(output); m != nil && status == api.HealthPassing {
		return m[1]
	}
	return ""
}

func (c *Checker) checkShared(ctx context.Context, agent agentState) verdict {
	if agent.servicesErr != nil {
		return verdict{err: agent.servicesErr}
	}
	entries := map[string]*rules.ClientEntry{}
	endpoints := map[string]bool{}
	for id, service := range agent.services {
		if strings.HasPrefix(id, ClientPrefix) {
			endpoint := net.JoinHostPort(service.Address, strconv.Itoa(service.Port))
			entries[id] = &rules.ClientEntry{Endpoint: endpoint, Local: c.isLocal(service.Address)}
			endpoints[endpoint] = true
		}
	}
	switch len(endpoints) {
	case 0:
		return verdict{err: ErrNoClients}
	case 1:
		return verdict{}
	}

	var checks map[string]struct{ ServiceID, Status, Output string }
	if _, err := c.get(ctx, "/v1/agent/checks", api.QueryOptions{}, &checks); err != nil {
		return verdict{err: err}
	}
	for _, check := range checks {
		if entry := entries[check.ServiceID]; entry != nil && entry.Checked == "" {
			entry.Checked = CheckedAt(check.Status, check.Output)
		}
	}
	c.probeClients(ctx, entries)

	judge := func() verdict {
		var list []rules.ClientEntry
		for _, id := range slices.Sorted(maps.Keys(entries)) {
			list = append(list, *entries[id])
		}
		return judged(rules.CheckClientEntries(agent.name(), list))
	}
	if outcome := judge(); !outcome.found {
		return outcome
	}
	c.dropMoved(ctx, agent, entries)
	return judge()
}

// ErrNoClients is why shared-consul-agent has no verdict on an agent that shows
// no Nomad client at all.
var ErrNoClients = errors.New("the Consul agent shows no Nomad client: none uses it, consul.auto_advertise is off, or the token lacks service:read on nomad-client")

func (c *Checker) probeClients(ctx context.Context, entries map[string]*rules.ClientEntry) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	var group sync.WaitGroup
	ids := slices.Sorted(maps.Keys(entries))
	for _, id := range ids[:min(len(ids), maxProbes)] {
		entry := entries[id]
		if entry.Local && entry.Checked != "" { // spare Nomad's log a cut-off TLS handshake
			entry.Answers = true
			continue
		}
		group.Go(func() {
			if conn, err := c.dial(ctx, "tcp", entry.Endpoint); err == nil {
				entry.Answers = true
				_ = conn.Close()
			}
		})
	}
	group.Wait()
}

// dropMoved forgets entries whose endpoint has since been registered through
// another agent: what answers there is a client that took over the address, or
// one that was given its own agent. Only an agent about to be reported asks.
func (c *Checker) dropMoved(ctx context.Context, agent agentState, entries map[string]*rules.ClientEntry) {
	for id, entry := range entries {
		if entry.Local || (!entry.Answers && entry.Checked == "") {
			continue
		}
		own := agent.services[id]
		var twins []api.CatalogService
		options := api.QueryOptions{AllowStale: true, Filter: "ServiceAddress == " + strconv.Quote(own.Address) + " and ServicePort == " + strconv.Itoa(own.Port)}
		if _, err := c.get(ctx, "/v1/catalog/service/"+own.Service, options, &twins); err != nil {
			return
		}
		var here, elsewhere uint64
		for _, twin := range twins {
			if twin.Node == agent.self.Config.NodeName {
				here = max(here, twin.CreateIndex)
			} else {
				elsewhere = max(elsewhere, twin.CreateIndex)
			}
		}
		if here > 0 && elsewhere > here {
			delete(entries, id)
		}
	}
}
