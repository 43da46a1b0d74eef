package consul

import (
	"context"
	"regexp"
	"strconv"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
)

// SidecarSuffix turns a service's id into that of its nested sidecar.
const SidecarSuffix = "-sidecar-proxy"

const uuid = `[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}`

var (
	nomadAllocID   = regexp.MustCompile(`^` + uuid + `$`)
	nomadServiceID = regexp.MustCompile(`^_nomad-task-(` + uuid + `)-`)
)

// IsAllocID reports whether s has the form of an allocation's id.
func IsAllocID(s string) bool { return nomadAllocID.MatchString(s) }

// AllocID returns the allocation that Nomad registered a service id for.
func AllocID(serviceID string) (string, bool) {
	m := nomadServiceID.FindStringSubmatch(serviceID)
	if m == nil {
		return "", false
	}
	return m[1], true
}

// MeshKind returns the part that an entry plays in the mesh, if any.
func MeshKind(kind api.ServiceKind, native bool) (rules.Kind, bool) {
	switch kind {
	case api.ServiceKindConnectProxy:
		return rules.Sidecar, true
	case api.ServiceKindIngressGateway:
		return rules.IngressGateway, true
	case api.ServiceKindTerminatingGateway:
		return rules.TerminatingGateway, true
	case api.ServiceKindMeshGateway:
		return rules.MeshGateway, true
	default:
		return rules.Native, native
	}
}

// NomadServices returns the agent's entries that Nomad made, by allocation and
// then by id. With an allocID it asks for that allocation's only. ACLs cut the
// list silently, so an entry that is missing may still exist.
func NomadServices(ctx context.Context, client *api.Client, allocID, namespace string) (map[string]map[string]*api.AgentService, error) {
	var services map[string]*api.AgentService
	options := api.QueryOptions{Namespace: namespace, Filter: "ID contains " + strconv.Quote("_nomad-task-"+allocID)}
	if err := Get(ctx, client, "/v1/agent/services", options, &services); err != nil {
		return nil, err
	}
	byAlloc := map[string]map[string]*api.AgentService{}
	for id, service := range services {
		owner, fromNomad := AllocID(id)
		if !fromNomad || service == nil {
			continue
		}
		if byAlloc[owner] == nil {
			byAlloc[owner] = map[string]*api.AgentService{}
		}
		byAlloc[owner][id] = service
	}
	return byAlloc, nil
}
