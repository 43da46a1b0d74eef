// Command demo shows a job whose mesh is dead on stock Nomad, and then the same
// job on the same node with connectguard.
package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"

	"connectguard/e2e/internal/cluster"
)

func main() {
	os.Exit(cluster.Main(func() int {
		var d demo
		done := make(chan struct{})
		go func() {
			defer close(done)
			defer d.cleanUp()
			d.run()
		}()
		<-done
		return d.status
	}))
}

func (d *demo) run() {
	step("Starting two hosts, each with Nomad, Consul and Docker")
	c := cluster.Start(d, cluster.Options{Host2: cluster.HostOptions{Nomad: cluster.NomadConfig{NetworkInterface: "lo"}}})
	d.Logf(`host2 has network_interface = "lo", and job "api" pins %s.`, cluster.OldEnvoyImage)
	d.Logf("Envoy is a stand-in that carries real mTLS; see docs/testing.md.")
	spec := cluster.JobSpec{Name: "api", Node: c.Host2.Name, SidecarImage: cluster.OldEnvoyImage}
	web := c.Run(d, cluster.JobSpec{Name: "web", Node: c.Host1.Name, Upstreams: []string{"api"}})

	step("Stock Nomad: running api on host2, and web on host1")
	api := c.Run(d, spec)
	web.WaitRunning(d)
	d.show(c, api)
	answer, err := web.Call("api")
	if err == nil {
		d.Fatalf("the call should have failed, and gave %q", answer)
	}
	d.Logf("A call from web to api FAILS: %v", err)

	step("Stopping api, and putting connectguard in host2's plugin_dir")
	api.Stop(d)
	c.Host2.Nomad.Config.Guard = &cluster.Guard{}
	c.Host2.Nomad.Restart(d)

	step("Guarded: running the same job")
	stopped := api.Alloc(d).ID
	api = c.Run(d, spec)
	cluster.Eventually(d, cluster.Patience, "a new allocation", func() error {
		if api.Alloc(d).ID == stopped {
			return fmt.Errorf("the newest is still %.8s", stopped)
		}
		return nil
	})
	d.show(c, api)
	web.WaitCall(d, "api")
	d.Logf("A call from web to api WORKS: %q", cluster.Greeting("api"))
	step("Done; removing the cluster")
}

// show prints what Nomad and Consul say about the job once it looks healthy.
func (d *demo) show(c *cluster.Cluster, api *cluster.Job) {
	alloc := api.WaitRunning(d)
	d.Logf("Nomad says: %s. Waiting for Consul's checks...", alloc.ClientStatus)
	sidecar := c.WaitSidecar(d, "api").Service
	d.Logf("Consul says: passing, at %s:%d. The sidecar runs Envoy %s, and Consul supports %s.",
		sidecar.Address, sidecar.Port, api.EnvoyVersion(d), strings.Join(c.Host2.Consul.EnvoyVersions(d), ", "))
	d.Logf("The sidecar's task events:")
	for _, event := range api.Events(d, cluster.SidecarTask("api"), "") {
		d.Logf("  - %s", event)
	}
}

func step(title string) { fmt.Printf("\n==> %s\n", title) }

// demo takes the place of a test for package cluster.
type demo struct {
	cleanups []func()
	status   int
}

func (*demo) Helper()                         {}
func (*demo) Logf(format string, args ...any) { fmt.Printf("    "+format+"\n", args...) }
func (d *demo) Cleanup(cleanup func())        { d.cleanups = append(d.cleanups, cleanup) }

func (d *demo) Fatalf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "demo: "+format+"\n", args...)
	d.status = 1
	runtime.Goexit()
}

func (d *demo) cleanUp() {
	for _, cleanup := range slices.Backward(d.cleanups) {
		cleanup()
	}
}
