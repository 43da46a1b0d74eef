//go:build e2e

package e2e

import (
	"testing"

	"connectguard/e2e/internal/cluster"
)

func TestRefreshOnOurDriver(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{SingleHost: true, ProxyConsul: true, Host1: driverHost("")})
	host, op := c.Host1, operatorOn(c, c.Host1)
	host.Consul.SetEnvoyVersions(t, earlierEnvoys...)
	host.StartWithEnvoys(t, "1.11.2", "1.34.1", "1.38.0")
	api := runSidecar(t, c, cluster.JobSpec{Name: "api"})
	held := runSidecar(t, c, cluster.JobSpec{Name: "held", SidecarTaskHCL: "config {\n  version = \"< 1.20\"\n}"})
	wantEnvoy(t, api, "1.11.2")
	c.WaitSidecar(t, "held")
	op.await(t, allChecked, "doctor")
	op.json(t, "doctor", "-target-consul", "1.22").must(t,
		reports("error envoy-too-old", "job=api", "runs Envoy 1.11.2"), reports("error envoy-too-old", "job=held", "no node has an Envoy"))

	host.Consul.SetEnvoyVersions(t, cluster.DefaultEnvoyVersions...)
	op.await(t, reports("error envoy-too-old", "job=api", "runs Envoy 1.11.2", "connectguard refresh -apply`"), "doctor")
	r := op.json(t, "refresh", "-apply", "-min-healthy", "1s")
	r.must(t, sidecars("api restart refreshed", "held none blocked"), reports("error envoy-too-old", "job=held", "envoy_paths"))
	wantEnvoy(t, api, "1.34.1")
	if r.Sidecars[0].To != "1.34.1" || touched(t, held) > 0 {
		t.Errorf("refresh says Envoy %s, and touched %d of held", r.Sidecars[0].To, touched(t, held))
	}
	op.json(t, "refresh", "-job", "api").must(t, exits(0), sidecars())
}
