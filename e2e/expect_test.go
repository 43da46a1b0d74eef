//go:build e2e

package e2e

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	docker "github.com/moby/moby/client"

	"connectguard/e2e/internal/cluster"
)

// ourEvents is in every message of connectguard's, refusals included.
const ourEvents = "connectguard: "

// logPatience is how long a log may stand still before it counts as cut off.
const logPatience = 20 * time.Second

// guarded is a host whose Nomad goes through both gates.
func guarded(hcl string) cluster.HostOptions {
	return cluster.HostOptions{Nomad: cluster.NomadConfig{Guard: &cluster.Guard{HCL: hcl}}}
}

// guardedLoopback is such a host with network_interface = "lo".
func guardedLoopback(hcl string) cluster.HostOptions {
	options := guarded(hcl)
	options.Nomad.NetworkInterface = "lo"
	return options
}

// concurrently runs the subtests at the same time, and returns when all have ended.
func concurrently(t *testing.T, subtests map[string]func(*testing.T)) {
	t.Run("with", func(t *testing.T) {
		for name, subtest := range subtests {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				subtest(t)
			})
		}
	})
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in: %s", part, text)
		}
	}
}

// wantEvents waits until a task's events from connectguard are exactly one for
// each of the parts, in any order, and returns them in the parts' order.
func wantEvents(t *testing.T, job *cluster.Job, task string, parts ...string) []string {
	t.Helper()
	found := make([]string, len(parts))
	for i, part := range parts {
		found[i] = job.WaitEvent(t, task, part)
	}
	if events := job.Events(t, task, ourEvents); len(events) != len(parts) {
		t.Errorf("task %s has %d events of ours, want %d:\n%s", task, len(events), len(parts), strings.Join(events, "\n"))
	}
	return found
}

// wantRefused waits until the job has failed with one refusal, of which no container was made.
func wantRefused(t *testing.T, host *cluster.Host, job *cluster.Job, task string, parts ...string) {
	t.Helper()
	alloc := job.WaitFailed(t)
	wantText(t, job.WaitEvent(t, task, "Refused"), append(parts, ourEvents, "Fix: ")...)
	if events := job.Events(t, task, "Refused"); len(events) != 1 {
		t.Errorf("the refusal is told %d times: %q", len(events), events)
	}
	if started := job.Events(t, task, "Task started"); len(started) > 0 {
		t.Errorf("the refused task has started: %q", started)
	}
	list, err := host.Docker.API.ContainerList(t.Context(), docker.ContainerListOptions{All: true, Filters: docker.Filters{}.Add("name", task+"-"+alloc.ID)})
	if err != nil || len(list.Items) > 0 {
		t.Errorf("the refused task has containers: %v (%v)", list.Items, err)
	}
}

// agentSidecar waits for a service's sidecar on a host's Consul agent, healthy or not.
func agentSidecar(t *testing.T, host *cluster.Host, service string) (sidecar *consul.AgentService) {
	t.Helper()
	cluster.Eventually(t, cluster.Patience, "the sidecar of "+service, func() error {
		services, err := host.Consul.API.Agent().Services()
		for _, sidecar = range services {
			if sidecar.Kind == consul.ServiceKindConnectProxy && sidecar.Proxy.DestinationServiceName == service {
				return nil
			}
		}
		return fmt.Errorf("not among %d services (%w)", len(services), err)
	})
	return sidecar
}

func wantAddress(t *testing.T, host *cluster.Host, service, want string) {
	t.Helper()
	if got := agentSidecar(t, host, service).Address; got != want {
		t.Errorf("the sidecar of %s is at %q, want %q", service, got, want)
	}
}

func wantEnvoy(t *testing.T, job *cluster.Job, want string) {
	t.Helper()
	if got := job.EnvoyVersion(t); got != want {
		t.Errorf("the sidecar of %s runs Envoy %s, want %s", job.ID, got, want)
	}
}

// neverRestarted returns nil if the job still has its first allocation, and each
// task its first run.
func neverRestarted(t *testing.T, job *cluster.Job) error {
	t.Helper()
	allocs, err := job.Allocs()
	if err != nil || len(allocs) != 1 {
		return fmt.Errorf("job %s has %d allocations (%w)", job.ID, len(allocs), err)
	}
	for name, task := range allocs[0].TaskStates {
		if task.State != "running" || task.Restarts > 0 || len(job.Events(t, name, "Task started")) > 1 {
			return fmt.Errorf("task %s of %s is %s after %d restarts: %q", name, job.ID, task.State, task.Restarts, job.Events(t, name, ""))
		}
	}
	return nil
}

// logGoesOn returns nil once the app has logged a further second's lines, with none lost or doubled.
func logGoesOn(t *testing.T, job *cluster.Job) error {
	t.Helper()
	before, _ := cluster.CountLines(job.Logs(t, cluster.AppTask, "stdout"))
	return cluster.Within(logPatience, func() error {
		lines, err := cluster.CountLines(job.Logs(t, cluster.AppTask, "stdout"))
		if err != nil {
			return cluster.GiveUp(fmt.Errorf("the log of %s: %w", job.ID, err))
		}
		if lines < before+5 {
			return fmt.Errorf("the log of %s has stopped at line %d", job.ID, lines)
		}
		return nil
	})
}

func wantUndisturbed(t *testing.T, jobs ...*cluster.Job) {
	t.Helper()
	for _, job := range jobs {
		if err := cmp.Or(logGoesOn(t, job), neverRestarted(t, job)); err != nil {
			t.Fatal(err)
		}
	}
}

func wantLookup(t *testing.T, host *cluster.Host, name, want string) {
	t.Helper()
	cluster.Eventually(t, cluster.Patience, "Consul DNS", func() error {
		if got, err := host.Consul.Lookup(name); !slices.Equal(got, []string{want}) {
			return fmt.Errorf("%s is %v (%w), want %s", name, got, err, want)
		}
		return nil
	})
}
