//go:build e2e

package bench

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"connectguard/e2e/internal/cluster"
)

func medianOf(samples []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(samples))[len(samples)/2]
}

// sideBySide times two ways of doing one thing in turns of `batch` calls, so that
// a drift of the machine hits both, and returns the median call of each.
func sideBySide(turns, batch int, direct, gated func()) (directTime, gatedTime time.Duration) {
	var samples [2][]time.Duration
	for turn := range turns + 1 {
		for side, call := range []func(){direct, gated} {
			for range batch {
				began := time.Now()
				call()
				if turn > 0 { // the first turn warms up
					samples[side] = append(samples[side], time.Since(began))
				}
			}
		}
	}
	return medianOf(samples[0]), medianOf(samples[1])
}

// request returns a call that must get the status.
func request(t *testing.T, client *http.Client, method, url string, body any, want int) func() {
	return func() {
		if status, answer, err := cluster.Send(client, method, url, body); err != nil || status != want {
			t.Fatalf("%s %s gives %d %s (%v), want %d", method, url, status, answer, err, want)
		}
	}
}

// footprint is what the plugin and the daemon hold between them.
type footprint struct {
	mib, anonymous          float64 // PSS, and the part of it that is not the binary's own pages
	descriptors, goroutines int     // the goroutines are the daemon's
}

func (f footprint) String() string {
	return fmt.Sprintf("%.1f MiB (%.1f anonymous), %d descriptors, %d goroutines", f.mib, f.anonymous, f.descriptors, f.goroutines)
}

func footprintOf(t *testing.T, host *cluster.Host) footprint {
	t.Helper()
	total := footprint{goroutines: host.WaitKept(t).Goroutines}
	for _, process := range []cluster.ProcessInfo{host.Plugin(t), host.Daemon(t)} {
		descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", process.PID))
		if err != nil {
			t.Fatal(err)
		}
		total.descriptors += len(descriptors)
		memory := memoryOf(t, process.PID)
		total.mib += float64(memory.Pss) / (1 << 20)
		total.anonymous += float64(memory.Anonymous) / (1 << 20)
	}
	return total
}

func memoryOf(t *testing.T, pid int) procfs.ProcSMapsRollup {
	t.Helper()
	process, err := procfs.NewProc(pid)
	if err != nil {
		t.Fatal(err)
	}
	memory, err := process.ProcSMapsRollup()
	if err != nil {
		t.Fatal(err)
	}
	return memory
}

func pssMiB(t *testing.T, pid int) float64 { return float64(memoryOf(t, pid).Pss) / (1 << 20) }

// atMost prints a figure beside its target, and fails if it is above.
func atMost(t *testing.T, what string, figure, target float64, detail string) {
	t.Helper()
	t.Logf("%-58s %7.2f (target: at most %g)  %s", what, figure, target, detail)
	if figure > target {
		t.Errorf("%s: the target is missed", what)
	}
}
