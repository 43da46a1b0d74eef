//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"
	docker "github.com/moby/moby/client"

	"connectguard/e2e/internal/cluster"
)

func TestOtherTrafficIsUntouched(t *testing.T) {
	t.Parallel()
	options := guarded("")
	options.RecordDocker, options.NoNomadClient = true, true
	options.Nomad.ExtraHCL = "telemetry { publish_allocation_metrics = true }" // or Nomad asks for no stats
	options.Nomad.ConsulAddress, options.Nomad.DockerEndpoint = "127.0.0.1:8520", "unix:///run/front.sock"
	c := cluster.Start(t, cluster.Options{SingleHost: true, ProxyConsul: true, Host1: options})
	host := c.Host1
	// These see what Nomad sends, and the cluster's own see what arrives.
	sentToConsul := host.StartProxy(t, "127.0.0.1:8520", cluster.ConsulGateAddress)
	sentToDocker := host.StartProxy(t, "/run/front.sock", cluster.DockerGateSocket)
	host.Nomad.Start(t)
	for _, proxy := range []*cluster.Proxy{sentToConsul, sentToDocker, host.Consul.Proxy, host.Docker.Proxy} {
		proxy.Record()
	}

	plain := c.Run(t, cluster.JobSpec{Name: "plain", Plain: true})
	alloc := plain.WaitRunning(t)
	healthy := c.Run(t, cluster.JobSpec{Name: "healthy", Upstreams: []string{"other"}})
	healthy.WaitRunning(t)

	t.Run("bodies arrive byte for byte, and no task is told anything", func(t *testing.T) {
		wantSameBodies(t, sentToDocker, host.Docker.Proxy, "/containers/create", 4)
		wantSameBodies(t, sentToConsul, host.Consul.Proxy, "/v1/agent/service/register", 1)
		wantEvents(t, plain, cluster.AppTask)
		wantEvents(t, healthy, cluster.AppTask)
		wantEvents(t, healthy, cluster.SidecarTask("healthy"))
	})

	t.Run("a start with no sign of Connect makes no call to Consul", func(t *testing.T) {
		asked := func(allocID string) bool {
			return slices.ContainsFunc(host.Consul.Proxy.Requests("/v1/"), func(r cluster.Request) bool { return strings.Contains(r.Query.Get("filter"), allocID) })
		}
		if asked(alloc.ID) || !asked(healthy.Alloc(t).ID) {
			t.Error("Consul was asked about the plain job, or not about the Connect job")
		}
	})

	t.Run("exec, with input and with a terminal", func(t *testing.T) {
		exec := func(stdin string, args ...string) cluster.Result {
			return host.Run(t, cluster.Command{Args: append([]string{"nomad", "alloc", "exec"}, args...), Env: c.CLIEnv(), Stdin: strings.NewReader(stdin)})
		}
		gate := func(stdin string, args ...string) cluster.Result {
			return host.Run(t, cluster.Command{Args: append([]string{"docker", "-H", "unix://" + cluster.DockerGateSocket, "exec"}, args...), Stdin: strings.NewReader(stdin)})
		}
		container := cluster.AppTask + "-" + alloc.ID
		if got := exec("one\n", "-t=false", alloc.ID, "sh", "-c", "read word; echo got $word; exit 3"); got.Stdout != "got one\n" || got.ExitCode != 3 {
			t.Errorf("nomad alloc exec gives %+v", got)
		}
		// wc answers only after the end of its input, which is a half-close.
		if got := gate(strings.Repeat("x", 3<<20), "-i", container, "wc", "-c"); strings.TrimSpace(got.Stdout) != fmt.Sprint(3<<20) {
			t.Errorf("an exec with input gives %+v", got)
		}
		if got := gate("", "-t", container, "tty"); !strings.HasPrefix(got.Stdout, "/dev/pts/") {
			t.Errorf("an exec with a terminal gives %+v", got)
		}
	})

	t.Run("stats", func(t *testing.T) {
		cluster.Eventually(t, logPatience, "Nomad to have a sample", func() error {
			stats, err := host.Nomad.API.Allocations().Stats(&nomad.Allocation{ID: alloc.ID, NodeID: alloc.NodeID}, nil)
			if err != nil || stats.Tasks[cluster.AppTask] == nil {
				return fmt.Errorf("it has %+v (%w)", stats, err)
			}
			return nil
		})
		stream, err := host.DockerClient(t, cluster.DockerGateSocket).ContainerStats(t.Context(), cluster.AppTask+"-"+alloc.ID, docker.ContainerStatsOptions{Stream: true})
		if err != nil {
			t.Fatal(err)
		}
		defer stream.Body.Close()
		for samples, i := json.NewDecoder(stream.Body), 0; i < 2; i++ {
			var sample struct{ Name string }
			if err := samples.Decode(&sample); err != nil || !strings.HasSuffix(sample.Name, alloc.ID) {
				t.Fatalf("sample %d of the stream is %+v (%v)", i, sample, err)
			}
		}
	})

	t.Run("a blocking query", func(t *testing.T) {
		kv := host.Consul.Client(t, cluster.ConsulGateAddress).KV()
		_, meta, err := kv.Get("key", nil)
		if err != nil {
			t.Fatal(err)
		}
		const delay = 6 * time.Second // beyond every timeout of a hook's
		time.AfterFunc(delay, func() { _, _ = host.Consul.API.KV().Put(&consul.KVPair{Key: "key", Value: []byte("new")}, nil) })
		if pair, _, err := kv.Get("key", &consul.QueryOptions{WaitIndex: meta.LastIndex}); err != nil || pair == nil || string(pair.Value) != "new" {
			t.Errorf("the query gives %v (%v)", pair, err)
		}
	})

	t.Run("a task's exit", func(t *testing.T) {
		host.Output(t, "docker", "-H", "unix://"+cluster.DockerSocket, "kill", cluster.AppTask+"-"+alloc.ID)
		plain.WaitEvent(t, cluster.AppTask, "Exit Code: 137")
	})
}

func wantSameBodies(t *testing.T, sent, arrived *cluster.Proxy, path string, atLeast int) {
	t.Helper()
	cluster.Eventually(t, logPatience, "the same bodies on both sides of the gate", func() error {
		bodies := func(proxy *cluster.Proxy) (all [][]byte) {
			for _, request := range proxy.Requests(path) {
				all = append(all, request.Body)
			}
			slices.SortFunc(all, bytes.Compare)
			return all
		}
		if before, after := bodies(sent), bodies(arrived); len(before) < atLeast || len(before[0]) == 0 || !slices.EqualFunc(before, after, bytes.Equal) {
			return fmt.Errorf("sent %q\narrived %q", before, after)
		}
		return nil
	})
}
