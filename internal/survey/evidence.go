package survey

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"connectguard/hook"
	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/envoy"
	"connectguard/internal/remote"
	"connectguard/internal/text"
)

// Evidence is what is known of the Envoy that a proxy runs. Nomad does not keep
// the image that it started, so the job alone rarely says.
type Evidence struct {
	// Version is zero when unknown, and Source otherwise says how it is known.
	Version envoy.Version
	Source  string
	// Fine is set when the version is unknown but cannot be too old.
	Fine bool
	// NotEnvoy says how the task showed that it holds no Envoy.
	NotEnvoy string
	// Err is why there is none of the above.
	Err error
	// Warned says that the node's watch has found this run too old. Replacement is
	// then the image that a restart would be rewritten to, if one can be had.
	Warned      bool
	Replacement string
}

// VersionOptions say how to find versions.
type VersionOptions struct {
	// Exec allows `envoy --version` inside a task.
	Exec bool
	// Target is the list that versions will be judged by, if not each node's own.
	Target envoy.List
}

// FindVersions sets Envoy on each proxy. It starts no process in a task unless
// nothing else tells, and then in one task of a node at a time.
func (s *Survey) FindVersions(ctx context.Context, proxies []*Proxy, options VersionOptions) error {
	type pins struct {
		version envoy.Version
		ok      bool
	}
	seen := map[string]pins{} // parsing an image is slow, and a cluster has few
	tagVersion := func(image string) (envoy.Version, bool) {
		if _, known := seen[image]; !known {
			version, ok := TagVersion(image)
			seen[image] = pins{version, ok}
		}
		return seen[image].version, seen[image].ok
	}
	open := map[string][]*Proxy{}
	for _, proxy := range proxies {
		supported, _ := s.Supported(proxy.Node) // the caller reports a missing list
		if proxy.Envoy = proxy.recorded(supported.List, tagVersion); !proxy.Envoy.Version.Known() {
			open[proxy.Alloc.NodeID] = append(open[proxy.Alloc.NodeID], proxy)
		}
	}
	return each(ctx, s, "the nodes' Envoy versions", slices.Collect(maps.Values(open)), func(ctx context.Context, onNode []*Proxy) error {
		s.askNode(ctx, onNode, options)
		return ctx.Err()
	})
}

// recorded looks at what has been read already: the task's events and its job.
func (p *Proxy) recorded(supported envoy.List, tagVersion func(string) (envoy.Version, bool)) Evidence {
	var evidence Evidence
	asked := p.Task.Image() // not a pin in node meta, which may have changed since the start
	for _, event := range p.State().thisRun() {
		details := event.Details
		if version, err := envoy.Parse(details.Envoy); err == nil && details.Action != hook.Refused {
			evidence = Evidence{Version: version, Source: "by connectguard's event"}
			if details.Action == hook.Warned && details.Rule == rules.EnvoyTooOld.ID {
				evidence.Warned, evidence.Replacement = true, details.Replacement
			}
		} else if details.Image != "" && details.Rule == "" {
			asked = details.Image // Nomad's Docker driver names what it pulls
		}
	}
	if evidence.Version.Known() {
		return evidence
	}
	// A gate would have replaced a too-old image, and its event may have been pushed out.
	if version, ok := tagVersion(asked); ok && (!p.Guard().Rewrites(p.Task.Driver) || (len(supported) > 0 && !supported.Rejects(version))) {
		return Evidence{Version: version, Source: asked}
	}
	return Evidence{}
}

// thisRun returns the events that belong to the task's current run.
func (t TaskState) thisRun() []Event {
	started := len(t.Events) - 1
	for started >= 0 && t.Events[started].Type != api.TaskStarted {
		started--
	}
	first := max(started, 0)
	for ; first > 0; first-- {
		before := t.Events[first-1]
		// After a reboot only their age parts the last run's warnings from this start's.
		old := before.Details.Action == hook.Warned && time.Duration(t.Events[started].Time-before.Time) > time.Minute
		if old || before.Type == api.TaskStarted || before.Type == api.TaskRestarting || before.Type == api.TaskTerminated {
			break
		}
	}
	return t.Events[first:]
}

// askNode asks one node's proxies, oldest first. Consul's list only moves up, so
// a proxy that was placed after a good one started, from the same image, is good.
func (s *Survey) askNode(ctx context.Context, proxies []*Proxy, options VersionOptions) {
	slices.SortFunc(proxies, func(a, b *Proxy) int { return cmp.Compare(a.Alloc.CreateTime, b.Alloc.CreateTime) })
	supported, _ := s.Supported(proxies[0].Node)
	judgedBy := supported.List
	if options.Target != nil {
		judgedBy = options.Target
	}
	goodSince := map[string]int64{}
	for _, proxy := range proxies {
		image := proxy.Task.Image()
		if since, good := goodSince[image]; good && proxy.Alloc.CreateTime > since {
			proxy.Envoy = Evidence{Fine: true}
			continue
		}
		if len(judgedBy) == 0 {
			proxy.Envoy = Evidence{Err: errors.New("there is no list to judge it by")}
			continue
		}
		proxy.Envoy = s.ask(ctx, proxy, supported.List, options)
		fresh, known := proxy.Task.Fresh(proxy.Node, supported.List)
		if _, good := goodSince[image]; !good && image != "" && judgedBy.Supports(proxy.Envoy.Version) && known && judgedBy.Supports(fresh) && !proxy.Guard().Rewrites(proxy.Task.Driver) {
			goodSince[image] = proxy.State().StartedAt.UnixNano()
		}
	}
}

func (s *Survey) ask(ctx context.Context, proxy *Proxy, supported envoy.List, options VersionOptions) Evidence {
	watched := proxy.watched()
	if proxy.Task.Driver == GuardDriver {
		return proxy.installedEvidence(supported, watched, options.Target)
	}
	execErr := errors.New("-no-exec forbids asking it")
	if options.Exec {
		var evidence Evidence
		if evidence, execErr = s.execVersion(ctx, proxy); execErr == nil {
			return evidence
		}
	}
	if watched && options.Target == nil {
		return Evidence{Fine: true}
	}
	var log string
	_ = s.unlessDenied("logs", proxy, func() (err error) { // a log can only add to what is known
		log, err = s.Nomad.Stderr(ctx, proxy.Ref())
		return err
	})
	if version, ok := rejectedIn(log, proxy.State().StartedAt); ok {
		return Evidence{Version: version, Source: "by Consul's rejection in its log"}
	}
	return Evidence{Err: fmt.Errorf("no event, pin or log line shows the running version, and %w", execErr)}
}

// watched reports whether the node's watch would have left an event on the proxy
// if it were too old. It sees Podman's containers only where Podman has a gate.
func (p *Proxy) watched() bool {
	guard, driver := p.Guard(), p.Task.Driver
	sees := driver == GuardDriver || driver == "docker" || guard.Gates[config.GateName(driver)] == GateActive
	return sees && len(guard.Supported) > 0 && !p.Exempt(rules.EnvoyTooOld.ID)
}

// installedEvidence is for our own driver, which started the newest supported
// binary. If Consul's list has moved since, that may be any that it still takes.
func (p *Proxy) installedEvidence(supported envoy.List, watched bool, target envoy.List) Evidence {
	choices := p.Task.installed(p.Node)
	newest, _ := p.Task.Fresh(p.Node, supported)
	choices = slices.DeleteFunc(slices.Clone(choices), func(v envoy.Version) bool {
		return (newest.Known() && v.Compare(newest) > 0) || (watched && newest.Known() && supported.Rejects(v))
	})
	if target == nil {
		target = supported
	}
	switch {
	case len(choices) == 0:
		return Evidence{Err: errors.New("the node shows no installed Envoy that fits the task")}
	case len(choices) == 1:
		return Evidence{Version: choices[0], Source: "the one in envoy_paths that fits"}
	case target.Rejects(choices[0]):
		return Evidence{Version: choices[0], Source: "the newest in envoy_paths that fits, or an older one"}
	case !target.Rejects(choices[len(choices)-1]):
		return Evidence{Fine: true}
	}
	return Evidence{Err: fmt.Errorf("it runs one of the installed Envoys %s, and nothing shows which", choices)}
}

func (s *Survey) execVersion(ctx context.Context, proxy *Proxy) (Evidence, error) {
	program := "envoy"
	if command := proxy.Node.Interpolate(asText(proxy.Task.Config.Command)); path.Base(command) == "envoy" {
		program = command
	} else if proxy.Task.Image() == "" { // outside an image, the envoy on PATH need not be the one that runs
		return Evidence{}, errors.New("its command is not named envoy, so it was not run")
	}
	var output string
	var status int
	err := s.unlessDenied("exec", proxy, func() (err error) {
		output, status, err = s.Nomad.Exec(ctx, proxy.Ref(), program, "--version")
		return err
	})
	if version, ok := envoy.ParseBuild(output); ok {
		return Evidence{Version: version, Source: "by `envoy --version` in the task"}, nil
	}
	if err != nil {
		return Evidence{}, err
	}
	const cannotRun, notFound = 126, 127
	if status == cannotRun || status == notFound {
		return Evidence{NotEnvoy: "the task has no envoy on its PATH"}, nil
	}
	return Evidence{}, fmt.Errorf("`envoy --version` ended with status %d and printed %q", status, text.Clip(output, 100))
}

type denial struct{ call, namespace string }

// unlessDenied spares Nomad a call that it has denied in this namespace before.
func (s *Survey) unlessDenied(name string, proxy *Proxy, call func() error) error {
	key := denial{name, proxy.Alloc.Namespace}
	s.mu.Lock()
	err := s.denied[key]
	s.mu.Unlock()
	if err != nil {
		return err
	}
	if err = call(); remote.Status(err) == http.StatusForbidden {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.denied[key] = err
	}
	return err
}

// Envoy repeats the reason for as long as Consul turns it away.
var rejection = regexp.MustCompile(`(?m)^\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3})\].*Envoy (\d+\.\d+\.\d+) is too old`)

// rejectedIn finds the version in a rejection that was logged in the current run.
func rejectedIn(log string, started time.Time) (envoy.Version, bool) {
	if start := strings.LastIndex(log, "initializing epoch"); start >= 0 {
		log = log[start:]
	}
	for _, m := range slices.Backward(rejection.FindAllStringSubmatch(log, -1)) {
		at, timeErr := time.Parse("2006-01-02 15:04:05.000", m[1])
		if version, err := envoy.Parse(m[2]); err == nil && timeErr == nil && at.After(started) {
			return version, true
		}
	}
	return envoy.Version{}, false
}
