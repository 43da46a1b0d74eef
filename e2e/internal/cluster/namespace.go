package cluster

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// inNamespace calls fn on a thread that is in the namespace at path.
func inNamespace(kind, path string, fn func() error) error {
	target, err := os.Open(path)
	if err != nil {
		return err
	}
	defer target.Close()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open("/proc/thread-self/ns/" + kind)
	if err != nil {
		return err
	}
	defer home.Close()
	if err := unix.Setns(int(target.Fd()), 0); err != nil {
		return fmt.Errorf("entering %s: %w", path, err)
	}
	defer func() {
		if err := unix.Setns(int(home.Fd()), 0); err != nil {
			panic(fmt.Sprintf("leaving %s: %v", path, err)) // other goroutines would run in it
		}
	}()
	return fn()
}

// dialIn dials an IP address from a network namespace.
func dialIn(ctx context.Context, namespace, network, address string) (conn net.Conn, err error) {
	err = inNamespace("net", namespace, func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}
