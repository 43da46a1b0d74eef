//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"connectguard/e2e/internal/cluster"
)

// driverHost has no dockerd, and waits for StartWithEnvoys.
func driverHost(networkInterface string) cluster.HostOptions {
	return cluster.HostOptions{NoDocker: true, NoNomadClient: true, Nomad: cluster.NomadConfig{
		NetworkInterface: networkInterface, Guard: &cluster.Guard{NoDockerGate: true, HCL: cluster.EnvoyPathsHCL},
		// Nomad 1.6 looks an exec task's user up in its chroot, and 1.11 asks for stats only to publish them.
		ExtraHCL: `client {
		  chroot_env { "/etc/passwd" = "/etc/passwd" }
		}
		telemetry {
		  publish_allocation_metrics = true
		  collection_interval        = "1s"
		}`,
	}}
}

// runSidecar returns once the job's Envoy answers.
func runSidecar(t *testing.T, c *cluster.Cluster, spec cluster.JobSpec) *cluster.Job {
	t.Helper()
	job := c.Run(t, spec.OnDriver())
	job.WaitRunning(t)
	job.EnvoyVersion(t)
	return job
}

func sidecarState(t *testing.T, job *cluster.Job) *nomad.TaskState {
	t.Helper()
	return job.Alloc(t).TaskStates[cluster.SidecarTask(job.ID)]
}

// wantTermination waits until the sidecar's latest end has the details.
func wantTermination(t *testing.T, job *cluster.Job, want map[string]string) {
	t.Helper()
	cluster.Eventually(t, cluster.Patience, "the end of the sidecar of "+job.ID, func() error {
		var got map[string]string
		for _, event := range sidecarState(t, job).Events {
			if event.Type == nomad.TaskTerminated {
				got = event.Details
			}
		}
		for key, value := range want {
			if got[key] != value {
				return fmt.Errorf("it has the details %v, want %v", got, want)
			}
		}
		return nil
	})
}

// wantSidecarCounting waits for further lines from the probe "count", with none lost or doubled.
func wantSidecarCounting(t *testing.T, job *cluster.Job) {
	t.Helper()
	count := func() (int, error) { return cluster.CountLines(job.Logs(t, cluster.SidecarTask(job.ID), "stdout")) }
	before, _ := count()
	cluster.Eventually(t, logPatience, "the sidecar's log to go on", func() error {
		lines, err := count()
		if err != nil {
			return cluster.GiveUp(err)
		}
		if lines < before+5 {
			return fmt.Errorf("it has stopped at line %d", lines)
		}
		return nil
	})
}

// wantManaged sees that the plugin has the task, by a signal that must reach Envoy.
func wantManaged(t *testing.T, host *cluster.Host, job *cluster.Job) {
	t.Helper()
	task := cluster.SidecarTask(job.ID)
	caught := func() int { return strings.Count(job.Logs(t, task, "stderr"), "caught user defined signal 1") }
	before := caught()
	cluster.Eventually(t, cluster.Patience, "Nomad to take a signal", func() error {
		return host.Nomad.API.Allocations().Signal(&nomad.Allocation{ID: job.Alloc(t).ID}, nil, task, "SIGUSR1")
	})
	cluster.Eventually(t, logPatience, "Envoy to catch the signal", func() error {
		if caught() == before {
			return fmt.Errorf("it has caught %d, as before", before)
		}
		return nil
	})
}

func TestDriverMesh(t *testing.T) {
	t.Parallel()
	for _, version := range nomadVersions() {
		t.Run("nomad-"+version, func(t *testing.T) {
			t.Parallel()
			testDriverMesh(t, version)
		})
	}
}

func testDriverMesh(t *testing.T, nomadVersion string) {
	c := cluster.Start(t, cluster.Options{NomadVersion: nomadVersion, Host1: driverHost(""), Host2: driverHost("lo")})
	host, task := c.Host2, cluster.SidecarTask("api")
	c.Host1.StartWithEnvoys(t, "1.35.3")
	host.StartWithEnvoys(t, "1.11.2", "1.34.1", "1.38.0")
	host.Nomad.WaitAttribute(t, "envoy_installed", "1.38.0,1.34.1,1.11.2")
	host.Nomad.WaitAttribute(t, "envoy_version", "1.34.1")

	api := c.Run(t, cluster.JobSpec{Name: "api", Node: host.Name, AppDriver: "exec", Restarts: 5}.OnDriver())
	web := c.Run(t, cluster.JobSpec{Name: "web", Node: c.Host1.Name, Upstreams: []string{"api"}}.OnDriver())
	api.WaitRunning(t)
	web.WaitRunning(t)
	web.WaitCall(t, "api")
	wantEnvoy(t, api, "1.34.1")
	wantText(t, wantEvents(t, api, task, "loopback-address")[0], "Rewritten to "+cluster.IP2)
	wantEvents(t, web, cluster.SidecarTask("web"))
	wantText(t, api.Logs(t, task, "stderr"), `["-c" "/secrets/envoy_bootstrap.json" "-l" "info" "--concurrency" "1" "--disable-hot-restart"]`)

	api.Probe(t, "count", "10")
	survives := func(fault string, cause func()) {
		t.Log(fault)
		cause()
		wantManaged(t, host, api)
		wantSidecarCounting(t, api) // a second Envoy would not count
		if restarts := sidecarState(t, api).Restarts; restarts > 0 {
			t.Fatalf("the sidecar was restarted %d times: %q", restarts, api.Events(t, task, ""))
		}
	}
	survives("the plugin is killed", func() { kill(t, host.Plugin(t), syscall.SIGKILL) })
	survives("Nomad restarts with another binary and a wiped state_dir", func() {
		host.Nomad.Stop(t)
		host.Output(t, "sh", "-c", `cp "$0" "$1" && echo >>"$1" && rm -r /run/connectguard`, cluster.Binary(t), filepath.Join(host.Dir, "upgrade"))
		host.Nomad.Config.Plugin = filepath.Join(host.Dir, "upgrade")
		host.Nomad.Start(t)
	})
	// Not earlier: Nomad 1.11 fails any bridge allocation whose network it has yet to save, which a clean stop does.
	survives("Nomad crashes", func() {
		host.Nomad.Kill(t)
		wantSidecarCounting(t, api)
		host.Nomad.Start(t)
	})
	web.WaitCall(t, "api")

	t.Log("Envoy exits while Nomad is down")
	_, envoy := host.Sidecar(t, api)
	host.Nomad.Stop(t)
	api.Probe(t, "exit", "7")
	cluster.Eventually(t, logPatience, "Envoy to exit", func() error {
		if status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", envoy.PID)); !strings.Contains(string(status), "zombie") {
			return fmt.Errorf("its status is %.60q (%w)", status, err)
		}
		return nil
	})
	host.Nomad.Start(t)
	wantTermination(t, api, map[string]string{"exit_code": "7", "signal": "0"})
	web.WaitCall(t, "api")

	t.Log("the holder is killed")
	holder, envoy := host.Sidecar(t, api)
	kill(t, holder, syscall.SIGKILL)
	kill(t, host.Plugin(t), syscall.SIGKILL)
	wantManaged(t, host, api)
	web.WaitCall(t, "api")
	if err := syscall.Kill(envoy.PID, 0); err != nil || sidecarState(t, api).Restarts != 1 {
		t.Fatalf("Envoy did not outlive its holder (%v): %q", err, api.Events(t, task, ""))
	}
	api.Probe(t, "exit", "7")
	api.WaitEvent(t, task, "its status is lost")
	web.WaitCall(t, "api")

	api.Stop(t)
	wantNoSidecarLeft(t, host)
}

func wantNoSidecarLeft(t *testing.T, host *cluster.Host) {
	t.Helper()
	plugin := host.Plugin(t)
	cluster.Eventually(t, logPatience, "the sidecars to leave nothing", func() error {
		zombies := host.Run(t, cluster.Command{Args: []string{"sh", "-c", `grep -lE "^[0-9]+ \((envoy\) .|.*\) Z $0 )" /proc/[0-9]*/stat`, fmt.Sprint(plugin.HostPID)}}).Stdout
		if holders, cgroups := host.Holders(t), host.DriverCgroups(t); len(holders)+len(cgroups) > 0 || zombies != "" {
			return fmt.Errorf("there are the holders %v, the cgroups %v, and the Envoys or zombies %q", holders, cgroups, zombies)
		}
		return nil
	})
}
