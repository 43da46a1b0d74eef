// Package gate is an HTTP/1 proxy that lets a hook see, edit or refuse a few
// requests, and passes everything else on as the very bytes that it received.
//
// Each caller's connection gets one connection to the upstream, and the two end
// together. So the caller sees the upstream's own answers, limits, timeouts and
// disconnects, and the gate adds none. net/http parses both directions, but only
// to find where messages begin and end; whatever it cannot parse passes too.
package gate

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
)

const (
	// MaxBodyBytes is the largest body that a hook sees. A larger one passes unchecked.
	MaxBodyBytes = 2 << 20
	// smallBytes is what any connection may make the gate hold. A longer head passes
	// unparsed, and only maxLargeBodies longer bodies are judged at once.
	smallBytes     = 64 << 10
	maxLargeBodies = 16

	// maxTurnedAway bounds the callers that are being told about the limit.
	maxTurnedAway = 128
)

// Verdict is a hook's answer. The zero value passes the request unchanged.
type Verdict struct {
	// Body replaces the request's body.
	Body []byte
	// Status, if set, answers the request with Message in place of the upstream.
	Status  int
	Message string
}

// Hook judges one request's body.
type Hook func(ctx context.Context, body []byte) Verdict

// Options says what a gate stands before and which requests matter.
type Options struct {
	// Name names the upstream in messages.
	Name string
	Dial func(context.Context) (net.Conn, error)
	// TLS, if set, is served to callers.
	TLS *tls.Config
	// Intercept sees each request's head, and returns a hook for its body or nil.
	Intercept func(*http.Request) Hook
	// IsStream picks the requests whose connections go to Carry. Each is the last
	// on its connection. Both may be nil.
	IsStream func(*http.Request) bool
	// Carry takes over from copies of both connections.
	Carry func(caller, upstream net.Conn) error
	// Room is how many connections the gate may have now.
	Room func() int
	Log  hclog.Logger
}

// Stats is a gate's recent past.
type Stats struct {
	Connections int `json:"connections"`
	// Busy counts the connections with a request under way.
	Busy        int       `json:"busy"`
	LastRequest time.Time `json:"last_request,omitzero"`
}

// Gate serves any number of listeners for one upstream.
type Gate struct {
	Options
	lastRequest atomic.Int64
	turnedAway  atomic.Int32
	largeBodies atomic.Int32
	draining    atomic.Bool

	mu    sync.Mutex
	conns map[*conn]struct{}
}

// New returns a gate that serves nothing yet.
func New(options Options) *Gate {
	return &Gate{Options: options, conns: map[*conn]struct{}{}}
}

// Serve takes connections until the listener is closed.
func (g *Gate) Serve(ctx context.Context, listener net.Listener) {
	for {
		caller, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors or memory, which passes
			g.Log.Error("cannot accept a connection", "error", err)
			time.Sleep(100 * time.Millisecond)
			continue
		}
		if g.TLS != nil {
			caller = tls.Server(caller, g.TLS)
		}
		g.admit(ctx, newConn(g, caller))
	}
}

func (g *Gate) admit(ctx context.Context, c *conn) {
	room := g.Room()
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.conns) >= room {
		go g.turnAway(c)
		return
	}
	g.conns[c] = struct{}{}
	go func() {
		c.serve(ctx)
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.conns, c)
	}()
}

func (g *Gate) turnAway(c *conn) {
	defer c.caller.Close()
	defer g.turnedAway.Add(-1)
	if g.turnedAway.Add(1) > maxTurnedAway {
		return
	}
	_ = c.caller.SetDeadline(time.Now().Add(time.Second))
	_, _ = c.requests.next() // a caller may not read before it has written
	c.answer(http.StatusServiceUnavailable, "connectguard: the "+g.Name+" gate is at its limit of open connections; try again")
}

// Drain makes every connection end after the request that it is serving, or
// after a short quiet. The caller closes the listeners.
func (g *Gate) Drain() {
	g.draining.Store(true)
	g.mu.Lock()
	defer g.mu.Unlock()
	for c := range g.conns {
		c.leaveIfIdle()
	}
}

// Stats returns the gate's state.
func (g *Gate) Stats() Stats {
	g.mu.Lock()
	defer g.mu.Unlock()
	stats := Stats{Connections: len(g.conns)}
	for c := range g.conns {
		if c.busy() {
			stats.Busy++
		}
	}
	if nanos := g.lastRequest.Load(); nanos != 0 {
		stats.LastRequest = time.Unix(0, nanos)
	}
	return stats
}
