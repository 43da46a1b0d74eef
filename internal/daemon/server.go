package daemon

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"connectguard/hook"
	"connectguard/internal/config"
	"connectguard/internal/consul"
	"connectguard/internal/gate"
	"connectguard/internal/relay"
	"connectguard/internal/version"
)

const (
	upkeepInterval = 250 * time.Millisecond
	// retirementLimit outlasts Consul's longest blocking query. Streams have gone
	// to the successor, so only such requests can keep a retired daemon.
	retirementLimit = 11 * time.Minute
	// tidyInterval is how often memory that a burst left behind is given back.
	tidyInterval = 30 * time.Second
)

// server is the running daemon.
type server struct {
	id          string
	config      config.Config
	started     time.Time
	log         hclog.Logger
	logFile     *logFile
	guard       *hook.Guard
	gates       []*servedGate
	carrier     *relay.Carrier
	engineLimit int
	tidied      time.Time

	// succession keeps repairs, drains and handovers apart.
	succession sync.Mutex
	control    *controlSocket
	displaced  time.Time

	mu       sync.Mutex
	streams  map[relay.ID]*relay.Stream
	holders  []*holder
	reports  []frame // for the newest holder; see report
	draining bool
	// successor takes the streams that begin after a handover.
	successor *link
	retired   time.Time
	// movedTo is the successor's state_dir.
	movedTo string
}

// servedGate is a gate and its listener, which is nil once the daemon drains.
type servedGate struct {
	config.Gate
	proxy    *gate.Gate
	listener listener
}

func newServer(id string, c config.Config) (*server, error) {
	s := &server{id: id, config: c, started: time.Now(), tidied: time.Now(), streams: map[relay.ID]*relay.Stream{}}
	s.logFile = &logFile{path: logPath(c.StateDir), forward: func(line []byte) { s.report(frame{Kind: kindLog, Log: line}) }}
	s.log = hclog.New(&hclog.LoggerOptions{Output: s.logFile, JSONFormat: true, JSONEscapeDisabled: true, Level: hclog.Info})

	var err error
	s.guard, err = hook.New(c, s.log, func(a hook.Admission) { s.report(frame{Kind: kindAdmission, Admission: &a}) })
	if err != nil {
		return nil, err
	}
	if s.carrier, err = relay.NewCarrier(); err != nil {
		return nil, err
	}
	var consulLimit int
	s.engineLimit, consulLimit = connectionLimits(raiseFileLimit())
	for _, g := range c.Gates() {
		options := gate.Options{Name: string(g.Name), Log: s.log.With("gate", string(g.Name))}
		if g.Name == config.ConsulGate {
			agent := consul.NewLink(c.Consul)
			options.Dial, options.TLS, options.Intercept = agent.Dial, agent.GateTLS(), s.guard.InterceptConsul
			options.Room = func() int { return consulLimit }
		} else {
			door, err := s.guard.Engine(g.Name)
			if err != nil {
				return nil, err
			}
			options.Dial, options.Intercept, options.IsStream = dialer(g.Upstream), door.Intercept, door.IsStream
			options.Carry, options.Room = s.carryNew, s.engineRoom
		}
		s.gates = append(s.gates, &servedGate{Gate: g, proxy: gate.New(options)})
	}
	return s, nil
}

// dialer waits out a full queue on a Unix socket, where a dial fails at once.
func dialer(engine config.Endpoint) func(context.Context) (net.Conn, error) {
	return func(ctx context.Context) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		for {
			conn, err := new(net.Dialer).DialContext(ctx, engine.Network(), engine.Addr())
			if !errors.Is(err, syscall.EAGAIN) || !pause(ctx, 10*time.Millisecond) {
				return conn, err
			}
		}
	}
}

func (s *server) engineRoom() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.engineLimit - len(s.streams)
}

func (s *server) carryNew(caller, upstream net.Conn) error {
	callerSocket, callerOK := caller.(syscall.Conn)
	upstreamSocket, upstreamOK := upstream.(syscall.Conn)
	if !callerOK || !upstreamOK {
		return errors.New("a stream needs plain sockets")
	}
	stream, err := relay.New(callerSocket, upstreamSocket)
	if err == nil {
		s.carry(stream)
	}
	return err
}

// adopt carries the stream in a frame, and drops any other frame.
func (s *server) adopt(f frame) {
	if f.Kind != kindStream || len(f.fds) != len(relay.FDs{}) {
		f.closeFDs()
		return
	}
	if stream, err := relay.Adopt(relay.FDs(f.fds)); err == nil {
		s.carry(stream)
	}
}

func (s *server) carry(stream *relay.Stream) {
	s.mu.Lock()
	if successor := s.successor; successor != nil {
		s.mu.Unlock()
		if successor.sendStream(stream) == nil {
			stream.Close()
			return
		}
		s.mu.Lock()
	}
	defer s.mu.Unlock()
	id := stream.ID()
	if s.streams[id] != nil { // both a plugin and a predecessor sent it
		stream.Close()
		return
	}
	s.streams[id] = stream
	s.tellHolders(id, stream)
	s.pump(stream)
}

func (s *server) pump(stream *relay.Stream) {
	s.carrier.Start(stream, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.streams, stream.ID())
		s.tellHolders(stream.ID(), nil)
	})
}

func (s *server) status() Status {
	status := Status{Version: version.Version, ID: s.id, PID: os.Getpid(), Started: s.started, Goroutines: runtime.NumGoroutine()}
	for _, g := range s.gates {
		status.Gates = append(status.Gates, GateStatus{g.Name, g.Listen, g.Upstream, g.proxy.Stats()})
	}
	status.Streams = s.carrier.Len()
	s.mu.Lock()
	defer s.mu.Unlock()
	status.Draining, status.Kept = s.draining, len(s.holders) > 0
	return status
}

// drain stops taking connections. A plugin that sees this starts a successor.
func (s *server) drain(cause string) {
	s.succession.Lock()
	defer s.succession.Unlock()
	s.stopListening()
	s.log.Info("draining: ending when the last stream does", "cause", cause, "streams", s.status().Streams)
}

func (s *server) stopListening() {
	s.mu.Lock()
	s.draining = true
	for _, g := range s.gates {
		if g.listener != nil {
			_ = g.listener.Close()
			g.listener = nil
		}
	}
	s.wakeHolders()
	s.mu.Unlock()
	for _, g := range s.gates {
		g.proxy.Drain()
	}
}

// upkeep repairs what a wipe of state_dir took, and reports whether the daemon
// still has work.
func (s *server) upkeep() bool {
	s.succession.Lock()
	defer s.succession.Unlock()
	status := s.status()
	if s.retired.IsZero() {
		s.keepControl(status.Draining)
		s.repairSockets()
		s.guard.Repair()
		s.logFile.repair()
	}
	if time.Since(s.tidied) > tidyInterval {
		s.tidied = time.Now()
		debug.FreeOSMemory()
	}

	work := status.Streams
	for _, g := range status.Gates {
		work += g.Connections
	}
	overdue := !s.retired.IsZero() && status.Streams == 0 && time.Since(s.retired) > retirementLimit
	if !status.Draining || (work > 0 && !overdue) {
		return true
	}
	s.log.Info("ended", "pid", status.PID)
	s.control.close()
	return false
}
