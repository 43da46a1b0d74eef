//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	docker "github.com/moby/moby/client"

	"connectguard/e2e/internal/cluster"
)

// runMainJob runs the job that stock Nomad breaks in TestStockLoopbackBreaksTheMesh
// on a guarded loopback Host2, and sees a call from Host1 get through.
func runMainJob(t *testing.T, c *cluster.Cluster) (api, web *cluster.Job) {
	t.Helper()
	api = c.Run(t, cluster.JobSpec{Name: "api", Node: c.Host2.Name, SidecarImage: cluster.OldEnvoyImage, Upstreams: []string{"web"}})
	web = c.Run(t, cluster.JobSpec{Name: "web", Node: c.Host1.Name, Upstreams: []string{"api"}})
	api.WaitRunning(t)
	web.WaitRunning(t)
	web.WaitCall(t, "api")

	newest := c.Host2.Consul.EnvoyVersions(t)[0]
	wantEnvoy(t, api, newest)
	if c.Secrets == nil { // DNS has no token
		wantLookup(t, c.Host1, "api.connect.consul", cluster.IP2)
	}
	events := wantEvents(t, api, cluster.SidecarTask("api"), "loopback-address", "envoy-too-old")
	wantText(t, events[0], `sidecar of "api" advertises 127.0.0.1:`, "Rewritten to "+cluster.IP2+". Fix: ")
	wantText(t, events[1], "Envoy 1.11.2", "Rewritten to envoyproxy/envoy:v"+newest+". Fix: ")
	wantEvents(t, api, cluster.AppTask)
	return api, web
}

func TestMainJob(t *testing.T) {
	t.Parallel()
	for _, version := range nomadVersions() {
		t.Run("nomad-"+version, func(t *testing.T) {
			t.Parallel()
			testMainJob(t, version)
		})
	}
}

func testMainJob(t *testing.T, nomadVersion string) {
	c := cluster.Start(t, cluster.Options{NomadVersion: nomadVersion, ProxyConsul: true, Host2: guardedLoopback("")})
	host := c.Host2
	plain := c.Run(t, cluster.JobSpec{Name: "plain", Node: host.Name, Plain: true})
	api, web := runMainJob(t, c)
	host.Consul.Proxy.Record()
	plain.WaitRunning(t)

	for name, want := range map[string]string{
		"envoy_supported": strings.Join(host.Consul.EnvoyVersions(t), ","), "mesh_ready": "true",
		"consul_gate": "active", "docker_gate": "active", "podman_gate": "off",
	} {
		host.Nomad.WaitAttribute(t, name, want)
	}
	status := host.WaitKept(t)
	host.Nomad.WaitAttribute(t, "version", status.Version)
	if len(status.Rewrites) != 1 || status.Rewrites[0].Allocation != api.Alloc(t).ID || status.Rewrites[0].To != cluster.IP2 {
		t.Errorf("status lists the rewrites %+v, want that of api", status.Rewrites)
	}
	entry := c.WaitSidecar(t, "api")
	if check := fmt.Sprintf("TCP connect %s:%d", cluster.IP2, entry.Service.Port); !strings.Contains(fmt.Sprint(checkOutputs(entry.Checks)), check) {
		t.Errorf("no check says %q: %q", check, checkOutputs(entry.Checks))
	}
	entryUnchanged := func() error {
		now, _, err := c.Host1.Consul.API.Health().Connect("api", "", false, nil)
		if err != nil || len(now) != 1 || now[0].Service.Address != cluster.IP2 || now[0].Service.ModifyIndex != entry.Service.ModifyIndex {
			return cluster.GiveUp(fmt.Errorf("the catalog has %d entries (%w), or a changed one", len(now), err))
		}
		return nil
	}

	t.Log("the plugin is killed, and then the daemon")
	kill(t, host.Plugin(t), syscall.SIGKILL)
	host.Nomad.WaitLog(t, "plugin process exited", "connectguard", "killed")
	host.Plugin(t)
	if after := host.WaitKept(t); after.PID != status.PID {
		t.Errorf("the daemon changed from %d to %d with the plugin", status.PID, after.PID)
	}
	wantUndisturbed(t, api, plain)
	kill(t, host.Daemon(t), syscall.SIGKILL)
	wantUndisturbed(t, api, plain)

	t.Log("Nomad registers the service again at two syncs")
	cluster.Eventually(t, cluster.Patience, "two syncs", func() error {
		if err := entryUnchanged(); err != nil {
			return err
		}
		if syncs := registrationsOf(host, "api"); len(syncs) < 2 {
			return fmt.Errorf("%d so far", len(syncs))
		}
		return nil
	})

	t.Log("Nomad is stopped, and started with another config")
	before := host.WaitKept(t)
	host.Nomad.Stop(t)
	cluster.Consistently(t, 2*time.Second, "the entry", entryUnchanged)
	web.WaitCall(t, "api")
	host.Nomad.Config.Guard.HCL = `on_old_envoy = "refuse"`
	host.Nomad.Start(t)
	if after := host.WaitKept(t); after.ID == before.ID || after.PID != host.Daemon(t).HostPID {
		t.Errorf("the daemon was %+v and is %+v, want one successor", before, after)
	}
	wantUndisturbed(t, api, plain)
	old := c.Run(t, cluster.JobSpec{Name: "old", Node: host.Name, SidecarImage: cluster.OldEnvoyImage})
	wantRefused(t, host, old, cluster.SidecarTask("old"), "envoy-too-old", `on_old_envoy is "refuse"`)
	if err := entryUnchanged(); err != nil {
		t.Error(err)
	}
	if events := api.Events(t, cluster.SidecarTask("api"), ourEvents); len(events) != 2 {
		t.Errorf("after syncs and restarts the sidecar has the events %q, want the first two", events)
	}
	wantEvents(t, plain, cluster.AppTask)

	t.Log("the job is stopped")
	api.Stop(t)
	cluster.Eventually(t, cluster.Patience, "its entries to go", func() error {
		services, _, err := c.Host1.Consul.API.Catalog().Services(nil)
		for _, name := range []string{"api", "api-sidecar-proxy", "old", "old-sidecar-proxy"} {
			if _, found := services[name]; found {
				return fmt.Errorf("%s is in the catalog", name)
			}
		}
		return err
	})
	if status, err := host.Status(t); err != nil || len(status.Rewrites) > 0 {
		t.Errorf("status still lists %+v (%v)", status.Rewrites, err)
	}
}

func kill(t *testing.T, process cluster.ProcessInfo, signal syscall.Signal) {
	t.Helper()
	if err := syscall.Kill(process.PID, signal); err != nil {
		t.Fatalf("signal %v: %v", process.Args, err)
	}
}

// registrationsOf returns the bodies that reached the host's Consul for a service.
func registrationsOf(host *cluster.Host, service string) (bodies []string) {
	for _, request := range host.Consul.Proxy.Requests("/v1/agent/service/register") {
		if body := string(request.Body); strings.Contains(body, fmt.Sprintf(`"Name":%q`, service)) {
			bodies = append(bodies, body)
		}
	}
	return bodies
}

func checkOutputs(checks consul.HealthChecks) (outputs []string) {
	for _, check := range checks {
		outputs = append(outputs, check.Output)
	}
	return outputs
}

func TestPolicies(t *testing.T) {
	t.Parallel()
	options := guardedLoopback("on_bad_address = \"warn\"\non_old_envoy = \"warn\"")
	options.RecordDocker = true
	c := cluster.Start(t, cluster.Options{SingleHost: true, ProxyConsul: true, Host1: options})
	host := c.Host1
	reconfigure := func(change func(*cluster.Guard)) {
		*host.Nomad.Config.Guard = cluster.Guard{}
		change(host.Nomad.Config.Guard)
		host.Nomad.Restart(t)
	}

	t.Run("warn changes nothing", func(t *testing.T) {
		job := c.Run(t, cluster.JobSpec{Name: "warned", SidecarImage: cluster.OldEnvoyImage})
		job.WaitRunning(t)
		wantAddress(t, host, "warned", "127.0.0.1")
		wantEnvoy(t, job, "1.11.2")
		events := wantEvents(t, job, cluster.SidecarTask("warned"), "loopback-address", "envoy-too-old")
		wantText(t, events[0], "Left as it is", "would move it to "+cluster.IP1)
		wantText(t, events[1], "Left as it is", "would try "+cluster.NewEnvoyImage)
	})

	t.Run("refuse", func(t *testing.T) {
		reconfigure(func(g *cluster.Guard) { g.HCL = `on_bad_address = "refuse"` })
		job := c.Run(t, cluster.JobSpec{Name: "refused"})
		wantRefused(t, host, job, cluster.SidecarTask("refused"), "loopback-address", `on_bad_address is "refuse"`)
	})

	t.Run("without a Consul gate a rewrite is a refusal", func(t *testing.T) {
		reconfigure(func(g *cluster.Guard) { g.NoConsulGate = true })
		job := c.Run(t, cluster.JobSpec{Name: "ungated"})
		wantRefused(t, host, job, cluster.SidecarTask("ungated"), "loopback-address", "no Consul gate")
		host.Nomad.WaitAttribute(t, "consul_gate", "off")
	})

	t.Run("without a Docker gate a refusal is a warning", func(t *testing.T) {
		reconfigure(func(g *cluster.Guard) { g.NoDockerGate, g.HCL = true, `on_bad_address = "refuse"` })
		job := c.Run(t, cluster.JobSpec{Name: "watched", SidecarImage: cluster.OldEnvoyImage, SidecarTaskHCL: `name = "mesh"`})
		job.WaitRunning(t)
		events := wantEvents(t, job, "mesh", "loopback-address", "envoy-too-old")
		wantText(t, events[0], "Left running", "Docker or Podman gate")
		wantText(t, events[1], "Left running", "no docker gate")
	})

	t.Run("a wrong setting stops the agent and not the daemon", func(t *testing.T) {
		reconfigure(func(*cluster.Guard) {})
		before := host.WaitKept(t)
		host.Nomad.Stop(t)
		for _, wrong := range []struct {
			guard cluster.Guard
			line  string
		}{
			{cluster.Guard{HCL: `on_old_envoy = "fix"`}, `on_old_envoy = "fix": must be rewrite, refuse or warn`},
			{cluster.Guard{ConsulListen: "0.0.0.0:8510"}, `consul.listen = "0.0.0.0:8510": must be a loopback address or a unix:// socket`},
			{cluster.Guard{ConsulAddress: "localhost:8510"}, `consul.listen = "127.0.0.1:8510": must differ from consul.address`},
			{cluster.Guard{ConsulListen: cluster.ConsulGRPCAddress}, `consul.listen = "127.0.0.1:8502": must be an address that is free to listen on`},
			{cluster.Guard{HCL: `state_dir = "/run"`}, `state_dir = "/run": must be a directory of connectguard's own`},
		} {
			*host.Nomad.Config.Guard = wrong.guard
			wantText(t, host.Nomad.StartFails(t), wrong.line)
			if after, err := host.Status(t); err != nil || after.PID != before.PID || after.Draining {
				t.Fatalf("after %+v the daemon is %+v (%v)", wrong.guard, after, err)
			}
		}
	})

	t.Run("Nomad starts while Docker and Consul are down", func(t *testing.T) {
		host.Docker.Stop(t)
		host.Consul.Stop(t)
		reconfigure(func(*cluster.Guard) {})
		if driver := host.Nomad.Node(t).Drivers["docker"]; driver != nil && driver.Healthy {
			t.Errorf("Nomad takes Docker for healthy: %+v", driver)
		}
		_, err := host.Consul.Client(t, cluster.ConsulGateAddress).Status().Leader()
		wantText(t, fmt.Sprint(err), "502", "connectguard: cannot reach consul")

		host.Docker.Start(t)
		host.Consul.Start(t)
		host.Nomad.WaitAttribute(t, "envoy_supported", strings.Join(cluster.DefaultEnvoyVersions, ","))
		if _, err := host.DockerClient(t, cluster.DockerGateSocket).Ping(t.Context(), docker.PingOptions{}); err != nil {
			t.Errorf("the Docker gate has not recovered: %v", err)
		}
	})
}
