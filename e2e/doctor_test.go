//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	consul "github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"

	"connectguard/e2e/internal/cluster"
)

var upgradedEnvoys = []string{"1.38.0", "1.37.1", "1.36.2"}

func allChecked(r cliReport) error {
	if len(r.Findings)+len(r.Skipped) > 0 || r.ExitCode != 0 {
		return errors.New("want no finding, no skipped check and exit 0")
	}
	return nil
}

// Nothing of ours is installed on the nodes.
func TestDoctorEnvoysOnStockNomad(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{ProxyConsul: true})
	op := operatorOn(c, c.Host1)
	c.Run(t, cluster.JobSpec{Name: "web", Node: c.Host1.Name, Upstreams: []string{"api"}})
	c.Run(t, cluster.JobSpec{Name: "api", Node: c.Host2.Name}).WaitRunning(t)
	c.WaitSidecar(t, "web")

	// Host 1 has a Nomad server and a client on one agent, and "web" is sent anew at every sync.
	op.await(t, allChecked, "doctor")
	if result := op.text(t, "doctor"); result.ExitCode != 0 || result.Stdout != "No faults found.\n" {
		t.Errorf("healthy cluster: %+v", result)
	}
	op.json(t, "doctor", "-no-exec").must(t, exits(0), findsNo(""), skips("envoy-too-old", "-no-exec"))

	pinned := c.Run(t, cluster.JobSpec{Name: "pinned", Node: c.Host1.Name, SidecarImage: cluster.OldEnvoyImage})
	idle := c.ParseHCL(t, cluster.JobSpec{Name: "idle", Node: "nowhere", SidecarImage: cluster.NewEnvoyImage}.HCL())
	c.RunJob(t, idle)
	_, err := c.Host2.Nomad.API.Nodes().Meta().Apply(&nomad.NodeMetaApplyRequest{Meta: map[string]*string{"connect.gateway_image": new("envoyproxy/envoy:v1.34.7")}}, nil)
	mustDo(t, err)
	pinned.WaitRunning(t)
	op.json(t, "doctor").must(t, reports("error envoy-too-old", "job=pinned", "1.11.2", "sidecar_task"))

	op.await(t, reports("error envoy-too-old", "node=host2", "connect.gateway_image", "1.34.7"), "doctor", "-target-envoy", strings.Join(upgradedEnvoys, ",")).must(t,
		reports("error envoy-too-old", "job=api", "runs Envoy 1.35.3", "would reject"),
		reports("error envoy-too-old", "job=idle", "pins Envoy 1.35.3"))
	if r := op.json(t, "doctor", "-target-consul", "1.22"); slices.ContainsFunc(r.Findings, func(f cliFinding) bool { return f.Job != "pinned" }) {
		t.Errorf("Consul 1.22 would break only the pinned job:\n%s", r.Stdout)
	}

	// The job says ${NOMAD_envoy_version}, which now means another version than the one that runs.
	c.Host2.Consul.SetEnvoyVersions(t, upgradedEnvoys...)
	r := op.json(t, "doctor")
	r.must(t, reports("error envoy-too-old", "node=host2", "job=api", "runs Envoy 1.35.3", "1.38.0", "refresh"))
	if slices.ContainsFunc(r.Findings, func(f cliFinding) bool { return f.Job == "web" }) {
		t.Errorf("host1's Consul was not upgraded:\n%s", r.Stdout)
	}
}

func TestDoctorAddresses(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{Host2: cluster.HostOptions{Nomad: cluster.NomadConfig{NetworkInterface: "lo"}}})
	op := operatorOn(c, c.Host1)
	looped := c.Run(t, cluster.JobSpec{Name: "api", Node: c.Host2.Name, ServicePort: "http"})
	op.await(t, reports("error loopback-address", "node=host2", "job=api", "127.0.0.1:", "api.connect.consul", "network_interface"), "doctor")
	looped.Stop(t)

	// Two virtual machines, each with the same address on its NAT interface.
	for _, host := range c.Hosts {
		for _, step := range []string{"link add nat0 type veth peer name nat1", "address add 10.0.2.15/24 dev nat0", "link set nat0 up", "link set nat1 up"} {
			host.Output(t, append([]string{"ip"}, strings.Fields(step)...)...)
		}
		host.Nomad.Config.NetworkInterface = "nat0"
		host.Nomad.Restart(t)
		c.Run(t, cluster.JobSpec{Name: "on-" + host.Name, Node: host.Name})
	}
	op.await(t, reports("error duplicate-address", "10.0.2.15", "host1 and host2"), "doctor").must(t, findsNo("loopback-address"))
}

func TestDoctorSharedAgent(t *testing.T) {
	t.Parallel()
	noDocker := cluster.HostOptions{NoDocker: true}
	c := cluster.Start(t, cluster.Options{Host1: noDocker, Host2: noDocker})
	op := operatorOn(c, c.Host1)
	consulOnly := operatorOn(c, c.Host2, "NOMAD_ADDR=http://127.0.0.1:1")
	clientsOn := func(host *cluster.Host, want int) {
		t.Helper()
		cluster.Eventually(t, cluster.Patience, "the clients' entries", func() error {
			entries, _, err := host.Consul.API.Health().Service("nomad-client", "", true, &consul.QueryOptions{Filter: "Node.Node == " + host.Name})
			if err == nil && len(entries) != want {
				err = fmt.Errorf("%s has %d that pass, want %d", host.Name, len(entries), want)
			}
			return err
		})
	}

	// A client that crashed and came back at another address leaves its old entry,
	// whose check still passes.
	const moved = "198.51.100.22"
	clientsOn(c.Host2, 1)
	c.Host2.Nomad.Kill(t)
	c.Host2.Output(t, "ip", "address", "add", moved+"/24", "dev", cluster.Interface)
	c.Host2.Nomad.Config.ExtraHCL = fmt.Sprintf("advertise {\n  http = %q\n}\n", moved)
	c.Host2.Nomad.Start(t)
	clientsOn(c.Host2, 2)
	consulOnly.json(t, "doctor").must(t, exits(0), findsNo(""))
	op.json(t, "doctor").must(t, allChecked)
	consulOnly.host = c.Host1
	consulOnly.json(t, "doctor").must(t, exits(0), findsNo(""), skips("shared-consul-agent", "addresses of one host"))

	// Host 1's client says 127.0.0.1, and host 2's the same agent's LAN address.
	c.Host2.Nomad.Config.ConsulAddress = cluster.IP1 + ":8500"
	c.Host2.Nomad.Restart(t)
	clientsOn(c.Host1, 2)
	op.await(t, reports("error shared-consul-agent", "host1 ("+cluster.IP1+":4646)", "host2 ("+moved+":4646)", `Consul agent "host1"`), "doctor")
	consulOnly.json(t, "doctor").must(t, reports("error shared-consul-agent", cluster.IP1+":4646", moved+":4646", `Consul agent "host1"`))

	// Mended after a crash: the entry on host 1 stays, and a client still answers there.
	c.Host2.Nomad.Kill(t)
	c.Host2.Nomad.Config.ConsulAddress = ""
	c.Host2.Nomad.Start(t)
	clientsOn(c.Host2, 2)
	clientsOn(c.Host1, 2)
	op.await(t, findsNo(""), "doctor")
	consulOnly.json(t, "doctor").must(t, findsNo(""))
}

func TestDoctorConsulRPC(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{ConsulOnly: true})
	near, far := operatorOn(c, c.Host2), operatorOn(c, c.Host1)
	near.json(t, "doctor").must(t, exits(0), findsNo(""), skips("envoy-too-old", "NOMAD_ADDR"))

	for _, verdict := range []string{"REJECT --reject-with tcp-reset", "DROP"} {
		rule := strings.Fields("OUTPUT -p tcp --dport 8300 -j " + verdict)
		c.Host2.Output(t, append([]string{"iptables", "-A"}, rule...)...)
		blocked := reports("error consul-rpc", "node=host2", cluster.IP1+":8300")
		far.await(t, blocked, "doctor")
		near.json(t, "doctor").must(t, blocked, skips("stale-entry", "CONSUL_HTTP_ADDR"))
		if members := c.Host2.Output(t, "consul", "members"); strings.Count(members, "alive") != 2 {
			t.Errorf("gossip should be well:\n%s", members)
		}
		c.Host2.Output(t, append([]string{"iptables", "-D"}, rule...)...)
	}
	far.json(t, "doctor", "-one-agent").must(t, findsNo(""), skips("consul-rpc", "-one-agent"))
}

func TestDoctorNodeNameTaken(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{ConsulOnly: true})
	const newID = "0badc0de-0000-4000-8000-000000000002"
	c.Host2.Consul.Kill(t)
	c.Host2.Consul.ExtraHCL = fmt.Sprintf("node_id = %q", newID)
	c.Host2.Consul.Start(t)
	operatorOn(c, c.Host2).await(t, reports("error consul-rpc", "node=host2", newID, "holds that name", "node_name"), "doctor")
	if leader, err := c.Host2.Consul.API.Status().Leader(); leader == "" {
		t.Errorf("the leader should answer: %v", err)
	}
}

func TestDoctorGRPC(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{ConsulOnly: true})
	host, op := c.Host2, operatorOn(c, c.Host2)
	secrets, other := cluster.NewSecrets(t, filepath.Join(host.Dir, "tls")), cluster.NewSecrets(t, filepath.Join(host.Dir, "other-tls"))
	self, err := host.Consul.API.Agent().Self()
	mustDo(t, err)
	ports, tls13, mutual := "ports {\n  grpc = -1\n  grpc_tls = 8502\n}\n", "TLSv1_3", cluster.ConsulGRPCAddress
	if _, splitPorts := self["DebugConfig"]["GRPCTLSPort"]; !splitPorts {
		// Old Consul never asks for a certificate on its gRPC port, so a server that does stands in.
		ports, tls13, mutual = "ports {\n  https = 8501\n}\n", "tls13", "127.0.0.1:8503"
		listener, err := host.Listen("tcp", mutual)
		mustDo(t, err)
		server := &http.Server{TLSConfig: secrets.TLSConfig(), ErrorLog: log.New(io.Discard, "", 0)}
		go func() { _ = server.ServeTLS(listener, "", "") }() // until the host ends
	}
	withTLS := ports + fmt.Sprintf("ca_file = %q\ncert_file = %q\nkey_file = %q\n", secrets.CAFile, secrets.CertFile, secrets.KeyFile)
	trusting := fmt.Sprintf("grpc_ca_file = %q", secrets.CAFile)

	for _, step := range []struct{ name, consulHCL, nomadHCL, grpcAddress, want string }{
		{name: "plaintext"},
		{name: "closed", grpcAddress: "127.0.0.1:8509", want: "takes no connection"},
		{name: "plaintext with a CA", nomadHCL: trusting, want: "remove consul.grpc_ca_file"},
		{name: "off", consulHCL: "ports {\n  grpc = -1\n}\n", want: "ports.grpc = 8502"},
		{name: "TLS", consulHCL: withTLS, nomadHCL: trusting},
		{name: "no CA", consulHCL: withTLS, want: "set consul.grpc_ca_file"},
		{name: "another CA", consulHCL: withTLS, nomadHCL: fmt.Sprintf("grpc_ca_file = %q", other.CAFile), want: "does not vouch"},
		{name: "client certificate", consulHCL: withTLS + "verify_incoming = true", nomadHCL: trusting, grpcAddress: mutual, want: "verify_incoming = false"},
		{name: "TLS 1.3", consulHCL: withTLS + fmt.Sprintf("tls_min_version = %q", tls13), nomadHCL: trusting, want: "tls_min_version"},
	} {
		t.Run(step.name, func(t *testing.T) {
			if host.Consul.ExtraHCL != step.consulHCL {
				host.Consul.Kill(t)
				host.Consul.ExtraHCL = step.consulHCL
				host.Consul.Start(t)
			}
			host.Nomad.Config.ConsulHCL, host.Nomad.Config.ConsulGRPCAddress = step.nomadHCL, step.grpcAddress
			host.Nomad.WriteConfig(t)
			args := []string{"doctor", "-config", host.Nomad.ConfigDir()}
			if step.want == "" {
				op.await(t, findsNo(""), args...).must(t, exits(0))
				return
			}
			op.await(t, reports("error xds-unreachable", "node=host2", step.want), args...)
		})
	}
}

func TestDoctorWiring(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{ConsulOnly: true, SingleHost: true})
	host := c.Host1
	args := []string{"doctor", "-config", host.Nomad.ConfigDir()}

	// The hosts have no systemd, so a script stands in for systemctl.
	host.WriteFile(t, "/run/systemd/system/nomad.service", "", 0o644)
	withUnit := func(properties string) operator {
		host.WriteFile(t, "/opt/bin/systemctl", "#!/bin/sh\nprintf '"+properties+"'\n", 0o755)
		return operatorOn(c, host, "PATH=/opt/bin")
	}
	host.Nomad.Config = cluster.NomadConfig{Guard: &cluster.Guard{}}
	host.Nomad.WriteConfig(t)
	withUnit(`KillMode=process\nLoadState=loaded\n`).json(t, args...).must(t, exits(0), findsNo(""))
	withUnit(`KillMode=control-group\nLoadState=not-found\n`).json(t, args...).must(t, exits(0), skips("bad-config", "-unit"))

	host.Nomad.Config.DockerEndpoint = "unix://" + cluster.DockerSocket
	host.Nomad.WriteConfig(t)
	withUnit(`KillMode=control-group\nLoadState=loaded\n`).json(t, args...).must(t,
		reports("error bad-config", "KillMode=process"), reports("error gate-bypassed", "node=host1", "docker gate"))
}

func TestDoctorSecureCluster(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{Secure: true})
	c.Run(t, cluster.JobSpec{Name: "api", Node: c.Host2.Name}).WaitRunning(t)
	c.WaitSidecar(t, "api")
	nomadToken := func(capabilities string) string {
		name := fmt.Sprintf("doctor-%d", len(capabilities))
		_, err := c.Nomad.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: name, Rules: "node {\n policy = \"read\"\n}\nnamespace \"*\" {\n capabilities = [" + capabilities + "]\n}"}, nil)
		mustDo(t, err)
		token, _, err := c.Nomad.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{name}}, nil)
		mustDo(t, err)
		return "NOMAD_TOKEN=" + token.SecretID
	}
	reader := "CONSUL_HTTP_TOKEN=" + c.ConsulToken(t, `agent_prefix "" { policy = "read" }
node_prefix "" { policy = "read" }
service_prefix "" { policy = "read" }`).SecretID

	// The capabilities that docs/doctor.md lists.
	documented := operatorOn(c, c.Host1, reader, nomadToken(`"list-jobs", "read-job", "read-logs", "alloc-exec"`))
	documented.await(t, findsNo(""), "doctor").must(t, exits(0), skips("xds-unreachable", "doctor -config"))
	documented.json(t, "doctor", "-target-envoy", "1.38.0").must(t, reports("error envoy-too-old", "job=api", "runs Envoy 1.35.3"))
	documented.host = c.Host2
	documented.json(t, "doctor", "-config", c.Host2.Nomad.ConfigDir()).must(t, exits(0), findsNo(""))
	operatorOn(c, c.Host1, reader, nomadToken(`"read-job"`)).json(t, "doctor").must(t, exits(0), findsNo(""), skips("envoy-too-old", "alloc-exec"))

	const unknown = "0badc0de-0000-4000-8000-000000000000"
	denied := operatorOn(c, c.Host1, "CONSUL_HTTP_TOKEN="+unknown, "NOMAD_TOKEN="+unknown)
	for _, command := range []string{"doctor", "prune", "refresh"} {
		result := denied.text(t, command)
		wantOneLine(t, result, "403", "_TOKEN")
		if strings.Contains(result.Stdout+result.Stderr, unknown) {
			t.Errorf("%s printed the token: %+v", command, result)
		}
	}
	wantOneLine(t, operatorOn(c, c.Host1, "CONSUL_HTTP_TOKEN=", "NOMAD_TOKEN=").text(t, "doctor"), "CONSUL_HTTP_TOKEN", "NOMAD_TOKEN")
	wantOneLine(t, operatorOn(c, c.Host1, "CONSUL_CACERT=").text(t, "prune"), "x509", "CONSUL_CACERT")
}
