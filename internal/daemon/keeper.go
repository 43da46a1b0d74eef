package daemon

import (
	"context"
	"errors"
	"maps"
	"os"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"connectguard/hook"
	"connectguard/internal/config"
	"connectguard/internal/relay"
)

const maxRestartPause = 5 * time.Second

// Keeper is the plugin's hold on the daemon. It keeps whichever daemon it finds:
// after a Nomad crash the old plugin lives on beside a newer daemon, and must
// not bring back its own.
type Keeper struct {
	log      hclog.Logger
	admitted func(hook.Admission)

	// Only Run uses these.
	launch    launch
	listeners listenerFDs
	streams   map[relay.ID]relay.FDs

	mu       sync.Mutex
	config   config.Config
	status   Status
	heard    time.Time
	restarts int
}

// NewKeeper returns a Keeper that passes each of the gates' admissions to admitted.
func NewKeeper(c config.Config, log hclog.Logger, admitted func(hook.Admission)) *Keeper {
	return &Keeper{log: log, admitted: admitted, config: c, heard: time.Now(), listeners: listenerFDs{}, streams: map[relay.ID]relay.FDs{}}
}

// Sighting is what a Keeper last heard of the daemon.
type Sighting struct {
	Status Status
	Config config.Config
	// Up stays set through a restart that succeeds.
	Up       bool
	Restarts int
}

// Last returns the latest Sighting.
func (k *Keeper) Last() Sighting {
	k.mu.Lock()
	defer k.mu.Unlock()
	return Sighting{k.status, k.config, time.Since(k.heard) < 3*callTimeout, k.restarts}
}

// Run keeps a daemon serving until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	raiseFileLimit()
	defer k.release()
	for delay := time.Duration(0); pause(ctx, delay); {
		began := time.Now()
		cause := k.hold(ctx)
		if ctx.Err() != nil {
			return
		}
		if cause != nil {
			k.log.Warn("starting a new daemon", "cause", cause, "streams", len(k.streams))
			if err := k.revive(ctx); err != nil {
				k.log.Error("cannot start the daemon; calls to the gates wait or fail", "error", err)
			}
		}
		// A daemon that dies again and again must not cost a core.
		if delay = min(2*delay+5*time.Millisecond, maxRestartPause); time.Since(began) > heartbeatInterval/4 {
			delay = 0
		}
	}
}

func (k *Keeper) revive(ctx context.Context) error {
	if k.launch.binary == nil {
		var err error
		if k.launch, err = ownLaunch(k.Last().Config); err != nil {
			return err
		}
	}
	k.mu.Lock()
	k.restarts++
	k.mu.Unlock()
	return k.launch.startUnless(ctx, k.listeners, func(Status) bool { return true })
}

var (
	errDied     = errors.New("the daemon ended")
	errDraining = errors.New("the daemon was told to stop, but Nomad still needs its gates")
)

// hold mirrors one daemon for as long as it serves. It returns why a new one is
// needed, or nil if there is one already.
func (k *Keeper) hold(ctx context.Context) error {
	daemon, err := call(k.Last().Config.StateDir, kindHold)
	if err != nil {
		return err
	}
	defer daemon.Close()
	defer context.AfterFunc(ctx, func() { _ = daemon.Close() })()

	// What the daemon does not claim by the end of its first batch is either a
	// stream that nobody carries, or a listener that is no longer wanted.
	orphans := maps.Clone(k.streams)
	claimed := listenerFDs{}
	defer claimed.close()
	synced := false
	for {
		f, err := daemon.receive(callTimeout)
		if errors.Is(err, os.ErrDeadlineExceeded) { // it may be we who were frozen
			f, err = daemon.receive(heartbeatInterval)
		}
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return errors.Join(errHung, daemon.killPeer())
		case err != nil:
			return errDied
		case f.Kind == kindRetire:
			k.mu.Lock()
			k.config.StateDir = f.StateDir
			k.mu.Unlock()
			return nil
		case f.Kind == kindStatus && f.Status != nil && f.Status.Draining:
			return errDraining
		case f.Kind == kindListener && !synced:
			claimed.take(f)
		case f.Kind == kindEnd && !synced:
			synced = true
			if len(claimed) > 0 { // a draining daemon has none, and its successor needs ours
				k.listeners.close()
				maps.Copy(k.listeners, claimed)
				clear(claimed)
			}
			for id, fds := range orphans {
				if daemon.send(frame{Kind: kindStream, Stream: id}, fds[:]...) != nil {
					break // the next receive says why
				}
			}
		default:
			delete(orphans, f.Stream)
			k.take(f)
		}
	}
}

func (k *Keeper) take(f frame) {
	switch {
	case f.Kind == kindStream && len(f.fds) == len(relay.FDs{}):
		k.forget(f.Stream)
		k.streams[f.Stream] = relay.FDs(f.fds)
	case f.Kind == kindClosed:
		k.forget(f.Stream)
	case f.Kind == kindLaunch && f.Config != nil && len(f.fds) == 1:
		_ = k.launch.binary.Close() // safe on nil
		k.launch = launch{f.ID, os.NewFile(uintptr(f.fds[0]), "daemon"), *f.Config}
		k.mu.Lock()
		k.config = *f.Config
		k.mu.Unlock()
	case f.Kind == kindStatus && f.Status != nil:
		k.mu.Lock()
		k.status, k.heard = *f.Status, time.Now()
		k.mu.Unlock()
	case f.Kind == kindAdmission && f.Admission != nil:
		k.admitted(*f.Admission)
	case f.Kind == kindLog:
		relog(k.log, f.Log)
	default:
		k.listeners.take(f)
	}
}

func (k *Keeper) forget(id relay.ID) {
	if fds, found := k.streams[id]; found {
		fds.Close()
		delete(k.streams, id)
	}
}

func (k *Keeper) release() {
	for id := range k.streams {
		k.forget(id)
	}
	k.listeners.close()
	_ = k.launch.binary.Close()
}
