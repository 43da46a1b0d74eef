// Package relay carries long-lived streams in a way that outlives the process.
//
// What the engine sends moves from its socket into a pipe and from there to the
// caller's socket, by splice(2) alone. No byte is ever in this process's memory,
// and the kernel does each move whole or not at all. So the stream's entire
// state is three descriptors: whoever holds copies of them can go on from the
// exact byte at which this process died.
//
// The other direction is a copy. It carries only uploads and the input of an
// exec, where a crash may repeat what was in flight.
package relay

import (
	"errors"
	"fmt"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// ErrClosed is the error of Lend for a stream that has ended.
var ErrClosed = errors.New("the stream is closed")

// ID names a stream in every process that holds it. It is the inode of the
// caller's socket.
type ID uint64

// FDs is a stream's state: the caller's socket, the upstream's, and the pipe.
// The sockets are non-blocking.
type FDs [3]int

const (
	caller = iota
	upstream
	pipe
)

// Close closes this copy of the descriptors, which does not end the stream.
func (f FDs) Close() {
	for _, fd := range f {
		_ = unix.Close(fd)
	}
}

// Stream is one connection being carried.
type Stream struct {
	id  ID
	fds FDs

	// lent keeps the descriptors open while Lend uses them.
	lent   sync.RWMutex
	closed bool

	// The rest is the Carrier's, under its lock.
	ended func()
	over  bool
	// held is how many bytes are in the pipe.
	held      int
	inputDone bool
	// armed is the events that each socket is waited on for.
	armed [2]uint32
}

// New makes a stream of two connections. It takes copies, so the caller still
// closes both.
func New(callerConn, upstreamConn syscall.Conn) (*Stream, error) {
	callerFD, callerErr := duplicate(callerConn)
	upstreamFD, upstreamErr := duplicate(upstreamConn)
	pipeFD, pipeErr := openPipe()
	fds := FDs{callerFD, upstreamFD, pipeFD}
	if err := errors.Join(callerErr, upstreamErr, pipeErr); err != nil {
		fds.Close()
		return nil, fmt.Errorf("set up a stream: %w", err)
	}
	return Adopt(fds)
}

// Adopt makes a stream of the descriptors that another process sent, and owns them.
func Adopt(fds FDs) (*Stream, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fds[caller], &stat); err != nil {
		fds.Close()
		return nil, fmt.Errorf("adopt a stream: %w", err)
	}
	return &Stream{id: ID(stat.Ino), fds: fds}, nil
}

// ID returns the stream's name.
func (s *Stream) ID() ID { return s.id }

// Lend calls use with the descriptors, unless the stream has ended.
func (s *Stream) Lend(use func(FDs) error) error {
	s.lent.RLock()
	defer s.lent.RUnlock()
	if s.closed {
		return ErrClosed
	}
	return use(s.fds)
}

// Close gives up this process's copy of a stream that is not being carried. It
// waits for Lend.
func (s *Stream) Close() {
	s.lent.Lock()
	defer s.lent.Unlock()
	if !s.closed {
		s.closed = true
		s.fds.Close()
	}
}

// openPipe returns one descriptor for both ends of a pipe, which saves a quarter
// of what a node's streams need.
func openPipe() (int, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return -1, err
	}
	defer unix.Close(ends[0])
	defer unix.Close(ends[1])
	return unix.Open("/proc/self/fd/"+strconv.Itoa(ends[0]), unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
}

// duplicate avoids File.Fd, which would make the socket blocking for all who share it.
func duplicate(conn syscall.Conn) (int, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return -1, err
	}
	copied := -1
	closed := raw.Control(func(fd uintptr) { copied, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	return copied, errors.Join(closed, err)
}
