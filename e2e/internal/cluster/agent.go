package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// An agent is a long-running program of a host, with a log that spans its restarts.
type agent struct {
	host     *Host
	name     string
	process  *Process
	logStart int // where the latest run's output begins
}

// LogFile returns the path of the log.
func (a *agent) LogFile() string { return filepath.Join(a.host.Dir, a.name+".log") }

// Log returns all that the agent has written, over all its runs.
func (a *agent) Log() string {
	log, _ := os.ReadFile(a.LogFile()) // absent before the first start
	return string(log)
}

// Process returns the agent's latest process, or nil if it was never started.
func (a *agent) Process() *Process { return a.process }

// Pause freezes the agent, so that it accepts connections and never answers.
func (a *agent) Pause(t T) {
	t.Helper()
	a.process.Signal(t, syscall.SIGSTOP)
}

// Resume undoes Pause.
func (a *agent) Resume(t T) {
	t.Helper()
	a.process.Signal(t, syscall.SIGCONT)
}

// Stop ends the agent cleanly.
func (a *agent) Stop(t T) {
	t.Helper()
	must(t, a.stop(syscall.SIGTERM))
}

// Kill ends the agent with SIGKILL.
func (a *agent) Kill(t T) {
	t.Helper()
	must(t, a.stop(syscall.SIGKILL))
}

func (a *agent) running() bool { return a.process != nil && !a.process.Exited() }

func (a *agent) stop(signal syscall.Signal) error {
	if !a.running() {
		return nil
	}
	return a.process.stop(signal)
}

var errExited = errors.New("exited")

// launch starts the agent and waits until ready returns nil.
func (a *agent) launch(command Command, ready func() error) error {
	if a.running() {
		return fmt.Errorf("%s on %s already runs", a.name, a.host.Name)
	}
	log, err := os.OpenFile(a.LogFile(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	a.logStart = len(a.Log())
	command.Stdout, command.Stderr = log, log
	if a.process, err = a.host.start(command); err != nil {
		return err
	}
	return a.await(ready)
}

func (a *agent) await(ready func() error) error {
	err := Within(Patience, func() error {
		if a.process.Exited() {
			return GiveUp(fmt.Errorf("%w with status %d", errExited, a.process.exitCode))
		}
		return ready()
	})
	if err != nil {
		return fmt.Errorf("starting %s on %s: %w\n%s", a.name, a.host.Name, err, tail(a.Log()[a.logStart:]))
	}
	return nil
}

func tail(log string) string {
	lines := strings.Split(strings.TrimSpace(log), "\n")
	return strings.Join(lines[max(0, len(lines)-30):], "\n")
}
