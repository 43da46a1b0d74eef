// Package hook is the doors through which a Connect task passes as it starts:
// its registration in Consul, its container's creation, and StartTask. Each door
// gathers facts, asks package rules, and applies the node's policy.
//
// A door never fails. A fact that cannot be had, and even a panic, becomes a
// could-not-check finding, which on_error decides.
package hook

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"runtime/debug"
	"sync/atomic"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/singleflight"

	"connectguard/internal/config"
	"connectguard/internal/consul"
	"connectguard/internal/host"
	"connectguard/internal/store"
)

// Guard is what the doors of one process share.
type Guard struct {
	config config.Config
	log    hclog.Logger
	report func(Admission)

	consul     *api.Client
	agentReads singleflight.Group
	agentSeen  atomic.Pointer[seenAddress]
	host       hostFacts
	patience   patience

	ledger *store.Store[registration]
	probes *store.Store[probeResult]
}

// hostFacts is how a Guard sees this machine.
type hostFacts struct {
	network func() (host.Network, error)
	ports   func(allocID string) (host.Ports, error)
	resolve func(ctx context.Context, name string) ([]netip.Addr, error)
}

// Bounds on the records under state_dir; each is far above what one node runs.
const (
	maxRegistrations = 16384
	maxProbes        = 1024
)

// New returns a Guard that logs each admission and passes it to report, which
// must not block.
func New(c config.Config, log hclog.Logger, report func(Admission)) (*Guard, error) {
	client, err := consul.NewClient(c.Consul)
	if err != nil {
		return nil, err
	}
	return &Guard{
		config: c, log: log, report: report, consul: client, patience: defaultPatience,
		host: hostFacts{
			network: host.ReadNetwork,
			ports:   func(allocID string) (host.Ports, error) { return host.ReadPorts(host.CNIResults, allocID) },
			resolve: func(ctx context.Context, name string) ([]netip.Addr, error) {
				return net.DefaultResolver.LookupNetIP(ctx, "ip", name)
			},
		},
		ledger: openLedger(c.StateDir, log),
		probes: store.New[probeResult](filepath.Join(c.StateDir, "images"), maxProbes, log),
	}, nil
}

// Repair restores the Guard's records after state_dir was wiped or full.
func (g *Guard) Repair() {
	g.ledger.Repair()
	g.probes.Repair()
}

// Consul returns the Guard's client, so that one process keeps one small pool
// of connections to the agent.
func (g *Guard) Consul() *api.Client { return g.consul }

// safely turns a panic in get into an error.
func safely[T any](log hclog.Logger, get func() (T, error)) (value T, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			log.Error("panic in a hook", "panic", cause, "stack", string(debug.Stack()))
			err = &factError{fmt.Errorf("internal error: %v", cause), "report this, with the stack from Nomad's log"}
		}
	}()
	return get()
}

// async starts get, and returns the function that waits for it.
func async[T any](log hclog.Logger, get func() (T, error)) func() (T, error) {
	var value T
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		value, err = safely(log, get)
	}()
	return func() (T, error) {
		<-done
		return value, err
	}
}

// shared runs get once for all who ask for key at the same time. It goes on when
// a caller gives up, so get must bound itself.
func shared[T any](ctx context.Context, log hclog.Logger, group *singleflight.Group, key string, get func(context.Context) (T, error)) (T, error) {
	result := group.DoChan(key, func() (any, error) {
		return safely(log, func() (T, error) { return get(context.WithoutCancel(ctx)) })
	})
	select {
	case done := <-result:
		value, _ := done.Val.(T)
		return value, done.Err
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
}
