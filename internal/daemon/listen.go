package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"connectguard/internal/config"
)

// bindPatience lets a daemon that was just killed close its sockets, and one
// whose state_dir was just wiped be found again.
const bindPatience = 2 * time.Second

type listener interface {
	net.Listener
	syscall.Conn
}

// listen opens every gate and the control socket, or none. It takes over the
// listeners that exist, so that no caller is ever refused, and returns the link
// to the daemon that had them.
func (s *server) listen(ctx context.Context, inherited listenerFDs) (*link, error) {
	predecessor := askForListeners(s.config.StateDir, inherited)
	patience, cancel := context.WithTimeout(ctx, bindPatience)
	defer cancel()
	for _, g := range s.gates {
		var err error
		for g.listener == nil {
			if g.listener, err = openListener(g.Listen, inherited); !errors.Is(err, syscall.EADDRINUSE) || !pause(patience, 50*time.Millisecond) {
				break
			}
			if predecessor == nil {
				predecessor = findPredecessor(g.Listen, inherited)
			}
		}
		if err != nil {
			return nil, &config.Error{Key: string(g.Name) + ".listen", Value: string(g.Listen), Problem: fmt.Sprintf("must be an address that is free to listen on (%v)", err)}
		}
	}

	s.succession.Lock()
	defer s.succession.Unlock()
	if err := s.openControl(); err != nil {
		return nil, &config.Error{Key: "state_dir", Value: s.config.StateDir, Problem: fmt.Sprintf("must have room for a socket (%v)", err)}
	}
	for _, g := range s.gates {
		go g.proxy.Serve(ctx, g.listener)
	}
	return predecessor, nil
}

func openListener(endpoint config.Endpoint, inherited listenerFDs) (listener, error) {
	socket := endpoint.Socket()
	fd, found := inherited[socket]
	if !found || missing(endpoint) {
		return bind(endpoint)
	}
	delete(inherited, socket)
	file := os.NewFile(uintptr(fd), socket)
	defer file.Close()
	return asListener(net.FileListener(file))
}

func bind(endpoint config.Endpoint) (listener, error) {
	if endpoint.Network() == "unix" {
		if err := os.MkdirAll(filepath.Dir(endpoint.Addr()), 0o700); err != nil {
			return nil, err
		}
		removeDeadSocket(endpoint.Addr())
	}
	return asListener(new(net.ListenConfig).Listen(context.Background(), endpoint.Network(), endpoint.Addr()))
}

func asListener(opened net.Listener, err error) (listener, error) {
	switch l := opened.(type) {
	case *net.UnixListener:
		l.SetUnlinkOnClose(false) // others hold copies
		return l, nil
	case *net.TCPListener:
		return l, nil
	}
	return nil, err
}

// removeDeadSocket leaves alone a file that is no socket, and a socket that
// somebody serves: the setting might name the engine's own.
func removeDeadSocket(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode()&os.ModeSocket == 0 {
		return
	}
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
	if err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path)
	}
}

// missing reports whether a Unix socket's file is gone.
func missing(endpoint config.Endpoint) bool {
	if endpoint.Network() != "unix" {
		return false
	}
	_, err := os.Lstat(endpoint.Addr())
	return errors.Is(err, fs.ErrNotExist)
}

// repairSockets makes anew the sockets whose files were removed. Open
// connections do not depend on those. A failure is tried again at the next upkeep.
func (s *server) repairSockets() {
	for _, g := range s.gates {
		if g.listener == nil || !missing(g.Listen) {
			continue
		}
		fresh, err := bind(g.Listen)
		if err != nil {
			continue
		}
		s.mu.Lock()
		_ = g.listener.Close()
		g.listener = fresh
		for _, h := range s.holders {
			h.needsListeners = true
		}
		s.wakeHolders()
		s.mu.Unlock()
		go g.proxy.Serve(context.Background(), fresh)
		s.log.Warn("a gate's socket was removed; made it again", "socket", string(g.Listen))
	}
}

// sendListeners passes over a listener that a drain or a repair has just closed.
func (s *server) sendListeners(to *link) error {
	for _, g := range s.gates {
		s.mu.Lock()
		current := g.listener
		s.mu.Unlock()
		if current == nil {
			continue
		}
		if err := to.sendWith(frame{Kind: kindListener, Socket: g.Listen.Socket()}, current); err != nil && !errors.Is(err, net.ErrClosed) {
			return err
		}
	}
	return nil
}
