package daemon

import (
	"cmp"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"connectguard/internal/config"
)

// A handover has four steps, and the old daemon gives up nothing before the last:
//
//	new: succeed          old: its listeners
//	new: retire           old: pauses its streams and sends them
//	new: end              old: closes its copies and drains

// askForListeners begins a handover with the daemon in stateDir, if there is one.
func askForListeners(stateDir string, into listenerFDs) *link {
	predecessor, err := call(stateDir, kindSucceed)
	if err != nil {
		return nil
	}
	if predecessor.receiveBatch(callTimeout, into.take) != nil {
		_ = predecessor.Close()
		return nil
	}
	return predecessor
}

// findPredecessor looks for a daemon that listens on an endpoint from any
// state_dir, since that setting may be the one that changed.
func findPredecessor(endpoint config.Endpoint, into listenerFDs) *link {
	commandLines, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commandLines {
		content, _ := os.ReadFile(path)
		args := strings.Split(string(content), "\x00")
		if len(args) < 3 || args[1] != Command || !filepath.IsAbs(args[2]) || !ownedByUs(controlPath(args[2])) {
			continue
		}
		status, _ := Query(args[2])
		if slices.ContainsFunc(status.Gates, func(g GateStatus) bool { return g.Listen.Socket() == endpoint.Socket() }) {
			return askForListeners(args[2], into)
		}
	}
	return nil
}

// succeed ends the handover on the new daemon's side. If the predecessor fails
// now, we serve all the same, and a plugin brings the streams that it holds.
func (s *server) succeed(predecessor *link) {
	err := predecessor.send(frame{Kind: kindRetire, StateDir: s.config.StateDir})
	if err == nil {
		err = predecessor.receiveBatch(callTimeout, s.adopt)
	}
	if err = cmp.Or(err, predecessor.send(frame{Kind: kindEnd})); err != nil {
		s.log.Warn("the previous daemon did not finish its handover", "error", err)
	}
	go func() {
		defer predecessor.Close()
		for {
			late, err := predecessor.receive(0)
			if err != nil {
				return
			}
			s.adopt(late)
		}
	}()
}

// handOver is the old daemon's side. It reports whether the successor took over.
func (s *server) handOver(successor *link) bool {
	if cmp.Or(s.sendListeners(successor), successor.send(frame{Kind: kindEnd})) != nil {
		return false
	}
	request, err := successor.receive(startTimeout)
	s.succession.Lock()
	defer s.succession.Unlock()
	if !s.retired.IsZero() {
		return false
	}
	if err != nil || request.Kind != kindRetire {
		s.reclaimControl()
		return false
	}

	s.mu.Lock()
	s.successor = successor
	streams := slices.Collect(maps.Values(s.streams))
	s.mu.Unlock()
	for _, stream := range streams {
		s.carrier.Pause(stream)
		err = cmp.Or(err, successor.sendStream(stream))
	}
	if err = cmp.Or(err, successor.send(frame{Kind: kindEnd})); err == nil {
		err = successor.receiveBatch(startTimeout, func(f frame) { f.closeFDs() })
	}

	s.mu.Lock()
	for _, stream := range streams {
		switch {
		case s.streams[stream.ID()] == nil: // it ended before the pause
		case err != nil:
			s.pump(stream)
		default:
			delete(s.streams, stream.ID())
			go stream.Close() // waits for a holder that is being sent it
		}
	}
	if err != nil {
		s.successor = nil
		s.mu.Unlock()
		s.reclaimControl()
		s.log.Warn("a successor failed during its handover; serving on", "error", err)
		return false
	}
	s.retired, s.movedTo = time.Now(), request.StateDir
	s.mu.Unlock()
	s.stopListening()
	s.control.close()
	s.log.Info("handed over to a successor", "streams", len(streams))
	return true
}

// reclaimControl takes back the control socket, and reports false if a live daemon has it.
func (s *server) reclaimControl() bool {
	if s.control.ours() {
		return true
	}
	if _, err := Query(s.config.StateDir); err == nil {
		return false
	}
	if PrepareStateDir(s.config.StateDir) == nil && s.openControl() == nil {
		s.log.Warn("the control socket was removed or replaced; made it again")
	}
	return true
}

// displacedLimit is far beyond the moment for which a handover leaves the control
// socket with the successor and the streams with us.
const displacedLimit = 2 * time.Second

// keepControl drains a daemon whose place another has taken without a handover,
// as one does that starts just after a wipe of state_dir. Nobody would ever end it.
func (s *server) keepControl(draining bool) {
	switch {
	case s.reclaimControl():
		s.displaced = time.Time{}
	case s.displaced.IsZero():
		s.displaced = time.Now()
	case !draining && time.Since(s.displaced) > displacedLimit:
		s.log.Warn("draining: another daemon has taken this one's place")
		s.stopListening()
	}
}
