// Package cluster runs real Nomad, Consul and Docker on hosts made of Linux
// namespaces, for the end-to-end tests, the demo and the benchmarks.
//
// A program enters the sandbox through [Main], and makes clusters with [Start].
// Methods take the T that should fail, so that subtests can share a cluster.
// Jobs may be run from many goroutines; an agent is started and stopped from one.
package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"
)

// The hosts' addresses.
const (
	IP1 = "198.51.100.11"
	IP2 = "198.51.100.12"
)

// Options shape a cluster. The zero value is two hosts with stock Nomad.
type Options struct {
	SingleHost bool // Host1 only
	ConsulOnly bool // no Nomad and no dockerd
	// Secure gives Consul default-deny ACLs, HTTPS and verify_incoming, and Nomad ACLs.
	Secure bool
	// ProxyConsul keeps Consul.Proxy in place even if Consul needs no shim.
	ProxyConsul bool
	// NomadVersion must be one that was passed to Main. The default is
	// $CONNECTGUARD_NOMAD_VERSION, else nomad on PATH, else the pinned one.
	NomadVersion   string
	NomadServerHCL string // a further config file for the server

	Host1, Host2 HostOptions
}

// HostOptions shape one host.
type HostOptions struct {
	Nomad         NomadConfig
	NoNomadClient bool   // leave it to Host.Nomad.Start
	ConsulHCL     string // a further config file for the Consul agent
	NoDocker      bool   // leave it to Host.Docker.Start
	LiveRestore   bool   // containers outlive dockerd
	// RecordDocker puts Docker.Proxy at DockerSocket, in front of dockerd.
	RecordDocker bool
	// Images are loaded in place of DefaultImages. BusyboxImage always is.
	Images []Image
}

// A Cluster is one or two hosts. Host1 runs the Consul and Nomad servers.
type Cluster struct {
	Host1, Host2 *Host
	Hosts        []*Host
	Dir          string
	Nomad        *nomad.Client // of the server, with the management token
	NomadServer  *NomadServer
	Secrets      *Secrets // nil unless Options.Secure

	options Options
}

var clusterCount atomic.Int32

// slots caps the clusters that run at once. They mostly wait, so two fit on a core.
var slots = sync.OnceValue(func() chan struct{} {
	limit, err := strconv.Atoi(os.Getenv("CONNECTGUARD_E2E_CLUSTERS"))
	if err != nil || limit < 1 {
		limit = min(2*runtime.NumCPU()+1, 10)
	}
	return make(chan struct{}, limit)
})

// Start waits for a free slot, and starts a cluster that ends with t. When it
// returns, every Nomad client is ready for jobs.
func Start(t T, options Options) *Cluster {
	t.Helper()
	if sandbox.Dir == "" {
		t.Fatalf("cluster.Start needs the sandbox: call cluster.Main first")
	}
	slots() <- struct{}{}
	began := time.Now()
	id := fmt.Sprintf("c%d", clusterCount.Add(1))
	c := &Cluster{Dir: filepath.Join(sandbox.Dir, id), options: options}
	c.Host1 = c.addHost(id, "host1", IP1, options.Host1)
	if !options.SingleHost {
		c.Host2 = c.addHost(id, "host2", IP2, options.Host2)
	}
	t.Cleanup(func() {
		defer func() { <-slots() }()
		if test, ok := t.(interface{ Failed() bool }); ok && test.Failed() {
			c.printLogs(t)
		}
		must(t, c.destroy())
	})
	must(t, c.start())
	t.Logf("cluster %s is up after %s", c.Dir, time.Since(began).Round(100*time.Millisecond))
	return c
}

func (c *Cluster) addHost(id, name, address string, options HostOptions) *Host {
	h := &Host{Name: name, IP: address, Dir: filepath.Join(c.Dir, name), cluster: c, id: id + "-" + name}
	h.Consul = &Consul{agent: agent{host: h, name: "consul"}, ExtraHCL: options.ConsulHCL}
	h.Docker = &Docker{agent: agent{host: h, name: "dockerd"}, options: options}
	h.Nomad = h.newNomad()
	h.Nomad.Config = options.Nomad
	c.Hosts = append(c.Hosts, h)
	return h
}

func (c *Cluster) start() (err error) {
	if c.options.Secure {
		if c.Secrets, err = newSecrets(filepath.Join(c.Dir, "tls")); err != nil {
			return err
		}
	}
	if err := c.linkTools(); err != nil {
		return err
	}
	if err := c.eachHost((*Host).boot); err != nil {
		return err
	}
	if err := c.connectHosts(); err != nil {
		return err
	}
	if err := c.eachHost(func(h *Host) error { return errors.Join(h.Consul.prepare(), h.Docker.prepare()) }); err != nil {
		return err
	}
	var group errgroup.Group
	group.Go(c.startConsul)
	if c.options.ConsulOnly {
		return group.Wait()
	}
	group.Go(c.startNomadServer)
	group.Go(func() error {
		return c.eachHost(func(h *Host) error {
			if h.Docker.options.NoDocker {
				return nil
			}
			return h.Docker.start()
		})
	})
	if err := group.Wait(); err != nil {
		return err
	}
	return c.eachHost(func(h *Host) error {
		if h == c.Host1 && c.options.Host1.NoNomadClient || h == c.Host2 && c.options.Host2.NoNomadClient {
			return nil
		}
		return h.Nomad.start()
	})
}

func (c *Cluster) eachHost(fn func(*Host) error) error {
	var group errgroup.Group
	for _, h := range c.Hosts {
		group.Go(func() error { return fn(h) })
	}
	return group.Wait()
}

func (c *Cluster) binDir() string { return filepath.Join(c.Dir, "bin") }

// linkTools fills the directory that leads the hosts' PATH.
func (c *Cluster) linkTools() error {
	nomadPath, ok := sandbox.Nomad[c.options.NomadVersion]
	if !ok {
		return fmt.Errorf("nomad %s is not in the sandbox: pass that version to cluster.Main", c.options.NomadVersion)
	}
	if err := errors.Join(os.MkdirAll(c.binDir(), 0o755), os.Symlink(nomadPath, filepath.Join(c.binDir(), "nomad"))); err != nil {
		return err
	}
	consulPath := filepath.Join(c.binDir(), "consul")
	if c.Secrets == nil {
		return os.Symlink(sandbox.Consul, consulPath)
	}
	// Nomad 1.11 gets a sidecar's token only through a JWT auth method, which
	// old Consul lacks, so the bootstrap command is given one here.
	return writeFile(consulPath, fmt.Sprintf(`#!/bin/sh
[ "$1 $2" != "connect envoy" ] || export CONSUL_HTTP_TOKEN="${CONSUL_HTTP_TOKEN:-%s}"
exec %q "$@"
`, c.Secrets.ConsulToken, sandbox.Consul), 0o700)
}

// connectHosts joins the hosts with a veth pair. Neither has a default route.
func (c *Cluster) connectHosts() error {
	link := []string{"link add " + Interface + " type veth peer name unplugged", "link set unplugged up"}
	if c.Host2 != nil {
		link = []string{fmt.Sprintf("link add %[1]s type veth peer name %[1]s netns %d", Interface, c.Host2.init.Process.Pid)}
	}
	if err := c.Host1.within(func() error { return ip(link...) }, "net"); err != nil {
		return err
	}
	return c.eachHost(func(h *Host) error {
		return h.within(func() error {
			return ip("link set lo up", "address add "+h.IP+"/24 dev "+Interface, "link set "+Interface+" up")
		}, "net")
	})
}

func (c *Cluster) printLogs(t T) {
	paths, _ := filepath.Glob(filepath.Join(c.Dir, "*", "*.log")) // the pattern is valid
	for _, path := range paths {
		if log, err := os.ReadFile(path); err == nil {
			t.Logf("end of %s (%s=1 keeps it):\n%s", path, envKeep, tail(string(log)))
		}
	}
}

func (c *Cluster) destroy() error {
	err := c.eachHost((*Host).destroy)
	if os.Getenv(envKeep) == "" {
		err = errors.Join(err, os.RemoveAll(c.Dir))
	}
	return err
}

// CLIEnv points the nomad, consul and connectguard commands on a host at its
// own agents, with management tokens and certificates in a secure cluster.
func (c *Cluster) CLIEnv() []string {
	env := []string{"NOMAD_ADDR=http://127.0.0.1:4646", "CONSUL_HTTP_ADDR=" + c.consulScheme() + "://" + ConsulAddress}
	if s := c.Secrets; s != nil {
		env = append(env, "NOMAD_TOKEN="+s.NomadToken, "CONSUL_HTTP_TOKEN="+s.ConsulToken,
			"CONSUL_CACERT="+s.CAFile, "CONSUL_CLIENT_CERT="+s.CertFile, "CONSUL_CLIENT_KEY="+s.KeyFile)
	}
	return env
}
