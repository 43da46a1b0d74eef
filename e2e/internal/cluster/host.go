package cluster

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Interface is each host's link to the other.
const Interface = "eth0"

const hostTempDir = "/var/lib/tmp"

// A Host is a machine of the cluster. It has its own network, processes,
// cgroups, /run, /var/lib, /etc and /opt, and shares the other files.
type Host struct {
	Name string // also its Consul and Nomad node name
	IP   string
	Dir  string // configs and logs; the same path on every host and in the test

	Consul *Consul
	Docker *Docker // not started with Options.NoDocker or ConsulOnly
	Nomad  *Nomad  // not started with Options.NoNomadClient or ConsulOnly

	cluster *Cluster
	id      string
	init    *exec.Cmd

	mu           sync.Mutex
	closers      []func()
	nomadClients int
}

func (h *Host) boot() error {
	if err := os.MkdirAll(filepath.Join(h.Dir, "home"), 0o755); err != nil {
		return err
	}
	if err := makeCgroups(sandbox.Cgroups, h.id); err != nil {
		return err
	}
	// Not makeCgroups under v2: that would pass controllers on before init has left the host's root.
	if len(sandbox.Cgroups) == 1 {
		if err := os.Mkdir(filepath.Join(sandbox.Cgroups[0].Dir, h.id, agentCgroup), 0o755); err != nil {
			return err
		}
	} else if err := makeCgroups(sandbox.Cgroups, filepath.Join(h.id, agentCgroup)); err != nil {
		return err
	}
	init := exec.Command("/proc/self/exe", h.id, h.Name)
	init.Env = append(passedEnv(), roleEnv(roleHost)...)
	init.Stderr = os.Stderr
	init.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS,
	}
	stdout, err := init.StdoutPipe()
	if err != nil {
		return err
	}
	if err := init.Start(); err != nil {
		return err
	}
	h.init = init
	if line, err := bufio.NewReader(stdout).ReadString('\n'); strings.TrimSpace(line) != hostReady {
		return errors.Join(fmt.Errorf("%s did not boot", h.Name), err)
	}
	return Within(Patience, func() error { // until exec, the new cgroup namespace is one thread's
		if comm, _ := os.ReadFile(h.proc("comm")); string(comm) != "sleep\n" {
			return fmt.Errorf("%s's init is still %q", h.Name, comm)
		}
		return nil
	})
}

func (h *Host) destroy() error {
	if h.init != nil {
		_ = h.init.Process.Kill()
		_ = h.init.Wait() // returns once every process of the host is gone
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, closer := range h.closers {
		closer()
	}
	return errors.Join(removeCgroups(sandbox.Cgroups, h.id), os.RemoveAll(filepath.Join(memoryDir(), h.id)))
}

func (h *Host) onDestroy(closer func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closers = append(h.closers, closer)
}

func (h *Host) proc(name string) string { return fmt.Sprintf("/proc/%d/%s", h.init.Process.Pid, name) }

// Path maps a path on the host to one that the test can open.
func (h *Host) Path(path string) string {
	if rest, ok := strings.CutPrefix(path, "/var/run/"); ok { // an absolute link, which would lead out of the host
		path = "/run/" + rest
	}
	return filepath.Join(h.proc("root"), path)
}

// WriteFile writes a file on the host, and makes its directory.
func (h *Host) WriteFile(t T, path, content string, mode os.FileMode) {
	t.Helper()
	must(t, writeFile(h.Path(path), content, mode))
}

// within calls fn on a thread that is in the host's "net" or "pid" namespace.
func (h *Host) within(fn func() error, kind string) error {
	return inNamespace(kind, h.proc("ns/"+kind), fn)
}

// DialContext dials as the host would, over TCP, UDP or a Unix socket.
func (h *Host) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if network == "unix" {
		return new(net.Dialer).DialContext(ctx, network, h.Path(address))
	}
	if name, port, _ := net.SplitHostPort(address); name == "localhost" || name == registryHost {
		address = net.JoinHostPort("127.0.0.1", port)
	}
	return dialIn(ctx, h.proc("ns/net"), network, address)
}

// Listen listens on the host, over TCP or a Unix socket, until the host ends.
func (h *Host) Listen(network, address string) (listener net.Listener, err error) {
	if network == "unix" {
		address = h.Path(address)
	}
	err = h.within(func() error {
		listener, err = net.Listen(network, address)
		return err
	}, "net")
	if err == nil {
		h.onDestroy(func() { _ = listener.Close() })
	}
	return listener, err
}

// Transport makes HTTP requests as the host. In a secure cluster it trusts the
// cluster's CA and presents the client certificate.
func (h *Host) Transport() *http.Transport {
	transport := &http.Transport{DialContext: h.DialContext, MaxIdleConnsPerHost: 32, DisableCompression: true}
	if secrets := h.cluster.Secrets; secrets != nil {
		transport.TLSClientConfig = secrets.TLSConfig()
	}
	h.onDestroy(transport.CloseIdleConnections)
	return transport
}

// UnixTransport sends every HTTP request to a Unix socket on the host.
func (h *Host) UnixTransport(path string) *http.Transport {
	transport := h.Transport()
	transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return h.DialContext(ctx, "unix", path)
	}
	return transport
}
