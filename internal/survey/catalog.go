package survey

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
	"connectguard/internal/agentcheck"
	"connectguard/internal/consul"
	"connectguard/internal/remote"
)

// Consul's built-in policies that read everything.
const (
	managementPolicy = "00000000-0000-0000-0000-000000000001"
	readOnlyPolicy   = "00000000-0000-0000-0000-000000000002"
)

// Entry is one service instance of the catalog.
type Entry struct {
	remote.EntryRef
	Service, Address, NodeAddress, Datacenter string
	Port                                      int
	CreateIndex, ModifyIndex                  uint64
	NodeState                                 rules.NodeState
	// Kind is empty for an entry that is no part of the mesh.
	Kind rules.Kind
	// Serves is a sidecar's service, and otherwise the entry's own.
	Serves   string
	ParentID string
	AllocID  string
	// Pod is the Kubernetes pod, as namespace/name.
	Pod string

	// Failing is the name of a check of its own that is critical, if there is one.
	// AliasFailing is the same for a check that mirrors another service.
	Failing, AliasFailing string
	// Answering says that a check which tries the service itself passes.
	Answering bool
	// CheckedAt is where an HTTP check of a Nomad client's own entry passes.
	CheckedAt string
}

// IsNomadClient reports whether a Nomad client made the entry for itself.
func (e *Entry) IsNomadClient() bool { return strings.HasPrefix(e.ID, agentcheck.ClientPrefix) }

// Entry returns the catalog's entry with another id on the same node, or nil.
func (s *Survey) Entry(beside *Entry, id string) *Entry {
	ref := beside.EntryRef
	ref.ID = id
	return s.entries[ref]
}

// instance is the part of /v1/health/service that an Entry is made from.
type instance struct {
	Node struct {
		Node, Address, Datacenter string
		Meta                      struct {
			Synthetic      string `json:"synthetic-node"`
			External       string `json:"external-node"`
			ExternalSource string `json:"external-source"`
		}
	}
	Service struct {
		ID, Service, Address, Namespace, Partition string
		Kind                                       api.ServiceKind
		Port                                       int
		CreateIndex, ModifyIndex                   uint64
		Connect                                    struct{ Native bool }
		Proxy                                      struct{ DestinationServiceName, DestinationServiceID string }
		Meta                                       struct {
			Pod       string `json:"pod-name"`
			Namespace string `json:"k8s-namespace"`
		}
	}
	Checks []struct{ CheckID, Name, ServiceID, Status, Type, Output string }
}

func (i *instance) entry() *Entry {
	service := i.Service
	e := &Entry{
		EntryRef: remote.EntryRef{Node: i.Node.Node, ID: service.ID, Namespace: service.Namespace, Partition: service.Partition},
		Service:  service.Service, Address: service.Address, Port: service.Port,
		NodeAddress: i.Node.Address, Datacenter: i.Node.Datacenter, NodeState: rules.NodeAgentless,
		CreateIndex: service.CreateIndex, ModifyIndex: service.ModifyIndex,
		Serves: cmp.Or(service.Proxy.DestinationServiceName, service.Service), ParentID: service.Proxy.DestinationServiceID,
	}
	e.AllocID, _ = consul.AllocID(e.ID)
	if kind, inMesh := consul.MeshKind(service.Kind, service.Connect.Native); inMesh {
		e.Kind = kind
	}
	if service.Meta.Pod != "" {
		e.Pod = service.Meta.Namespace + "/" + service.Meta.Pod
	}
	for _, check := range i.Checks {
		critical := check.Status == api.HealthCritical
		switch {
		case check.CheckID == "serfHealth" && critical:
			e.NodeState = rules.NodeGone
		case check.CheckID == "serfHealth":
			e.NodeState = rules.NodeAlive
		case check.ServiceID != e.ID:
		case critical && check.Type == "alias":
			e.AliasFailing = cmp.Or(check.Name, check.CheckID)
		case critical:
			e.Failing = cmp.Or(check.Name, check.CheckID)
		case check.Type != "alias":
			e.Answering = true
			if e.IsNomadClient() {
				e.CheckedAt = cmp.Or(e.CheckedAt, agentcheck.CheckedAt(check.Status, check.Output))
			}
		}
	}
	switch meta := i.Node.Meta; {
	case e.NodeState != rules.NodeAgentless:
	case meta.Synthetic == "true", strings.HasSuffix(e.Node, "-virtual"):
		e.NodeState = rules.NodeVirtual
	case meta.External == "true", meta.ExternalSource != "", e.Node == "k8s-sync":
		e.NodeState = rules.NodeExternal
	}
	return e
}

// ReadService returns a service's entries as they are now, and whether Consul
// says that ACLs hid some.
func (s *Survey) ReadService(ctx context.Context, name string) (entries []*Entry, cut bool, err error) {
	var instances []instance
	cut, err = s.Consul.Get(ctx, "/v1/health/service/"+name, api.QueryOptions{AllowStale: s.options.Stale}, &instances)
	if err != nil {
		return nil, false, err
	}
	for i := range instances {
		entries = append(entries, instances[i].entry())
	}
	return entries, cut, nil
}

func (s *Survey) readCatalog(ctx context.Context) error {
	if s.Self.Err != nil && remote.Status(s.Self.Err) == 0 {
		return s.Self.Err // no need to wait for a silent agent twice
	}
	var services map[string][]string
	listCut, err := s.Consul.Get(ctx, "/v1/catalog/services", api.QueryOptions{AllowStale: s.options.Stale}, &services)
	if err != nil {
		return err
	}
	var cut atomic.Bool
	cut.Store(listCut)
	entries := map[remote.EntryRef]*Entry{}
	var unreadable []string
	err = each(ctx, s, "Consul's services", slices.Collect(maps.Keys(services)), func(ctx context.Context, name string) error {
		instances, hidden, err := s.ReadService(ctx, name)
		cut.CompareAndSwap(false, hidden)
		s.mu.Lock()
		defer s.mu.Unlock()
		if status := remote.Status(err); status/100 == 3 || status == http.StatusBadRequest { // a name such as "a//b"
			unreadable = append(unreadable, strconv.Quote(name))
			return nil
		}
		for _, entry := range instances {
			entries[entry.EntryRef] = entry
		}
		return err
	})
	switch {
	case err != nil:
		return err
	case len(entries) == 0: // the servers' own entries are always there
		return errors.New("the Consul catalog shows nothing, not even the servers; set CONSUL_HTTP_TOKEN to a token with node:read and service:read")
	}

	s.entries, s.byAlloc = entries, map[string][]*Entry{}
	s.Entries = slices.SortedFunc(maps.Values(entries), func(a, b *Entry) int {
		return cmp.Or(strings.Compare(a.Node, b.Node), strings.Compare(a.ID, b.ID))
	})
	for _, entry := range s.Entries {
		if entry.AllocID != "" {
			s.byAlloc[entry.AllocID] = append(s.byAlloc[entry.AllocID], entry)
		}
	}
	if s.Hidden = s.hidden(ctx, cut.Load()); s.Hidden == "" && len(unreadable) > 0 {
		slices.Sort(unreadable)
		s.Hidden = "Consul's API cannot be asked about the services named " + rules.Enumerate(unreadable)
	}
	return nil
}

// hidden says whether the catalog that was read is the whole of it.
func (s *Survey) hidden(ctx context.Context, cut bool) string {
	const remedy = "; give the token node:read and service:read on all"
	if cut {
		return "Consul's ACLs hid part of the catalog" + remedy
	}
	var token struct{ Policies []struct{ ID string } }
	_, err := s.Consul.Get(ctx, "/v1/acl/token/self", api.QueryOptions{AllowStale: true}, &token)
	readsAll := slices.ContainsFunc(token.Policies, func(p struct{ ID string }) bool { return p.ID == managementPolicy || p.ID == readOnlyPolicy })
	aclsOff := remote.Status(err) == http.StatusUnauthorized
	// From 1.11 on Consul marks a list that it cut, but only for a caller with a token.
	if aclsOff || readsAll || (s.Consul.HasToken() && atLeast(s.Self.Version, "1.11") && atLeast(s.Members[s.Self.NodeName].Version, "1.11")) {
		return ""
	}
	return "Consul's ACLs may have hidden part of the catalog, and Consul does not say" + remedy
}
