package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"connectguard/hook"
	"connectguard/internal/config"
	"connectguard/internal/relay"
)

// Two releases meet on the control socket at every upgrade and rollback. So new
// kinds and fields may be added, and are ignored by whoever does not know them;
// none may change its meaning.
const wireVersion = 1

const (
	// maxFrameBytes fits the kernel's default socket buffer.
	maxFrameBytes = 192 << 10
	// callTimeout is how long a daemon may be silent before it counts as hung.
	callTimeout = 4 * time.Second
)

type kind string

const (
	// The first frame on a connection to the control socket is one of these.
	kindStatus  kind = "status" // also the answer, and a Keeper's heartbeat
	kindStop    kind = "stop"
	kindHold    kind = "hold"
	kindSucceed kind = "succeed"

	kindLaunch    kind = "launch"   // how to start this daemon; to a Keeper, with the binary
	kindListener  kind = "listener" // with its descriptor
	kindStream    kind = "stream"   // with its three descriptors
	kindClosed    kind = "closed"
	kindRetire    kind = "retire" // a successor serves now, from StateDir
	kindAdmission kind = "admission"
	kindLog       kind = "log"
	kindEnd       kind = "end" // ends a batch, or answers one; with Error if it failed
)

// frame is one packet on a SOCK_SEQPACKET socket.
type frame struct {
	Version   int             `json:"version"`
	Kind      kind            `json:"kind"`
	ID        string          `json:"id,omitempty"`
	Config    *config.Config  `json:"config,omitempty"`
	Status    *Status         `json:"status,omitempty"`
	Socket    string          `json:"socket,omitempty"`
	Stream    relay.ID        `json:"stream,omitempty"`
	StateDir  string          `json:"state_dir,omitempty"`
	Admission *hook.Admission `json:"admission,omitempty"`
	Log       json.RawMessage `json:"log,omitempty"`
	Error     string          `json:"error,omitempty"`

	// fds came with the frame, and are the receiver's to close.
	fds []int
}

func (f *frame) closeFDs() {
	for _, fd := range f.fds {
		_ = unix.Close(fd)
	}
}

// link is one end of a control connection. Any goroutine may send; one receives.
type link struct {
	*net.UnixConn
	packet, rights []byte
}

func linkFromFD(fd int) (*link, error) {
	file := os.NewFile(uintptr(fd), "link")
	defer file.Close()
	conn, err := net.FileConn(file)
	if socket, ok := conn.(*net.UnixConn); ok {
		return &link{UnixConn: socket}, nil
	}
	return nil, fmt.Errorf("descriptor %d is not a Unix socket: %w", fd, err)
}

// call connects to the daemon in stateDir and sends the first frame.
func call(stateDir string, request kind) (*link, error) {
	conn, err := net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: controlPath(stateDir)})
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, fmt.Errorf("%w in %s", ErrNotRunning, stateDir)
	}
	if err != nil {
		return nil, fmt.Errorf("connect to the daemon: %w", err)
	}
	l := &link{UnixConn: conn}
	if err := l.send(frame{Kind: request}); err != nil {
		_ = l.Close()
		return nil, err
	}
	return l, nil
}

func (l *link) send(f frame, fds ...int) error {
	f.Version = wireVersion
	packet, err := json.Marshal(f)
	if err != nil {
		return err
	}
	if len(packet) > maxFrameBytes {
		return fmt.Errorf("%w: the %s has %d bytes, and the limit is %d", errTooLarge, f.Kind, len(packet), maxFrameBytes)
	}
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_ = l.SetWriteDeadline(time.Now().Add(2 * callTimeout))
	_, _, err = l.WriteMsgUnix(packet, rights, nil)
	return err
}

var errTooLarge = errors.New("too large for the control socket")

// sendStream sends nothing for a stream that has ended.
func (l *link) sendStream(stream *relay.Stream) error {
	err := stream.Lend(func(fds relay.FDs) error { return l.send(frame{Kind: kindStream, Stream: stream.ID()}, fds[:]...) })
	if errors.Is(err, relay.ErrClosed) {
		return nil
	}
	return err
}

// sendWith sends a frame with a copy of a file's or a listener's descriptor.
func (l *link) sendWith(f frame, file syscall.Conn) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = l.send(f, int(fd)) }); closed != nil {
		return closed
	}
	return err
}

// receive waits for one frame; with a zero timeout, for ever.
func (l *link) receive(timeout time.Duration) (frame, error) {
	if l.packet == nil {
		l.packet, l.rights = make([]byte, maxFrameBytes), make([]byte, unix.CmsgSpace(len(relay.FDs{})*4))
	}
	var deadline time.Time
	if timeout > 0 {
		deadline = time.Now().Add(timeout)
	}
	_ = l.SetReadDeadline(deadline)
	n, rightsLen, _, _, err := l.ReadMsgUnix(l.packet, l.rights)
	if errors.Is(err, syscall.ECONNRESET) { // the peer died, but what it sent before is still queued
		n, rightsLen, _, _, err = l.ReadMsgUnix(l.packet, l.rights)
	}
	if err != nil {
		return frame{}, err
	}
	if n == 0 {
		return frame{}, io.EOF
	}

	var f frame
	messages, _ := unix.ParseSocketControlMessage(l.rights[:rightsLen])
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i])
		f.fds = append(f.fds, fds...)
	}
	if err := json.Unmarshal(l.packet[:n], &f); err != nil {
		f.closeFDs()
		return frame{}, fmt.Errorf("read a control frame: %w", err)
	}
	return f, nil
}

// receiveBatch passes each frame to take, up to the one that ends the batch.
func (l *link) receiveBatch(timeout time.Duration, take func(frame)) error {
	for {
		f, err := l.receive(timeout)
		switch {
		case err != nil:
			return err
		case f.Kind != kindEnd:
			take(f)
		case f.Error != "":
			return errors.New(f.Error)
		default:
			return nil
		}
	}
}

// peer returns the process at the other end. For a caller, that is the one that
// made the listener, which is why no daemon inherits the control socket.
func (l *link) peer() (*unix.Ucred, error) {
	raw, err := l.SyscallConn()
	if err != nil {
		return nil, err
	}
	var peer *unix.Ucred
	if closed := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); closed != nil {
		return nil, closed
	}
	return peer, err
}

// killPeer ends a daemon that does not answer. The open connection shows that
// the pid is still the daemon's.
func (l *link) killPeer() error {
	peer, err := l.peer()
	if err != nil {
		return err
	}
	if peer.Pid <= 0 {
		return errors.New("the daemon is in another PID namespace")
	}
	if err := unix.Kill(int(peer.Pid), unix.SIGKILL); err != nil {
		return err
	}
	// Its descriptors are closed by the time that this connection ends.
	_ = l.receiveBatch(callTimeout, func(f frame) { f.closeFDs() })
	return nil
}

// listenerFDs is descriptors of listeners, by config.Endpoint.Socket.
type listenerFDs map[string]int

// take keeps the descriptor of a listener frame, and closes any other frame's.
func (held listenerFDs) take(f frame) {
	if f.Kind != kindListener || len(f.fds) != 1 {
		f.closeFDs()
		return
	}
	if old, found := held[f.Socket]; found {
		_ = unix.Close(old)
	}
	held[f.Socket] = f.fds[0]
}

func (held listenerFDs) close() {
	for socket, fd := range held {
		_ = unix.Close(fd)
		delete(held, socket)
	}
}
