//go:build e2e

package bench

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"connectguard/e2e/internal/cluster"
)

// standInEngine takes dockerd's place, which cannot run thousands of containers on
// a test machine. A create answers with the image that it was given, and a stream
// sends a line a second.
func standInEngine(w http.ResponseWriter, r *http.Request) {
	switch path := r.URL.Path; {
	case strings.HasSuffix(path, "/containers/create"):
		body, _ := io.ReadAll(r.Body)
		fmt.Fprint(w, gjson.GetBytes(body, "Image").Str)
	case strings.Contains(path, "/images/"):
		fmt.Fprint(w, `{"Id": "sha256:1"}`)
	case strings.HasSuffix(path, "/_ping"):
		w.Header().Set("Api-Version", "1.41")
	case strings.HasPrefix(path, "/containers/c/"):
		for ticks := time.Tick(time.Second); r.Context().Err() == nil; <-ticks {
			fmt.Fprintln(w, "a line")
			_ = http.NewResponseController(w).Flush()
		}
	default:
		w.WriteHeader(http.StatusNotImplemented)
	}
}

func startBeforeStandIn(t *testing.T) *cluster.Host {
	host := cluster.Start(t, cluster.Options{SingleHost: true, Host1: cluster.HostOptions{NoDocker: true, NoNomadClient: true}}).Host1
	listener, err := host.Listen("unix", cluster.DockerSocket)
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = http.Serve(listener, http.HandlerFunc(standInEngine)) }()
	// Nomad gets no Consul, or it would remove the services that it does not know.
	host.Nomad.Config = cluster.NomadConfig{ConsulAddress: "127.0.0.1:1", Guard: &cluster.Guard{HCL: `metrics_listen = "` + cluster.MetricsAddress + `"`}}
	host.Nomad.Start(t)
	return host
}

func TestStreamMemory(t *testing.T) {
	host := startBeforeStandIn(t)
	idle := footprintOf(t, host)
	atMost(t, "plugin and daemon idle, MiB", idle.mib, 40, idle.String())

	var streams []net.Conn
	defer func() {
		for _, stream := range streams {
			_ = stream.Close()
		}
	}()
	// open adds containers, each with Nomad's three streams, until there are that many or the gate is full.
	open := func(containers int) (footprint, error) {
		var full error
		for len(streams) < 3*containers && full == nil {
			stream, err := host.DialContext(t.Context(), "unix", cluster.DockerGateSocket)
			if err != nil {
				t.Fatal(err)
			}
			fmt.Fprintf(stream, "%s HTTP/1.1\r\nHost: docker\r\n\r\n", []string{"POST /containers/c/wait", "GET /containers/c/logs", "GET /containers/c/stats"}[len(streams)%3])
			head := make([]byte, 256)
			if n, _ := stream.Read(head); !strings.HasPrefix(string(head), "HTTP/1.1 200") {
				full = fmt.Errorf("%q", head[:n])
				_ = stream.Close()
				break
			}
			streams = append(streams, stream)
		}
		return footprintOf(t, host), full
	}

	at500, err := open(500)
	if err != nil {
		t.Fatal(err)
	}
	atMost(t, "with 500 containers' streams, MiB", at500.mib, 64, at500.String())

	most, full := open(5000)
	containers := len(streams) / 3
	if full != nil {
		t.Logf("the limit on open files lets the gate take %d containers here; the next caller gets %v", containers, full)
		if !strings.Contains(full.Error(), "503") {
			t.Error("that is no clear answer")
		}
	}
	perContainer := func(f footprint, n int) float64 { return 1024 * (f.mib - idle.mib) / float64(n) }
	atMost(t, fmt.Sprintf("KiB per container at %d, times that at 500", containers), perContainer(most, containers)/perContainer(at500, 500), 1.25,
		fmt.Sprintf("%.0f -> %.0f KiB; %s", perContainer(at500, 500), perContainer(most, containers), most))

	began := time.Now()
	if err := syscall.Kill(host.Daemon(t).PID, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	cluster.Eventually(t, cluster.Patience, "a successor with every stream", func() error {
		if got := host.WaitKept(t).Streams; got != len(streams) {
			return fmt.Errorf("it has %d of %d", got, len(streams))
		}
		return nil
	})
	t.Logf("after kill -9, a successor carries all %d streams within %s", len(streams), time.Since(began).Round(10*time.Millisecond))
}

func TestTenThousandAdmissions(t *testing.T) {
	const warmUp, admissions, atOnce = 2_000, 10_000, 100
	host := startBeforeStandIn(t)
	clients := clientsOf(host)
	kinds := []struct {
		cluster.Replica
		status int
		answer string
	}{
		{cluster.Replica{Address: host.IP, Image: cluster.NewEnvoyImage}, http.StatusOK, cluster.NewEnvoyImage},
		{cluster.Replica{Address: "127.0.0.1", Image: "envoyproxy/envoy:v1.34.1"}, http.StatusOK, "envoyproxy/envoy:v1.34.1"},
		{cluster.Replica{Address: host.IP, Image: cluster.OldEnvoyImage}, http.StatusOK, cluster.NewEnvoyImage},
		{cluster.Replica{Address: "127.0.0.1", Image: cluster.OldEnvoyImage, Gateway: "mesh"}, http.StatusForbidden, "loopback-address"},
	}
	replicas := make([]cluster.Replica, atOnce)
	for i := range replicas {
		r := &replicas[i]
		*r = kinds[i%len(kinds)].Replica
		r.AllocID, r.Service, r.Port = cluster.ReplicaAllocID(i), fmt.Sprint("s", i), 21000+i
		host.MapPort(t, *r)
		request(t, clients.tcp, http.MethodPut, "http://"+cluster.ConsulGateAddress+registerPath, r.Registration(), http.StatusOK)()
	}
	clients.tcp.CloseIdleConnections()

	// burst returns how many of its decisions were wrong.
	burst := func(count int) float64 {
		defer clients.dockerGate.CloseIdleConnections()
		var wrong atomic.Int64
		var callers errgroup.Group
		for i, r := range replicas {
			callers.Go(func() error {
				path, body := r.DockerCreate()
				for range count / atOnce {
					status, answer, err := cluster.Send(clients.dockerGate, http.MethodPost, "http://docker"+path, body)
					if err != nil {
						return err
					}
					if want := kinds[i%len(kinds)]; status != want.status || !strings.Contains(answer, want.answer) {
						wrong.Add(1)
					}
				}
				return nil
			})
		}
		if err := callers.Wait(); err != nil {
			t.Fatal(err)
		}
		return float64(wrong.Load())
	}
	// settled is the footprint once both processes have tidied up, which they do within a minute.
	settled := func() footprint {
		least := footprintOf(t, host)
		for range 13 {
			time.Sleep(5 * time.Second)
			if now := footprintOf(t, host); now.mib < least.mib {
				least = now
			}
		}
		return least
	}

	// Go's runtime keeps the threads and bookkeeping of its busiest moment. The
	// start is taken after one such moment, so that what remains is a leak.
	cold := footprintOf(t, host)
	wrong := burst(warmUp)
	before, began := settled(), time.Now()
	wrong += burst(admissions)
	atMost(t, "wrong decisions in 10,000", wrong, 0, fmt.Sprintf("in %s", time.Since(began).Round(100*time.Millisecond)))
	const all = warmUp + admissions
	host.WaitMetrics(t, map[string]float64{
		`connectguard_admission_duration_seconds_count{door="docker"}`: all, `connectguard_decisions_total{action="allow",rule="none"}`: all / 2,
		`connectguard_decisions_total{action="rewrite",rule="envoy-too-old"}`: all / 4, `connectguard_decisions_total{action="refuse",rule="loopback-address"}`: all / 4,
		`connectguard_decisions_total{action="warn",rule="could-not-check"}`: 0,
	})

	after := settled()
	t.Logf("none is lost\ncold:   %s\nbefore: %s\nafter:  %s", cold, before, after)
	atMost(t, "MiB kept after 10,000", after.mib-before.mib, 1.5, "")
	atMost(t, "MiB after 10,000", after.mib, 40, "")
	atMost(t, "descriptors kept", float64(after.descriptors-before.descriptors), 2, "")
	atMost(t, "goroutines kept", float64(after.goroutines-before.goroutines), 2, "")
}
