//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"connectguard/e2e/internal/cluster"
)

func TestStockHealthyCall(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]cluster.Options{
		"default": {},
		"secure":  {Secure: true},
		"oldest":  {NomadVersion: oldestNomad},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, options)
			api := c.Run(t, cluster.JobSpec{Name: "api", Node: c.Host2.Name})
			web := c.Run(t, cluster.JobSpec{Name: "web", Node: c.Host1.Name, Upstreams: []string{"api"}})
			api.WaitRunning(t)
			web.WaitRunning(t)
			cluster.Eventually(t, cluster.Patience, "the gRPC path", api.XDSConnected)
			web.WaitCall(t, "api")
			if got, want := api.EnvoyVersion(t), cluster.DefaultEnvoyVersions[0]; got != want {
				t.Errorf("the sidecar runs Envoy %s, want %s", got, want)
			}
		})
	}
}

// The control for the guarded tests: everything looks fine, and no call gets through.
func TestStockLoopbackBreaksTheMesh(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{Host2: cluster.HostOptions{Nomad: cluster.NomadConfig{NetworkInterface: "lo"}}})
	api := c.Run(t, cluster.JobSpec{Name: "api", Node: c.Host2.Name, SidecarImage: cluster.OldEnvoyImage})
	web := c.Run(t, cluster.JobSpec{Name: "web", Node: c.Host1.Name, Upstreams: []string{"api"}})
	api.WaitRunning(t)
	web.WaitRunning(t)
	sidecar := c.WaitSidecar(t, "api")
	c.WaitSidecar(t, "web")

	if got := api.EnvoyVersion(t); got != "1.11.2" {
		t.Errorf("the sidecar runs Envoy %s, want the pinned 1.11.2", got)
	}
	if got, err := c.Host1.Consul.Lookup("api.connect.consul"); !slices.Equal(got, []string{"127.0.0.1"}) {
		t.Errorf("api.connect.consul is %v (%v), want 127.0.0.1", got, err)
	}
	cluster.Consistently(t, 2*time.Second, "that calls fail", func() error {
		if answer, err := web.Call("api"); err == nil {
			return fmt.Errorf("the answer is %q", answer)
		}
		return nil
	})
	cause := fmt.Sprintf("dial tcp 127.0.0.1:%d", sidecar.Service.Port)
	cluster.Eventually(t, cluster.Patience, "the caller's sidecar to have dialled itself", func() error {
		if log := web.Logs(t, cluster.SidecarTask("web"), "stderr"); !strings.Contains(log, cause) {
			return fmt.Errorf("no %q in:\n%s", cause, log)
		}
		return nil
	})
}
