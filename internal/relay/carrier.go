package relay

import (
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// The engine writes each log line by itself, and waking for each would cost as
// much as it spends on the line. So in a flood of small writes, the Carrier
// pauses between turns, for less time than the engine takes to fill its socket.
const (
	floodTurns = 16
	floodPause = 300 * time.Microsecond
	// bulkBytes in one turn is a transfer, which a pause would only slow.
	bulkBytes = 64 << 10
)

// Carrier moves the bytes of any number of streams, on one goroutine. A stream
// thus costs no stack, which would be most of a full node's daemon.
type Carrier struct {
	epoll int

	mu       sync.Mutex
	bySocket map[int]*Stream
	scratch  [32 << 10]byte
}

// NewCarrier returns a Carrier that runs for as long as the process does.
func NewCarrier() (*Carrier, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("set up the stream carrier: %w", err)
	}
	c := &Carrier{epoll: epoll, bySocket: map[int]*Stream{}}
	go c.run()
	return c, nil
}

// Start carries a stream until it ends. It then closes it and calls ended, on another goroutine.
func (c *Carrier) Start(s *Stream, ended func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.over {
		return
	}
	// The pipe may hold what a dead predecessor had taken but not passed on.
	s.held, _ = unix.IoctlGetInt(s.fds[pipe], unix.TIOCINQ)
	s.ended, s.armed = ended, wants{}
	for _, socket := range s.fds[:pipe] {
		c.bySocket[socket] = s
		if unix.EpollCtl(c.epoll, unix.EPOLL_CTL_ADD, socket, &unix.EpollEvent{Events: unix.EPOLLONESHOT, Fd: int32(socket)}) != nil {
			c.end(s)
			return
		}
	}
	c.turn(s)
}

// Pause stops carrying a stream, and leaves it whole for Start or for another process.
func (c *Carrier) Pause(s *Stream) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(s)
}

// Len is how many streams are being carried. It hangs if the Carrier does.
func (c *Carrier) Len() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.bySocket) / 2
}

func (c *Carrier) run() {
	events := make([]unix.EpollEvent, 128)
	for quickTurns := 0; ; {
		began := time.Now()
		n, _ := unix.EpollWait(c.epoll, events, -1) // it fails only when interrupted
		if quickTurns++; time.Since(began) > floodPause {
			quickTurns = 0
		}
		moved := 0
		for _, event := range events[:max(n, 0)] {
			moved += c.wake(int(event.Fd))
		}
		if quickTurns > floodTurns && moved < bulkBytes && n < len(events) {
			pause := unix.NsecToTimespec(floodPause.Nanoseconds())
			_ = unix.Nanosleep(&pause, nil) // time.Sleep rounds up to a millisecond
		}
	}
}

func (c *Carrier) wake(socket int) (moved int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.bySocket[socket]
	switch {
	case s == nil:
		return 0
	case socket == s.fds[caller]:
		s.armed[caller] = 0
	default:
		s.armed[upstream] = 0
	}
	return c.turn(s)
}

// turn moves what it can without waiting, and arms the sockets for the rest.
func (c *Carrier) turn(s *Stream) (moved int) {
	var next wants
	moved, open := s.moveOutput(&next)
	if !open {
		c.end(s)
		return moved
	}
	moved += s.moveInput(&next, c.scratch[:])
	for side, events := range next {
		// One shot, since a socket that has hung up is otherwise reported without end.
		if socket := s.fds[side]; events&^s.armed[side] != 0 {
			_ = unix.EpollCtl(c.epoll, unix.EPOLL_CTL_MOD, socket, &unix.EpollEvent{Events: events | unix.EPOLLONESHOT, Fd: int32(socket)})
			s.armed[side] = events
		}
	}
	return moved
}

func (c *Carrier) end(s *Stream) {
	c.remove(s)
	s.over = true
	for _, socket := range s.fds[:pipe] {
		// Closing is not enough: the peers would not notice while a copy is held elsewhere.
		_ = unix.Shutdown(socket, unix.SHUT_RDWR)
	}
	go func() {
		s.Close()
		s.ended()
	}()
}

func (c *Carrier) remove(s *Stream) {
	for _, socket := range s.fds[:pipe] {
		if c.bySocket[socket] == s {
			delete(c.bySocket, socket)
			_ = unix.EpollCtl(c.epoll, unix.EPOLL_CTL_DEL, socket, nil)
		}
	}
}
