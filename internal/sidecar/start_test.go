package sidecar

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOpenLogTakesOnlyAPipeOfTheAllocation(t *testing.T) {
	outside, spec := t.TempDir(), Spec{AllocDir: t.TempDir(), User: User{os.Getuid(), os.Getgid()}}
	in := func(name string) string { return filepath.Join(spec.AllocDir, name) }
	err := errors.Join(unix.Mkfifo(in("pipe"), 0o600), unix.Mkfifo(outside+"/pipe", 0o600),
		os.Symlink(outside, in("logs")), os.WriteFile(in("file"), nil, 0o600))
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{in("pipe"), outside + "/pipe"} {
		reader, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			t.Fatal(err)
		}
		defer reader.Close()
	}
	for _, path := range []string{in("logs/pipe"), in("file"), in("absent"), outside + "/pipe"} {
		if _, err := openLog(path, spec); err == nil {
			t.Errorf("%s is opened", path)
		}
	}
	log, err := openLog(in("pipe"), spec)
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	if flags, err := unix.FcntlInt(log.Fd(), unix.F_GETFL, 0); err != nil || flags&unix.O_NONBLOCK != 0 {
		t.Errorf("the pipe has the flags %#o (%v): when it is full, Envoy would lose lines", flags, err)
	}
}
