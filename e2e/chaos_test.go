//go:build e2e

package e2e

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"connectguard/e2e/internal/cluster"
)

// loss is what a fault cost the jobs that were running.
type loss int

const (
	lostCalls loss = 1 << iota // a mesh call failed
	lostTasks                  // a task was restarted, or failed
	lostLogs                   // a task that ran on lost or doubled a log line
)

func (l loss) String() string {
	var lost []string
	for bit, name := range []string{"calls", "tasks", "logs"} {
		if l&(1<<bit) != 0 {
			lost = append(lost, name)
		}
	}
	return cmp.Or(strings.Join(lost, ", "), "nothing")
}

// TestChaos does each fault to a node under mesh traffic. `make chaos` runs all
// of them, and on stock Nomad too.
func TestChaos(t *testing.T) {
	t.Parallel()
	full := os.Getenv("CONNECTGUARD_CHAOS") == "full"
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("CONNECTGUARD_CHAOS_SEED"), "1"), 10, 64)
	if err != nil {
		t.Fatal(err)
	}
	chosen := slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return !full && !f.quick })
	if !full {
		rand.New(rand.NewPCG(seed, 0)).Shuffle(len(chosen), func(i, j int) { chosen[i], chosen[j] = chosen[j], chosen[i] })
	}

	guarded, stock := map[string]loss{}, map[string]loss{}
	runs := map[string]func(*testing.T){"guarded": func(t *testing.T) { runChaos(t, true, seed, chosen, guarded) }}
	if full {
		runs["stock"] = func(t *testing.T) {
			runChaos(t, false, seed, slices.DeleteFunc(slices.Clone(chosen), func(f fault) bool { return f.ours }), stock)
		}
	}
	concurrently(t, runs)

	for _, f := range chosen {
		ours, ran := guarded[f.name]
		theirs, compared := stock[f.name]
		if ran && compared {
			t.Logf("%-50s lost: %-18s on stock Nomad: %s", f.name, ours, theirs)
		} else if ran {
			t.Logf("%-50s lost: %s", f.name, ours)
		}
		// Whether a call falls into an outage of Consul's is chance, on either side.
		if extra := ours &^ theirs &^ lostCalls; compared && extra != 0 {
			t.Errorf("%s: we lose %s, which stock Nomad keeps", f.name, extra)
		}
	}
}

// chaos is one cluster: the faults hit Host2, whose api is called from Host1.
type chaos struct {
	*cluster.Cluster
	host    *cluster.Host
	guarded bool
	random  *rand.Rand
	jobs    int

	api, plain, web *cluster.Job
}

func runChaos(t *testing.T, guarded bool, seed uint64, chosen []fault, losses map[string]loss) {
	var options cluster.HostOptions
	if guarded {
		options = guardedLoopback("") // so that every call depends on a rewrite
	}
	options.LiveRestore = true
	c := &chaos{Cluster: cluster.Start(t, cluster.Options{Host2: options}), guarded: guarded, random: rand.New(rand.NewPCG(seed, 1))}
	c.host = c.Host2

	for _, f := range chosen {
		t.Run(f.name, func(t *testing.T) {
			c.deploy(t)
			stopCalls := c.call()
			f.inject(t, c)
			c.startsAJob(t)
			lost, why := c.assess(t, stopCalls)
			if losses[f.name] = lost; lost&^f.mayLose != 0 {
				t.Errorf("lost %s, and may lose %s: %s", lost, f.mayLose, why)
			}
			if lost&^lostCalls != 0 {
				c.api = nil
			}
			if guarded {
				c.host.Daemon(t) // one, so none pile up
			}
		})
	}
}

// deploy has the jobs running and the calls passing.
func (c *chaos) deploy(t *testing.T) {
	if c.api == nil {
		c.jobs++
		name := func(kind string) string { return fmt.Sprint(kind, c.jobs) }
		c.api = c.Run(t, cluster.JobSpec{Name: name("api"), Node: c.host.Name, Upstreams: []string{"other"}, Restarts: 3})
		c.plain = c.Run(t, cluster.JobSpec{Name: name("plain"), Node: c.host.Name, Plain: true, Restarts: 3})
		c.web = c.Run(t, cluster.JobSpec{Name: name("web"), Node: c.Host1.Name, Upstreams: []string{c.api.ID}})
		c.plain.WaitRunning(t)
		c.api.WaitRunning(t)
	}
	c.web.WaitCall(t, c.api.ID)
	if c.guarded {
		c.host.WaitKept(t)
	}
}

// call makes mesh calls until the function is called, which returns the first failure.
func (c *chaos) call() (stop func() error) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*cluster.Patience)
	var calling sync.WaitGroup
	var failure error
	web, api := c.web, c.api.ID
	calling.Go(func() {
		for ; ctx.Err() == nil && failure == nil; time.Sleep(100 * time.Millisecond) {
			_, failure = web.Call(api)
		}
	})
	return func() error {
		cancel()
		calling.Wait()
		return failure
	}
}

func (c *chaos) assess(t *testing.T, stopCalls func() error) (lost loss, why string) {
	logsErr := cmp.Or(logGoesOn(t, c.api), logGoesOn(t, c.plain))
	tasksErr := cmp.Or(neverRestarted(t, c.api), neverRestarted(t, c.plain))
	callsErr := stopCalls()
	if tasksErr != nil {
		logsErr = nil // a restarted task counts from 1 again
	}
	for bit, err := range map[loss]error{lostCalls: callsErr, lostTasks: tasksErr, lostLogs: logsErr} {
		if err != nil {
			lost, why = lost|bit, why+"\n"+err.Error()
		}
	}
	return lost, why
}

func (c *chaos) submit(t *testing.T) *cluster.Job {
	c.jobs++
	spec := cluster.JobSpec{Name: fmt.Sprint("new", c.jobs), Node: c.host.Name}
	if c.guarded {
		spec.SidecarImage = cluster.OldEnvoyImage
	}
	return c.Run(t, spec)
}

// startsAJob shows that the node still does its work.
func (c *chaos) startsAJob(t *testing.T) {
	job := c.submit(t)
	job.WaitRunning(t)
	wantAddress(t, c.host, job.ID, c.host.IP)
	wantEnvoy(t, job, c.host.Consul.EnvoyVersions(t)[0])
	if _, _, err := c.Nomad.Jobs().Deregister(job.ID, false, nil); err != nil {
		t.Fatal(err)
	}
}

// replace signals a process at a random moment, and waits until another has its place.
func (c *chaos) replace(t *testing.T, find func(cluster.T) cluster.ProcessInfo, signal syscall.Signal) {
	c.host.WaitKept(t)
	c.endure(time.Duration(c.random.IntN(500)) * time.Millisecond)
	old := find(t)
	kill(t, old, signal)
	cluster.Eventually(t, cluster.Patience, "a successor", func() error {
		if find(t).PID == old.PID {
			return fmt.Errorf("%v is still there", old)
		}
		return nil
	})
	c.host.WaitKept(t)
}

// endure lets a fault last. It is the fault's length, not a wait for anything.
func (*chaos) endure(d time.Duration) { time.Sleep(d) }
