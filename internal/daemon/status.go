package daemon

import (
	"errors"
	"fmt"
	"os"
	"time"

	"connectguard/internal/config"
	"connectguard/internal/gate"
)

// ErrNotRunning means that no daemon listens in the state directory.
var ErrNotRunning = errors.New("no daemon is running")

var errHung = errors.New("the daemon does not answer")

// Status is a daemon's account of itself. `status -format json` prints it, so
// the JSON names are a contract.
type Status struct {
	Version string `json:"version"`
	// ID is a hash of the binary and the config.
	ID      string    `json:"id"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`
	// Draining is set once the daemon takes no new connections.
	Draining bool `json:"draining"`
	// Kept is set while a plugin holds copies of the streams.
	Kept       bool         `json:"kept"`
	Streams    int          `json:"streams"`
	Goroutines int          `json:"goroutines"`
	Gates      []GateStatus `json:"gates"`
}

// GateStatus is one gate of a daemon.
type GateStatus struct {
	Name     config.GateName `json:"name"`
	Listen   config.Endpoint `json:"listen"`
	Upstream config.Endpoint `json:"upstream"`
	gate.Stats
}

// Query returns the status of the daemon in stateDir.
func Query(stateDir string) (Status, error) { return ask(stateDir, kindStatus, false) }

// Stop tells the daemon in stateDir to take no new connections, and to end when
// its streams have. It returns the status at that moment.
func Stop(stateDir string) (Status, error) { return ask(stateDir, kindStop, false) }

// Kill ends the daemon in stateDir at once.
func Kill(stateDir string) error {
	l, err := call(stateDir, kindHold)
	if err != nil {
		return err
	}
	defer l.Close()
	return l.killPeer()
}

// ask makes one call. With killHung, a daemon that does not answer is killed, and
// then counts as not running.
func ask(stateDir string, request kind, killHung bool) (Status, error) {
	l, err := call(stateDir, request)
	if err != nil {
		return Status{}, err
	}
	defer l.Close()
	answer, err := l.receive(callTimeout)
	hung := errors.Is(err, os.ErrDeadlineExceeded)
	switch {
	case hung && (!killHung || l.killPeer() != nil):
		return Status{}, fmt.Errorf("%w within %s", errHung, callTimeout)
	case err != nil || answer.Status == nil: // it has just ended
		return Status{}, fmt.Errorf("%w in %s", ErrNotRunning, stateDir)
	}
	return *answer.Status, nil
}
