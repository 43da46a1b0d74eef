package sidecar

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Sidecar names a started Envoy. It holds no resource, and its JSON is all
// that another process needs to take over.
type Sidecar struct {
	Boot   string  `json:"boot"`
	Envoy  process `json:"envoy"`
	Holder process `json:"holder"`
	Cgroup cgroup  `json:"cgroup,omitempty"`
}

// Exit is how Envoy ended.
type Exit struct {
	// Code is 128 plus Signal, if a signal ended it.
	Code      int
	Signal    syscall.Signal
	OOMKilled bool
	// Lost means that the holder was gone, and the status with it.
	Lost bool
}

// Check returns an error for a Sidecar that no method may be called on.
func (s Sidecar) Check() error {
	switch {
	case s.Envoy.PID <= 1 || s.Holder.PID <= 1:
		return errors.New("it names no process")
	case s.Boot != bootID():
		return errors.New("the node has rebooted since it started")
	}
	return nil
}

// Wait returns how Envoy ended, at once if it has. Its only error is ctx's.
func (s Sidecar) Wait(ctx context.Context) (Exit, error) {
	status, err := s.Envoy.wait(ctx)
	switch {
	case errors.Is(err, os.ErrProcessDone) && s.Cgroup.oomKilled():
		status = syscall.WaitStatus(unix.SIGKILL)
	case errors.Is(err, os.ErrProcessDone):
		return Exit{Code: -1, Lost: true}, nil
	case err != nil:
		return Exit{}, err
	}
	if signal := status.Signal(); status.Signaled() {
		return Exit{Code: 128 + int(signal), Signal: signal, OOMKilled: signal == unix.SIGKILL && s.Cgroup.oomKilled()}, nil
	}
	return Exit{Code: status.ExitStatus()}, nil
}

// Running reports whether Envoy has yet to exit.
func (s Sidecar) Running() bool {
	stat, err := s.Envoy.stat()
	return !stat.exited && !errors.Is(err, os.ErrProcessDone)
}

// Signal signals Envoy, unless it has exited.
func (s Sidecar) Signal(signal syscall.Signal) error {
	if err := s.Envoy.signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return fmt.Errorf("send %s to Envoy: %w", unix.SignalName(signal), err)
	}
	return nil
}

// Stop signals Envoy, and kills it if it is still there after timeout. If ctx
// ends first it does not: Nomad is stopping, and asks again when it is back.
func (s Sidecar) Stop(ctx context.Context, signal syscall.Signal, timeout time.Duration) error {
	if err := s.Signal(signal); err != nil {
		return err
	}
	grace, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if _, err := s.Wait(grace); err == nil || ctx.Err() != nil {
		return err
	}
	return s.Envoy.end(unix.SIGKILL)
}

// Destroy kills Envoy if it runs, and removes all trace of it, the exit status included.
func (s Sidecar) Destroy() error {
	return errors.Join(s.Envoy.end(unix.SIGKILL), s.Holder.end(unix.SIGTERM), s.Cgroup.remove())
}

// Usage returns what Envoy has used so far.
func (s Sidecar) Usage() (Usage, error) {
	if len(s.Cgroup) > 0 {
		return s.Cgroup.usage()
	}
	stat, err := s.Envoy.stat()
	return stat.usage, err
}
