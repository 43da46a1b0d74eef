package daemon

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"connectguard/hook"
	"connectguard/internal/config"
)

// These tests run real daemons: the test binary is its own.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == Command {
		if Run(context.Background()) != nil {
			os.Exit(2)
		}
		return
	}
	os.Exit(m.Run())
}

// node is a daemon before a stand-in engine whose logs are numbered lines, as fast as they are read.
type node struct {
	*testing.T
	config config.Config
	client *http.Client
}

func newNode(t *testing.T) *node {
	t.Parallel()
	dir, err := os.MkdirTemp("", "cg") // t.TempDir is too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	engine, err := net.Listen("unix", filepath.Join(dir, "engine.sock"))
	if err != nil {
		t.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for i := 0; strings.HasSuffix(r.URL.Path, "/logs") && r.Context().Err() == nil; i++ {
			fmt.Fprintln(w, i)
			if i%200 == 0 {
				_ = http.NewResponseController(w).Flush()
				time.Sleep(time.Millisecond)
			}
		}
	})}
	go func() { _ = server.Serve(engine) }()

	gate := filepath.Join(dir, "state", "docker.sock")
	n := &node{T: t, client: &http.Client{Transport: &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", gate) },
	}}}
	n.config, err = config.Resolve(config.Config{
		StateDir: filepath.Dir(gate), Consul: config.Consul{Address: config.Endpoint("unix://" + filepath.Join(dir, "none.sock"))},
		Docker: config.Engine{Listen: config.Endpoint("unix://" + gate), Endpoint: config.Endpoint("unix://" + engine.Addr().String())},
	}, func(string) string { return "" })
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _, _ = Kill(n.config.StateDir), server.Close(), os.RemoveAll(dir) })
	n.ensure()
	return n
}

func (n *node) ensure() Status {
	n.Helper()
	if err := Ensure(n.Context(), n.config); err != nil {
		n.Fatal(err)
	}
	return n.await("a daemon", func(Status) bool { return true })
}

func (n *node) keep() {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	keeper := NewKeeper(n.config, hclog.NewNullLogger(), func(hook.Admission) {})
	running.Go(func() { keeper.Run(ctx) })
	n.Cleanup(func() {
		cancel()
		running.Wait()
	})
	n.eventually("the keeper's first sync", func() bool { return keeper.Last().Status.Kept })
}

func (n *node) eventually(what string, holds func() bool) {
	n.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			n.Fatalf("waited in vain for %s", what)
		}
	}
}

func (n *node) await(what string, holds func(Status) bool) (status Status) {
	n.Helper()
	n.eventually(what, func() bool {
		var err error
		status, err = Query(n.config.StateDir)
		return err == nil && holds(status)
	})
	return status
}

func (n *node) awaitSuccessor(old Status) Status {
	n.Helper()
	return n.await("a successor", func(s Status) bool { return s.PID != old.PID && s.Kept && s.Streams == old.Streams })
}

func (n *node) awaitExit(pid int) {
	n.Helper()
	n.eventually("the old daemon to end", func() bool { return syscall.Kill(pid, 0) != nil })
}

func (n *node) signal(pid int, signal syscall.Signal) {
	n.Helper()
	if err := syscall.Kill(pid, signal); err != nil {
		n.Fatal(err)
	}
}

func (n *node) ping() error {
	response, err := n.client.Get("http://docker/_ping")
	if err != nil {
		return err
	}
	return response.Body.Close()
}

// follower reads one log, and fails the test if a line is lost or doubled.
type follower struct {
	n     *node
	body  io.Closer
	lines atomic.Int64
	ended atomic.Bool
}

func (n *node) follow(count int) []*follower {
	followers := make([]*follower, count)
	for i := range followers {
		response, err := n.client.Get("http://docker/containers/x/logs?follow=1") //nolint:bodyclose // by the cleanup
		if err != nil {
			n.Fatal(err)
		}
		f := &follower{n: n, body: response.Body}
		go func() {
			defer f.ended.Store(true)
			for lines := bufio.NewScanner(response.Body); lines.Scan() && lines.Text() == strconv.FormatInt(f.lines.Load(), 10); {
				f.lines.Add(1)
			}
		}()
		n.Cleanup(func() { _ = f.body.Close() })
		followers[i] = f
	}
	return followers
}

// wantFlowing waits for more than the sockets and the pipe can hold.
func wantFlowing(followers []*follower) {
	for _, f := range followers {
		f.n.Helper()
		from := f.lines.Load()
		f.n.eventually("more lines", func() bool { return f.ended.Load() || f.lines.Load() > from+5000 })
		if f.ended.Load() {
			f.n.Fatalf("a stream broke, lost a line or doubled one after line %d", f.lines.Load())
		}
	}
}

func TestKillsLoseNoByte(t *testing.T) {
	n := newNode(t)
	followers := n.follow(3)
	n.keep()
	status := n.await("three streams", func(s Status) bool { return s.Streams == 3 })
	random := rand.New(rand.NewPCG(1, 1))
	for range 12 {
		time.Sleep(time.Duration(random.IntN(400)) * time.Millisecond) // so that kills land anywhere, a successor's start included
		n.signal(status.PID, syscall.SIGKILL)
		if err := n.ping(); err != nil {
			t.Errorf("a call during the restart fails: %v", err)
		}
		status = n.awaitSuccessor(status)
	}
	wantFlowing(followers)

	for _, f := range followers {
		_ = f.body.Close()
	}
	n.await("the streams to end", func(s Status) bool { return s.Streams == 0 })
}

func TestAHungDaemonIsReplaced(t *testing.T) {
	n := newNode(t)
	followers := n.follow(1)
	n.keep()
	hung := n.await("a stream", func(s Status) bool { return s.Streams == 1 })
	n.signal(hung.PID, syscall.SIGSTOP)
	n.awaitSuccessor(hung)
	n.awaitExit(hung.PID)
	wantFlowing(followers)
}

func TestAHungDaemonDoesNotStopNomadFromStarting(t *testing.T) {
	n := newNode(t)
	hung := n.ensure()
	n.signal(hung.PID, syscall.SIGSTOP)
	if n.ensure().PID == hung.PID || n.ping() != nil {
		t.Error("no working daemon took its place")
	}
}

func TestANewConfigTakesOverWithNoGap(t *testing.T) {
	n := newNode(t)
	followers := n.follow(2)
	first := n.await("two streams", func(s Status) bool { return s.Streams == 2 })
	if again := n.ensure(); again.PID != first.PID {
		t.Errorf("the same config replaced daemon %d with %d", first.PID, again.PID)
	}

	ctx, stopPings := context.WithCancel(t.Context())
	var pings sync.WaitGroup
	pings.Go(func() {
		for ctx.Err() == nil {
			if err := n.ping(); err != nil {
				t.Errorf("a call during a handover fails: %v", err)
			}
			time.Sleep(time.Millisecond)
		}
	})
	defer pings.Wait()
	defer stopPings()

	old := first
	for _, change := range []func(){
		func() { n.config.OnError = config.Refuse },
		func() { n.keep(); n.config.OnOldEnvoy = config.Warn }, // as after a Nomad crash
		func() { n.config.StateDir += "2" },
	} {
		change()
		next := n.ensure()
		if next.ID == old.ID || next.Streams != 2 {
			t.Fatalf("after %+v the daemon is %+v", old, next)
		}
		n.awaitExit(old.PID)
		wantFlowing(followers)
		old = next
	}

	// The plugin has followed, and brings back the newest config rather than its own.
	old = n.await("the keeper", func(s Status) bool { return s.Kept })
	wantFlowing(followers)
	n.signal(old.PID, syscall.SIGKILL)
	if next := n.awaitSuccessor(old); next.ID != old.ID {
		t.Errorf("daemon %s came back as %s", old.ID, next.ID)
	}
	wantFlowing(followers)
}

func TestABadConfigLeavesTheDaemonAlone(t *testing.T) {
	n := newNode(t)
	followers, working := n.follow(1), n.ensure()
	bad := n.config
	bad.Podman.Listen = n.config.Docker.Endpoint // a socket that another program serves
	if err := Ensure(t.Context(), bad); err == nil || !strings.Contains(err.Error(), "podman.listen") {
		t.Errorf("the error is %v", err)
	}
	if now := n.ensure(); now.PID != working.PID || now.Draining || n.ping() != nil {
		t.Errorf("the daemon is %+v", now)
	}
	wantFlowing(followers)
}

func TestAWipedStateDirIsRepaired(t *testing.T) {
	n := newNode(t)
	followers := n.follow(1)
	n.keep()
	before := n.await("a stream", func(s Status) bool { return s.Streams == 1 })
	_ = os.RemoveAll(n.config.StateDir) // the repair may be quicker than the last rmdir
	n.await("the same daemon", func(s Status) bool { return s.PID == before.PID })
	n.eventually("the gate", func() bool { return n.ping() == nil })

	n.signal(before.PID, syscall.SIGKILL)
	n.awaitSuccessor(before)
	wantFlowing(followers)
	if err := n.ping(); err != nil {
		t.Error(err)
	}
}

func TestADaemonThatWasReplacedUnseenLeaves(t *testing.T) {
	n := newNode(t)
	followers, old := n.follow(1), n.ensure()
	n.signal(old.PID, syscall.SIGSTOP) // so that it repairs nothing meanwhile
	if err := os.RemoveAll(n.config.StateDir); err != nil {
		t.Fatal(err)
	}
	next := n.ensure()
	n.signal(old.PID, syscall.SIGCONT)
	wantFlowing(followers)
	_ = followers[0].body.Close()
	n.awaitExit(old.PID)
	if now := n.ensure(); now.PID != next.PID || n.ping() != nil {
		t.Errorf("the daemon is %+v, want %d", now, next.PID)
	}
}

func TestStopDrains(t *testing.T) {
	n := newNode(t)
	followers := n.follow(1)
	status := n.ensure()
	n.signal(status.PID, syscall.SIGTERM)
	n.await("the drain", func(s Status) bool { return s.Draining })
	if n.ping() == nil {
		t.Error("a draining daemon takes new connections")
	}
	wantFlowing(followers)
	_ = followers[0].body.Close()
	n.awaitExit(status.PID)
	if _, err := Query(n.config.StateDir); !errors.Is(err, ErrNotRunning) {
		t.Errorf("the status is %v", err)
	}
}

func TestStopUnderAPluginIsARestart(t *testing.T) {
	n := newNode(t)
	followers := n.follow(1)
	n.keep()
	n.await("a stream", func(s Status) bool { return s.Streams == 1 })
	stopped, err := Stop(n.config.StateDir)
	if err != nil || n.ping() != nil {
		t.Errorf("the stop (%v) left a gap", err)
	}
	n.awaitSuccessor(stopped)
	n.awaitExit(stopped.PID)
	wantFlowing(followers)
}

func TestConnectionLimitsFitTheDescriptors(t *testing.T) {
	for _, fds := range []int{1024, 4096, 65536, wantedFDs} {
		engine, consul := connectionLimits(min(fds, wantedFDs))
		if engine < 100 || consul < 10 || fdsPerStream*engine+2*consul+spareFDs > fds {
			t.Errorf("%d descriptors give the limits %d and %d", fds, engine, consul)
		}
	}
}
