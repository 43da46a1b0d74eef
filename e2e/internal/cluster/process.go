package cluster

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// A Command is a program to run on a host.
type Command struct {
	Args   []string
	Env    []string // added to PATH (with nomad and consul), HOME and TMPDIR
	Dir    string   // default: the host's Dir
	Stdin  io.Reader
	Stdout io.Writer // for Start; Run captures both
	Stderr io.Writer
}

// A Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	ExitCode       int // 128 plus the signal, if one ended it
}

// A Process is a command that was started on a host.
type Process struct {
	PID int // as the test sees it

	cmd      *exec.Cmd
	done     chan struct{}
	exitCode int
}

// Start starts a command, which ends with the host at the latest.
func (h *Host) Start(t T, command Command) *Process {
	t.Helper()
	process, err := h.start(command)
	must(t, err)
	return process
}

// Run runs a command to its end. Any exit code is a result, not a failure.
func (h *Host) Run(t T, command Command) Result {
	t.Helper()
	result, err := h.run(command)
	must(t, err)
	return result
}

// Output runs a command that must succeed, and returns its standard output.
func (h *Host) Output(t T, args ...string) string {
	t.Helper()
	out, err := h.output(args...)
	must(t, err)
	return out
}

func (h *Host) output(args ...string) (string, error) {
	result, err := h.run(Command{Args: args})
	if err == nil && result.ExitCode != 0 {
		err = fmt.Errorf("%q on %s: exit status %d: %s%s", args, h.Name, result.ExitCode, result.Stdout, result.Stderr)
	}
	return result.Stdout, err
}

func (h *Host) run(command Command) (Result, error) {
	var stdout, stderr bytes.Buffer
	command.Stdout, command.Stderr = &stdout, &stderr
	process, err := h.start(command)
	if err != nil {
		return Result{}, err
	}
	if err := process.wait(3 * Patience); err != nil {
		return Result{}, errors.Join(fmt.Errorf("%q on %s: %w", command.Args, h.Name, err), process.stop(syscall.SIGKILL))
	}
	return Result{Stdout: stdout.String(), Stderr: stderr.String(), ExitCode: process.exitCode}, nil
}

// joinAndExec joins the cgroups named before "--", then runs what follows it.
const joinAndExec = `while [ "$1" != -- ]; do echo 0 >"$1" || exit 126; shift; done; shift; exec "$@"`

// start forks straight into the host's PID namespace, and each wrapper execs
// the next, so the child's PID is the program's own.
func (h *Host) start(command Command) (*Process, error) {
	dir := command.Dir
	if dir == "" {
		dir = h.Dir
	}
	cmd := exec.Command("sh", slices.Concat(
		[]string{"-c", joinAndExec, "sh"}, cgroupProcsFiles(filepath.Join(h.id, agentCgroup)),
		[]string{"--", "nsenter", "--target", strconv.Itoa(h.init.Process.Pid), "--mount", "--net", "--uts", "--cgroup"},
		[]string{"env", "-i", "-C", dir, "PATH=" + h.cluster.binDir() + ":" + os.Getenv("PATH")},
		[]string{"HOME=" + filepath.Join(h.Dir, "home"), "TMPDIR=" + hostTempDir, "CHECKPOINT_DISABLE=1"},
		command.Env, command.Args)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = command.Stdin, command.Stdout, command.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.WaitDelay = 2 * time.Second // a detached child may keep the pipes
	if err := h.within(cmd.Start, "pid"); err != nil {
		return nil, fmt.Errorf("starting %q on %s: %w", command.Args, h.Name, err)
	}
	process := &Process{PID: cmd.Process.Pid, cmd: cmd, done: make(chan struct{})}
	go func() {
		process.exitCode, _ = exitStatus(cmd.Wait())
		close(process.done)
	}()
	return process, nil
}

// Signal sends a signal to the process.
func (p *Process) Signal(t T, signal syscall.Signal) {
	t.Helper()
	must(t, p.cmd.Process.Signal(signal))
}

// Stop sends a signal, unless the process has ended, and waits for its end.
func (p *Process) Stop(t T, signal syscall.Signal) {
	t.Helper()
	must(t, p.stop(signal))
}

// Wait waits for the process to end, and returns its exit code.
func (p *Process) Wait(t T) int {
	t.Helper()
	must(t, p.wait(Patience))
	return p.exitCode
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

func (p *Process) stop(signal syscall.Signal) error {
	if err := p.cmd.Process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return p.wait(Patience)
}

func (p *Process) wait(timeout time.Duration) error {
	select {
	case <-p.done:
		return nil
	case <-time.After(timeout):
		return fmt.Errorf("process %d still runs after %s", p.PID, timeout)
	}
}

// ProcessInfo describes a live process of a host.
type ProcessInfo struct {
	PID     int // as the test sees it: for syscall.Kill and /proc/PID
	HostPID int // as the host sees it: for PID files and commands run there
	Parent  int // as the test sees it
	Args    []string
}

// Processes lists the host's live processes, less those inside containers.
func (h *Host) Processes(t T) []ProcessInfo {
	t.Helper()
	namespace, err := os.Readlink(h.proc("ns/pid"))
	must(t, err)
	dirs, err := filepath.Glob("/proc/[0-9]*")
	must(t, err)
	var processes []ProcessInfo
	for _, dir := range dirs { // a read fails if the process has just ended
		if link, _ := os.Readlink(dir + "/ns/pid"); link != namespace {
			continue
		}
		cmdline, _ := os.ReadFile(dir + "/cmdline")
		status, _ := os.ReadFile(dir + "/status")
		if len(cmdline) == 0 || len(status) == 0 {
			continue
		}
		info := ProcessInfo{Args: strings.Split(strings.TrimSuffix(string(cmdline), "\x00"), "\x00")}
		for line := range strings.Lines(string(status)) {
			_, _ = fmt.Sscanf(line, "PPid: %d", &info.Parent)
			_, _ = fmt.Sscanf(line, "NSpid: %d %d", &info.PID, &info.HostPID)
		}
		processes = append(processes, info)
	}
	return processes
}
