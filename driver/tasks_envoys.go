package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"connectguard/hook"
	"connectguard/internal/config"
	"connectguard/internal/envoy"
	"connectguard/internal/installed"
	"connectguard/internal/sidecar"
	"connectguard/internal/store"
	"connectguard/internal/taskconfig"
)

const (
	lookInterval = 5 * time.Second
	// maxSkippedNamed bounds the node's health text. The log names every file.
	maxSkippedNamed = 5
	listKey         = "envoy_supported"
	envoyPathsFix   = `set envoy_paths in the plugin's config, as in envoy_paths = ["/opt/envoy/*/envoy"]`
)

var errNotRoot = errors.New(`driver = "connectguard" needs Nomad to run as root, to confine Envoy. Fix: run the client as root, or remove envoy_paths`)

// envoys is what the node has installed, and what Consul last wanted.
type envoys struct {
	paths  []string
	finder *installed.Finder
	// firstLook waits a moment for it, so that a restart moves no attribute.
	firstLook func()
	// saved lets a plugin that starts while Consul is down choose as its predecessor did.
	saved *store.Store[[]string]
}

func newEnvoys(c config.Config, log hclog.Logger) *envoys {
	e := &envoys{
		paths: c.EnvoyPaths, finder: installed.NewFinder(c.EnvoyPaths, askVersion, log),
		saved: store.New[[]string](filepath.Join(c.StateDir, "tasks"), 1, log),
	}
	e.firstLook = sync.OnceFunc(func() {
		e.lookFor(firstLookPatience)
		go func() {
			for range time.Tick(lookInterval) {
				e.lookFor(0)
				e.saved.Repair()
			}
		}()
	})
	return e
}

func (e *envoys) lookFor(patience time.Duration) installed.Found {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return e.finder.Look(ctx)
}

// askVersion confines the program as a task is, so one that answers can also run.
func askVersion(ctx context.Context, path string) (string, error) {
	return sidecar.Output(ctx, sidecar.Spec{Program: path, Args: []string{"--version"}, User: sidecar.Nobody(), Network: sidecar.NoNetwork})
}

// lastList returns the list, or if that is empty the last one that was not.
func (e *envoys) lastList(list envoy.List) envoy.List {
	saved, _ := e.saved.Get(listKey)
	if len(list) == 0 {
		return envoy.NewList(saved)
	}
	if !slices.Equal(saved, list.Strings()) {
		e.saved.Put(listKey, list.Strings())
	}
	return list
}

// choose picks anew at each start, by Consul's live list if it can be had.
func (t *tasks) choose(ctx context.Context, task taskconfig.Config) (hook.Binary, error) {
	switch {
	case len(t.envoys.paths) == 0:
		return hook.Binary{}, errors.New("this node has no Envoy to run. Fix: " + envoyPathsFix)
	case os.Geteuid() != 0:
		return hook.Binary{}, errNotRoot
	}
	agent, err := t.node.guard.Agent(ctx)
	binary := hook.Binary{Supported: t.envoys.lastList(agent.Envoy), GRPCOff: agent.GRPCOff, NoList: cmp.Or(err, hook.ErrNoEnvoyList)}
	bestAllowed := func(found installed.Found) (installed.Binary, bool) {
		return installed.Best(slices.DeleteFunc(slices.Clone(found.Binaries), func(b installed.Binary) bool { return !task.Allows(b.Version) }), binary.Supported)
	}
	found := t.envoys.lookFor(firstLookPatience)
	best, exists := bestAllowed(found)
	if found.Pending && !binary.Supported.Supports(best.Version) { // only then is a file that may hang worth the wait
		found = t.envoys.finder.Look(ctx)
		best, exists = bestAllowed(found)
	}
	switch {
	case len(found.Binaries) == 0:
		return hook.Binary{}, fmt.Errorf("%s. Fix: install Envoy there", t.envoys.describe(found))
	case !exists:
		return hook.Binary{}, fmt.Errorf("no Envoy on this node meets version = %q: %s. Fix: change version, or install such an Envoy", task.Constraint(), t.envoys.describe(found))
	}
	binary.Path, binary.Version = best.Path, best.Version
	if unconstrained, _ := installed.Best(found.Binaries, binary.Supported); binary.Supported.Supports(unconstrained.Version) {
		binary.Fix = fmt.Sprintf("remove version = %q from the task, or let it allow Envoy %s", task.Constraint(), unconstrained.Version)
	} else if len(binary.Supported) > 0 {
		binary.Fix = fmt.Sprintf("put Envoy %s in envoy_paths", binary.Supported[0])
	}
	return binary, nil
}

// fingerprint is this part's share of the node's: attribute names without their
// prefix, and a description only when something is wrong. It is called every second.
func (t *tasks) fingerprint(supported envoy.List) Fingerprint {
	switch e := t.envoys; {
	case len(e.paths) == 0:
		return Fingerprint{Attributes: taskAttributes(), Healthy: true}
	case os.Geteuid() != 0:
		return Fingerprint{Attributes: taskAttributes(), Description: "connectguard: " + errNotRoot.Error()}
	default:
		e.firstLook()
		return e.fingerprint(e.finder.Last(), e.lastList(supported), kernel{sidecar.CgroupVersion(), sidecar.LandlockABI()})
	}
}

// kernel has the versions of what confines a task; 0 for what it lacks.
type kernel struct{ cgroups, landlock int }

func taskAttributes() map[string]string {
	return map[string]string{"envoy_installed": "", "envoy_version": "", "cgroups": "", "landlock": ""}
}

func (e *envoys) fingerprint(found installed.Found, supported envoy.List, k kernel) Fingerprint {
	best, exists := installed.Best(found.Binaries, supported)
	f := Fingerprint{Attributes: taskAttributes(), Healthy: exists && (len(supported) == 0 || supported.Supports(best.Version))}
	f.Attributes["envoy_installed"] = strings.Join(found.Versions().Strings(), ",")
	if f.Healthy {
		f.Attributes["envoy_version"] = best.Version.String()
	}

	var lines []string
	switch {
	case !f.Healthy && found.Pending:
		lines = append(lines, "the files in envoy_paths are being asked for their versions")
	case !f.Healthy && len(supported) == 0:
		lines = append(lines, e.describe(found)+". Fix: install Envoy there")
	case !f.Healthy:
		lines = append(lines, fmt.Sprintf("%s, and Consul supports %s. Fix: put Envoy %s in envoy_paths", e.describe(found), supported, supported[0]))
	case len(found.Skipped) > 0:
		lines = append(lines, fmt.Sprintf("in envoy_paths, skipped %s. Fix: mend or remove what was skipped", skippedText(found.Skipped)))
	}
	f.Attributes["cgroups"], f.Attributes["landlock"] = "v"+strconv.Itoa(k.cgroups), "v"+strconv.Itoa(k.landlock)
	if k.cgroups == 0 {
		f.Attributes["cgroups"] = "none"
		lines = append(lines, "sidecars run without memory and CPU limits, as this node has no writable memory and cpu cgroups. Fix: enable them, and mount them under /sys/fs/cgroup")
	}
	if k.landlock == 0 {
		f.Attributes["landlock"] = "none"
		lines = append(lines, "sidecars are confined by namespaces alone, as this kernel has no Landlock. Fix: boot Linux 5.13 or later with landlock in its lsm= list")
	}
	if len(lines) > 0 {
		f.Description = "connectguard: " + strings.Join(lines, "; connectguard: ")
	}
	return f
}

func (e *envoys) describe(found installed.Found) string {
	holds := "no Envoy"
	if len(found.Binaries) > 0 {
		holds = "Envoy " + found.Versions().String()
	}
	if len(found.Skipped) > 0 {
		holds += " (skipped: " + skippedText(found.Skipped) + ")"
	}
	return fmt.Sprintf("envoy_paths %q holds %s", e.paths, holds)
}

func skippedText(skipped []installed.Skipped) string {
	var named []string
	for _, s := range skipped[:min(len(skipped), maxSkippedNamed)] {
		named = append(named, s.String())
	}
	if more := len(skipped) - len(named); more > 0 {
		named = append(named, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(named, ", ")
}
