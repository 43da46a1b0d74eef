package daemon

import (
	"errors"
	"net"
	"os"
	"time"
)

// controlSocket is where the plugin, the CLI and a successor reach the daemon.
type controlSocket struct {
	listener *net.UnixListener
	path     string
	file     os.FileInfo
}

// openControl takes the socket's name from whoever had it, in one step.
func (s *server) openControl() error {
	path := controlPath(s.config.StateDir)
	temp := path + ".new"
	_ = os.Remove(temp)
	listener, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: temp})
	if err != nil {
		return err
	}
	listener.SetUnlinkOnClose(false)
	file, err := os.Stat(temp)
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = listener.Close()
		return err
	}

	if s.control != nil {
		_ = s.control.listener.Close()
	}
	s.control = &controlSocket{listener, path, file}
	go s.serveControl(listener)
	return nil
}

// ours reports whether the path still leads to this socket.
func (c *controlSocket) ours() bool {
	current, err := os.Stat(c.path)
	return err == nil && os.SameFile(current, c.file)
}

// close removes the file, unless it is a successor's by now.
func (c *controlSocket) close() {
	if c.ours() {
		_ = os.Remove(c.path)
	}
	_ = c.listener.Close()
}

func (s *server) serveControl(listener *net.UnixListener) {
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(100 * time.Millisecond)
			continue
		}
		go s.answer(&link{UnixConn: conn})
	}
}

func (s *server) answer(caller *link) {
	request, err := caller.receive(callTimeout)
	request.closeFDs()
	// The file's mode should see to this, but what passes here is root on the host.
	if peer, peerErr := caller.peer(); err != nil || peerErr != nil || (peer.Uid != 0 && int(peer.Uid) != os.Geteuid()) {
		request.Kind = ""
	}

	switch request.Kind {
	case kindStop:
		s.drain("a request to stop")
		fallthrough
	case kindStatus:
		_ = caller.send(frame{Kind: kindStatus, Status: new(s.status())})
	case kindHold:
		s.serveHolder(caller)
	case kindSucceed:
		if s.handOver(caller) {
			return // the link stays, for streams that begin from now on
		}
	default:
	}
	_ = caller.Close()
}
