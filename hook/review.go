package hook

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/consul"
	"connectguard/internal/docker"
	"connectguard/internal/envoy"
	"connectguard/internal/host"
)

// registryMemory is how long the watch trusts a registry's answer. Docker Hub
// counts each question as a pull.
const registryMemory = 30 * time.Minute

// Running is a Connect task that has started.
type Running struct {
	task  Task
	facts rules.EnvoyFacts
	// image is set for a proxy in a container.
	image *imageCheck
	// hadEntry is set once Consul has shown the task's entry.
	hadEntry bool
}

// RunningBinary describes a proxy that the plugin runs itself. Keep the value
// for as long as the task runs.
func RunningBinary(task Task, path string, version envoy.Version) *Running {
	return &Running{task: task, facts: rules.EnvoyFacts{Source: path, Version: version}}
}

// Running returns the Connect tasks that run on the engine. Only the watch may call it.
func (d *EngineDoor) Running(ctx context.Context) ([]*Running, error) {
	ids, err := d.engine.RunningTasks(ctx)
	if err != nil {
		return nil, err
	}
	var running []*Running
	current := make(map[string]*Running, len(ids))
	for _, id := range ids {
		task, known := d.containers[id]
		if !known {
			container, err := d.engine.Container(ctx, id)
			if err != nil {
				continue // it has just gone, or the next pass will get it
			}
			task = d.recognize(container)
		}
		if current[id] = task; task != nil {
			running = append(running, task)
		}
	}
	d.containers = current
	return running, nil
}

func (d *EngineDoor) recognize(container docker.Container) *Running {
	spec := containerSpec{
		image: container.Image, env: envMap(container.Env), entrypoint: container.Entrypoint, cmd: container.Cmd,
		secretsDir: container.Mounts[secretsMount], groupNetwork: joinsNetwork(container.NetworkMode),
	}
	task, found := spec.task()
	if !found {
		return nil
	}
	running := &Running{task: task}
	if task.IsProxy() {
		spec.env = nil // it may hold secrets, and we keep this
		running.image = &imageCheck{door: d, task: task.TaskRef, spec: spec, imageID: container.ImageID}
	}
	return running
}

// Review is what the watch found among the tasks that run.
type Review struct {
	// Tasks has every Connect task that was found running.
	Tasks []Admission
	// Unclaimed has the faults of entries whose task was not, as with other
	// drivers. Each bears the name that Nomad gives such a task by default.
	Unclaimed []Admission
	// Envoys counts the proxies by version.
	Envoys map[string]int
	// Hidden is set if a proxy runs whose entry Consul has never shown.
	Hidden error
}

// Review applies the address rules and envoy-too-old to running tasks. It only
// ever warns, and publishes nothing: the watch knows what has been said before.
func (g *Guard) Review(ctx context.Context, agent consul.Agent, running []*Running) (Review, error) {
	return safely(g.log, func() (Review, error) {
		listCtx, cancel := context.WithTimeout(ctx, g.patience.consul)
		defer cancel()
		services, err := consul.NomadServices(listCtx, g.consul, "", "")
		if err != nil {
			return Review{}, g.consulError(err)
		}

		review := Review{Envoys: map[string]int{}}
		claimed := map[string]bool{}
		network := sync.OnceValues(g.host.network)
		for _, r := range running {
			entries := r.task.entries(services[r.task.AllocID])
			for _, entry := range entries {
				claimed[entry.ID], r.hadEntry = true, true
			}
			if !r.task.IsProxy() && len(entries) == 0 {
				continue
			}
			decisions := g.reviewAddress(ctx, r.task, entries, agent, network)
			if r.task.IsProxy() {
				decisions = append(decisions, g.reviewEnvoy(ctx, r, entries, agent.Envoy)...)
				review.Envoys[r.facts.Version.String()]++
				if !r.hadEntry && r.task.bootstrap.namespace == "" {
					review.Hidden = errNoEntry
				}
			}
			review.Tasks = append(review.Tasks, Admission{Door: WatchDoor, Task: r.task.TaskRef, Decisions: decisions})
		}

		for allocID, entries := range services {
			for id, entry := range entries {
				if task, ok := defaultTask(allocID, entry); ok && !claimed[id] {
					if decisions := g.reviewAddress(ctx, task, []*api.AgentService{entry}, agent, network); len(decisions) > 0 {
						review.Unclaimed = append(review.Unclaimed, Admission{Door: WatchDoor, Task: task.TaskRef, Decisions: decisions})
					}
				}
			}
		}
		return review, nil
	})
}

// defaultTask is the proxy that Nomad would inject for an entry.
func defaultTask(allocID string, entry *api.AgentService) (Task, bool) {
	kind, name, inMesh := describeEntry(entry)
	if !inMesh || kind == rules.Native {
		return Task{}, false
	}
	var statsTags any
	if entry.Proxy != nil {
		statsTags = entry.Proxy.Config["envoy_stats_tags"]
	}
	task := Task{TaskRef: taskFromTags(allocID, statsTags), sign: proxy}
	task.Name = defaultTaskName(kind, name)
	return task, true
}

func (g *Guard) reviewAddress(ctx context.Context, task Task, entries []*api.AgentService, agent consul.Agent, network func() (host.Network, error)) []Decision {
	decisions, _ := g.judgeEntries(ctx, task, entries, func() (consul.Agent, error) { return agent, nil }, network)
	for i := range decisions {
		if d := &decisions[i]; d.Action == Refused {
			d.Action, d.Outcome = Warned, "Left running, as only a start through a Docker or Podman gate can be refused; it would be: "+d.Outcome
		}
	}
	return decisions
}

func (g *Guard) reviewEnvoy(ctx context.Context, r *Running, entries []*api.AgentService, supported envoy.List) []Decision {
	if g.exempt(r.task.TaskRef, rules.EnvoyTooOld.ID) && r.image != nil {
		return nil
	}
	if r.facts.Source == "" {
		facts, err := r.image.identify(ctx)
		if err != nil {
			return nil
		}
		r.facts = facts
	}
	facts := r.facts
	facts.Kind, facts.Service = r.task.describe(entries)
	facts.Supported = supported
	finding, _ := rules.CheckEnvoy(facts)
	if finding.Rule != rules.EnvoyTooOld.ID || g.exempt(r.task.TaskRef, finding.Rule) {
		return nil
	}

	d := Decision{Finding: finding, Action: Warned, Outcome: "Left running", Envoy: facts.Version.String()}
	// Nomad keeps an allocation's image, so only a rewrite makes a restart enough.
	refresh := "run `connectguard refresh -apply -replace`"
	switch {
	case r.image == nil:
		d.Finding.Fix = fmt.Sprintf("put Envoy %s in envoy_paths and run `connectguard refresh -apply`", supported[0])
		return []Decision{d}
	case !r.image.door.gated:
		d.Outcome += fmt.Sprintf(", and this node has no %s gate to act on it at a start", r.image.door.name)
	case g.config.OnOldEnvoy == config.Rewrite:
		if found, missed := r.image.firstOf(ctx, r.image.candidates(facts), supported, r.image.door.pullable); missed == nil {
			d.Replacement, refresh = found.image.String(), "run `connectguard refresh -apply`"
			d.Outcome += "; a restart would get " + d.Replacement
		}
	}
	d.Finding.Fix = "if the image is pinned, " + finding.Fix + "; then " + refresh
	return []Decision{d}
}

// pullable stands in for a pull: the watch changes nothing on the node.
func (d *EngineDoor) pullable(ctx context.Context, image envoy.Image) (bool, error) {
	d.registry = slices.DeleteFunc(d.registry, func(a registryAnswer) bool { return time.Now().After(a.until) })
	if i := slices.IndexFunc(d.registry, func(a registryAnswer) bool { return a.image == image }); i >= 0 {
		return false, d.registry[i].err
	}
	ctx, cancel := context.WithTimeout(ctx, d.guard.patience.call)
	defer cancel()
	answer := registryAnswer{image, d.engine.Pullable(ctx, image), time.Now().Add(registryMemory)}
	if answer.err != nil && !errors.Is(answer.err, docker.ErrNoImage) {
		answer.until = time.Now().Add(registryMemory / 10)
	}
	d.registry = append(d.registry, answer)
	return false, answer.err
}

type registryAnswer struct {
	image envoy.Image
	err   error
	until time.Time
}

// UncheckedNode is the node-wide finding for a fact that the watch cannot get.
func UncheckedNode(cause error) rules.Finding {
	return rules.Unchecked("this node", "mesh", cause, fixFor(cause, tokenFix))
}
