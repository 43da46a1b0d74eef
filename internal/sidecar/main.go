package sidecar

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Command is the first argument of the copies of this binary that Start runs.
const Command = "sidecar"

const (
	holdRole    = "hold"
	confineRole = "confine"
	// abandonedCheck is how often a holder whose Envoy has exited looks whether
	// anyone can still ask for the status.
	abandonedCheck = 10 * time.Second
)

// Main plays the role that the arguments after Command name, and returns the exit status.
func Main(args []string) int {
	reports := os.NewFile(reportFD, "reports")
	var err error
	switch {
	case len(args) == 2 && args[0] == holdRole:
		err = hold(args[1], reports)
	case len(args) == 1 && args[0] == confineRole && os.Getpid() == 1: // as in no namespaces but new ones
		err = confine()
	default:
		fmt.Fprintf(os.Stderr, "connectguard: only the plugin runs %q\n", Command)
		return 2
	}
	if err != nil {
		tell(reports, report{Error: err.Error()})
		return 1
	}
	return 0
}

func tell(reports *os.File, r report) {
	_ = json.NewEncoder(reports).Encode(r) // the plugin may have died, which must not stop Envoy
}

// again prepares this binary, even if an upgrade has replaced its file.
func again(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "/proc/self/exe")
	cmd.Args = append([]string{"connectguard", Command}, args...)
	cmd.Dir = "/"
	cmd.Env = []string{"GOMAXPROCS=1"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd
}

// confiner prepares the copy that becomes Envoy. As the first process of a PID
// namespace it sees no other task's processes, and takes its own children with it.
func confiner(ctx context.Context) *exec.Cmd {
	cmd := again(ctx, confineRole)
	cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWIPC
	return cmd
}

// hold starts Envoy, and keeps it unreaped until SIGTERM or until Nomad has
// removed the task's directory.
func hold(taskDir string, reports *os.File) error {
	envoy := confiner(context.Background())
	envoy.Stdin, envoy.Stdout, envoy.Stderr, envoy.ExtraFiles = os.Stdin, os.Stdout, os.Stderr, []*os.File{reports}
	if err := envoy.Start(); err != nil {
		return fmt.Errorf("make its namespaces: %w", err)
	}
	tell(reports, report{PID: envoy.Process.Pid})
	_ = reports.Close()
	_ = pointAtNull(0, 1, 2) // Nomad reads a log until its last writer has closed it
	_ = os.WriteFile("/proc/self/comm", []byte("connectguard"), 0)

	resume := shrink()
	for unix.Waitid(unix.P_PID, envoy.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil) == unix.EINTR { //nolint:revive // the call is the work
	}
	resume()

	released := make(chan os.Signal, 1)
	signal.Notify(released, unix.SIGTERM)
	for wanted := true; wanted; {
		select {
		case <-released:
			wanted = false
		case <-time.After(abandonedCheck):
			_, err := os.Stat(taskDir)
			wanted = !os.IsNotExist(err)
		}
	}
	_ = envoy.Wait()
	return nil
}

func pointAtNull(fds ...int) error {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	for _, fd := range fds {
		if err := unix.Dup3(int(null.Fd()), fd, 0); err != nil {
			return err
		}
	}
	return nil
}
