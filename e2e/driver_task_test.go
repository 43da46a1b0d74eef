//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"connectguard/e2e/internal/cluster"
)

func TestDriverTasks(t *testing.T) {
	t.Parallel()
	options := driverHost("")
	options.Nomad.ClientHCL = "host_volume \"certs\" {\n  path = \"/opt/certs\"\n}"
	c := cluster.Start(t, cluster.Options{SingleHost: true, Host1: options})
	host := c.Host1
	host.WriteFile(t, "/opt/certs/ca.pem", "from the volume", 0o666)
	// This one's directory, which a sidecar can read, holds every allocation.
	host.Nomad.Config.Guard.HCL = fmt.Sprintf(`envoy_paths = ["/opt/envoy/*/envoy", %q]`, host.InstallEnvoy(t, host.Nomad.DataDir, "1.32.12"))
	host.StartWithEnvoys(t, "1.11.2", "1.34.1", "1.35.3", "1.38.0")
	host.Nomad.WaitAttribute(t, "envoy_version", "1.35.3")

	subtests := map[string]func(*testing.T){}
	for name, test := range map[string]func(*testing.T, *cluster.Cluster){
		"confinement": testConfinement, "limits": testLimits, "stop": testStop, "config": testTaskConfig,
		"refusals": testDriverRefusals, "host network": testHostNetwork, "example": testExampleJob,
	} {
		subtests[name] = func(t *testing.T) { test(t, c) }
	}
	concurrently(t, subtests)
	t.Run("reserved core", func(t *testing.T) { testReservedCore(t, c) })
	t.Run("50 starts", func(t *testing.T) { testNoLeak(t, c) })
}

func wantProbe(t *testing.T, job *cluster.Job, name, arg, outcome string, parts ...string) {
	t.Helper()
	answer := job.Probe(t, name, arg)
	if !strings.HasPrefix(answer, outcome+":") {
		t.Errorf("the probe %s %s says %q, want %s", name, arg, answer, outcome)
	}
	wantText(t, answer, parts...)
}

func testConfinement(t *testing.T, c *cluster.Cluster) {
	host := c.Host1
	secret := "template {\n  data = \"s3cret\"\n  destination = \"secrets/key\"\n  perms = \"0666\"\n}"
	other := runSidecar(t, c, cluster.JobSpec{Name: "other", TaskHCL: secret, SidecarTaskHCL: `config { version = "1.32.12" }`})
	job := runSidecar(t, c, cluster.JobSpec{
		Name: "confined", TaskHCL: secret, NetworkHCL: "dns {\n  servers = [\"127.0.0.9\"]\n}",
		GroupHCL:       "volume \"certs\" {\n  type = \"host\"\n  source = \"certs\"\n}",
		SidecarTaskHCL: "env {\n  LD_PRELOAD = \"/local/x.so\"\n}\nvolume_mount {\n  volume = \"certs\"\n  destination = \"/certs\"\n  read_only = true\n}",
	})
	defer job.Stop(t)
	defer other.Stop(t)
	onHost := func(j *cluster.Job, path string) string {
		return filepath.Join(strings.TrimPrefix(j.AllocDir(t), host.Path("/")), path)
	}

	t.Log("what it needs")
	cluster.Eventually(t, cluster.Patience, "Consul's gRPC socket", job.XDSConnected)
	wantProbe(t, job, "read", "/secrets/envoy_bootstrap.json", "ok", "local_agent")
	wantProbe(t, job, "read", "/sys/devices/system/cpu/possible", "ok") // Envoy's allocator aborts without it
	wantProbe(t, job, "read", "/etc/resolv.conf", "ok", "nameserver 127.0.0.9")
	wantProbe(t, job, "read", "/certs/ca.pem", "ok", "from the volume")
	wantProbe(t, job, "listen", "127.0.0.1:443", "ok")
	for _, path := range []string{"/alloc/data/log", "/local/log", "/tmp/log", "/dev/null", "/dev/stdout"} {
		wantProbe(t, job, "append", path, "ok")
	}
	if _, err := os.Stat(filepath.Join(job.AllocDir(t), cluster.SidecarTask(job.ID), "local/log")); err != nil {
		t.Errorf("/local is not the task's: %v", err)
	}

	t.Log("who it is")
	wantProbe(t, job, "read", "/proc/self/status", "ok", "Uid:\t65534\t65534\t65534\t65534", "Gid:\t65534\t65534\t65534\t65534",
		"Groups:\t \n", "NoNewPrivs:\t1", "CapPrm:\t0000000000000400")
	wantProbe(t, job, "setuid", "0", "failed", "not permitted")
	if env := job.Probe(t, "read", "/proc/self/environ"); env != "ok: PATH=/usr/local/bin:/usr/bin:/bin\x00" {
		t.Errorf("the environment is %q", env)
	}
	if processes := job.Probe(t, "glob", "/proc/[0-9]*"); processes != "ok: /proc/1" {
		t.Errorf("it sees the processes %q", processes)
	}
	_, envoy := host.Sidecar(t, job)
	fds, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", envoy.PID))
	for _, fd := range fds {
		if link, _ := os.Readlink(fd); strings.HasPrefix(link, "pipe:") || strings.HasPrefix(link, "net:") || link == "/" || link == "/usr" {
			t.Errorf("it has inherited %s", link)
		}
	}

	t.Log("what its user could reach outside")
	host.WriteFile(t, "/etc/probe/agent.hcl", "s3cret", 0o644)
	host.WriteFile(t, "/opt/envoy/1.35.3/notes", "", 0o644)
	host.Output(t, "chmod", "666", "/etc/probe/agent.hcl", "/opt/envoy/1.35.3/notes", "/opt/certs/ca.pem")
	for _, path := range []string{onHost(job, "app/secrets/key"), onHost(other, "app/secrets/key"), "/etc/probe/agent.hcl"} {
		if got := host.Output(t, "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "cat", path); got != "s3cret" {
			t.Fatalf("unconfined, %s reads as %q", path, got)
		}
		wantProbe(t, job, "read", path, "failed")
		wantProbe(t, job, "read", "/proc/self/root/../.."+path, "failed")
		wantProbe(t, job, "append", path, "failed")
		wantProbe(t, other, "read", path, "failed")
	}
	wantProbe(t, job, "read", "/alloc/../app/secrets/key", "failed")
	wantProbe(t, job, "append", "/opt/envoy/1.35.3/notes", "failed")
	wantProbe(t, job, "append", "/certs/ca.pem", "failed")
	for _, socket := range []string{"/run/probe.sock", "/var/lib/probe.sock"} {
		if _, err := host.Listen("unix", socket); err != nil {
			t.Fatal(err)
		}
		host.Output(t, "chmod", "777", socket)
		wantProbe(t, job, "dial", socket, "failed")
	}
	host.Output(t, "ln", "/var/lib/probe.sock", onHost(job, "alloc/tmp/probe.sock"))
	wantProbe(t, job, "dial", "/alloc/tmp/probe.sock", "ok")

	t.Log("what Landlock alone forbids")
	if host.Nomad.Node(t).Attributes["driver.connectguard.landlock"] == "none" {
		t.Fatal("this kernel has no Landlock")
	}
	host.InstallEnvoy(t, onHost(job, "alloc/data"), "1.0.0")
	wantProbe(t, job, "run", "/opt/envoy/1.35.3/envoy", "ok", "1.35.3")
	wantProbe(t, job, "run", "/alloc/data/envoy", "failed", "permission denied")
	wantProbe(t, job, "append", "/proc/self/comm", "failed", "permission denied")
}

func testLimits(t *testing.T, c *cluster.Cluster) {
	host := c.Host1
	job := runSidecar(t, c, cluster.JobSpec{Name: "limited", SidecarTaskHCL: "resources {\n  cpu = 2048\n  memory = 64\n}"})
	alloc := job.Alloc(t)
	wantProbe(t, job, "read", "/proc/self/cgroup", "ok", cluster.Driver, alloc.ID)
	weighed := slices.ContainsFunc(host.DriverCgroups(t), func(dir string) bool {
		shares, _ := os.ReadFile(dir + "/cpu.shares")
		weight, _ := os.ReadFile(dir + "/cpu.weight")
		return strings.Contains(dir, alloc.ID) && (string(shares) == "2048\n" || string(weight) == "174\n")
	})
	if !weighed {
		t.Errorf("none of %v has the task's CPU weight", host.DriverCgroups(t))
	}

	wantProbe(t, job, "allocate", "20", "ok")
	job.Probe(t, "spin", "60")
	cluster.Eventually(t, cluster.Patience, "stats", func() error {
		stats, err := host.Nomad.API.Allocations().Stats(&nomad.Allocation{ID: alloc.ID}, nil)
		if err != nil || stats.Tasks[cluster.SidecarTask(job.ID)] == nil {
			return fmt.Errorf("there are none (%w)", err)
		}
		usage := stats.Tasks[cluster.SidecarTask(job.ID)].ResourceUsage
		if rss, cpu := usage.MemoryStats.RSS>>20, usage.CpuStats; rss < 20 || rss > 64 || cpu.Percent < 2 || cpu.Percent > 130 {
			return fmt.Errorf("they are %d MiB and %+v", rss, cpu)
		}
		return nil
	})

	if answer, err := job.TryProbe("allocate", "200"); err == nil {
		t.Errorf("going past the limit gives %q", answer)
	}
	wantTermination(t, job, map[string]string{"exit_code": "137", "signal": "9", "oom_killed": "true"})
	job.WaitFailed(t)
}

func testReservedCore(t *testing.T, c *cluster.Cluster) {
	if runtime.NumCPU() < 2 {
		t.Fatal("reserving a core takes two")
	}
	shared := runSidecar(t, c, cluster.JobSpec{Name: "shared"})
	wantProbe(t, shared, "cores", "", "ok", fmt.Sprint("ok: ", runtime.NumCPU()))
	spec := c.ParseHCL(t, cluster.JobSpec{Name: "reserved", Plain: true, AppDriver: "exec"}.HCL())
	spec.TaskGroups[0].Tasks[0].Resources = &nomad.Resources{Cores: new(1), MemoryMB: new(64)}
	reserved := c.RunJob(t, spec)
	reserved.WaitRunning(t)
	wantProbe(t, shared, "cores", "", "ok", fmt.Sprint("ok: ", runtime.NumCPU()-1))
	shared.Stop(t)
	reserved.Stop(t)
}

func testStop(t *testing.T, c *cluster.Cluster) {
	polite := runSidecar(t, c, cluster.JobSpec{Name: "polite", SidecarTaskHCL: `kill_signal = "SIGINT"`})
	stubborn := runSidecar(t, c, cluster.JobSpec{Name: "stubborn", SidecarTaskHCL: `kill_timeout = "3s"`})
	polite.Stop(t)
	wantTermination(t, polite, map[string]string{"exit_code": "0"})
	wantText(t, polite.Logs(t, cluster.SidecarTask("polite"), "stderr"), "caught interrupt, exiting")

	stubborn.Probe(t, "ignore", fmt.Sprint(int(syscall.SIGTERM)))
	stubborn.Stop(t)
	wantTermination(t, stubborn, map[string]string{"exit_code": "137", "signal": "9", "oom_killed": "false"})
	times := map[string]int64{}
	for _, event := range sidecarState(t, stubborn).Events {
		times[event.Type] = event.Time
	}
	if waited := time.Duration(times[nomad.TaskTerminated] - times[nomad.TaskKilling]); waited < 3*time.Second {
		t.Errorf("it was killed after %s, before its kill_timeout", waited)
	}
}

func testTaskConfig(t *testing.T, c *cluster.Cluster) {
	job := runSidecar(t, c, cluster.JobSpec{Name: "tuned", SidecarTaskHCL: `user = "daemon"
		config {
		  version     = "~> 1.34.0"
		  log_level   = "debug"
		  concurrency = 2
		}`})
	wantEnvoy(t, job, "1.34.1")
	wantProbe(t, job, "read", "/proc/self/cmdline", "ok", "-l\x00debug\x00--concurrency\x002\x00")
	wantProbe(t, job, "read", "/proc/self/status", "ok", "Uid:\t1\t1\t1\t1")
	job.Stop(t)

	job = runSidecar(t, c, cluster.JobSpec{Name: "early", SidecarTaskHCL: "config {\n  version = \">= 1.36\"\n  log_level = \"${meta.connect.log_level}\"\n}\nlogs {\n  disabled = true\n}"})
	wantEnvoy(t, job, "1.38.0")
	wantEvents(t, job, cluster.SidecarTask("early"), "envoy-unlisted")
	job.Stop(t)
}

func testDriverRefusals(t *testing.T, c *cluster.Cluster) {
	config := func(setting string) string { return "config {\n" + setting + "\n}" }
	cases := map[string]struct{ hcl, want string }{
		"empty":   {config(""), "Root value must be object"}, // Nomad's own, which docs/driver.md quotes
		"program": {config(`command = "/bin/sh"`), `named "command"`},
		"level":   {config(`log_level = "info --base-id 1"`), `Envoy has no log_level "info --base-id 1". Fix: use one of`},
		"absent":  {config(`version = "1.33.9"`), `no Envoy on this node meets version = "1.33.9"`},
		"old":     {config(`version = "< 1.20"`), `Refused. Fix: remove version = "< 1.20" from the task, or let it allow Envoy 1.35.3`},
		"root":    {`user = "root"`, "never runs as root"},
	}
	jobs := map[string]*cluster.Job{}
	for name, test := range cases {
		jobs[name] = c.Run(t, cluster.JobSpec{Name: name, SidecarTaskHCL: test.hcl, Restarts: 3}.OnDriver())
	}
	plain := c.RunHCL(t, `job "plain" {
		group "plain" {
		  reschedule {
		    attempts  = 0
		    unlimited = false
		  }
		  task "app" {
		    driver = "connectguard"
		    config { log_level = "info" }
		  }
		}
	}`)
	plain.WaitFailed(t)
	plain.WaitEvent(t, "app", `connectguard: task "app" is no Connect sidecar or gateway`)
	for name, test := range cases {
		jobs[name].WaitFailed(t)
		jobs[name].WaitEvent(t, cluster.SidecarTask(name), test.want)
		if state := sidecarState(t, jobs[name]); state.Restarts > 0 || !state.StartedAt.IsZero() {
			t.Errorf("%s was started or tried again: %q", name, jobs[name].Events(t, cluster.SidecarTask(name), ""))
		}
	}
}

// The Consul at hand cannot bootstrap a gateway, so this job does it by hand.
func testHostNetwork(t *testing.T, c *cluster.Cluster) {
	job := c.RunHCL(t, `job "edge" {
		group "edge" {
		  task "connect-ingress-edge" {
		    driver = "connectguard"
		    config { log_level = "info" }
		    env { NOMAD_ENVOY_ADMIN_ADDR_edge = "127.0.0.1:19100" }
		    template {
		      destination = "secrets/envoy_bootstrap.json"
		      data = jsonencode({
		        node = { id = "edge" }
		        admin = { address = { socket_address = { address = "127.0.0.1", port_value = 19100 } } }
		        static_resources = { clusters = [{ name = "local_agent", hosts = [{ socket_address = { address = "127.0.0.1", port_value = 8502 } }] }] }
		      })
		    }
		  }
		}
	}`)
	job.WaitRunning(t)
	client := http.Client{Transport: c.Host1.Transport(), Timeout: 5 * time.Second}
	for path, want := range map[string]string{"/stats": "connected_state: 1", "/probe/listen?arg=127.0.0.1:443": "permission denied"} {
		cluster.Eventually(t, cluster.Patience, path+" on the host's loopback", func() error {
			response, err := client.Get("http://127.0.0.1:19100" + path)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			if body, _ := io.ReadAll(response.Body); !strings.Contains(string(body), want) {
				return fmt.Errorf("it says %q", body)
			}
			return nil
		})
	}
	job.Stop(t)
}

func testExampleJob(t *testing.T, c *cluster.Cluster) {
	example, err := os.ReadFile(filepath.Join(cluster.ModuleDir(), "examples", "no-docker.nomad.hcl"))
	if err != nil {
		t.Fatal(err)
	}
	job := c.RunHCL(t, string(example))
	job.WaitRunning(t)
	c.WaitSidecar(t, "hello")
	if answer, err := job.Get("http://127.0.0.1:8080/"); answer != "hello" {
		t.Errorf("the app answers %q (%v)", answer, err)
	}
	job.Stop(t)
}

func testNoLeak(t *testing.T, c *cluster.Cluster) {
	host := c.Host1
	wantNoSidecarLeft(t, host)
	// Connections to Consul and the daemon come and go, so sockets are left out.
	descriptors := func() (links []string) {
		fds, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", host.Plugin(t).PID))
		for _, fd := range fds {
			if link, err := os.Readlink(fd); err == nil && !strings.HasPrefix(link, "socket:") {
				links = append(links, link)
			}
		}
		return links
	}
	before := descriptors()

	job := runSidecar(t, c, cluster.JobSpec{Name: "churn"})
	for range 49 {
		job.RestartSidecar(t)
	}
	if holders := host.Holders(t); len(holders) != 1 {
		t.Errorf("one sidecar has the holders %v", holders)
	}
	job.Stop(t)
	wantNoSidecarLeft(t, host)
	cluster.Eventually(t, logPatience, "the plugin's descriptors to be as before", func() error {
		if after := descriptors(); len(after) > len(before) {
			return fmt.Errorf("they were %q, and are %q", before, after)
		}
		return nil
	})
}
