package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"connectguard/hook"
	"connectguard/internal/sidecar"
	"connectguard/internal/text"
)

// tasks is the tasks with driver = "connectguard". It keeps none on disk: Nomad
// gives each one's Handle to the next plugin process.
type tasks struct {
	node   *node
	envoys *envoys

	mu   sync.Mutex
	byID map[string]*started
}

// started is a task from StartTask or RecoverTask until DestroyTask.
type started struct {
	sidecar.Sidecar
	ref hook.TaskRef
	// watched is nil if the task is no longer recognized.
	watched *hook.Running
}

func newTasks(n *node) *tasks {
	return &tasks{node: n, envoys: newEnvoys(n.config, n.log), byID: map[string]*started{}}
}

// track replaces an earlier run of the task, whose cgroup is now this one's.
func (t *tasks) track(task Task, state handleState) {
	s := &started{Sidecar: state.Sidecar, ref: task.Ref}
	if proxy, found := task.proxy(); found {
		s.watched = hook.RunningBinary(proxy, state.Path, state.envoyVersion())
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byID[task.ID] != nil && t.byID[task.ID].Envoy == s.Envoy {
		return
	}
	maps.DeleteFunc(t.byID, func(_ string, earlier *started) bool { return earlier.ref == task.Ref })
	t.byID[task.ID] = s
}

// running returns the tasks for the watch to review.
func (t *tasks) running() []*hook.Running {
	t.mu.Lock()
	defer t.mu.Unlock()
	var running []*hook.Running
	for _, s := range t.byID {
		if s.watched != nil && s.Running() {
			running = append(running, s.watched)
		}
	}
	return running
}

var errNoTask = errors.New("the driver has no such task")

func (d *Driver) task(id string) (*tasks, *started, error) {
	n, err := d.running()
	if err != nil {
		return nil, nil, err
	}
	n.tasks.mu.Lock()
	defer n.tasks.mu.Unlock()
	if s := n.tasks.byID[id]; s != nil {
		return n.tasks, s, nil
	}
	return n.tasks, nil, errNoTask
}

// RecoverTask takes over a task that an earlier plugin process started, running
// or not. After an error Nomad starts the task anew.
func (d *Driver) RecoverTask(task Task, handle Handle) error {
	n, err := d.running()
	if err != nil {
		return err
	}
	state, err := handle.open()
	if err == nil {
		err = state.Sidecar.Check()
	}
	if err != nil {
		return fmt.Errorf("cannot take over the task: %w", err)
	}
	n.tasks.track(task, state)
	return nil
}

// WaitTask returns how the task ended, at once if it has.
func (d *Driver) WaitTask(ctx context.Context, id string) (sidecar.Exit, error) {
	_, s, err := d.task(id)
	if err != nil {
		return sidecar.Exit{}, err
	}
	return s.Wait(ctx)
}

// SignalTask sends a signal such as "SIGUSR1".
func (d *Driver) SignalTask(id, name string) error {
	_, s, err := d.task(id)
	if err != nil {
		return err
	}
	signal, known := parseSignal(name)
	if !known {
		return fmt.Errorf("there is no signal %q", text.Clip(name, 40))
	}
	return s.Signal(signal)
}

// StopTask signals the task, by default with SIGTERM, and kills it after timeout.
func (d *Driver) StopTask(ctx context.Context, id, name string, timeout time.Duration) error {
	t, s, err := d.task(id)
	if errors.Is(err, errNoTask) { // DestroyTask follows
		return nil
	} else if err != nil {
		return err
	}
	signal, known := parseSignal(cmp.Or(name, "SIGTERM"))
	if !known { // an error would leave the task running
		t.node.log.Warn("stopping a task with SIGTERM, as its kill_signal is unknown", "task_id", id, "signal", text.Clip(name, 40))
		signal = unix.SIGTERM
	}
	return s.Stop(ctx, signal, timeout)
}

// DestroyTask removes all trace of a task. It ends a running one only with force.
func (d *Driver) DestroyTask(id string, force bool) error {
	t, s, err := d.task(id)
	if errors.Is(err, errNoTask) && force {
		return t.destroyUntracked(id)
	} else if err != nil {
		return err
	}
	if !force && s.Running() {
		return errors.New("the task is still running")
	}
	if err := s.Destroy(); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byID, id)
	return nil
}

// destroyUntracked ends an Envoy that Nomad gave up before this process could
// take it over. An id is <allocation>/<task>/<start>.
func (t *tasks) destroyUntracked(id string) error {
	parts := strings.Split(id, "/")
	if len(parts) != 3 {
		return nil
	}
	t.mu.Lock()
	restarted := slices.ContainsFunc(slices.Collect(maps.Values(t.byID)), func(s *started) bool { return s.ref.AllocID == parts[0] && s.ref.Name == parts[1] })
	t.mu.Unlock()
	if restarted {
		return nil
	}
	return sidecar.Sweep(parts[0], parts[1])
}

func parseSignal(name string) (syscall.Signal, bool) {
	signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG"))
	return signal, signal != 0
}
