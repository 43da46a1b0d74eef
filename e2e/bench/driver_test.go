//go:build e2e

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"connectguard/e2e/internal/cluster"
)

func TestDriver(t *testing.T) {
	// Without the Docker gate, Nomad's Docker driver is as on a stock node.
	guard := &cluster.Guard{NoDockerGate: true, HCL: cluster.EnvoyPathsHCL}
	c := cluster.Start(t, cluster.Options{SingleHost: true, Host1: cluster.HostOptions{NoNomadClient: true, Nomad: cluster.NomadConfig{Guard: guard}}})
	host := c.Host1
	host.StartWithEnvoys(t, "1.35.3")
	run := func(spec cluster.JobSpec) *cluster.Job {
		job := c.Run(t, spec)
		job.WaitRunning(t)
		job.EnvoyVersion(t)
		return job
	}
	docker := run(cluster.JobSpec{Name: "docker", AppDriver: "raw_exec"})
	ours := run(cluster.JobSpec{Name: "ours"}.OnDriver())

	var dockerTimes, ourTimes []time.Duration
	for range 11 {
		dockerTimes, ourTimes = append(dockerTimes, timeRestart(t, docker)), append(ourTimes, timeRestart(t, ours))
	}
	dockerTime, ourTime := medianOf(dockerTimes), medianOf(ourTimes)
	atMost(t, "from StartTask to running, as a share of Docker's", ourTime.Seconds()/dockerTime.Seconds(), 0.5,
		fmt.Sprintf("%s and %s", ourTime.Round(time.Millisecond), dockerTime.Round(time.Millisecond)))

	// A lone holder bears the largest share of the binary's pages.
	holder, _ := host.Sidecar(t, ours)
	atMost(t, "the holder of a node's only sidecar, MiB", pssMiB(t, holder.PID), 5, "")
	total := func() float64 {
		mib := footprintOf(t, host).mib
		for _, holder := range host.Holders(t) {
			mib += pssMiB(t, holder.PID)
		}
		return mib
	}
	const more = 10
	before := total()
	for i := range more {
		run(cluster.JobSpec{Name: fmt.Sprint("more", i)}.OnDriver())
	}
	after := total()
	atMost(t, "plugin, daemon and holders, MiB for each further sidecar", (after-before)/more, 5,
		fmt.Sprintf("%.1f MiB with 1 sidecar, %.1f with %d", before, after, more+1))
}

// timeRestart restarts a sidecar, and returns the time from the writing of its
// bootstrap, Nomad's last step before StartTask, to its event "Started".
func timeRestart(t *testing.T, job *cluster.Job) (took time.Duration) {
	t.Helper()
	task := cluster.SidecarTask(job.ID)
	job.RestartSidecar(t)
	bootstrap, err := os.Stat(filepath.Join(job.AllocDir(t), task, "secrets", "envoy_bootstrap.json"))
	if err != nil {
		t.Fatal(err)
	}
	cluster.Eventually(t, cluster.Patience, "the start of "+task, func() error {
		for _, event := range job.Alloc(t).TaskStates[task].Events {
			if took = time.Unix(0, event.Time).Sub(bootstrap.ModTime()); event.Type == nomad.TaskStarted && took > 0 {
				return nil
			}
		}
		return fmt.Errorf("its events are %q", job.Events(t, task, ""))
	})
	return took
}
