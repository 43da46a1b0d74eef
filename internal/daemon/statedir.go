package daemon

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"connectguard/internal/config"
)

const lockTimeout = 30 * time.Second

func controlPath(stateDir string) string { return filepath.Join(stateDir, "control.sock") }

// PrepareStateDir makes the directory, for this user only.
func PrepareStateDir(dir string) error {
	wrong := func(problem string) error { return &config.Error{Key: "state_dir", Value: dir, Problem: problem} }
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return wrong(fmt.Sprintf("must be a directory that Nomad's user can make (%v)", err))
	}
	if !ownedByUs(dir) {
		return wrong(fmt.Sprintf("must belong to Nomad's user (uid %d)", os.Geteuid()))
	}
	if config.SharedStateDir(dir) {
		return wrong("must be a directory of connectguard's own, with mode 0700")
	}
	if err := os.Chmod(dir, 0o700); err != nil {
		return wrong(err.Error())
	}
	return nil
}

func ownedByUs(path string) bool {
	var stat syscall.Stat_t
	return syscall.Stat(path, &stat) == nil && int(stat.Uid) == os.Geteuid()
}

// lockStateDir makes starting a daemon exclusive. The lock is on the directory
// itself, so it works on a full disk.
func lockStateDir(ctx context.Context, dir string) (unlock func(), err error) {
	if err := PrepareStateDir(dir); err != nil {
		return nil, err
	}
	file, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, lockTimeout)
	defer cancel()
	for {
		err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		if err == nil {
			return func() { _ = file.Close() }, nil
		}
		if !errors.Is(err, syscall.EWOULDBLOCK) || !pause(ctx, 20*time.Millisecond) {
			_ = file.Close()
			return nil, fmt.Errorf("lock %s, where another process is starting a daemon: %w", dir, err)
		}
	}
}

// pause reports whether the time passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
