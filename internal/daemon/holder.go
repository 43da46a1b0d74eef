package daemon

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"slices"
	"time"

	"connectguard/internal/relay"
)

const (
	heartbeatInterval = time.Second
	// maxReports bounds what waits for a plugin. Past it the oldest go; daemon.log has them too.
	maxReports = 4096
)

// holder is the daemon's side of a Keeper. Its fields are under server.mu. The
// gates only mark what it lacks, so a plugin that hangs holds up nothing.
type holder struct {
	wake           chan struct{}
	needsListeners bool
	// changes has the streams to send, and nil for those that ended.
	changes map[relay.ID]*relay.Stream
}

// tellHolders is called under s.mu, as is wakeHolders.
func (s *server) tellHolders(id relay.ID, stream *relay.Stream) {
	for _, h := range s.holders {
		h.changes[id] = stream
	}
	s.wakeHolders()
}

func (s *server) wakeHolders() {
	for _, h := range s.holders {
		select {
		case h.wake <- struct{}{}:
		default:
		}
	}
}

// report queues an admission or a log line for the plugin. With several, as when
// Nomad crashed and could not reattach, the newest is the one that Nomad hears.
func (s *server) report(f frame) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reports = append(s.reports[max(0, len(s.reports)-maxReports+1):], f)
	s.wakeHolders()
}

func (s *server) serveHolder(plugin *link) {
	h := &holder{wake: make(chan struct{}, 1), needsListeners: true}
	s.mu.Lock()
	h.changes = maps.Clone(s.streams)
	s.holders = append(s.holders, h)
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.holders = slices.DeleteFunc(s.holders, func(other *holder) bool { return other == h })
	}()

	gone := make(chan struct{})
	go func() { // the plugin sends the streams that a dead daemon left
		defer close(gone)
		_ = plugin.receiveBatch(0, s.adopt)
	}()

	err := cmp.Or(s.sendLaunch(plugin), s.sendState(plugin, h), plugin.send(frame{Kind: kindEnd}))
	heartbeat := time.NewTicker(heartbeatInterval)
	defer heartbeat.Stop()
	for beat := true; err == nil; {
		s.mu.Lock()
		movedTo, draining := s.movedTo, s.draining
		s.mu.Unlock()
		err = cmp.Or(s.sendState(plugin, h), s.sendReports(plugin, h))
		if movedTo != "" {
			_ = plugin.send(frame{Kind: kindRetire, StateDir: movedTo})
			return
		}
		if beat || draining {
			err = cmp.Or(err, plugin.send(frame{Kind: kindStatus, Status: new(s.status())}))
		}
		select {
		case <-gone:
			return
		case <-h.wake:
			beat = false
		case <-heartbeat.C:
			beat = true
		}
	}
}

func (s *server) sendLaunch(plugin *link) error {
	binary, err := os.Open("/proc/self/exe")
	if err != nil {
		return err
	}
	defer binary.Close()
	return plugin.sendWith(frame{Kind: kindLaunch, ID: s.id, Config: &s.config}, binary)
}

// sendState brings a holder's listeners and streams up to date.
func (s *server) sendState(plugin *link, h *holder) error {
	s.mu.Lock()
	changes, needsListeners := h.changes, h.needsListeners
	if len(changes) == 0 && !needsListeners {
		s.mu.Unlock()
		return nil
	}
	h.changes, h.needsListeners = map[relay.ID]*relay.Stream{}, false
	s.mu.Unlock()

	var err error
	if needsListeners {
		err = s.sendListeners(plugin)
	}
	for id, stream := range changes {
		switch {
		case err != nil:
			return err
		case stream == nil:
			err = plugin.send(frame{Kind: kindClosed, Stream: id})
		default:
			err = plugin.sendStream(stream)
		}
	}
	return err
}

func (s *server) sendReports(plugin *link, h *holder) error {
	s.mu.Lock()
	var reports []frame
	if s.holders[len(s.holders)-1] == h {
		reports, s.reports = s.reports, nil
	}
	s.mu.Unlock()

	for i := range reports {
		if err := plugin.send(reports[i]); err != nil && !errors.Is(err, errTooLarge) {
			s.mu.Lock()
			s.reports = slices.Concat(reports[i:], s.reports) // for the next plugin
			s.mu.Unlock()
			return err
		}
	}
	return nil
}
