//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"connectguard/e2e/internal/cluster"
)

const withMetrics = `metrics_listen = "` + cluster.MetricsAddress + `"`

// wantNodeFinding sees a fault reach the node's attributes within a minute, and
// its health text and log too.
func wantNodeFinding(t *testing.T, nomad *cluster.Nomad, id string, parts ...string) {
	t.Helper()
	began := time.Now()
	cluster.Eventually(t, time.Minute, id+" on the node", func() error {
		if findings := nomad.Node(t).Attributes["driver.connectguard.findings"]; !strings.Contains(findings, id) {
			return fmt.Errorf("the findings are %q", findings)
		}
		return nil
	})
	t.Logf("%s stands after %s", id, time.Since(began).Round(time.Second))
	node := nomad.Node(t)
	if ready, driver := node.Attributes["driver.connectguard.mesh_ready"], node.Drivers["connectguard"]; ready != "false" || !driver.Healthy {
		t.Errorf("mesh_ready is %s and the driver %+v", ready, driver)
	}
	wantText(t, node.Drivers["connectguard"].HealthDescription, append(parts, ourEvents+id, "Fix: ")...)
	nomad.WaitLog(t, "[WARN]", ourEvents+id)
}

func TestWatchWithoutGates(t *testing.T) {
	t.Parallel()
	options := guardedLoopback(withMetrics)
	options.Nomad.Guard.NoConsulGate, options.Nomad.Guard.NoDockerGate = true, true
	c := cluster.Start(t, cluster.Options{ProxyConsul: true, Host1: cluster.HostOptions{NoNomadClient: true, NoDocker: true}, Host2: options})
	host, task := c.Host2, cluster.SidecarTask("api")
	host.Consul.SetEnvoyVersions(t, cluster.DefaultEnvoyVersions...)
	api := c.Run(t, cluster.JobSpec{Name: "api"})
	api.WaitRunning(t)
	wantText(t, wantEvents(t, api, task, "loopback-address")[0], "Left running", "no Consul gate")
	if daemons := host.Daemons(t); len(daemons) > 0 {
		t.Errorf("a node without gates has the daemons %v", daemons)
	}

	t.Log("Consul is upgraded, and port 8300 blocked")
	host.Consul.SetEnvoyVersions(t, "1.38.1", "1.37.2")
	rule := strings.Fields("OUTPUT -p tcp --dport 8300 -j REJECT --reject-with tcp-reset")
	host.Output(t, append([]string{"iptables", "-A"}, rule...)...)
	wantNodeFinding(t, host.Nomad, "consul-rpc", cluster.IP1+":8300")
	wantText(t, wantEvents(t, api, task, "envoy-too-old", "loopback-address")[0], "Envoy 1.35.3", "connectguard refresh")
	host.Nomad.WaitAttribute(t, "envoy_supported", "1.38.1,1.37.2")
	host.WaitMetrics(t, map[string]float64{
		`connectguard_running_envoys{version="1.35.3"}`: 1, `connectguard_node_finding{rule="consul-rpc"}`: 1, "connectguard_mesh_ready": 0,
		`connectguard_decisions_total{action="warn",rule="envoy-too-old"}`: 1,
	})

	host.Output(t, append([]string{"iptables", "-D"}, rule...)...)
	host.Nomad.WaitAttribute(t, "mesh_ready", "true")
	wantEvents(t, api, task, "envoy-too-old", "loopback-address")
}

func TestWatchWithGates(t *testing.T) {
	t.Parallel()
	options := guarded(withMetrics)
	options.Nomad.DockerEndpoint = "unix://" + cluster.DockerSocket
	c := cluster.Start(t, cluster.Options{SingleHost: true, Host1: options})
	host := c.Host1

	t.Log("Nomad goes past the Docker gate")
	wantNodeFinding(t, host.Nomad, "gate-bypassed", `the endpoint in plugin "docker"`)
	host.Nomad.WaitAttribute(t, "docker_gate", "bypassed")
	host.Nomad.WaitAttribute(t, "consul_gate", "active")
	wantEvents(t, c.Run(t, cluster.JobSpec{Name: "past"}), cluster.SidecarTask("past"), "gate-bypassed")

	t.Log("a second client uses the same Consul agent")
	host.Nomad.Config.DockerEndpoint = ""
	host.Nomad.Restart(t)
	host.Nomad.WaitAttribute(t, "mesh_ready", "true")
	second := host.AddNomadClient(t, cluster.NomadConfig{ConsulAddress: "localhost:8500", DockerEndpoint: "unix:///run/none.sock"})
	wantNodeFinding(t, host.Nomad, "shared-consul-agent")
	meanwhile := c.Run(t, cluster.JobSpec{Name: "meanwhile", Node: host.Name, SidecarImage: cluster.OldEnvoyImage})
	wantEvents(t, meanwhile, cluster.SidecarTask("meanwhile"), "shared-consul-agent", "envoy-too-old")
	host.WaitMetrics(t, map[string]float64{
		`connectguard_decisions_total{action="rewrite",rule="envoy-too-old"}`: 1, `connectguard_admission_duration_seconds_count{door="docker"}`: 1,
		`connectguard_gate_up{gate="docker"}`: 1, `connectguard_upstream_up{gate="consul"}`: 1, `connectguard_upstream_up{gate="docker"}`: 1,
	})
	second.Stop(t)

	t.Log("Consul's gRPC port is turned off")
	host.Consul.Stop(t)
	host.WaitMetrics(t, map[string]float64{`connectguard_upstream_up{gate="consul"}`: 0})
	host.Consul.ExtraHCL = "ports { grpc = -1 }"
	host.Consul.Start(t)
	wantNodeFinding(t, host.Nomad, "xds-unreachable", "ports.grpc")
}
