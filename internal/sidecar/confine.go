package sidecar

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"syscall"

	"github.com/landlock-lsm/go-landlock/landlock"
	llsyscall "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

// environment has nothing of the job's: LD_PRELOAD alone would let it choose the program.
var environment = []string{"PATH=/usr/local/bin:/usr/bin:/bin"}

// LandlockABI returns the version of the kernel's Landlock, or 0 if it has none.
func LandlockABI() int {
	if version, err := llsyscall.LandlockGetABIVersion(); err == nil {
		return version
	}
	return 0
}

// confine becomes the program of the launch on standard input. It returns only on failure.
func confine() error {
	runtime.LockOSThread() // the network and the capabilities are this thread's until exec
	unix.Umask(0o022)
	var l launch
	var view view
	steps := []struct {
		name string
		take func() error
	}{
		{"read the task", func() error { return errors.Join(json.NewDecoder(os.Stdin).Decode(&l), pointAtNull(0)) }},
		{"close its descriptors", closeOnExec},
		{"set its limits", resetLimits},
		{"join its network", func() error { return joinNetwork(l.Network) }},
		{"join its cgroups", func() error { return joinCgroups(l.Cgroups) }},
		{"mount its files", func() error { view = viewOf(l.Spec); return view.enter() }},
		{"apply Landlock", func() error { return restrict(view, l.Task != "") }},
		{"drop root", func() error { return become(l.User, l.LowPorts) }},
	}
	for _, step := range steps {
		if err := step.take(); err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
	}
	if l.Task == "" { // nobody would end a question that hangs; a change of user clears this
		_ = unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0)
	}
	err := syscall.Exec(l.Program, append([]string{l.Program}, l.Args...), environment)
	return fmt.Errorf("run it as uid %d: %w", l.User.UID, err)
}

// closeOnExec covers reportFD, and whatever Nomad itself was started with.
func closeOnExec() error {
	open, err := os.ReadDir("/proc/self/fd")
	for _, entry := range open {
		if fd, _ := strconv.Atoi(entry.Name()); fd > unix.Stderr {
			unix.CloseOnExec(fd)
		}
	}
	return err
}

// resetLimits undoes what suits Nomad but not a proxy.
func resetLimits() error {
	// Nomad's systemd unit exempts it from the OOM killer, and a cgroup whose
	// only process is exempt hangs at its limit.
	if score, err := os.ReadFile("/proc/self/oom_score_adj"); err == nil && score[0] == '-' {
		if err := os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0); err != nil {
			return err
		}
	}
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil {
		return err
	}
	files.Cur = files.Max
	_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files) // fails if fs.nr_open has been lowered since
	return nil
}

func joinNetwork(path string) error {
	switch path {
	case HostNetwork:
		return nil
	case NoNetwork:
		return unix.Unshare(unix.CLONE_NEWNET)
	}
	namespace, err := os.Open(path)
	if err != nil {
		return err
	}
	defer namespace.Close()
	return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
}

func joinCgroups(dirs []string) error {
	for _, dir := range dirs {
		if err := cgroups.WriteCgroupProc(dir, os.Getpid()); err != nil {
			return err
		}
	}
	return nil
}

// restrict repeats the view in Landlock's terms, which also keep the program
// from running what a job wrote. It does nothing where the kernel has no Landlock.
func restrict(v view, hasLogs bool) error {
	rules := []landlock.Rule{landlock.PathAccess(readAccess, "/proc", "/etc")}
	for _, b := range v.binds {
		info, err := os.Stat(b.target)
		if err != nil { // a system path that this host does not have
			continue
		}
		access := b.access
		if !info.IsDir() {
			access &= fileAccess
		}
		rules = append(rules, landlock.PathAccess(access, b.target))
	}
	if hasLogs { // an access log opens /dev/stdout anew
		rules = append(rules, landlock.PathAccess(writeAccess&fileAccess, "/dev/stdout", "/dev/stderr"))
	}
	return landlock.V3.BestEffort().RestrictPaths(rules...)
}

const (
	readAccess  landlock.AccessFSSet = llsyscall.AccessFSReadFile | llsyscall.AccessFSReadDir
	runAccess                        = readAccess | llsyscall.AccessFSExecute
	writeAccess                      = readAccess | llsyscall.AccessFSWriteFile | llsyscall.AccessFSTruncate |
		llsyscall.AccessFSMakeReg | llsyscall.AccessFSMakeDir | llsyscall.AccessFSMakeSock |
		llsyscall.AccessFSRemoveFile | llsyscall.AccessFSRemoveDir
	// fileAccess is the rights that a rule can give to what is not a directory.
	fileAccess landlock.AccessFSSet = llsyscall.AccessFSReadFile | llsyscall.AccessFSWriteFile | llsyscall.AccessFSTruncate | llsyscall.AccessFSExecute
)

func become(user User, lowPorts bool) error {
	if user.UID <= 0 || user.GID <= 0 {
		return errors.New("the task's user is root")
	}
	err := errors.Join(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0),
		syscall.Setgroups(nil), syscall.Setgid(user.GID), syscall.Setuid(user.UID))
	if err != nil {
		return err
	}
	var kept [2]unix.CapUserData
	if lowPorts {
		const bind = 1 << unix.CAP_NET_BIND_SERVICE
		kept[0] = unix.CapUserData{Effective: bind, Permitted: bind, Inheritable: bind}
	}
	if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &kept[0]); err != nil || !lowPorts {
		return err
	}
	return unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, unix.CAP_NET_BIND_SERVICE, 0, 0)
}
