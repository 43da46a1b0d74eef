//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"connectguard/e2e/internal/cluster"
)

// The steps of docs/install.md, on a node that has jobs all along.
func TestTheWayInAndOut(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{SingleHost: true, Host1: cluster.HostOptions{Nomad: cluster.NomadConfig{NetworkInterface: "lo"}}})
	host, config := c.Host1, &c.Host1.Nomad.Config
	var jobs []*cluster.Job
	run := func(spec cluster.JobSpec) *cluster.Job {
		jobs = append(jobs, c.Run(t, spec))
		jobs[len(jobs)-1].WaitRunning(t)
		return jobs[len(jobs)-1]
	}
	step := func(name string, change func()) {
		t.Log(name)
		change()
		host.Nomad.Restart(t)
		wantUndisturbed(t, jobs...)
	}
	command := func(args ...string) string { return host.Output(t, append([]string{cluster.Binary(t)}, args...)...) }

	before := run(cluster.JobSpec{Name: "before", Upstreams: []string{"other"}})
	step("install in warn", func() { config.Guard = &cluster.Guard{HCL: "on_bad_address = \"warn\"\non_old_envoy = \"warn\""} })
	wantEvents(t, before, cluster.SidecarTask("before"), "Left as it is")
	gated := run(cluster.JobSpec{Name: "gated", Plain: true})

	step("enforce", func() { config.Guard.HCL = "" })
	before.WaitEvent(t, cluster.SidecarTask("before"), "Rewritten to "+cluster.IP1) // as Nomad registers it again for its upstream
	wantAddress(t, host, "before", cluster.IP1)
	installed := host.WaitKept(t)
	wantText(t, command("status"), installed.Version, "Open streams", "depend on a rewritten address", before.Alloc(t).ID[:8])

	step("upgrade", func() { config.Plugin = host.OtherRelease(t) })
	if upgraded := host.WaitKept(t); upgraded.ID == installed.ID || upgraded.PID != host.Daemon(t).HostPID {
		t.Errorf("after the upgrade the daemon is %+v", upgraded)
	}
	step("roll back", func() { config.Plugin = "" })
	if back := host.WaitKept(t); back.ID != installed.ID || back.PID != host.Daemon(t).HostPID || len(back.Rewrites) != 1 {
		t.Errorf("after the rollback the daemon is %+v", back)
	}
	wantText(t, command("stop"), "the plugin started a new daemon")
	wantUndisturbed(t, jobs...)

	step("uninstall", func() { config.Guard = nil })
	wantText(t, command("stop", "-timeout", "1s"), "is draining")
	wantUndisturbed(t, jobs...)
	gated.Stop(t) // the only task whose logs pass through the daemon
	cluster.Eventually(t, cluster.Patience, "the daemon to end", func() error {
		if daemons := host.Daemons(t); len(daemons) > 0 {
			return fmt.Errorf("there are %v", daemons)
		}
		return nil
	})
	wantUndisturbed(t, before)
	wantText(t, command("stop"), "No daemon is running")
	if result := host.Run(t, cluster.Command{Args: []string{cluster.Binary(t), "status"}}); result.ExitCode != 2 {
		t.Errorf("with no daemon, status gives %+v", result)
	}
}
