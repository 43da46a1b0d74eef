package daemon

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"connectguard/internal/config"
)

// Command is the argument that makes the binary a daemon. The state directory
// follows it, for `ps` and for a successor that has another.
const Command = "daemon"

// startTimeout covers the handover of a full node's streams on a busy host.
const startTimeout = 25 * time.Second

// launch is all that it takes to start one particular daemon. The binary is an
// open file, since its path may hold another release by now.
type launch struct {
	id     string
	binary *os.File
	config config.Config
}

func ownLaunch(c config.Config) (launch, error) {
	binary, err := os.Open("/proc/self/exe")
	if err != nil {
		return launch{}, fmt.Errorf("open our own binary: %w", err)
	}
	hash := sha256.New()
	if _, err = io.Copy(hash, binary); err == nil {
		err = json.NewEncoder(hash).Encode(c)
	}
	// These say where registry credentials and their helpers are.
	for _, name := range []string{"PATH", "HOME", "DOCKER_CONFIG", "REGISTRY_AUTH_FILE"} {
		fmt.Fprintf(hash, "%q", os.Getenv(name))
	}
	if err != nil {
		_ = binary.Close()
		return launch{}, fmt.Errorf("hash our own binary: %w", err)
	}
	return launch{hex.EncodeToString(hash.Sum(nil)[:8]), binary, c}, nil
}

// Ensure returns once a daemon with this binary and config serves the gates. If
// it fails, the daemon that was running still is. A config without gates needs
// none, and drains the one that there was.
func Ensure(ctx context.Context, c config.Config) error {
	if len(c.Gates()) == 0 {
		_, _ = Stop(c.StateDir)
		return nil
	}
	wanted, err := ownLaunch(c)
	if err != nil {
		return err
	}
	defer wanted.binary.Close()
	return wanted.startUnless(ctx, nil, func(running Status) bool { return running.ID == wanted.id })
}

// startUnless starts the daemon, unless one that is good enough is serving.
func (l launch) startUnless(ctx context.Context, listeners listenerFDs, goodEnough func(Status) bool) error {
	unlock, err := lockStateDir(ctx, l.config.StateDir)
	if err != nil {
		return err
	}
	defer unlock()
	running, err := ask(l.config.StateDir, kindStatus, true)
	switch {
	case err == nil && !running.Draining && goodEnough(running):
		return nil
	case err != nil && !errors.Is(err, ErrNotRunning):
		return err
	}
	return l.start(listeners)
}

// start sends the config over a socket, since it may hold a token.
func (l launch) start(listeners listenerFDs) error {
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_SEQPACKET|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("start the daemon: %w", err)
	}
	theirs := os.NewFile(uintptr(pair[1]), "starter")
	defer theirs.Close()
	ours, err := linkFromFD(pair[0])
	if err != nil {
		return fmt.Errorf("start the daemon: %w", err)
	}
	defer ours.Close()

	process := &exec.Cmd{
		Path: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), l.binary.Fd()),
		Args: []string{os.Args[0], Command, l.config.StateDir},
		Env: slices.DeleteFunc(os.Environ(), func(pair string) bool {
			return strings.HasPrefix(pair, "NOMAD_PLUGIN_") || strings.HasPrefix(pair, "PLUGIN_")
		}),
		Stdin:       theirs,
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if err := process.Start(); err != nil {
		return fmt.Errorf("start the daemon: %w", err)
	}
	_ = theirs.Close()
	go func() { _ = process.Wait() }()

	err = ours.send(frame{Kind: kindLaunch, ID: l.id, Config: &l.config})
	for socket, fd := range listeners {
		err = errors.Join(err, ours.send(frame{Kind: kindListener, Socket: socket}, fd))
	}
	if err = errors.Join(err, ours.send(frame{Kind: kindEnd})); err == nil {
		err = ours.receiveBatch(startTimeout, func(f frame) { f.closeFDs() })
	}
	if err != nil {
		_ = process.Process.Kill()
	}
	if errors.Is(err, io.EOF) || errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("the daemon did not start (%w); see %s", err, logPath(l.config.StateDir))
	}
	return err
}
