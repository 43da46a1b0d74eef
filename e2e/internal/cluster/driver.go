package cluster

import (
	"cmp"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	nomad "github.com/hashicorp/nomad/api"

	"connectguard/internal/sidecar"
)

// Driver is the name of connectguard's own task driver.
const Driver = "connectguard"

// EnvoyPathsHCL is the plugin setting that finds what StartWithEnvoys installs.
const EnvoyPathsHCL = `envoy_paths = ["/opt/envoy/*/envoy"]`

// OnDriver gives the job connectguard's sidecar, and an app that needs no Docker.
func (s JobSpec) OnDriver() JobSpec {
	s.SidecarDriver, s.AppDriver = Driver, cmp.Or(s.AppDriver, "raw_exec")
	if !strings.Contains(s.SidecarTaskHCL, "config {") { // Nomad cannot start a task with no config at all
		s.SidecarTaskHCL = lines(s.SidecarTaskHCL, block("config", setting("log_level", "info")))
	}
	return s
}

// StartWithEnvoys installs a stand-in of each version under /opt/envoy, and
// starts the Nomad client of a host that has NoNomadClient.
func (h *Host) StartWithEnvoys(t T, versions ...string) {
	t.Helper()
	for _, version := range versions {
		h.InstallEnvoy(t, "/opt/envoy/"+version, version)
	}
	h.Nomad.Start(t)
}

// Probe has the stand-in of a JobSpec try something, and returns "ok: " and the
// result, or "failed: " and the error. The probes are in e2e/internal/envoy.
func (j *Job) Probe(t T, name, arg string) string {
	t.Helper()
	answer, err := j.TryProbe(name, arg)
	must(t, err)
	return answer
}

// TryProbe is Probe for one that the stand-in may not live to answer.
func (j *Job) TryProbe(name, arg string) (string, error) {
	return j.Get(envoyAdmin + "/probe/" + name + "?arg=" + url.QueryEscape(arg))
}

// RestartSidecar restarts the sidecar of a JobSpec, and returns once a new stand-in runs.
func (j *Job) RestartSidecar(t T) {
	t.Helper()
	task, alloc := SidecarTask(j.ID), j.Alloc(t)
	host, _ := j.placement(alloc)
	starts := func() int { return strings.Count(j.Logs(t, task, "stderr"), "envoy stand-in") }
	before := starts()
	Eventually(t, Patience, "a restart of "+task, func() error {
		return host.Nomad.API.Allocations().Restart(&nomad.Allocation{ID: alloc.ID}, task, j.query())
	})
	Eventually(t, Patience, "the next Envoy of "+j.ID, func() error {
		if starts() == before {
			return fmt.Errorf("%d have started, as before: %q", before, j.Events(t, task, ""))
		}
		return nil
	})
}

// Holders lists the processes that hold the driver's sidecars, one for each.
func (h *Host) Holders(t T) []ProcessInfo {
	t.Helper()
	return h.productProcesses(t, func(args []string) bool { return len(args) == 3 && args[0] == sidecar.Command })
}

// Sidecar waits for the holder of a job's one sidecar, and returns it and its Envoy.
func (h *Host) Sidecar(t T, job *Job) (holder, envoy ProcessInfo) {
	t.Helper()
	alloc := job.Alloc(t).ID
	holder = only(t, "holder of "+job.ID, func() []ProcessInfo {
		return h.productProcesses(t, func(args []string) bool { return len(args) == 3 && strings.Contains(args[2], alloc) })
	})
	envoy = only(t, "Envoy of "+job.ID, func() (children []ProcessInfo) {
		statuses, _ := filepath.Glob("/proc/[0-9]*/status") // the pattern is valid
		for _, path := range statuses {
			if status, _ := os.ReadFile(path); strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", holder.PID)) {
				child := ProcessInfo{Parent: holder.PID}
				_, _ = fmt.Sscanf(path, "/proc/%d/status", &child.PID)
				children = append(children, child)
			}
		}
		return children
	})
	return holder, envoy
}

// DriverCgroups lists the cgroups of the driver's sidecars, as paths that the test can open.
func (h *Host) DriverCgroups(t T) (dirs []string) {
	t.Helper()
	root := h.Path(cgroupRoot)
	must(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (filepath.Base(filepath.Dir(path)) == Driver || strings.HasPrefix(entry.Name(), Driver+"-")) {
			dirs = append(dirs, path)
		}
		return nil // other cgroups come and go
	}))
	return dirs
}
