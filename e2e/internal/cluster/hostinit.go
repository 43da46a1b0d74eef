package cluster

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

const hostReady = "ready"

// initHost is PID 1 of a host. It returns only on failure.
func initHost(id, name string) error {
	runtime.LockOSThread() // the cgroup namespace is this thread's until exec
	if err := joinCgroups(id); err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("making a cgroup namespace: %w", err)
	}
	if err := joinCgroups(filepath.Join(id, agentCgroup)); err != nil {
		return err
	}
	if err := privateMounts(); err != nil {
		return err
	}
	if err := mountCgroups(); err != nil {
		return err
	}
	if err := mountHostDirs(filepath.Join(memoryDir(), id)); err != nil {
		return err
	}
	if err := nameHost(name); err != nil {
		return err
	}
	sleep, err := exec.LookPath("sleep")
	if err != nil {
		return err
	}
	fmt.Println(hostReady)
	signal.Ignore(syscall.SIGCHLD) // survives exec, and makes the kernel reap orphans
	return syscall.Exec(sleep, []string{"sleep", "infinity"}, nil)
}

// mountHostDirs gives the host its own copy of each directory that agents write to.
func mountHostDirs(store string) error {
	for _, dir := range []string{"/etc", "/opt"} {
		upper, work := filepath.Join(store, dir, "upper"), filepath.Join(store, dir, "work")
		for _, path := range []string{upper, work} {
			if err := os.MkdirAll(path, 0o755); err != nil {
				return err
			}
		}
		if err := mount("overlay", dir, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", dir, upper, work)); err != nil {
			return err
		}
	}
	for _, dir := range []string{"/run", "/var/lib"} {
		if err := mount("tmpfs", dir, "mode=755"); err != nil {
			return err
		}
	}
	return mount("tmpfs", hostTempDir, "mode=1777")
}

func nameHost(name string) error {
	files := map[string]string{
		"/etc/hosts":       fmt.Sprintf("127.0.0.1 localhost %s %s\n", name, registryHost),
		"/etc/resolv.conf": "nameserver 127.0.0.1\n", // nothing listens, so look-ups fail at once
	}
	for path, content := range files {
		if err := os.RemoveAll(path); err != nil { // it may be a link out of /etc
			return err
		}
		if err := writeFile(path, content, 0o644); err != nil {
			return err
		}
	}
	return unix.Sethostname([]byte(name))
}

func privateMounts() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("making mounts private: %w", err)
	}
	return mount("proc", "/proc", "")
}

func mount(fsType, dir, options string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(fsType, dir, fsType, 0, options); err != nil {
		return fmt.Errorf("mounting %s on %s: %w", fsType, dir, err)
	}
	return nil
}
