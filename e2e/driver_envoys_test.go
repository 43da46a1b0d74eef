//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"connectguard/e2e/internal/cluster"
)

func wantDriverHealth(t *testing.T, host *cluster.Host, healthy bool, parts ...string) {
	t.Helper()
	cluster.Eventually(t, cluster.Patience, "the driver's health", func() error {
		driver := host.Nomad.Node(t).Drivers[cluster.Driver]
		for _, part := range parts {
			if driver == nil || driver.Healthy != healthy || !strings.Contains(driver.HealthDescription, part) {
				return fmt.Errorf("it is %+v, want healthy = %t and %q", driver, healthy, part)
			}
		}
		return nil
	})
}

func TestDriverChoosesEnvoy(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{SingleHost: true, ProxyConsul: true, Host1: driverHost("")})
	host, task := c.Host1, cluster.SidecarTask("api")
	host.WriteFile(t, "/opt/envoy/other/envoy", "not a program", 0o755)
	host.Output(t, "install", "-D", "/bin/true", "/opt/envoy/true/envoy")
	host.Output(t, "chmod", "757", host.InstallEnvoy(t, "/opt/envoy/open", "1.35.3"))
	host.StartWithEnvoys(t, "1.11.2", cluster.EnvoyHangs)

	t.Log("with nothing supported the driver is unhealthy, and the gate works")
	wantDriverHealth(t, host, false, "holds Envoy 1.11.2", "Consul supports 1.35.3, 1.34.7", "/opt/envoy/hang/envoy (it did not answer --version",
		"/opt/envoy/other/envoy (--version failed", "/opt/envoy/true/envoy (it is not Envoy", "/opt/envoy/open/envoy (it is writable by other users")
	host.Nomad.WaitLog(t, "[WARN]", "skipping a file in envoy_paths", "/opt/envoy/hang/envoy")
	host.Nomad.WaitAttribute(t, "consul_gate", "active")
	if hung := host.Run(t, cluster.Command{Args: []string{"sh", "-c", "grep -l '^.opt.envoy.hang' /proc/[0-9]*/cmdline"}}).Stdout; hung != "" {
		t.Errorf("the file that hangs still runs: %s", hung)
	}
	job := c.Run(t, cluster.JobSpec{Name: "api", Restarts: 100}.OnDriver())
	cluster.Eventually(t, cluster.Patience, "the job to find no node", func() error {
		if evals, _, err := c.Nomad.Jobs().Evaluations(job.ID, nil); len(evals) < 2 { // the second is the blocked one
			return fmt.Errorf("it has %d evaluations (%w)", len(evals), err)
		}
		return nil
	})
	if allocs, _ := job.Allocs(); len(allocs) > 0 {
		t.Fatal("the job was placed")
	}

	t.Log("an Envoy is installed, with no restart")
	host.InstallEnvoy(t, "/opt/envoy/1.33.9", "1.33.9")
	host.InstallEnvoy(t, "/opt/envoy/1.36.0", "1.36.0")
	host.InstallEnvoy(t, "/opt/envoy/1.38.0", "1.38.0")
	wantDriverHealth(t, host, true, "skipped /opt/envoy/hang/envoy")
	job.WaitRunning(t)
	wantEnvoy(t, job, "1.33.9")

	t.Log("Consul is upgraded")
	host.Consul.SetEnvoyVersions(t, "1.36.2", "1.35.3")
	job.WaitEvent(t, task, "envoy-too-old")
	job.RestartSidecar(t)
	wantEnvoy(t, job, "1.36.0")

	t.Log("Consul gives no list, and a new plugin has never seen one")
	host.Consul.SetEnvoyVersions(t)
	kill(t, host.Plugin(t), syscall.SIGKILL)
	wantManaged(t, host, job)
	job.RestartSidecar(t)
	wantEnvoy(t, job, "1.36.0")
	wantDriverHealth(t, host, true, "skipped")

	t.Log("with no list known either, on_error decides")
	host.Output(t, "rm", "-r", "/opt/envoy/hang")
	forgetList := func(hcl string) {
		host.Nomad.Stop(t)
		host.Output(t, "rm", "-rf", "/run/connectguard/tasks")
		host.Nomad.Config.Guard.HCL = cluster.EnvoyPathsHCL + "\n" + hcl
		host.Nomad.Start(t)
		wantManaged(t, host, job)
	}
	forgetList("")
	job.RestartSidecar(t)
	wantText(t, job.WaitEvent(t, task, "could-not-check"), "Envoy version", "Started unchecked")
	wantEnvoy(t, job, "1.38.0")
	forgetList(`on_error = "refuse"`)
	cgroup := strings.TrimPrefix(host.DriverCgroups(t)[0], host.Path("/"))
	job.Probe(t, "exit", "1")
	job.WaitEvent(t, task, "Refused for now")

	t.Log("the next start finds a process in its cgroup, as after a plugin that died while starting it")
	leftover := host.Start(t, cluster.Command{Args: []string{"sh", "-c", `mkdir "$0" && echo $$ >"$0/cgroup.procs" && exec sleep 600`, cgroup}})
	cluster.Eventually(t, logPatience, "the process to join", func() error {
		if members, err := os.ReadFile(host.Path(cgroup + "/cgroup.procs")); len(members) == 0 {
			return fmt.Errorf("the cgroup is empty (%w)", err)
		}
		return nil
	})
	host.Consul.SetEnvoyVersions(t, cluster.DefaultEnvoyVersions...)
	wantEnvoy(t, job, "1.33.9") // by the restart policy
	if code := leftover.Wait(t); code != 128+int(syscall.SIGKILL) {
		t.Errorf("the process ended with %d", code)
	}

	t.Log("without envoy_paths the driver is healthy, and says what to set")
	host.Nomad.Config.Guard.HCL = ""
	host.Nomad.Restart(t)
	host.Nomad.WaitAttribute(t, "envoy_installed", "")
	wantManaged(t, host, job)
	c.Run(t, cluster.JobSpec{Name: "unset"}.OnDriver()).WaitEvent(t, cluster.SidecarTask("unset"), "Fix: set envoy_paths")
}
