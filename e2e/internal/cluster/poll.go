package cluster

import (
	"errors"
	"fmt"
	"time"
)

// Patience is how long the helpers wait for something that must happen. It
// allows for a machine that runs several clusters on two cores.
const Patience = 2 * time.Minute

// T is the part of testing.TB that this package needs.
type T interface {
	Helper()
	Logf(format string, args ...any)
	Fatalf(format string, args ...any)
	Cleanup(func())
}

// Eventually calls check until it returns nil, and fails with its last error after timeout.
func Eventually(t T, timeout time.Duration, what string, check func() error) {
	t.Helper()
	if err := Within(timeout, check); err != nil {
		t.Fatalf("waiting for %s: %v", what, err)
	}
}

// Consistently calls check for the whole period, and fails at its first error.
func Consistently(t T, period time.Duration, what string, check func() error) {
	t.Helper()
	for start := time.Now(); time.Since(start) < period; time.Sleep(500 * time.Millisecond) {
		if err := check(); err != nil {
			t.Fatalf("%s did not hold after %s: %v", what, time.Since(start).Round(time.Millisecond), err)
		}
	}
}

// GiveUp marks an error from which Eventually's check cannot recover, to end the wait at once.
func GiveUp(err error) error { return finalError{err} }

type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

// Within is Eventually for a caller that wants the error.
func Within(timeout time.Duration, check func() error) error {
	deadline := time.Now().Add(timeout)
	for pause := 20 * time.Millisecond; ; pause = min(pause*3/2, 300*time.Millisecond) {
		err := check()
		if err == nil || errors.As(err, new(finalError)) {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("gave up after %s: %w", timeout, err)
		}
		time.Sleep(pause)
	}
}

func must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}
