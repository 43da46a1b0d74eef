package cluster

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const cgroupRoot = "/sys/fs/cgroup"

// A hierarchy is one mounted cgroup tree. Each host gets a subtree of it as
// its root, because Nomad and dockerd use fixed cgroup names and clear out
// what they find under them.
type hierarchy struct {
	Mount   string
	Type    string // cgroup or cgroup2
	Options string
	Dir     string // the sandbox's subtree
}

func findHierarchies(name string) ([]hierarchy, error) {
	mounts, err := os.ReadFile("/proc/self/mounts")
	if err != nil {
		return nil, err
	}
	memberships, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	var found []hierarchy
	for line := range strings.Lines(string(mounts)) {
		fields := strings.Fields(line)
		if !strings.HasPrefix(fields[1], cgroupRoot) || !strings.HasPrefix(fields[2], "cgroup") {
			continue
		}
		h := hierarchy{Mount: fields[1], Type: fields[2], Dir: filepath.Join(fields[1], name)}
		// Under v1, stay within the caller's limits. Under v2, a cgroup that
		// holds processes cannot pass controllers on, so start at the root.
		for membership := range strings.Lines(string(memberships)) {
			parts := strings.SplitN(strings.TrimSpace(membership), ":", 3)
			controller, _, _ := strings.Cut(parts[1], ",")
			if h.Type != "cgroup" || !slices.Contains(strings.Split(fields[3], ","), controller) {
				continue
			}
			h.Options = parts[1]
			if _, err := os.Stat(filepath.Join(h.Mount, parts[2])); err == nil {
				h.Dir = filepath.Join(h.Mount, parts[2], name)
			}
		}
		found = append(found, h)
	}
	return found, nil
}

func makeCgroups(hierarchies []hierarchy, name string) error {
	for _, h := range hierarchies {
		dir := filepath.Join(h.Dir, name)
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
		if h.Mount == cgroupRoot {
			if err := delegateControllers(filepath.Dir(dir)); err != nil {
				return err
			}
		}
		if !strings.Contains(h.Options, "cpuset") {
			continue
		}
		for _, file := range []string{"cpuset.cpus", "cpuset.mems"} { // a v1 cpuset starts empty
			value, err := os.ReadFile(filepath.Join(filepath.Dir(dir), file))
			if err != nil {
				return err
			}
			if err := os.WriteFile(filepath.Join(dir, file), value, 0o644); err != nil {
				return err
			}
		}
	}
	return nil
}

func delegateControllers(dir string) error {
	available, err := os.ReadFile(filepath.Join(dir, "cgroup.controllers"))
	if err != nil {
		return err
	}
	for _, controller := range strings.Fields(string(available)) {
		if !slices.Contains([]string{"cpuset", "cpu", "io", "memory", "pids"}, controller) {
			continue
		}
		if err := os.WriteFile(filepath.Join(dir, "cgroup.subtree_control"), []byte("+"+controller), 0o644); err != nil {
			return fmt.Errorf("enabling the %s controller: %w", controller, err)
		}
	}
	return nil
}

// agentCgroup holds a host's own processes, as v2 allows none in an inner node.
const agentCgroup = "agents"

func cgroupProcsFiles(name string) []string {
	var files []string
	for _, h := range sandbox.Cgroups {
		files = append(files, filepath.Join(h.Dir, name, "cgroup.procs"))
	}
	return files
}

func joinCgroups(name string) error {
	for _, file := range cgroupProcsFiles(name) {
		if err := os.WriteFile(file, []byte("0"), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// mountCgroups mounts /sys afresh, so that it shows this host's interfaces and cgroups.
func mountCgroups() error {
	links := map[string]string{} // such as cpu -> cpu,cpuacct
	entries, err := os.ReadDir(cgroupRoot)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		path := filepath.Join(cgroupRoot, entry.Name())
		if target, err := os.Readlink(path); err == nil {
			links[path] = target
		}
	}
	if err := unix.Unmount(cgroupRoot, unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmounting %s: %w", cgroupRoot, err)
	}
	if err := mount("sysfs", "/sys", ""); err != nil {
		return err
	}
	if sandbox.Cgroups[0].Mount != cgroupRoot {
		if err := mount("tmpfs", cgroupRoot, "mode=755"); err != nil {
			return err
		}
	}
	for _, h := range sandbox.Cgroups {
		if err := mount(h.Type, h.Mount, h.Options); err != nil {
			return err
		}
	}
	for path, target := range links {
		if err := os.Symlink(target, path); err != nil {
			return err
		}
	}
	return nil
}

// removeCgroups retries, because a cgroup stays busy for a moment after its last process.
func removeCgroups(hierarchies []hierarchy, name string) error {
	return Within(10*time.Second, func() error {
		var errs []error
		for _, h := range hierarchies {
			errs = append(errs, removeCgroup(filepath.Join(h.Dir, name)))
		}
		return errors.Join(errs...)
	})
}

func removeCgroup(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if entry.IsDir() {
			err = errors.Join(err, removeCgroup(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(err, os.Remove(dir))
}
