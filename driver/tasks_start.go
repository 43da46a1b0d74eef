package driver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zclconf/go-cty/cty"

	"connectguard/hook"
	"connectguard/internal/sidecar"
	"connectguard/internal/taskconfig"
	"connectguard/internal/text"
)

// Task is a task as Nomad describes it to a driver.
type Task struct {
	// ID is new at each start.
	ID  string
	Ref hook.TaskRef
	// Config is the config block, decoded with its schema.
	Config   cty.Value
	Env      map[string]string
	User     string
	AllocDir string
	// Network is the path of the group's namespace, or "" in host mode.
	Network string
	// Ports are the group's ports on the host.
	Ports   []int
	DNS     DNS
	Volumes []sidecar.Volume
	Limits  sidecar.Limits
	Logs    sidecar.Logs
}

// DNS is the group's dns block.
type DNS struct{ Servers, Searches, Options []string }

// StartTask runs the best installed Envoy for a Connect proxy. The error is a
// *hook.Refusal if the rules, or a cause that may pass, are against it.
func (d *Driver) StartTask(ctx context.Context, task Task) (Handle, error) {
	n, err := d.running()
	if err != nil {
		return Handle{}, err
	}
	proxy, found := task.proxy()
	if !found {
		return Handle{}, fmt.Errorf(`task %q is no Connect sidecar or gateway, and this driver runs nothing else. Fix: give the task another driver; driver = "connectguard" belongs in sidecar_task`, text.Clip(task.Ref.Name, 200))
	}
	config, err := taskconfig.FromValue(task.Config)
	if err != nil {
		return Handle{}, err
	}
	spec, err := task.spec()
	if err != nil {
		return Handle{}, err
	}
	binary, err := n.tasks.choose(ctx, config)
	if err != nil {
		return Handle{}, err
	}
	if err := n.guard.AdmitBinary(ctx, proxy, binary); err != nil {
		return Handle{}, err
	}
	if err := ctx.Err(); err != nil { // nobody is left to take the handle
		return Handle{}, err
	}

	spec.Program, spec.Args = binary.Path, config.Args()
	state := handleState{Path: binary.Path, Version: binary.Version.String()}
	if state.Sidecar, err = sidecar.Start(spec, task.Limits, task.Logs); err != nil {
		// The binary has run in these confines before, so the cause may well pass.
		message := fmt.Sprintf("connectguard: cannot start %s: %v. Fix: check this on the node; the task's restart policy applies", binary.Path, err)
		return Handle{}, &hook.Refusal{Message: message, Passing: true}
	}
	n.tasks.track(task, state)
	n.log.Info("started Envoy", "alloc_id", task.Ref.AllocID, "task", text.Clip(task.Ref.Name, 200), "envoy", state.Version, "path", state.Path, "pid", state.Sidecar.Envoy.PID)
	return state.handle(), nil
}

// proxy takes the task's names from Nomad, not from an environment that the job can edit.
func (t Task) proxy() (hook.Task, bool) {
	env := map[string]string{}
	maps.Copy(env, t.Env)
	env["NOMAD_ALLOC_ID"] = t.Ref.AllocID
	proxy, found := hook.Recognize(env, filepath.Join(t.AllocDir, t.Ref.Name, "secrets"), t.Network == sidecar.HostNetwork)
	proxy.TaskRef = t.Ref
	return proxy, found && proxy.IsProxy()
}

func (t Task) spec() (sidecar.Spec, error) {
	spec := sidecar.Spec{User: sidecar.Nobody(), Network: t.Network, AllocDir: t.AllocDir, Task: t.Ref.Name, Volumes: t.Volumes}
	if !filepath.IsAbs(t.AllocDir) || !filepath.IsLocal(t.Ref.Name) {
		return spec, errors.New("Nomad gave the task no directory") //nolint:staticcheck // a name
	}
	if t.User != "" {
		var err error
		if spec.User, err = sidecar.LookupUser(t.User); err != nil {
			return spec, fmt.Errorf("the task cannot run as %q: %w. Fix: remove user from sidecar_task, or name another", text.Clip(t.User, 100), err)
		}
	}
	// The group's own network is the job's to use; on the host's, only if Nomad gave it a low port.
	const firstHighPort = 1024
	spec.LowPorts = t.Network != sidecar.HostNetwork || slices.ContainsFunc(t.Ports, func(port int) bool { return port > 0 && port < firstHighPort })
	spec.ResolvConf = t.DNS.resolvConf(hostResolvConf(t.Network))
	return spec, nil
}

// hostResolvConf passes over systemd-resolved's stub, which another network cannot reach.
func hostResolvConf(network string) string {
	content, _ := os.ReadFile("/etc/resolv.conf") // without one, there is no DNS
	if network != sidecar.HostNetwork && strings.Contains(string(content), "nameserver 127.0.0.53") {
		if upstream, err := os.ReadFile("/run/systemd/resolve/resolv.conf"); err == nil {
			return string(upstream)
		}
	}
	return string(content)
}

// resolvConf replaces those of the host's settings that the job has its own for.
func (d DNS) resolvConf(host string) string {
	var lines []string
	own := map[string]bool{}
	add := func(keyword string, values ...string) {
		if len(values) > 0 {
			own[keyword], lines = true, append(lines, text.Line(keyword+" "+strings.Join(values, " "))+"\n")
		}
	}
	for _, server := range d.Servers {
		add("nameserver", server)
	}
	add("search", d.Searches...)
	add("options", d.Options...)
	for line := range strings.Lines(host) {
		if words := strings.Fields(line); len(words) > 0 && !own[words[0]] {
			lines = append(lines, line)
		}
	}
	return strings.Join(lines, "")
}
