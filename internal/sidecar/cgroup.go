package sidecar

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fs"
	"github.com/opencontainers/cgroups/fs2"
	"golang.org/x/sys/unix"
)

// Limits are a task's share of the machine. Zero is no limit.
type Limits struct {
	// Memory is in bytes. Up to SoftMemory is the last to be reclaimed.
	Memory, SoftMemory int64
	// CPUShares is a weight, as with Nomad's own drivers: idle CPU is free to use.
	CPUShares int64
	// Cores are those reserved for the task, such as "2,3".
	Cores string
	// NomadCpuset is the cgroup by which Nomad keeps tasks off each other's cores.
	NomadCpuset string
}

// A cgroup is its directory for each v1 controller, or under the key "" for v2.
// It is empty on a node without cgroups.
type cgroup map[string]string

const (
	unified      = ""
	cgroupParent = "connectguard"
	// The kernel's range for cpu.shares.
	minShares, maxShares = 2, 262144
)

// hierarchies returns the roots under which we can make cgroups.
var hierarchies = sync.OnceValue(func() cgroup {
	if controllers, err := os.ReadFile(fs2.UnifiedMountpoint + "/cgroup.controllers"); err == nil {
		have := strings.Fields(string(controllers))
		if slices.Contains(have, "memory") && slices.Contains(have, "cpu") && unix.Access(fs2.UnifiedMountpoint, unix.W_OK) == nil {
			return cgroup{unified: fs2.UnifiedMountpoint}
		}
		return nil
	}
	if !cgroups.PathExists(fs2.UnifiedMountpoint) {
		return nil
	}
	roots := cgroup{}
	for _, controller := range []string{"memory", "cpu", "cpuacct"} {
		root, err := cgroups.FindCgroupMountpoint("", controller)
		if err != nil || unix.Access(root, unix.W_OK) != nil {
			return nil
		}
		roots[controller] = root
	}
	return roots
})

// CgroupVersion returns 1 or 2, or 0 if this node cannot limit memory and CPU.
func CgroupVersion() int {
	switch roots := hierarchies(); {
	case len(roots) == 0:
		return 0
	case roots.isUnified():
		return 2
	}
	return 1
}

// cgroupFor is the same at each start of a task, so that a start finds an
// Envoy whose record never reached Nomad.
func cgroupFor(allocID, task, nomadCpuset string) cgroup {
	const maxTaskBytes = 180 // of the 255 in a file's name
	if len(task) > maxTaskBytes || strings.ContainsRune(task, '\n') {
		task = fmt.Sprintf("%x", sha256.Sum256([]byte(task)))
	}
	name := allocID + "." + task
	c := cgroup{}
	for controller, root := range hierarchies() {
		c[controller] = filepath.Join(root, cgroupParent, name)
	}
	// Beside Nomad's own, it inherits the cores that no task has reserved.
	if partition := filepath.Dir(nomadCpuset); c.isUnified() && strings.HasPrefix(partition, fs2.UnifiedMountpoint+"/") {
		c[unified] = filepath.Join(partition, cgroupParent+"-"+name)
	}
	return c
}

// Sweep kills the Envoy of a task whose Sidecar is not at hand, and removes its
// cgroup. The holder leaves when Nomad removes the task's directory.
func Sweep(allocID, task string) error {
	err := cgroupFor(allocID, task, "").remove()
	if hierarchies().isUnified() {
		for _, depth := range []string{"/*/cgroup.procs", "/*/*/cgroup.procs"} { // a file in each cgroup that may be Nomad's
			siblings, _ := filepath.Glob(fs2.UnifiedMountpoint + depth)
			for _, sibling := range siblings {
				err = errors.Join(err, cgroupFor(allocID, task, sibling).remove())
			}
		}
	}
	return err
}

func (c cgroup) isUnified() bool { return c[unified] != "" }

func (c cgroup) manager(resources *cgroups.Resources) (cgroups.Manager, error) {
	config := &cgroups.Cgroup{Resources: resources}
	if c.isUnified() {
		return fs2.NewManager(config, c[unified])
	}
	return fs.NewManager(config, maps.Clone(c))
}

// create makes the cgroup afresh, and returns the directories that Envoy must join.
func (c cgroup) create(limits Limits) ([]string, error) {
	if len(c) == 0 {
		return nil, nil
	}
	if err := c.remove(); err != nil {
		return nil, err
	}
	resources := &cgroups.Resources{SkipDevices: true, Memory: limits.Memory, MemoryReservation: limits.SoftMemory}
	if limits.CPUShares > 0 {
		resources.CpuShares = uint64(min(max(limits.CPUShares, minShares), maxShares))
	}
	if c.isUnified() {
		resources.CpuWeight, resources.CpusetCpus = cgroups.ConvertCPUSharesToCgroupV2Value(resources.CpuShares), limits.Cores
		resources.MemorySwap = limits.Memory // the sum of both, so no swap
	} else {
		resources.MemorySwappiness = new(uint64)
	}
	manager, err := c.manager(resources)
	if err != nil {
		return nil, err
	}
	const noProcess = -1
	if err := errors.Join(manager.Apply(noProcess), manager.Set(resources)); err != nil {
		return nil, err
	}

	dirs := slices.Compact(slices.Sorted(maps.Values(c)))
	if c.isUnified() || limits.NomadCpuset == "" {
		return dirs, nil
	}
	if limits.Cores != "" {
		_ = cgroups.WriteFile(limits.NomadCpuset, "cpuset.cpus", limits.Cores) // Nomad 1.6 has done so itself
	}
	if cores, err := cgroups.ReadFile(limits.NomadCpuset, "cpuset.cpus"); err == nil && strings.TrimSpace(cores) != "" {
		dirs = append(dirs, limits.NomadCpuset)
	}
	return dirs, nil
}

// remove kills what is in the cgroup, and removes it if it exists.
func (c cgroup) remove() error {
	for _, dir := range c {
		for deadline := time.Now().Add(killPatience); ; time.Sleep(5 * time.Millisecond) {
			err := unix.Rmdir(dir)
			if err == nil || errors.Is(err, unix.ENOENT) {
				break
			}
			if !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
				return fmt.Errorf("remove the cgroup %s: %w", dir, err)
			}
			killMembers(dir)
		}
	}
	return nil
}

func killMembers(dir string) {
	pids, _ := cgroups.GetPids(dir)
	for _, pid := range pids {
		member, err := identify(pid)
		// It is the member only if the PID is still listed now that it has an identity.
		if still, _ := cgroups.GetPids(dir); err == nil && slices.Contains(still, pid) {
			_ = member.signal(unix.SIGKILL)
		}
	}
}

func (c cgroup) oomKilled() bool {
	manager, err := c.manager(&cgroups.Resources{})
	if len(c) == 0 || err != nil {
		return false
	}
	count, _ := manager.OOMKillCount()
	return count > 0
}

// Usage is what a task has used.
type Usage struct {
	// CPU is all its CPU time. User and System split it, less precisely.
	CPU, User, System time.Duration
	// RSS, Cache and Memory, their sum with the kernel's share, are in bytes.
	RSS, Cache, Memory uint64
}

func (c cgroup) usage() (Usage, error) {
	manager, err := c.manager(&cgroups.Resources{})
	if err != nil {
		return Usage{}, err
	}
	stats, err := manager.Stats(&cgroups.StatsOptions{Controllers: cgroups.CPU | cgroups.Memory})
	if err != nil {
		return Usage{}, err
	}
	cpu, memory := stats.CpuStats.CpuUsage, stats.MemoryStats
	rss := memory.Stats["rss"]
	if c.isUnified() {
		rss = memory.Stats["anon"]
	}
	return Usage{
		CPU: time.Duration(cpu.TotalUsage), User: time.Duration(cpu.UsageInUsermode), System: time.Duration(cpu.UsageInKernelmode),
		RSS: rss, Cache: memory.Cache, Memory: memory.Usage.Usage,
	}, nil
}
