// Package driver is what Nomad sees of connectguard: node attributes and health,
// task events, and the tasks that it runs itself. It keeps the daemon running
// and watches the node, which the daemon does not, so that it can stay small.
package driver

import (
	"context"
	"errors"
	"os"
	"sync"

	"github.com/hashicorp/go-hclog"

	"connectguard/hook"
	"connectguard/internal/config"
	"connectguard/internal/daemon"
	"connectguard/internal/metrics"
)

// Name is the plugin's and the driver's name.
const Name = "connectguard"

// Driver is the plugin's state. Nomad configures it first.
type Driver struct {
	log hclog.Logger

	mu     sync.Mutex
	config *config.Config
	node   *node
}

// node is what runs in the process that Nomad keeps.
type node struct {
	log    hclog.Logger
	config config.Config
	guard  *hook.Guard
	// keeper is nil on a node without gates.
	keeper  *daemon.Keeper
	events  *events
	health  *health
	metrics *metrics.Metrics
	tasks   *tasks
}

// New returns a Driver that has yet to be configured.
func New(log hclog.Logger) *Driver { return &Driver{log: log} }

// Configure checks the config, and returns once the gates listen. Nomad first
// calls it in a process that it then kills, before any other driver starts; so
// it starts the daemon and nothing of its own. An error stops the agent.
func (d *Driver) Configure(ctx context.Context, written config.Config) error {
	resolved, err := config.Resolve(written, os.Getenv)
	if err != nil {
		return err
	}
	if err := resolved.CheckFiles(); err != nil {
		return err
	}
	if err := daemon.Ensure(ctx, resolved); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.config = &resolved
	return nil
}

// running starts the node's loops at the first call that shows that this is the
// process that stays. They end with it.
func (d *Driver) running() (*node, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.node != nil {
		return d.node, nil
	}
	if d.config == nil {
		return nil, errors.New("connectguard has not been configured")
	}
	var err error
	d.node, err = startNode(context.Background(), *d.config, d.log)
	return d.node, err
}

func startNode(ctx context.Context, c config.Config, log hclog.Logger) (*node, error) {
	if err := daemon.PrepareStateDir(c.StateDir); err != nil { // with gates, Configure has insisted on it
		log.Warn("task events may repeat after a restart", "error", err)
	}
	n := &node{log: log, config: c, events: newEvents(c.StateDir, log), health: newHealth(c.StateDir, log), metrics: metrics.New()}
	var err error
	if n.guard, err = hook.New(c, log, n.admitted); err != nil {
		return nil, err
	}
	if len(c.Gates()) > 0 {
		n.keeper = daemon.NewKeeper(c, log.Named("daemon"), n.admitted)
	}
	n.tasks = newTasks(n)
	watch, err := newWatch(n)
	if err != nil {
		return nil, err
	}

	if n.keeper != nil {
		go n.keeper.Run(ctx)
	}
	if c.MetricsListen != "" {
		go n.metrics.Serve(ctx, c.MetricsListen, n.gauges, log)
	}
	go watch.run(ctx)
	return n, nil
}

// admitted takes the result of every door. It must not block: the daemon's
// streams reach the keeper by the same connection.
func (n *node) admitted(a hook.Admission) {
	n.metrics.Observe(a)
	for _, d := range a.Decisions {
		n.health.noteDecision(d)
		// Nomad puts a refusal in an event of its own.
		if a.Task.Name != "" && d.Action != hook.Refused {
			n.events.tell(a.Task, d)
		}
	}
	if a.Task.Name != "" && a.Took > 0 {
		n.tellNodeFindings(a.Task)
	}
}

// tellNodeFindings warns a task that starts while the node has a fault.
func (n *node) tellNodeFindings(task hook.TaskRef) {
	for _, finding := range n.health.faults() {
		if !n.config.Exempt.Covers(task.Namespace, task.JobID, finding.Rule) {
			n.events.tell(task, hook.Decision{Finding: finding, Action: hook.Warned, Outcome: "Left as it is"})
		}
	}
}
