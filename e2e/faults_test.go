//go:build e2e

package e2e

import (
	"os"
	"syscall"
	"testing"
	"time"

	docker "github.com/moby/moby/client"

	"connectguard/e2e/internal/cluster"
)

// A fault is done to the host of a chaos run, and mended again.
type fault struct {
	name   string
	inject func(*testing.T, *chaos)
	// mayLose is the most that the fault may cost; docs/operations.md has the table.
	mayLose loss
	// ours marks a fault of connectguard's own, which stock Nomad cannot have.
	ours bool
	// quick faults run in `make test` too.
	quick bool
}

// outage is how long a peer stays away.
const outage = 8 * time.Second

var faults = []fault{
	{name: "plugin killed", ours: true, quick: true, inject: func(t *testing.T, c *chaos) {
		for range 3 {
			c.replace(t, c.host.Plugin, syscall.SIGKILL)
		}
	}},
	{name: "plugin hung", ours: true, inject: func(t *testing.T, c *chaos) {
		plugin := c.host.Plugin(t)
		kill(t, plugin, syscall.SIGSTOP)
		defer kill(t, plugin, syscall.SIGCONT)
		c.startsAJob(t)
		c.endure(outage)
	}},
	{name: "daemon killed", ours: true, quick: true, inject: func(t *testing.T, c *chaos) {
		for range 8 {
			c.replace(t, c.host.Daemon, syscall.SIGKILL)
		}
	}},
	{name: "plugin and daemon killed in turn", ours: true, quick: true, inject: func(t *testing.T, c *chaos) {
		for range 2 {
			c.replace(t, c.host.Plugin, syscall.SIGKILL)
			c.replace(t, c.host.Daemon, syscall.SIGKILL)
		}
	}},
	{name: "daemon killed while jobs start", ours: true, inject: func(t *testing.T, c *chaos) {
		for range 3 {
			job := c.submit(t)
			for range 5 {
				c.replace(t, c.host.Daemon, syscall.SIGKILL)
			}
			job.WaitRunning(t)
			wantUndisturbed(t, job)
		}
	}},
	{name: "daemon hung", ours: true, quick: true, inject: func(t *testing.T, c *chaos) { c.replace(t, c.host.Daemon, syscall.SIGSTOP) }},
	{name: "daemon terminated", ours: true, inject: func(t *testing.T, c *chaos) { c.replace(t, c.host.Daemon, syscall.SIGTERM) }},
	{name: "state_dir wiped", ours: true, quick: true, inject: func(t *testing.T, c *chaos) {
		c.host.Run(t, cluster.Command{Args: []string{"rm", "-rf", "/run/connectguard"}}) // the repair may outrun it
		c.host.WaitKept(t)
		c.replace(t, c.host.Daemon, syscall.SIGKILL)
	}},
	{name: "state_dir full", ours: true, inject: func(t *testing.T, c *chaos) {
		c.host.Output(t, "mount", "-t", "tmpfs", "-o", "size=4k,mode=0700", "tmpfs", "/run/connectguard")
		c.host.Run(t, cluster.Command{Args: []string{"dd", "if=/dev/zero", "of=/run/connectguard/filler"}})
		c.host.WaitKept(t)
		c.startsAJob(t)
		c.host.Nomad.WaitLog(t, "cannot write to state_dir")
		c.replace(t, c.host.Daemon, syscall.SIGKILL)
		c.startsAJob(t)
		c.host.Output(t, "mount", "-o", "remount,size=16m", "/run/connectguard")
	}},
	{name: "upgrade and downgrade", ours: true, inject: func(t *testing.T, c *chaos) {
		for _, release := range []string{c.host.OtherRelease(t), ""} {
			c.host.Nomad.Config.Plugin = release
			c.host.Nomad.Restart(t)
			c.replace(t, c.host.Daemon, syscall.SIGKILL)
		}
	}},
	{name: "Nomad stopped", inject: func(t *testing.T, c *chaos) {
		c.host.Nomad.Stop(t)
		c.endure(outage)
		c.host.Nomad.Start(t)
	}},
	{name: "Nomad crashed", quick: true, inject: func(t *testing.T, c *chaos) {
		// Nomad saves an allocation's network once a minute and when it stops. With or
		// without connectguard, a crash before that fails the allocation.
		c.host.Nomad.Restart(t)
		wantUndisturbed(t, c.api)
		c.host.Nomad.Kill(t)
		if c.guarded { // the orphaned plugin still keeps the daemon
			c.replace(t, c.host.Daemon, syscall.SIGKILL)
		}
		c.host.Nomad.Start(t)
	}},
	{name: "Consul slow", mayLose: lostCalls, inject: func(t *testing.T, c *chaos) {
		c.host.Consul.Pause(t)
		c.endure(outage)
		c.host.Consul.Resume(t)
	}},
	{name: "Consul down and restarted", mayLose: lostCalls, inject: func(t *testing.T, c *chaos) {
		c.host.Consul.Kill(t)
		c.endure(outage)
		c.host.Consul.Start(t)
	}},
	{name: "dockerd restarted", mayLose: lostCalls | lostTasks | lostLogs, inject: func(t *testing.T, c *chaos) {
		c.host.Docker.Stop(t)
		c.host.Docker.Start(t)
	}},
	{name: "reboot", mayLose: lostCalls | lostTasks | lostLogs, inject: reboot},

	{name: "two faults: daemon killed while Nomad is stopped", ours: true, mayLose: lostLogs, inject: func(t *testing.T, c *chaos) {
		c.host.Nomad.Stop(t)
		kill(t, c.host.Daemon(t), syscall.SIGKILL)
		c.host.Nomad.Start(t)
	}},
	{name: "two faults: plugin and daemon killed at once", ours: true, mayLose: lostCalls | lostTasks | lostLogs, inject: func(t *testing.T, c *chaos) {
		plugin, daemon := c.host.Plugin(t), c.host.Daemon(t)
		kill(t, plugin, syscall.SIGKILL)
		kill(t, daemon, syscall.SIGKILL)
		c.host.WaitKept(t) // until then the gates refuse connections, and a start would fail
	}},
}

// reboot ends every process of the host without warning, and clears /run.
func reboot(t *testing.T, c *chaos) {
	containers, err := c.host.Docker.API.ContainerList(t.Context(), docker.ContainerListOptions{})
	if err != nil {
		t.Fatal(err)
	}
	c.host.Nomad.Kill(t)
	c.host.Consul.Kill(t)
	for _, container := range containers.Items {
		_, _ = c.host.Docker.API.ContainerKill(t.Context(), container.ID, docker.ContainerKillOptions{})
	}
	c.host.Docker.Kill(t)
	// Frozen first, so that the plugin cannot start a daemon meanwhile.
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		for _, process := range c.host.Processes(t) {
			if process.HostPID != 1 {
				_ = syscall.Kill(process.PID, signal)
			}
		}
	}
	for _, path := range []string{"/run/connectguard", "/run/docker", "/run/containerd", "/run/docker.pid", "/run/docker.sock"} {
		_ = os.RemoveAll(c.host.Path(path)) // a mount point stays, empty
	}
	c.host.Docker.Start(t)
	c.host.Consul.Start(t)
	c.host.Nomad.Start(t)
}
