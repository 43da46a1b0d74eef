//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"connectguard/e2e/internal/cluster"
)

func TestLoopbackNode(t *testing.T) {
	t.Parallel()
	options := guardedLoopback(`
		exempt { job = "legacy-*" }
		exempt {
			namespace = "default"
			job       = "old-envoy"
			rules     = ["envoy-too-old"]
		}`)
	options.NoNomadClient = true
	c := cluster.Start(t, cluster.Options{Host2: options})
	host := c.Host2
	writeCNINetwork(t, host, "mapped", "10.88.1.0/24", `, {"type": "portmap", "capabilities": {"portMappings": true}, "snat": true}`)
	writeCNINetwork(t, host, "unmapped", "10.88.2.0/24", "")
	host.Nomad.Start(t)
	run := func(t *testing.T, spec cluster.JobSpec) *cluster.Job {
		spec.Node = host.Name
		return c.Run(t, spec)
	}

	concurrently(t, map[string]func(*testing.T){
		"a labelled port": func(t *testing.T) {
			job := run(t, cluster.JobSpec{Name: "labelled", ServicePort: "http"})
			wantEvents(t, job, cluster.SidecarTask("labelled"), "labelled.service.consul gives 127.0.0.1 as well; the mesh's name is labelled.connect.consul")
			wantLookup(t, host, "labelled.service.consul", "127.0.0.1")
			wantLookup(t, host, "labelled.connect.consul", cluster.IP2)
		},
		"several sidecars, renamed and with odd names": func(t *testing.T) {
			service := func(name, override string) string {
				return fmt.Sprintf("service {\nname = %q\nport = \"9000\"\nconnect {\nsidecar_service {}\n%s\n}\n}\n", name, override)
			}
			job := run(t, cluster.JobSpec{Name: "many", SidecarTaskHCL: `name = "mesh"`, GroupHCL: service("a-b", "") +
				service("${NOMAD_JOB_NAME}-x", "sidecar_task {\nname = \"second\"\nconfig { image = \""+cluster.OldEnvoyImage+"\" }\n}")})
			job.WaitRunning(t)
			wantEvents(t, job, "mesh", `loopback-address: sidecar of "many" `)
			wantEvents(t, job, "connect-proxy-a-b", `loopback-address: sidecar of "a-b" `)
			wantEvents(t, job, "second", `loopback-address: sidecar of "many-x" `, `envoy-too-old: sidecar of "many-x" `)
		},
		"an exempt job": func(t *testing.T) {
			job := run(t, cluster.JobSpec{Name: "legacy-billing", SidecarImage: cluster.OldEnvoyImage})
			job.WaitRunning(t)
			wantAddress(t, host, "legacy-billing", "127.0.0.1")
			wantEnvoy(t, job, "1.11.2")
			wantEvents(t, job, cluster.SidecarTask("legacy-billing"))
		},
		"a job exempt from one rule": func(t *testing.T) {
			job := run(t, cluster.JobSpec{Name: "old-envoy", SidecarImage: cluster.OldEnvoyImage})
			job.WaitRunning(t)
			wantAddress(t, host, "old-envoy", cluster.IP2)
			wantEnvoy(t, job, "1.11.2")
			wantEvents(t, job, cluster.SidecarTask("old-envoy"), "loopback-address")
		},
		"a CNI network that maps ports": func(t *testing.T) {
			job := run(t, cluster.JobSpec{Name: "mapped", NetworkMode: "cni/mapped"})
			wantEvents(t, job, cluster.SidecarTask("mapped"), "Rewritten to "+cluster.IP2)
			c.Run(t, cluster.JobSpec{Name: "caller", Node: c.Host1.Name, Upstreams: []string{"mapped"}}).WaitCall(t, "mapped")
		},
		"a CNI network that does not": func(t *testing.T) {
			wantRefused(t, host, run(t, cluster.JobSpec{Name: "unmapped", NetworkMode: "cni/unmapped"}), cluster.SidecarTask("unmapped"), "portMappings capability")
		},
		"a native service in bridge mode": func(t *testing.T) {
			wantRefused(t, host, c.RunHCL(t, nativeJob("native-bridge", host, "bridge", "http")), "app", `loopback-address: native service "native-bridge"`)
		},
		"a native service in host mode": func(t *testing.T) {
			job := c.RunHCL(t, nativeJob("native-host", host, "host", "http"))
			job.WaitRunning(t)
			wantEvents(t, job, "app", "it works on one host only")
		},
		"a task that only talks to Consul": func(t *testing.T) {
			job := run(t, cluster.JobSpec{Name: "talker", Plain: true, TaskHCL: `env { CONSUL_HTTP_ADDR = "127.0.0.1:8500" }`})
			job.WaitRunning(t)
			wantEvents(t, job, cluster.AppTask)
		},
	})
}

func writeCNINetwork(t *testing.T, host *cluster.Host, name, subnet, morePlugins string) {
	host.WriteFile(t, "/opt/cni/config/"+name+".conflist", fmt.Sprintf(`{"cniVersion": "0.4.0", "name": %q, "plugins": [
		{"type": "loopback"},
		{"type": "bridge", "bridge": %[1]q, "isGateway": true, "ipMasq": true, "hairpinMode": true,
		 "ipam": {"type": "host-local", "ranges": [[{"subnet": %q}]], "routes": [{"dst": "0.0.0.0/0"}]}}%s]}`, name, subnet, morePlugins), 0o644)
}

func nativeJob(name string, host *cluster.Host, mode, port string) string {
	networkMode := ""
	if mode == "host" {
		networkMode = `network_mode = "host"`
	}
	return fmt.Sprintf(`job %q {
		constraint {
			attribute = "${node.unique.name}"
			value     = %q
		}
		group "g" {
			reschedule {
				attempts  = 0
				unlimited = false
			}
			network {
				mode = %q
				port "http" {}
			}
			service {
				name = %[1]q
				port = %[4]q
				task = "app"
				connect { native = true }
			}
			task "app" {
				driver = "docker"
				config {
					image = %q
					%s
				}
			}
		}
	}`, name, host.Name, mode, port, cluster.BusyboxImage, networkMode)
}

func TestWhereAddressesGo(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{Host1: cluster.HostOptions{NoNomadClient: true, NoDocker: true}, Host2: guardedLoopback("")})
	host := c.Host2
	host.Output(t, "sh", "-c", "ip link add lan0 type veth peer name lan1 && ip link set lan0 up && ip link set lan1 up && ip address add 172.18.1.102/24 dev lan0")

	for i, row := range []struct {
		name   string
		config func(*cluster.NomadConfig)
		route  bool
		// address is the sidecar's; "" if it must be refused.
		address string
		event   []string
	}{
		{name: "advertise is a floating address", address: "198.51.100.200", event: []string{"Rewritten to 198.51.100.200"},
			config: func(n *cluster.NomadConfig) { n.Guard.HCL = `advertise = "198.51.100.200"` }},
		{name: "advertise is a template", address: "172.18.1.102", event: []string{"Rewritten to 172.18.1.102"},
			config: func(n *cluster.NomadConfig) { n.Guard.HCL = `advertise = "{{ GetInterfaceIP \"lan0\" }}"` }},
		{name: "advertise is of a family that the allocation lacks", event: []string{"2001:db8::12"},
			config: func(n *cluster.NomadConfig) { n.Guard.HCL = `advertise = "2001:db8::12"` }},
		{name: "a host_network block", event: []string{"mapped on 127.0.0.1 only", "host_network"},
			config: func(n *cluster.NomadConfig) { n.ClientHCL = `host_network "public" { interface = "eth0" }` }},
		{name: "the Consul agent is on another host", event: []string{"advertise is not set"},
			config: func(n *cluster.NomadConfig) { n.Guard.ConsulAddress = cluster.IP1 + ":8500" }},
		{name: "the same with a default route", route: true, address: cluster.IP2, event: []string{"Rewritten to " + cluster.IP2},
			config: func(n *cluster.NomadConfig) { n.Guard.ConsulAddress = cluster.IP1 + ":8500" }},
		{name: "Nomad's own bridge", address: cluster.IP2, event: []string{"unroutable-address", "172.26.64.1:", "nomad bridge", "Rewritten to"},
			config: func(n *cluster.NomadConfig) { n.NetworkInterface = "nomad" }},
		{name: "a LAN in Docker's range", address: "172.18.1.102",
			config: func(n *cluster.NomadConfig) { n.NetworkInterface = "lan0" }},
	} {
		t.Run(row.name, func(t *testing.T) {
			if row.route {
				host.Output(t, "ip", "route", "add", "default", "dev", cluster.Interface)
				defer host.Output(t, "ip", "route", "del", "default")
			}
			host.Nomad.Config = guardedLoopback("").Nomad
			row.config(&host.Nomad.Config)
			host.Nomad.Restart(t)
			name, agent := fmt.Sprintf("job%d", i), host
			if host.Nomad.Config.Guard.ConsulAddress != "" {
				agent = c.Host1
			}

			job := c.Run(t, cluster.JobSpec{Name: name})
			if row.address == "" {
				wantRefused(t, host, job, cluster.SidecarTask(name), row.event...)
				return
			}
			job.WaitRunning(t)
			wantAddress(t, agent, name, row.address)
			events := wantEvents(t, job, cluster.SidecarTask(name), row.event[:min(len(row.event), 1)]...)
			wantText(t, strings.Join(events, ""), row.event...)
		})
	}
}

func TestConsulFaults(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{SingleHost: true, ProxyConsul: true, Host1: guarded("")})
	host := c.Host1
	// Nomad lists the agent's services too, so the fault is put before our own reads only.
	own := host.StartProxy(t, "127.0.0.1:8520", cluster.ConsulAddress)
	host.Nomad.Config.Guard = &cluster.Guard{NoConsulGate: true, ConsulAddress: "127.0.0.1:8520"}
	host.Nomad.Restart(t)

	for name, row := range map[string]struct {
		fault cluster.Fault
		says  string
	}{
		"not-found": {cluster.Fault{Status: http.StatusNotFound}, "with 404"},
		"limited":   {cluster.Fault{Status: http.StatusTooManyRequests}, "with 429"},
		"denied":    {cluster.Fault{Status: http.StatusForbidden, Body: "Permission denied"}, "agent:read"},
		"silent":    {cluster.Fault{Hang: true}, "in time"},
	} {
		t.Run(name, func(t *testing.T) {
			defer own.Inject(row.fault)()
			job := c.Run(t, cluster.JobSpec{Name: name})
			job.WaitRunning(t)
			wantText(t, wantEvents(t, job, cluster.SidecarTask(name), "could-not-check")[0], row.says, "Started unchecked")
		})
	}
	host.Nomad.WaitAttribute(t, "findings", "could-not-check")
	host.Nomad.WaitAttribute(t, "mesh_ready", "true")

	t.Run("a short fault is retried", func(t *testing.T) {
		defer own.Inject(cluster.Fault{PathPrefix: "/v1/agent/services", Status: http.StatusTooManyRequests, Times: 3})()
		job := c.Run(t, cluster.JobSpec{Name: "retried"})
		job.WaitRunning(t)
		wantEvents(t, job, cluster.SidecarTask("retried"))
	})

	t.Run("on_error refuses until Consul is back", func(t *testing.T) {
		host.Nomad.Config.Guard.HCL = `on_error = "refuse"`
		host.Nomad.Restart(t)
		mend := own.Inject(cluster.Fault{Status: http.StatusInternalServerError})
		job := c.Run(t, cluster.JobSpec{Name: "strict", Restarts: 50})
		wantText(t, job.WaitEvent(t, cluster.SidecarTask("strict"), "Refused"), "could-not-check", `on_error is "refuse"`)
		mend()
		job.WaitRunning(t)
	})
}
