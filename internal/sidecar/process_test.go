package sidecar

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
)

// child starts a shell script that nobody reaps until the test ends, as under a holder.
func child(t *testing.T, script string) (*exec.Cmd, Sidecar) {
	t.Helper()
	cmd := exec.Command("sh", "-c", "echo; "+script)
	started, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	_, readErr := started.Read(make([]byte, 1))
	envoy, err := identify(cmd.Process.Pid)
	if err := errors.Join(readErr, err); err != nil {
		t.Fatal(err)
	}
	return cmd, Sidecar{Boot: bootID(), Envoy: envoy, Holder: envoy}
}

func TestWaitGivesTheStatusAgainAndAgain(t *testing.T) {
	for script, want := range map[string]Exit{
		"exit 0":            {},
		"sleep 0.2; exit 7": {Code: 7},
		"kill -KILL $$":     {Code: 137, Signal: syscall.SIGKILL},
	} {
		cmd, s := child(t, script)
		for range 2 {
			if got, err := s.Wait(t.Context()); got != want || err != nil || s.Running() {
				t.Errorf("%s: got %+v (%v), want %+v", script, got, err, want)
			}
		}
		_ = cmd.Wait()
		if got, _ := s.Wait(t.Context()); !got.Lost || got.Code == 0 {
			t.Errorf("%s: once reaped, got %+v, want a lost status", script, got)
		}
	}
}

func TestWaitEndsWithItsContext(t *testing.T) {
	_, s := child(t, "exec sleep 60")
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if got, err := s.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) || !s.Running() {
		t.Errorf("got %+v (%v)", got, err)
	}
}

func TestReusedPIDIsLeftAlone(t *testing.T) {
	_, stranger := child(t, "exec sleep 60")
	earlier := process{stranger.Envoy.PID, stranger.Envoy.Start - 1}
	s := Sidecar{Boot: bootID(), Envoy: earlier, Holder: earlier}

	if exit, err := s.Wait(t.Context()); !exit.Lost || err != nil || s.Running() {
		t.Errorf("the task has not ended: %+v (%v)", exit, err)
	}
	if err := errors.Join(s.Signal(syscall.SIGKILL), s.Stop(t.Context(), syscall.SIGKILL, 0), s.Destroy()); err != nil {
		t.Error(err)
	}
	if _, err := s.Usage(); !errors.Is(err, os.ErrProcessDone) {
		t.Errorf("it has the stranger's usage (%v)", err)
	}
	if err := stranger.Stop(t.Context(), syscall.SIGTERM, time.Minute); err != nil {
		t.Fatal(err)
	}
	if exit, _ := stranger.Wait(t.Context()); exit.Signal != syscall.SIGTERM {
		t.Errorf("the stranger ended with %+v, not by the test's own SIGTERM", exit)
	}
}

func TestCheck(t *testing.T) {
	_, s := child(t, "exec sleep 60")
	if err := s.Check(); err != nil {
		t.Error(err)
	}
	s.Boot = "another"
	if err := s.Check(); err == nil || !strings.Contains(err.Error(), "rebooted") {
		t.Errorf("after a reboot: %v", err)
	}
	if err := (Sidecar{Boot: bootID()}).Check(); err == nil {
		t.Error("PID 0 passes, to which a signal means a whole group")
	}
}

func TestParseStatTakesAnyName(t *testing.T) {
	line := "9 (a) Z 1 (b\n) S" + strings.Repeat(" 5", 18) + " 1234" + strings.Repeat(" 0", 30) + "\n"
	if got, err := parseStat([]byte(line)); err != nil || got.start != 1234 || got.exited {
		t.Errorf("got %+v (%v)", got, err)
	}
	if _, err := parseStat([]byte("9 (a) S 1")); err == nil {
		t.Error("a short line passes")
	}
}

func TestLookupUser(t *testing.T) {
	for name, want := range map[string]User{"root": {}, "0": {}, "00": {}, "-1": {}, "4294967296": {}, "no such user": {}, "54321": {54321, 54321}} {
		if got, err := LookupUser(name); got != want || (err == nil) != (want != User{}) {
			t.Errorf("%q: got %v (%v), want %v", name, got, err, want)
		}
	}
}
