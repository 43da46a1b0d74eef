package hook

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/consul"
	"connectguard/internal/gate"
)

// serviceRequest is what we read of a registration.
type serviceRequest struct {
	ID, Name, Address string
	Connect           struct{ SidecarService *sidecarRequest }
}

type sidecarRequest struct {
	Address string
	Port    int
	Check   struct{ TCP string }
	Checks  []struct{ TCP string }
	Proxy   struct {
		Config struct {
			BindAddress any `json:"bind_address"`
			StatsTags   any `json:"envoy_stats_tags"`
		}
	}
}

// InterceptConsul is the Consul gate's door.
func (g *Guard) InterceptConsul(request *http.Request) gate.Hook {
	if request.Method != http.MethodPut {
		return nil
	}
	if id, found := strings.CutPrefix(request.URL.Path, "/v1/agent/service/deregister/"); found {
		g.ledger.Delete(id + consul.SidecarSuffix)
	}
	if request.URL.Path == "/v1/agent/service/register" {
		return g.register
	}
	return nil
}

// register never refuses: up to Nomad 1.8 a failed registration stalls those of
// every other service. It moves only a sidecar. Nomad compares the address of
// anything else with its own, and would register it again without end.
func (g *Guard) register(ctx context.Context, body []byte) gate.Verdict {
	started := time.Now()
	var request serviceRequest
	if err := decode(body, &request); err != nil {
		g.log.Warn("passing a registration unchecked: cannot parse its body", "error", err)
		return gate.Verdict{}
	}
	allocID, fromNomad := consul.AllocID(request.ID)
	if !fromNomad || request.Connect.SidecarService == nil {
		return gate.Verdict{}
	}
	if max(len(request.ID), len(request.Name)) > maxNameBytes {
		g.log.Warn("passing a registration unchecked: its id or name is too long", "alloc_id", allocID, "limit_bytes", maxNameBytes)
		return gate.Verdict{}
	}

	ctx, cancel := context.WithTimeout(ctx, g.patience.register)
	defer cancel()
	task := taskFromTags(allocID, request.Connect.SidecarService.Proxy.Config.StatsTags)
	id := request.ID + consul.SidecarSuffix
	last, _ := g.ledger.Get(id)
	now, err := safely(g.log, func() (registration, error) { return g.judgeSidecar(ctx, task, request, last) })
	if err != nil && last.Rewritten && g.config.OnBadAddress == config.Rewrite {
		now, err = last, nil // a Consul that is slow for once must not undo a rewrite
	}

	var edited []byte
	if now.Rewritten {
		var editErr error
		if edited, editErr = moveSidecar(body, request, now.Target); editErr != nil {
			now.Rewritten, now.Target, now.Obstacle = false, "", editErr.Error()
		}
	}

	admission := Admission{Door: Door(config.ConsulGate), Task: task}
	switch {
	case err != nil:
		admission.Decisions = g.unchecked(task, rules.Sidecar.Describe(request.Name), "address", err)
		for i := range admission.Decisions {
			admission.Decisions[i].Action, admission.Decisions[i].Outcome = Warned, "Registered unchecked"
		}
	case now == last: // Nomad registers a service with an upstream again every 30 s
		return gate.Verdict{Body: edited}
	case now == registration{}:
		g.ledger.Delete(id)
	default:
		g.ledger.Put(id, now)
		if now.Rewritten {
			admission.Decisions = []Decision{now.rewriteDecision()}
		} else if !now.Exempt {
			admission.Decisions = []Decision{{Finding: now.Finding, Action: Warned, Outcome: "Registered as it is"}}
		}
	}
	admission.Took = time.Since(started)
	g.publish(admission)
	return gate.Verdict{Body: edited}
}

// judgeSidecar returns the zero registration for a sidecar that is fine.
func (g *Guard) judgeSidecar(ctx context.Context, task TaskRef, request serviceRequest, last registration) (registration, error) {
	sidecar := request.Connect.SidecarService
	facts := rules.AddressFacts{
		Kind: rules.Sidecar, Service: request.Name, Port: sidecar.Port,
		Address: cmp.Or(sidecar.Address, request.Address), ParentAddress: request.Address,
	}
	if facts.Address == "" {
		agent, err := g.Agent(ctx)
		if err != nil {
			return registration{}, err
		}
		facts.NodeAddress = agent.Address
	}
	finding, bad := g.checkAddress(ctx, facts, g.host.network)
	if !bad {
		return registration{}, nil
	}

	now := registration{Task: task, Service: request.Name, Finding: finding, Exempt: g.exempt(task, finding.Rule)}
	if now.Exempt || g.config.OnBadAddress == config.Refuse {
		return now, nil
	}
	target, err := g.findTarget(ctx, task.AllocID, sidecar, last.Target)
	if err != nil {
		now.Obstacle = err.Error()
		return now, nil //nolint:nilerr // the obstacle is the result
	}
	now.Target, now.Rewritten = target, g.config.OnBadAddress == config.Rewrite
	return now, nil
}

// taskFromTags reads the job from the only place in a registration that has it.
func taskFromTags(allocID string, statsTags any) TaskRef {
	task := TaskRef{AllocID: allocID}
	tags, _ := statsTags.([]any)
	for _, item := range tags {
		tag, _ := item.(string)
		switch name, value, _ := strings.Cut(tag, "="); name {
		case "nomad.namespace":
			task.Namespace = bounded(value)
		case "nomad.job":
			task.JobID = bounded(value)
		}
	}
	return task
}

// moveSidecar sets the sidecar's address, and aims the checks of the old one at it.
func moveSidecar(body []byte, request serviceRequest, target string) ([]byte, error) {
	sidecar := request.Connect.SidecarService
	old, port := cmp.Or(sidecar.Address, request.Address), strconv.Itoa(sidecar.Port)
	var failures error
	set := func(value string, path ...string) {
		edited, err := setString(body, value, append([]string{"Connect", "SidecarService"}, path...)...)
		if failures = errors.Join(failures, err); err == nil {
			body = edited
		}
	}
	moveCheck := func(tcp string, path ...string) {
		if host, checked, err := net.SplitHostPort(tcp); err == nil && checked == port && (host == old || old == "" || sameIP(host, old)) {
			set(net.JoinHostPort(target, port), path...)
		}
	}

	set(target, "Address")
	moveCheck(sidecar.Check.TCP, "Check", "TCP")
	for i, check := range sidecar.Checks {
		moveCheck(check.TCP, "Checks", strconv.Itoa(i), "TCP")
	}
	if failures != nil {
		return nil, failures
	}
	return body, nil
}

func sameIP(a, b string) bool {
	ip := net.ParseIP(a)
	return ip != nil && ip.Equal(net.ParseIP(b))
}
