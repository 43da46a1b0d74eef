// Package relay carries long-lived streams in a way that outlives the process.
//
// What the engine sends moves from its socket into a pipe and from there to the
// caller's socket, by splice(2) alone. No byte is ever in this process's memory,
// and the kernel does each move whole or not at all. So the stream's entire
// state is three descriptors: whoever holds copies of them can go on from the
// exact byte at which this process died.
//
// The other direction is an ordinary copy. It carries only uploads and the
// input of an exec, where a crash may lose what was in flight.
package relay

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// ID names a stream in every process that holds it. It is the inode of the
// caller's socket.
type ID uint64

// FDs is a stream's state: the caller's socket, the upstream's, and the pipe.
type FDs [3]int

// Close closes this copy of the descriptors, which does not end the stream.
func (f FDs) Close() {
	for _, fd := range f {
		_ = unix.Close(fd)
	}
}

// spliceBytes is more than a pipe holds, so each move takes all that it can.
const spliceBytes = 1 << 20

var copyBuffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}

// Stream is one connection being carried.
type Stream struct {
	id                     ID
	caller, upstream, pipe *os.File
	pumps                  sync.WaitGroup
}

// New makes a stream of two connections. It takes copies, so the caller still
// closes both.
func New(caller, upstream syscall.Conn) (*Stream, error) {
	callerFD, callerErr := duplicate(caller)
	upstreamFD, upstreamErr := duplicate(upstream)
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
	if err := unix.Fstat(fds[0], &stat); err != nil {
		fds.Close()
		return nil, fmt.Errorf("adopt a stream: %w", err)
	}
	file := func(i int) *os.File { return os.NewFile(uintptr(fds[i]), "stream") }
	return &Stream{id: ID(stat.Ino), caller: file(0), upstream: file(1), pipe: file(2)}, nil
}

// ID returns the stream's name.
func (s *Stream) ID() ID { return s.id }

// Lend calls use with the descriptors, unless the stream has ended.
func (s *Stream) Lend(use func(FDs) error) error {
	return control(s.caller, func(caller int) error {
		return control(s.upstream, func(upstream int) error {
			return control(s.pipe, func(pipe int) error { return use(FDs{caller, upstream, pipe}) })
		})
	})
}

// Start carries the stream until it ends, and then calls ended.
func (s *Stream) Start(ended func()) {
	s.pumps.Go(s.pumpUp)
	s.pumps.Go(func() {
		if err := s.pumpDown(); errors.Is(err, os.ErrDeadlineExceeded) {
			return // paused
		}
		// Closing is not enough: the peers would not notice while a copy is held elsewhere.
		shutdown(s.caller, unix.SHUT_RDWR)
		shutdown(s.upstream, unix.SHUT_RDWR)
		s.Close()
		ended()
	})
}

// Pause stops carrying the stream, and leaves it whole for Start or for another process.
func (s *Stream) Pause() {
	s.setDeadline(time.Unix(1, 0))
	s.pumps.Wait()
	s.setDeadline(time.Time{})
}

// Close gives up this process's copy of the stream.
func (s *Stream) Close() {
	_, _, _ = s.caller.Close(), s.upstream.Close(), s.pipe.Close()
}

func (s *Stream) setDeadline(t time.Time) {
	_, _ = s.caller.SetDeadline(t), s.upstream.SetDeadline(t)
}

func (s *Stream) pumpDown() error {
	from, fromErr := s.upstream.SyscallConn()
	to, toErr := s.caller.SyscallConn()
	if err := errors.Join(fromErr, toErr); err != nil {
		return err
	}
	return control(s.pipe, func(pipe int) error {
		// The pipe may hold what a dead predecessor had taken but not passed on.
		held, err := unix.IoctlGetInt(pipe, unix.TIOCINQ)
		var moved int64
		move := func(in, out int) bool {
			for err = unix.EINTR; errors.Is(err, unix.EINTR); {
				moved, err = unix.Splice(in, nil, out, nil, spliceBytes, unix.SPLICE_F_NONBLOCK)
			}
			return !errors.Is(err, unix.EAGAIN)
		}
		var pace pacer
		fill := func(socket uintptr) bool {
			return move(int(socket), pipe) || (pace.waitOutBurst() && move(int(socket), pipe))
		}
		drain := func(socket uintptr) bool { return move(pipe, int(socket)) }

		for err == nil {
			var waitErr error
			if held > 0 {
				waitErr = to.Write(drain)
				held -= int(moved)
			} else {
				waitErr = from.Read(fill)
				held = int(moved)
				pace.moved(held)
			}
			if waitErr != nil {
				return waitErr
			}
			if err == nil && moved == 0 {
				return io.EOF
			}
		}
		return err
	})
}

// pumpUp holds a buffer only while there is input, which for most streams is never.
func (s *Stream) pumpUp() {
	from, err := s.caller.SyscallConn()
	for err == nil {
		var buffer *[32 << 10]byte
		var n int
		err = from.Read(func(socket uintptr) bool {
			buffer, _ = copyBuffers.Get().(*[32 << 10]byte)
			var readErr error
			if n, readErr = unix.Read(int(socket), buffer[:]); errors.Is(readErr, unix.EAGAIN) {
				copyBuffers.Put(buffer)
				buffer = nil
			}
			return buffer != nil
		})
		if err != nil {
			return
		}
		if n > 0 {
			_, err = s.upstream.Write(buffer[:n])
		} else {
			// The caller has no more to say, or has gone. The upstream decides
			// which: an exec goes on without input, a wait ends.
			shutdown(s.upstream, unix.SHUT_WR)
			err = io.EOF
		}
		copyBuffers.Put(buffer)
	}
}

// openPipe returns one descriptor for both ends of a pipe, which saves a quarter
// of what a node's streams need. It is a blocking one, to stay out of Go's poller;
// each splice asks not to block.
func openPipe() (int, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return -1, err
	}
	defer unix.Close(ends[0])
	defer unix.Close(ends[1])
	return unix.Open("/proc/self/fd/"+strconv.Itoa(ends[0]), unix.O_RDWR|unix.O_CLOEXEC, 0)
}

func duplicate(conn syscall.Conn) (int, error) {
	copied := -1
	err := control(conn, func(fd int) (err error) {
		copied, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	return copied, err
}

func shutdown(socket syscall.Conn, how int) {
	_ = control(socket, func(fd int) error { return unix.Shutdown(fd, how) })
}

// ErrClosed is the error of Lend for a stream that has ended.
var ErrClosed = errors.New("the descriptor is closed")

// control keeps the descriptor open during use. File.Fd would also make it
// blocking, for every process that shares it.
func control(conn syscall.Conn, use func(fd int) error) error {
	raw, err := conn.SyscallConn()
	if err != nil || raw.Control(func(fd uintptr) { err = use(int(fd)) }) != nil {
		return ErrClosed
	}
	return err
}
