package driver

import (
	"errors"

	"connectguard/hook"
	"connectguard/internal/envoy"
)

// tasks is the tasks with driver = "connectguard".
type tasks struct{}

func newTasks(*node) *tasks { return &tasks{} }

// fingerprint is this part's share of the node's: attribute names without their
// prefix, and a description only when something is wrong. It is called every second.
func (*tasks) fingerprint(envoy.List) Fingerprint { return Fingerprint{Healthy: true} }

// running returns the tasks for the watch to review.
func (*tasks) running() []*hook.Running { return nil }

// StartTask refuses every task.
func (*Driver) StartTask() error {
	return errors.New(`connectguard guards the tasks of other drivers and runs none itself. Fix: remove driver = "connectguard" from the task`)
}
