package driver

import (
	"context"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/procfs"

	"connectguard/internal/sidecar"
)

const minStatsInterval = 100 * time.Millisecond

// Stats is a task's use of the machine, with CPU averaged since the last Stats.
type Stats struct {
	Time time.Time
	// One busy core is 100 percent. MHz is the same in the unit of a job's resources.
	Percent, UserPercent, SystemPercent, MHz float64
	// RSS, Cache and Memory are in bytes.
	RSS, Cache, Memory uint64
}

// TaskStats sends the task's stats at once and at each interval, until ctx or
// the task ends, or send fails.
func (d *Driver) TaskStats(ctx context.Context, id string, interval time.Duration, send func(Stats) error) error {
	_, s, err := d.task(id)
	if err != nil {
		return err
	}
	ticker := time.NewTicker(max(interval, minStatsInterval))
	defer ticker.Stop()
	var last sample
	for s.Running() {
		if usage, err := s.Usage(); err == nil { // else it has just gone, or the next will do
			now := sample{usage, time.Now()}
			if err := send(now.since(last, coreMHz())); err != nil {
				return err
			}
			last = now
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
	return nil
}

type sample struct {
	sidecar.Usage
	at time.Time
}

func (s sample) since(last sample, coreMHz float64) Stats {
	stats := Stats{Time: s.at, RSS: s.RSS, Cache: s.Cache, Memory: s.Memory}
	if elapsed := s.at.Sub(last.at); !last.at.IsZero() && elapsed > 0 {
		percent := func(used time.Duration) float64 { return 100 * max(used, 0).Seconds() / elapsed.Seconds() }
		stats.Percent, stats.UserPercent, stats.SystemPercent = percent(s.CPU-last.CPU), percent(s.User-last.User), percent(s.System-last.System)
		stats.MHz = stats.Percent / 100 * coreMHz
	}
	return stats
}

// coreMHz is 0 on a machine that does not tell.
var coreMHz = sync.OnceValue(func() float64 {
	most, _ := os.ReadFile("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq")
	if kHz, err := strconv.ParseFloat(strings.TrimSpace(string(most)), 64); err == nil {
		return kHz / 1000
	}
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if cores, err := proc.CPUInfo(); err == nil && len(cores) > 0 {
			return cores[0].CPUMHz
		}
	}
	return 0
})
