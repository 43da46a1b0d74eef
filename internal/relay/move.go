package relay

import (
	"errors"

	"golang.org/x/sys/unix"
)

const (
	// spliceBytes is more than a pipe holds, so each move takes all that it can.
	spliceBytes = 1 << 20
	// maxMoves ends a busy stream's turn, so that it starves no other.
	maxMoves = 64
)

// wants is the events on each socket that a stream needs in order to go on.
type wants [2]uint32

// moveOutput passes on what the upstream has sent. It returns how many bytes it
// took, and false once the stream is over.
func (s *Stream) moveOutput(next *wants) (taken int, open bool) {
	for range maxMoves {
		from, to := s.fds[upstream], s.fds[pipe]
		if s.held > 0 {
			from, to = s.fds[pipe], s.fds[caller]
		}
		moved, err := unix.Splice(from, nil, to, nil, spliceBytes, unix.SPLICE_F_NONBLOCK)
		if notNow(err) {
			// A predecessor that is still leaving may have used the pipe too.
			s.held, _ = unix.IoctlGetInt(s.fds[pipe], unix.TIOCINQ)
			break
		}
		if err != nil || moved == 0 {
			return taken, false
		}
		if s.held > 0 {
			s.held = max(s.held-int(moved), 0)
		} else {
			s.held, taken = int(moved), taken+int(moved)
		}
	}
	if s.held > 0 {
		next[caller] |= unix.EPOLLOUT
	} else {
		next[upstream] |= unix.EPOLLIN
	}
	return taken, true
}

// moveInput passes on what the caller has sent, and returns how much. It takes
// from the socket only what the upstream has accepted, so it keeps no bytes either.
func (s *Stream) moveInput(next *wants, scratch []byte) (sent int) {
	for moves := 0; !s.inputDone; moves++ {
		n, _, err := unix.Recvfrom(s.fds[caller], scratch, unix.MSG_PEEK)
		if notNow(err) || moves == maxMoves {
			next[caller] |= unix.EPOLLIN
			break
		}
		if err == nil && n > 0 {
			if n, err = unix.SendmsgN(s.fds[upstream], scratch[:n], nil, nil, unix.MSG_NOSIGNAL); notNow(err) {
				next[upstream] |= unix.EPOLLOUT
				break
			}
		}
		if err != nil || n == 0 {
			// The caller has no more to say, or has gone. The upstream decides
			// which: an exec goes on without input, a wait ends.
			_ = unix.Shutdown(s.fds[upstream], unix.SHUT_WR)
			s.inputDone = true
			break
		}
		_, _ = unix.Read(s.fds[caller], scratch[:n])
		sent += n
	}
	return sent
}

func notNow(err error) bool { return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) }
