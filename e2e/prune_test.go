//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"

	"connectguard/e2e/internal/cluster"
)

func orphanSidecar(parent string) *consul.AgentServiceRegistration {
	return &consul.AgentServiceRegistration{
		Kind: consul.ServiceKindConnectProxy, ID: parent + "-sidecar-proxy", Name: "orphan-sidecar-proxy", Port: 21000, Tags: []string{"größe"},
		Proxy: &consul.AgentServiceConnectProxyConfig{DestinationServiceName: "orphan", DestinationServiceID: parent, LocalServicePort: 8080},
		Check: &consul.AgentServiceCheck{TTL: "1h"},
	}
}

func registerInCatalog(t *testing.T, c *cluster.Cluster, node, address string, meta map[string]string, service consul.AgentService, status string) {
	t.Helper()
	_, err := c.Host1.Consul.API.Raw().Write("/v1/catalog/register", map[string]any{ // the library's check has fields that old Consul refuses
		"Node": node, "Address": address, "NodeMeta": meta, "Service": service,
		"Check": map[string]string{"CheckID": service.ID + "/ready", "Name": "ready", "ServiceID": service.ID, "Status": status},
	}, nil, nil)
	mustDo(t, err)
}

func awaitGone(t *testing.T, c *cluster.Cluster, node, id string) {
	t.Helper()
	cluster.Eventually(t, cluster.Patience, id+" to leave the catalog", func() error {
		if inCatalog(t, c, node, id) {
			return errors.New("it is still there")
		}
		return nil
	})
}

func awaitRequests(t *testing.T, host *cluster.Host, path string, count int) {
	t.Helper()
	cluster.Eventually(t, cluster.Patience, "requests for "+path, func() error {
		if got := len(host.Consul.Proxy.Requests(path)); got < count {
			return fmt.Errorf("%d of %d", got, count)
		}
		return nil
	})
}

// outcomes wants exactly these entries, each as "node/id": outcome.
func outcomes(want map[string]string) func(cliReport) error {
	return func(r cliReport) error {
		got := map[string]string{}
		for _, entry := range r.Entries {
			got[entry.Node+"/"+entry.ServiceID] = entry.Outcome
		}
		if !maps.Equal(got, want) {
			return fmt.Errorf("want the entries %v", want)
		}
		return nil
	}
}

func TestPruneWithNomad(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{Host2: cluster.HostOptions{NoDocker: true, NoNomadClient: true}})
	op := operatorOn(c, c.Host1)
	c.Run(t, cluster.JobSpec{Name: "live"})
	job := c.Run(t, cluster.JobSpec{Name: "api"})
	job.WaitRunning(t)

	// Nomad removes a sidecar only with its parent, so one that is left alone stays.
	sidecar := c.WaitSidecar(t, "api").Service
	job.Stop(t)
	awaitGone(t, c, "host1", sidecar.Proxy.DestinationServiceID)
	awaitGone(t, c, "host1", sidecar.ID)
	registerOnAgent(t, c, c.Host1, &consul.AgentServiceRegistration{Kind: sidecar.Kind, ID: sidecar.ID, Name: sidecar.Service, Address: sidecar.Address, Port: sidecar.Port, Proxy: sidecar.Proxy})
	// The finished allocation also has an entry where no Nomad client cleans up.
	finished := sidecar.Proxy.DestinationServiceID
	registerOnAgent(t, c, c.Host2, &consul.AgentServiceRegistration{ID: finished, Name: "api", Port: 8080})
	// Another Nomad cluster's client and its service, which is even critical.
	const foreign = "_nomad-task-0badc0de-0000-4000-8000-000000000001-group-db-db-5432"
	registerOnAgent(t, c, c.Host2, &consul.AgentServiceRegistration{ID: "_nomad-client-other", Name: "nomad-client", Address: cluster.IP2, Port: 4646})
	registerOnAgent(t, c, c.Host2, &consul.AgentServiceRegistration{ID: foreign, Name: "db", Port: 5432, Check: &consul.AgentServiceCheck{TTL: "1h"}})
	live := c.WaitSidecar(t, "live").Service.ID

	both := func(outcome string) func(cliReport) error {
		return outcomes(map[string]string{"host1/" + sidecar.ID: outcome, "host2/" + finished: outcome})
	}
	op.await(t, both("dead"), "prune").must(t, exits(1))
	op.json(t, "doctor").must(t, reports("error stale-entry", "node=host1", "job=api", sidecar.ID), reports("error stale-entry", "node=host2", "finished"))
	wantOneLine(t, op.text(t, "prune", "-apply", "-max", "1"), "2 entries", "-max 1")
	wantOneLine(t, op.text(t, "prune", "-apply", "-node", "host2", "-service-id", foreign), "leaves it alone")
	wantOneLine(t, op.text(t, "prune", "-apply", "-node", "host1", "-service-id", live), "leaves it alone")
	wantOneLine(t, op.text(t, "prune", "-apply", "-backup", "/proc/none/backup.json"), "nothing was removed")
	op.json(t, "prune").must(t, both("dead"))

	r := op.json(t, "prune", "-apply", "-watch", "1s")
	r.must(t, exits(0), both("removed"))
	for host, id := range map[*cluster.Host]string{c.Host1: sidecar.ID, c.Host2: finished} {
		if _, _, err := host.Consul.API.Agent().Service(id, nil); err == nil || inCatalog(t, c, host.Name, id) {
			t.Errorf("%s still has %s", host.Name, id)
		}
	}
	if !inCatalog(t, c, "host2", foreign) || !inCatalog(t, c, "host1", live) {
		t.Error("a live entry was removed")
	}

	op.json(t, "prune", "-restore", r.Backup).must(t, exits(0), both("saved"))
	op.json(t, "prune", "-restore", r.Backup, "-apply").must(t, exits(0), both("restored"))
	op.await(t, both("present"), "prune", "-restore", r.Backup, "-apply")
	back, _, err := c.Host1.Consul.API.Agent().Service(sidecar.ID, nil)
	mustDo(t, err)
	if back.Port != sidecar.Port || back.Proxy.DestinationServiceID != finished {
		t.Errorf("restored %+v", back)
	}
}

func TestPruneWithConsulAlone(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{ConsulOnly: true, ProxyConsul: true})
	op := operatorOn(c, c.Host1)

	virtual := map[string]string{"synthetic-node": "true"}
	pod := consul.AgentService{ID: "web-0-web", Service: "web", Address: "10.244.1.7", Meta: map[string]string{"pod-name": "web-0", "k8s-namespace": "shop"}}
	registerInCatalog(t, c, "old-virtual", "10.0.0.1", virtual, pod, consul.HealthCritical)
	registerInCatalog(t, c, "new-virtual", "10.0.0.2", virtual, pod, consul.HealthPassing)
	registerInCatalog(t, c, "old-virtual", "10.0.0.1", virtual, consul.AgentService{ID: "cart-1-cart", Service: "cart"}, consul.HealthCritical)
	registerInCatalog(t, c, "k8s-sync", "127.0.0.1", map[string]string{"external-source": "kubernetes"}, consul.AgentService{ID: "synced", Service: "synced"}, consul.HealthCritical)
	registerInCatalog(t, c, "db.example", "db.example", map[string]string{"external-node": "true"}, consul.AgentService{ID: "db", Service: "db"}, consul.HealthCritical)

	t.Run("a suspect goes only when named", func(t *testing.T) {
		suspect := outcomes(map[string]string{"old-virtual/web-0-web": "suspect"})
		r := op.json(t, "doctor")
		r.must(t, exits(0), reports("warning stale-entry", "node=old-virtual", "new-virtual"), findsNo("loopback-address"))
		op.json(t, "prune", "-apply").must(t, exits(0), suspect)
		op.json(t, "prune", "-apply", "-node", "old-virtual").must(t, exits(0), suspect)
		wantOneLine(t, op.text(t, "prune", "-apply", "-node", "k8s-sync", "-service-id", "synced"), "leaves it alone")
		wantOneLine(t, op.text(t, "prune", "-apply", "-node", "old-virtual", "-service-id", ""), "empty")

		named := []string{"prune", "-apply", "-watch", "0s", "-node", "old-virtual", "-service-id", "web-0-web"}
		op.json(t, named...).must(t, exits(0), outcomes(map[string]string{"old-virtual/web-0-web": "removed"}))
		op.json(t, named...).must(t, exits(0), outcomes(map[string]string{"old-virtual/web-0-web": "absent"}))
		if !inCatalog(t, c, "old-virtual", "cart-1-cart") || !inCatalog(t, c, "new-virtual", "web-0-web") {
			t.Error("more than the named entry was removed")
		}
	})

	t.Run("an agent that cannot be reached keeps its entry", func(t *testing.T) {
		registerOnAgent(t, c, c.Host2, orphanSidecar("far"))
		op.json(t, "prune", "-apply", "-agent-port", "8509").must(t, reports("error stale-entry", `run prune on node "host2"`))
		operatorOn(c, c.Host2).json(t, "prune", "-apply", "-watch", "0s").must(t, exits(0), outcomes(map[string]string{"host2/far-sidecar-proxy": "removed"}))
	})

	t.Run("an entry that comes back is reported", func(t *testing.T) {
		registerOnAgent(t, c, c.Host1, orphanSidecar("zombie"))
		var stdout strings.Builder
		command := op.command(t, "prune", "-apply", "-watch", "1m")
		command.Stdout = &stdout
		process := c.Host1.Start(t, command)
		awaitGone(t, c, "host1", "zombie-sidecar-proxy")
		c.Host1.Consul.Proxy.Record()
		awaitRequests(t, c.Host1, "/v1/txn", 2) // so prune has seen it gone
		registerOnAgent(t, c, c.Host1, orphanSidecar("zombie"))
		if status := process.Wait(t); status != 1 || !strings.Contains(stdout.String(), "came back") {
			t.Errorf("exit %d with\n%s", status, &stdout)
		}
		mustDo(t, c.Host1.Consul.API.Agent().ServiceDeregister("zombie-sidecar-proxy"))
	})

	t.Run("Ctrl-C", func(t *testing.T) {
		all := map[string]string{}
		for i := range 4 {
			registerOnAgent(t, c, c.Host1, orphanSidecar(fmt.Sprint("o", i)))
			all[fmt.Sprintf("host1/o%d-sidecar-proxy", i)] = "saved"
		}
		backup := filepath.Join(c.Host1.Dir, "sauvegarde é.json")
		args := []string{"prune", "-apply", "-watch", "0s", "-backup", backup}
		c.Host1.Consul.Proxy.Record()
		c.Host1.Consul.Proxy.Inject(cluster.Fault{PathPrefix: "/v1/agent/service/deregister/o1", Times: 1, Delay: 5 * time.Second})
		process := c.Host1.Start(t, op.command(t, args...))
		awaitRequests(t, c.Host1, "/deregister/", 2)
		process.Signal(t, syscall.SIGINT)
		if status := process.Wait(t); status != 2 || !inCatalog(t, c, "host1", "o3-sidecar-proxy") {
			t.Fatalf("exit %d, want 2 and the last entry left", status)
		}
		if again := op.text(t, args...); again.ExitCode != 0 || !strings.Contains(again.Stdout, "Removed 2. The backup is "+backup) {
			t.Errorf("the same command again: %+v", again)
		}
		op.json(t, "prune", "-restore", backup).must(t, outcomes(all))
		if info, err := os.Stat(backup); err != nil || info.Mode().Perm() != 0o600 {
			t.Errorf("the backup is %v (%v)", info, err)
		}
	})

	t.Run("a node that is gone", func(t *testing.T) {
		registerOnAgent(t, c, c.Host2, &consul.AgentServiceRegistration{ID: "api", Name: "api", Port: 80, Tags: []string{"v2"}})
		registerOnAgent(t, c, c.Host1, &consul.AgentServiceRegistration{ID: "api", Name: "api", Port: 80})
		c.Host2.Consul.Kill(t)
		op.await(t, reports("error stale-entry", "node=host2", "gone"), "doctor")
		r := op.json(t, "prune", "-apply", "-watch", "0s")
		r.must(t, exits(0), outcomes(map[string]string{"host2/api": "removed"}))
		if node, _, err := c.Host1.Consul.API.Catalog().Node("host2", nil); node == nil || len(node.Services) > 0 || !inCatalog(t, c, "host1", "api") {
			t.Fatalf("only host2's entry should be gone, and not its node: %+v, %v", node, err)
		}

		for _, when := range []string{"with its node", "after its node was reaped"} {
			op.json(t, "prune", "-restore", r.Backup, "-apply").must(t, exits(0), outcomes(map[string]string{"host2/api": "restored"}))
			entries, _, err := c.Host1.Consul.API.Health().Service("api", "v2", false, nil)
			if len(entries) != 1 || entries[0].Checks.AggregatedStatus() != consul.HealthCritical {
				t.Errorf("%s: want it back, and still critical: %+v, %v", when, entries, err)
			}
			_, err = c.Host1.Consul.API.Catalog().Deregister(&consul.CatalogDeregistration{Node: "host2"}, nil)
			mustDo(t, err)
		}
	})
}

func TestPruneWithACLs(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{ConsulOnly: true, Secure: true})
	registerOnAgent(t, c, c.Host2, &consul.AgentServiceRegistration{
		ID: "secret", Name: "secret", Port: 80, Connect: &consul.AgentServiceConnect{SidecarService: &consul.AgentServiceRegistration{}},
	})
	registerOnAgent(t, c, c.Host2, orphanSidecar("gone"))
	with := func(services string) operator {
		rules := "agent_prefix \"\" { policy = \"read\" }\nnode_prefix \"\" { policy = \"read\" }\n" + services
		return operatorOn(c, c.Host1, "CONSUL_HTTP_TOKEN="+c.ConsulToken(t, rules).SecretID)
	}

	// This token sees a sidecar, and is not told that its parent is hidden.
	cut := with(`service "secret-sidecar-proxy" { policy = "write" }`)
	cut.await(t, skips("stale-entry", "ACLs"), "prune", "-apply", "-watch", "0s").must(t, exits(0), outcomes(map[string]string{}))
	with(`service_prefix "" { policy = "read" }`).json(t, "prune", "-apply").must(t, reports("error stale-entry", "403", "service:write"))
	with(`service_prefix "" { policy = "write" }`).json(t, "prune", "-apply", "-watch", "0s").must(t,
		exits(0), outcomes(map[string]string{"host2/gone-sidecar-proxy": "removed"}))
	if !inCatalog(t, c, "host2", "secret-sidecar-proxy") {
		t.Error("the sidecar of a hidden service was removed")
	}
}
