package prune

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
	"connectguard/internal/remote"
	"connectguard/internal/report"
	"connectguard/internal/survey"
)

// restoredTTL is how long a restored check on an agent keeps its saved status.
const restoredTTL = "10m"

type object = map[string]json.RawMessage

// Restore lists the entries in a backup and, with Apply, registers those that
// are missing. It never overwrites one. Node and ServiceIDs narrow it.
func Restore(ctx context.Context, cluster survey.Cluster, path string, options Options) (Result, error) {
	stored, err := readBackup(path)
	if err != nil {
		return Result{}, fmt.Errorf("-restore: %w", err)
	}
	s, err := survey.Take(ctx, cluster, survey.Options{})
	switch {
	case err != nil:
		return Result{}, err
	case s.CatalogErr != nil:
		return Result{}, s.CatalogErr
	case s.Entries[0].Datacenter != stored.Datacenter:
		return Result{}, fmt.Errorf("%s is of datacenter %q, but this Consul agent is in %q; point CONSUL_HTTP_ADDR at one there", path, stored.Datacenter, s.Entries[0].Datacenter)
	}
	agents := newOwners(s)
	defer agents.close()

	var result Result
	for i, entry := range stored.Entries {
		id, _ := entry.identity() // readBackup has checked it
		if (options.Node != "" && id.Node != options.Node) || (len(options.ServiceIDs) > 0 && !slices.Contains(options.ServiceIDs, id.ID)) {
			continue
		}
		if ctx.Err() != nil {
			return result, errInterrupted
		}
		s.Progress("restoring: %d of %d", i+1, len(stored.Entries))
		item := Item{Node: id.Node, ServiceID: id.ID, Service: id.service}
		item.Outcome, item.Detail, err = entry.restore(context.WithoutCancel(ctx), agents, id, options.Apply)
		if err != nil {
			item.Outcome, item.Detail = Failed, err.Error()
			subject := fmt.Sprintf("entry %q", id.ID)
			result.Findings = append(result.Findings, report.Finding{Node: id.Node, Finding: rules.Finding{
				Rule: rules.StaleEntry.ID, Severity: rules.Error, Subject: subject, Value: id.ID, Message: subject + " was not restored", Fix: err.Error(),
			}})
		}
		result.Entries = append(result.Entries, item)
	}
	return result, nil
}

func (e savedEntry) restore(ctx context.Context, agents owners, id identity, apply bool) (Outcome, string, error) {
	switch absent, err := agents.Consul.Absent(ctx, []remote.EntryRef{id.EntryRef}); {
	case err != nil:
		return "", "", err
	case !absent[id.EntryRef]:
		return Present, "the catalog has it", nil
	case !apply:
		return Saved, "", nil
	case !agents.Members[id.Node].Alive:
		return Restored, "to the catalog", e.toCatalog(ctx, agents.Consul, id)
	case !e.OnAgent:
		return "", "", fmt.Errorf("the agent on node %q is alive and did not hold it, so it would remove it again", id.Node)
	}
	agent, err := agents.agent(ctx, id.Node)
	if err != nil {
		return "", "", fmt.Errorf("restore it on node %q: %w", id.Node, err)
	}
	if own, err := held(ctx, agent, id.EntryRef); own != nil || err != nil {
		return Present, "its agent has it", err
	}
	return Restored, "through its agent", e.toAgent(ctx, agent, id)
}

// toAgent registers each check as a TTL check with its saved status. Consul does
// not give out a check's definition, and with no check the entry would pass.
func (e savedEntry) toAgent(ctx context.Context, agent *remote.Consul, id identity) error {
	var service object
	if err := json.Unmarshal(e.Service, &service); err != nil {
		return err
	}
	registration := map[string]any{"Name": id.service}
	for _, key := range []string{"Kind", "ID", "Tags", "Port", "Ports", "Address", "SocketPath", "TaggedAddresses", "EnableTagOverride", "Meta", "Weights", "Connect", "Namespace", "Partition", "Locality"} {
		if value, saved := service[key]; saved {
			registration[key] = value
		}
	}
	if kind := string(service["Kind"]); kind != "" && kind != `""` { // an agent refuses even an empty one otherwise
		registration["Proxy"] = service["Proxy"]
	}
	var checks []api.AgentServiceCheck
	for _, raw := range e.Checks {
		var check struct{ CheckID, Name, ServiceID, Status string }
		if err := json.Unmarshal(raw, &check); err != nil {
			return fmt.Errorf("a saved check is unreadable: %w", err)
		}
		if check.ServiceID == id.ID {
			checks = append(checks, api.AgentServiceCheck{CheckID: check.CheckID, Name: check.Name, Status: check.Status, TTL: restoredTTL, Notes: "Restored by connectguard prune, without its definition"})
		}
	}
	registration["Checks"] = checks
	return agent.Put(ctx, "/v1/agent/service/register", api.WriteOptions{}, registration, nil)
}

// toCatalog leaves a node that exists as it is. One that has since been reaped
// gets its own checks back too, or its dead entries would pass.
func (e savedEntry) toCatalog(ctx context.Context, consul *remote.Consul, id identity) error {
	var existing struct{ Node *struct{} }
	if _, err := consul.Get(ctx, "/v1/catalog/node/"+id.Node, api.QueryOptions{Partition: id.Partition}, &existing); err != nil {
		return err
	}
	var node object
	if err := json.Unmarshal(e.Node, &node); err != nil {
		return err
	}
	registration := map[string]any{"SkipNodeUpdate": true, "Service": e.Service}
	for from, to := range map[string]string{"ID": "ID", "Node": "Node", "Address": "Address", "TaggedAddresses": "TaggedAddresses", "Meta": "NodeMeta", "Partition": "Partition"} {
		if value, saved := node[from]; saved {
			registration[to] = value
		}
	}
	var checks []json.RawMessage
	for _, raw := range e.Checks {
		var check struct{ ServiceID string }
		if err := json.Unmarshal(raw, &check); err != nil {
			return fmt.Errorf("a saved check is unreadable: %w", err)
		}
		if check.ServiceID == id.ID || existing.Node == nil {
			checks = append(checks, raw)
		}
	}
	registration["Checks"] = checks
	return consul.Put(ctx, "/v1/catalog/register", api.WriteOptions{}, registration, nil)
}
