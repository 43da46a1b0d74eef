package refresh

import (
	"errors"
	"fmt"
	"strings"

	"github.com/hashicorp/nomad/api"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/envoy"
	"connectguard/internal/survey"
)

// plan chooses the action for a target, or blocks it and says what to do instead.
func (r *refresher) plan(t *target) {
	action, to, err := r.choose(t.Proxy)
	if err != nil {
		t.item.Action, t.item.Outcome, t.item.To, t.item.Detail = None, Blocked, "", err.Error()
		return
	}
	t.item.Action, t.item.Outcome, t.item.To = action, Planned, to
}

func (r *refresher) choose(proxy *survey.Proxy) (Action, string, error) {
	supported, err := r.Supported(proxy.Node)
	switch {
	case err != nil:
		return "", "", err
	case supported.Documented:
		return "", "", errors.New("run refresh on the node: its Consul agent cannot be asked for its own list from here")
	case proxy.Entry == nil:
		return "", "", errors.New("run `connectguard doctor`: the catalog shows no entry for it, so its health could not be awaited")
	}
	if fault, found := r.CheckAddress(proxy.Entry, survey.DefaultBridge); found && fault.Severity == rules.Error &&
		proxy.Guard().Running && proxy.Guard().OnBadAddress != config.Warn {
		return "", "", fmt.Errorf("%s first: with its %s, a start could be refused", fault.Fix, fault.Rule)
	}

	if proxy.Task.Driver == survey.GuardDriver {
		if version, found := proxy.Task.Fresh(proxy.Node, supported.List); found {
			return Restart, version.String(), nil
		}
		return "", "", fmt.Errorf("install Envoy %s under the node's envoy_paths, and let the task's version allow it: a restart would find no binary", supported.List[0])
	}
	// The watch's word may date from before a further upgrade.
	offered, _ := survey.TagVersion(proxy.Envoy.Replacement)
	if proxy.Guard().Rewrites(proxy.Task.Driver) && proxy.Envoy.Replacement != "" && !supported.List.Rejects(offered) {
		return Restart, proxy.Envoy.Replacement, nil
	}
	if err := r.checkFresh(proxy, supported.List); err != nil {
		return "", "", err
	}
	// Nomad fills in the image once per allocation, and keeps it across restarts.
	if !r.options.Replace {
		if proxy.Guard().Rewrites(proxy.Task.Driver) && !proxy.Envoy.Warned {
			return "", "", errNotWatchedYet
		}
		return "", "", errors.New("pass -replace to replace the whole allocation: Nomad keeps its image across restarts, and no gate on the node would rewrite it")
	}
	if err := r.checkPlacements(proxy); err != nil {
		return "", "", err
	}
	version, _ := proxy.Task.Fresh(proxy.Node, supported.List)
	return Replace, version.String(), nil
}

var errNotWatchedYet = errors.New("run refresh again in a minute: the node's guard has not yet said whether it has a replacement image")

// checkFresh says why even a new allocation on the same node would be too old.
func (r *refresher) checkFresh(proxy *survey.Proxy, supported envoy.List) error {
	version, known := proxy.Task.Fresh(proxy.Node, supported)
	if known && !supported.Rejects(version) {
		return nil
	}
	where := "the job's sidecar_task"
	if strings.Contains(proxy.Task.Image(), "${meta.") {
		where = "the node's meta"
	}
	guard, fate := proxy.Guard(), "come back too old"
	switch {
	case guard.Rewrites(proxy.Task.Driver) && !proxy.Envoy.Warned:
		return errNotWatchedYet
	case guard.Rewrites(proxy.Task.Driver):
		fate = "be refused, as the node's guard can get no replacement image"
	case guard.Gates[config.GateName(proxy.Task.Driver)] == survey.GateActive && guard.OnOldEnvoy == config.Refuse:
		fate = "be refused"
	}
	return fmt.Errorf("give %s Envoy %s, or remove its pin: as it is, the sidecar would %s", where, supported[0], fate)
}

// checkPlacements makes sure of every node on which the new allocation may land.
func (r *refresher) checkPlacements(proxy *survey.Proxy) error {
	job, group := r.Group(proxy.Alloc)
	if job.Type != api.JobTypeService {
		return fmt.Errorf("replace the allocation yourself: stopping one of a %s job would end its work, or not bring a new one", job.Type)
	}
	// Without its own node there may be no room for it anywhere.
	if !job.MayRunOn(group, proxy.Node) {
		return errors.New("move the allocation yourself: its node takes no new ones, so a replacement might not be placed")
	}
	for _, node := range r.ReadyNodes() {
		if node.ConsulName == "" || !job.MayRunOn(group, node) { // Nomad puts no Connect task where there is no Consul
			continue
		}
		supported, err := r.Supported(node)
		if err != nil {
			if node.Attributes["consul.grpc"] == "-1" {
				continue
			}
			return fmt.Errorf("replace the allocation yourself: it may land on node %s, where %w", node.Name, err)
		}
		for _, other := range r.ProxiesOf(proxy.Alloc) {
			if version, known := other.Task.Fresh(node, supported.List); (known && supported.List.Rejects(version)) || (!known && other.Task.Name == proxy.Task.Name) {
				return fmt.Errorf("fix the pin of task %s on node %s first: the new allocation may land there, and ask for %s", other.Task.Name, node.Name, node.Interpolate(other.Task.Image()))
			}
		}
	}
	return nil
}
