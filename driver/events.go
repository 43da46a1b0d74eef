package driver

import (
	"context"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"connectguard/hook"
	"connectguard/internal/store"
)

const (
	maxQueuedEvents = 4096
	maxTold         = 8192
)

// Event is a message for one task, whatever driver runs it.
type Event struct {
	AllocID, TaskName string
	Time              time.Time
	Message           string
	Details           map[string]string
}

// events says each thing once per task, across restarts of the task and of the
// plugin: a task keeps its last ten events, and a repeat pushes out another.
type events struct {
	told  *store.Store[time.Time]
	queue chan Event

	mu sync.Mutex
	// listeners counts Nomad's open streams, and since is when the last one opened.
	listeners int
	since     time.Time
}

func newEvents(stateDir string, log hclog.Logger) *events {
	return &events{told: store.New[time.Time](filepath.Join(stateDir, "told"), maxTold, log), queue: make(chan Event, maxQueuedEvents)}
}

// tell queues an event, and reports whether it is news to the task.
func (e *events) tell(task hook.TaskRef, d hook.Decision) bool {
	key := strings.Join([]string{task.AllocID, task.Name, string(d.Finding.Rule), d.Finding.Value, string(d.Action), d.Replacement}, "\n")
	e.mu.Lock()
	defer e.mu.Unlock()
	if _, told := e.told.Get(key); told {
		return false
	}
	event := Event{task.AllocID, task.Name, time.Now(), d.Line(), d.Details()}
	select {
	case e.queue <- event:
		e.told.Put(key, event.Time)
		return true
	default:
		return false
	}
}

// heardFor is how long Nomad has been listening; zero while it is not.
func (e *events) heardFor() time.Duration {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.listeners == 0 {
		return 0
	}
	return time.Since(e.since)
}

func (e *events) listen() (stop func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.listeners++
	e.since = time.Now()
	return func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.listeners--
	}
}

// Events sends task events until ctx ends or send fails.
func (d *Driver) Events(ctx context.Context, send func(Event) error) error {
	n, err := d.running()
	if err != nil {
		return err
	}
	defer n.events.listen()()
	for {
		select {
		case <-ctx.Done():
			return nil
		case event := <-n.events.queue:
			if err := send(event); err != nil {
				return err
			}
		}
	}
}
