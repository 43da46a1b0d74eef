// Package metrics is what connectguard tells Prometheus. The plugin serves it,
// so that it can report a daemon that is down. Names and labels are a contract.
package metrics

import (
	"context"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"connectguard/hook"
	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/daemon"
	"connectguard/internal/version"
)

const (
	listenRetry = 5 * time.Second
	maxScrapers = 32
)

// Metrics counts admissions.
type Metrics struct {
	decisions *prometheus.CounterVec
	admission *prometheus.HistogramVec
}

// New returns Metrics with every series that an alert may need already at zero:
// increase() misses a series's first sample.
func New() *Metrics {
	m := &Metrics{
		decisions: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "connectguard_decisions_total", Help: `Decisions about Connect tasks. A start with no finding is rule="none", action="allow".`,
		}, []string{"rule", "action"}),
		admission: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "connectguard_admission_duration_seconds", Help: "Time that a door took to decide, pulls and probes included.",
			Buckets: []float64{.001, .0025, .005, .01, .025, .1, .5, 2, 10, 60, 240},
		}, []string{"door"}),
	}
	m.decisions.WithLabelValues("none", "allow")
	for _, rule := range []rules.Rule{rules.LoopbackAddress, rules.UnroutableAddress, rules.EnvoyTooOld, rules.CouldNotCheck} {
		for _, action := range []hook.Action{hook.Rewritten, hook.Refused, hook.Warned} {
			if rule.ID != rules.CouldNotCheck.ID || action != hook.Rewritten {
				m.decisions.WithLabelValues(string(rule.ID), string(action))
			}
		}
	}
	return m
}

// Observe counts one admission.
func (m *Metrics) Observe(a hook.Admission) {
	if a.Took > 0 {
		m.admission.WithLabelValues(string(a.Door)).Observe(a.Took.Seconds())
	}
	if a.Allowed() {
		m.decisions.WithLabelValues("none", "allow").Inc()
	}
	for _, d := range a.Decisions {
		// The Consul gate's warning is repeated by the door that knows the task.
		if !d.Echo && d.Action != hook.Waiting && (a.Task.Name != "" || d.Action == hook.Rewritten) {
			m.decisions.WithLabelValues(string(d.Finding.Rule), string(d.Action)).Inc()
		}
	}
}

// Gauges is the node's state at a scrape.
type Gauges struct {
	Daemon    daemon.Sighting
	MeshReady bool
	// Findings are the ids of those that stand.
	Findings  []string
	Upstreams map[config.GateName]bool
	// Envoys counts the running proxies by version.
	Envoys map[string]int
}

// Handler serves the metrics, calling read at each scrape.
func (m *Metrics) Handler(read func() Gauges) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(m.decisions, m.admission, prometheus.CollectorFunc(func(out chan<- prometheus.Metric) { collect(read(), out) }))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 8, DisableCompression: true}))
	return mux
}

// Serve serves /metrics until ctx ends. A port that is taken is no reason to
// stop Nomad, so it keeps trying.
func (m *Metrics) Serve(ctx context.Context, address string, read func() Gauges, log hclog.Logger) {
	server := &http.Server{Handler: m.Handler(read), ReadTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	for level := hclog.Error; ; level = hclog.Debug {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err == nil {
			// The plugin's descriptors are for the daemon's streams.
			err = server.Serve(netutil.LimitListener(listener, maxScrapers))
		}
		select {
		case <-ctx.Done():
			return
		default:
			log.Log(level, "cannot serve metrics_listen; trying again", "address", address, "error", err)
			time.Sleep(listenRetry)
		}
	}
}

var (
	buildInfo   = prometheus.NewDesc("connectguard_build_info", "The plugin's version.", []string{"version"}, nil)
	meshReady   = prometheus.NewDesc("connectguard_mesh_ready", "The node attribute mesh_ready.", nil, nil)
	nodeFinding = prometheus.NewDesc("connectguard_node_finding", "1 while a node-wide finding stands.", []string{"rule"}, nil)
	gateUp      = prometheus.NewDesc("connectguard_gate_up", "1 while a daemon serves the gate.", []string{"gate"}, nil)
	connections = prometheus.NewDesc("connectguard_gate_connections", "Open connections that are not streams.", []string{"gate"}, nil)
	upstreamUp  = prometheus.NewDesc("connectguard_upstream_up", "1 if what the gate stands before answered the last check.", []string{"gate"}, nil)
	streams     = prometheus.NewDesc("connectguard_open_streams", "Docker and Podman streams being carried.", nil, nil)
	restarts    = prometheus.NewDesc("connectguard_daemon_restarts_total", "Times that the plugin had to start a daemon.", nil, nil)
	envoys      = prometheus.NewDesc("connectguard_running_envoys", "Running sidecars and gateways, by Envoy version.", []string{"version"}, nil)
)

func collect(g Gauges, out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	bit := map[bool]int{true: 1}

	gauge(buildInfo, 1, version.Version)
	gauge(meshReady, bit[g.MeshReady])
	for _, rule := range []rules.Rule{rules.XDSUnreachable, rules.SharedConsulAgent, rules.ConsulRPC, rules.GateBypassed, rules.CouldNotCheck} {
		gauge(nodeFinding, bit[slices.Contains(g.Findings, string(rule.ID))], string(rule.ID))
	}
	for _, gate := range g.Daemon.Config.Gates() {
		gauge(gateUp, bit[g.Daemon.Up], string(gate.Name))
		if up, checked := g.Upstreams[gate.Name]; checked {
			gauge(upstreamUp, bit[up], string(gate.Name))
		}
	}
	for _, gate := range g.Daemon.Status.Gates {
		gauge(connections, gate.Connections, string(gate.Name))
	}
	gauge(streams, g.Daemon.Status.Streams)
	out <- prometheus.MustNewConstMetric(restarts, prometheus.CounterValue, float64(g.Daemon.Restarts))
	for version, count := range g.Envoys {
		gauge(envoys, count, version)
	}
}
