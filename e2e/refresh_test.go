//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"connectguard/e2e/internal/cluster"
)

// The list before the upgrade, by which Nomad picks the old image.
var earlierEnvoys = []string{"1.11.2"}

// sidecars wants exactly these, in order, each as "job action outcome".
func sidecars(want ...string) func(cliReport) error {
	return func(r cliReport) error {
		var got []string
		for _, s := range r.Sidecars {
			got = append(got, s.Job+" "+s.Action+" "+s.Outcome)
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("the sidecars are %q, want %q", got, want)
		}
		return nil
	}
}

// touched counts the job's allocations that were stopped, or whose sidecar was restarted.
func touched(t *testing.T, job *cluster.Job) (count int) {
	t.Helper()
	allocs, err := job.Allocs()
	mustDo(t, err)
	for _, alloc := range allocs {
		if state := alloc.TaskStates[cluster.SidecarTask(job.ID)]; alloc.DesiredStatus != nomad.AllocDesiredStatusRun || (state != nil && state.Restarts > 0) {
			count++
		}
	}
	return count
}

func TestRefreshOnStockNomad(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{SingleHost: true, ProxyConsul: true})
	op := operatorOn(c, c.Host1)
	c.Host1.Consul.SetEnvoyVersions(t, earlierEnvoys...)
	api := c.Run(t, cluster.JobSpec{Name: "api", Count: 2})
	db := c.Run(t, cluster.JobSpec{Name: "db", Count: 2})
	pinned := c.Run(t, cluster.JobSpec{Name: "pinned", SidecarImage: cluster.OldEnvoyImage})
	for _, job := range []*cluster.Job{api, db, pinned} {
		job.WaitRunning(t)
	}
	op.json(t, "refresh").must(t, exits(0), sidecars())
	c.Host1.Consul.SetEnvoyVersions(t, cluster.DefaultEnvoyVersions...)

	// A restart would bring the same image back.
	const blocked = " none blocked"
	op.json(t, "refresh", "-apply").must(t, sidecars("api"+blocked, "api"+blocked, "db"+blocked, "db"+blocked, "pinned"+blocked),
		reports("error envoy-too-old", "job=api", "-replace"), reports("error envoy-too-old", "job=pinned", "sidecar_task", "come back too old"))
	op.json(t, "refresh", "-replace", "-job", "api", "-node", "host1", "-namespace", "default").must(t, exits(1), sidecars("api replace planned", "api replace planned"))
	wantOneLine(t, op.text(t, "refresh", "-job", "apo"), "no running sidecar")
	if touched(t, api)+touched(t, db)+touched(t, pinned) > 0 {
		t.Fatal("something was restarted")
	}

	// Ctrl-C while the first is on its way, and then the same command again.
	args := []string{"refresh", "-apply", "-replace", "-job", "api", "-min-healthy", "1s"}
	process := c.Host1.Start(t, op.command(t, args...))
	cluster.Eventually(t, cluster.Patience, "the first replacement", func() error {
		if touched(t, api) == 0 {
			return errors.New("none yet")
		}
		return nil
	})
	process.Signal(t, syscall.SIGINT)
	if status := process.Wait(t); status != 2 || touched(t, api) != 1 {
		t.Fatalf("exit %d with %d replaced, want 2 and one", status, touched(t, api))
	}
	result := op.text(t, args...)
	if result.ExitCode != 0 || !strings.Contains(result.Stdout, "Envoy 1.11.2 to 1.35.3") || !strings.Contains(result.Stdout, "Refreshed 1 of 1.") {
		t.Fatalf("%+v", result)
	}
	allocs, err := api.Allocs() // newest first
	mustDo(t, err)
	if first := allocs[1].TaskStates[cluster.SidecarTask("api")]; len(allocs) != 4 || first.StartedAt.IsZero() || first.StartedAt.UnixNano() > allocs[0].CreateTime {
		t.Errorf("of %d allocations, the second replacement did not wait for the first", len(allocs))
	}
	if got := api.EnvoyVersion(t); got != "1.35.3" {
		t.Errorf("the sidecar runs Envoy %s", got)
	}

	// No image of the newest listed version can be had, so the first replacement fails.
	c.Host1.Consul.SetEnvoyVersions(t, "1.35.9")
	args = []string{"refresh", "-apply", "-replace", "-job", "db", "-min-healthy", "1s"}
	op.json(t, args...).must(t, sidecars("db replace failed", "db replace planned"), reports("error envoy-too-old", "nomad alloc status", "1.35.9"))
	op.json(t, args...).must(t, sidecars("db replace failed"), reports("error envoy-too-old", "rest of its group"))
	if touched(t, db) != 1 || touched(t, pinned) != 0 {
		t.Errorf("%d of db and %d of pinned were touched, want one of db", touched(t, db), touched(t, pinned))
	}
}

func TestRefreshOnGuardedNodes(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{ProxyConsul: true, Host1: guarded(""), Host2: guarded(`on_old_envoy = "refuse"`)})
	op := operatorOn(c, c.Host1)
	const mirrored = "registry.test:5000/envoyproxy/envoy:v1.11.2" // of which no newer tag can be had
	c.Host1.Docker.Tag(t, cluster.OldEnvoyImage, mirrored)
	for _, host := range c.Hosts {
		host.Consul.SetEnvoyVersions(t, earlierEnvoys...)
	}
	api := c.Run(t, cluster.JobSpec{Name: "api", Node: c.Host1.Name, Count: 2})
	lonely := c.Run(t, cluster.JobSpec{Name: "lonely", Node: c.Host1.Name, SidecarImage: mirrored})
	strict := c.Run(t, cluster.JobSpec{Name: "strict", Node: c.Host2.Name, SidecarImage: cluster.OldEnvoyImage})
	for _, job := range []*cluster.Job{api, lonely, strict} {
		job.WaitRunning(t)
	}
	op.await(t, findsNo(""), "doctor").must(t, exits(0))
	for _, host := range c.Hosts {
		host.Consul.SetEnvoyVersions(t, cluster.DefaultEnvoyVersions...)
	}

	// The guard's events tell all, so nothing runs in the tasks.
	lonely.WaitEvent(t, cluster.SidecarTask("lonely"), "envoy-too-old")
	op.await(t, sidecars("api restart planned", "api restart planned", "lonely none blocked", "strict none blocked"), "refresh", "-no-exec").must(t,
		reports("error envoy-too-old", "job=lonely", "be refused"), reports("error envoy-too-old", "job=strict", "be refused"))
	op.json(t, "doctor", "-no-exec").must(t, reports("error envoy-too-old", "job=api", "1.11.2", "connectguard refresh -apply`"))

	r := op.json(t, "refresh", "-apply", "-no-exec", "-min-healthy", "1s")
	r.must(t, exits(1), sidecars("api restart refreshed", "api restart refreshed", "lonely none blocked", "strict none blocked"))
	if got := api.EnvoyVersion(t); got != "1.35.3" || r.Sidecars[0].To != got {
		t.Errorf("the sidecar runs Envoy %s, and refresh says %s", got, r.Sidecars[0].To)
	}
	allocs, err := api.Allocs()
	mustDo(t, err)
	for _, alloc := range allocs {
		if app, sidecar := alloc.TaskStates[cluster.AppTask], alloc.TaskStates[cluster.SidecarTask("api")]; app.Restarts != 0 || sidecar.Restarts != 1 {
			t.Errorf("the app restarted %d times and the sidecar %d, want the sidecar once", app.Restarts, sidecar.Restarts)
		}
	}
	if len(allocs) != 2 || touched(t, lonely)+touched(t, strict) > 0 {
		t.Error("more than the two sidecars was touched")
	}
	op.json(t, "refresh", "-job", "api").must(t, exits(0), sidecars())

	// What the node's watch finds reaches an operator who cannot ask that node's agent.
	c.Host2.Output(t, "iptables", "-A", "OUTPUT", "-p", "tcp", "--dport", "8300", "-j", "REJECT", "--reject-with", "tcp-reset")
	op.await(t, reports("error consul-rpc", "node=host2", cluster.IP1+":8300", "Fix: open TCP"), "doctor", "-one-agent")
}
