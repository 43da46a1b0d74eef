package cluster

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"connectguard/hook"
	"connectguard/internal/daemon"
)

// Daemons lists the host's connectguard daemons, draining ones included.
func (h *Host) Daemons(t T) []ProcessInfo {
	t.Helper()
	return h.productProcesses(t, func(args []string) bool { return len(args) > 0 && args[0] == daemon.Command })
}

// Daemon waits until the host has exactly one daemon, and returns it.
func (h *Host) Daemon(t T) ProcessInfo {
	t.Helper()
	return only(t, "daemon", func() []ProcessInfo { return h.Daemons(t) })
}

// Plugin waits until the host has exactly one plugin process, and returns it.
func (h *Host) Plugin(t T) ProcessInfo {
	t.Helper()
	return only(t, "plugin", func() []ProcessInfo {
		return h.productProcesses(t, func(args []string) bool { return len(args) == 0 })
	})
}

func (h *Host) productProcesses(t T, wanted func(args []string) bool) []ProcessInfo {
	t.Helper()
	var found []ProcessInfo
	for _, process := range h.Processes(t) {
		if len(process.Args) > 0 && filepath.Base(process.Args[0]) == "connectguard" && wanted(process.Args[1:]) {
			found = append(found, process)
		}
	}
	return found
}

func only(t T, what string, list func() []ProcessInfo) (process ProcessInfo) {
	t.Helper()
	Eventually(t, Patience, "one "+what, func() error {
		found := list()
		if len(found) != 1 {
			return fmt.Errorf("there are %d: %v", len(found), found)
		}
		process = found[0]
		return nil
	})
	return process
}

// Status is the output of `connectguard status -format json`.
type Status struct {
	daemon.Status
	Rewrites []hook.Rewrite
}

// Status runs `connectguard status` on the host.
func (h *Host) Status(t T, args ...string) (Status, error) {
	t.Helper()
	var status Status
	result := h.Run(t, Command{Args: append([]string{Binary(t), "status", "-format", "json"}, args...)})
	if result.ExitCode != 0 {
		return status, fmt.Errorf("status exits with %d: %s", result.ExitCode, result.Stderr)
	}
	return status, json.Unmarshal([]byte(result.Stdout), &status)
}

// WaitKept waits until a plugin holds copies of the daemon's streams.
func (h *Host) WaitKept(t T, args ...string) (status Status) {
	t.Helper()
	Eventually(t, Patience, "the plugin to hold the daemon", func() (err error) {
		if status, err = h.Status(t, args...); err == nil && (!status.Kept || status.Draining) {
			return fmt.Errorf("the status is %+v", status)
		}
		return err
	})
	return status
}

// WaitAttribute waits until one of connectguard's node attributes has a value.
func (n *Nomad) WaitAttribute(t T, name, want string) {
	t.Helper()
	Eventually(t, Patience, "the attribute "+name, func() error {
		node := n.Node(t)
		if got := node.Attributes["driver.connectguard."+name]; got != want {
			return fmt.Errorf("it is %q, want %q; the driver is %+v", got, want, node.Drivers["connectguard"])
		}
		return nil
	})
}

// WaitLog waits until the agent has logged a line with all the parts, and returns it.
func (n *Nomad) WaitLog(t T, parts ...string) (found string) {
	t.Helper()
	Eventually(t, Patience, fmt.Sprintf("a log line with %q", parts), func() error {
	lines:
		for found = range strings.Lines(n.Log()) {
			for _, part := range parts {
				if !strings.Contains(found, part) {
					continue lines
				}
			}
			return nil
		}
		return fmt.Errorf("none in %s", n.LogFile())
	})
	return found
}

// EnvoyVersions returns the list that the agent reports now, newest first.
func (c *Consul) EnvoyVersions(t T) []string {
	t.Helper()
	var self struct {
		XDS struct{ SupportedProxies struct{ Envoy []string } }
	}
	_, err := c.Client(t, ConsulAddress).Raw().Query("/v1/agent/self", &self, nil)
	must(t, err)
	return self.XDS.SupportedProxies.Envoy
}

// MetricsAddress is the value for metrics_listen at which Metrics looks.
const MetricsAddress = "127.0.0.1:9464"

// Metrics returns the host's samples, by their name and labels as they are written.
func (h *Host) Metrics() (map[string]float64, error) {
	transport := h.Transport()
	defer transport.CloseIdleConnections()
	status, page, err := Send(&http.Client{Transport: transport}, http.MethodGet, "http://"+MetricsAddress+"/metrics", nil)
	if err != nil || status != http.StatusOK {
		return nil, fmt.Errorf("the metrics give %d: %w", status, err)
	}
	samples := map[string]float64{}
	for line := range strings.Lines(page) {
		if name, value, _ := strings.Cut(strings.TrimSpace(line), " "); name != "#" {
			if samples[name], err = strconv.ParseFloat(value, 64); err != nil {
				return nil, err
			}
		}
	}
	return samples, nil
}

// WaitMetrics waits until the samples have these values.
func (h *Host) WaitMetrics(t T, want map[string]float64) {
	t.Helper()
	Eventually(t, Patience, "the metrics", func() error {
		samples, err := h.Metrics()
		for name, value := range want {
			if got, found := samples[name]; err == nil && (!found || got != value) {
				return fmt.Errorf("%s is %v (present: %t), want %v", name, got, found, value)
			}
		}
		return err
	})
}

// OtherRelease returns a copy of Binary with other bytes, to upgrade to.
func (h *Host) OtherRelease(t T) string {
	t.Helper()
	program, err := os.ReadFile(Binary(t))
	must(t, err)
	path := filepath.Join(h.Dir, "other-release")
	must(t, writeFile(path, string(program)+"another release", 0o755))
	return path
}
