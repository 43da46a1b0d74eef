package driver

import (
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"connectguard/hook"
	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/envoy"
	"connectguard/internal/store"
)

const (
	// settlePasses is how many passes in a row must agree before a finding
	// stands or falls, so that a blip moves no attribute.
	settlePasses = 3
	// uncheckedMemory is how long a start that went unchecked shows on the node.
	uncheckedMemory = 2 * time.Minute
	standingKey     = "standing"
)

// health is what the watch knows about the node.
type health struct {
	log hclog.Logger
	// saved lets a restarted plugin begin with the findings that stood.
	saved *store.Store[map[rules.ID]rules.Finding]
	// looked is closed after the watch's first look at Consul.
	looked chan struct{}

	mu       sync.Mutex
	standing map[rules.ID]rules.Finding
	// against counts the passes in a row that contradict standing.
	against   map[rules.ID]int
	bypassed  map[config.GateName]rules.Finding
	supported envoy.List
	upstreams map[config.GateName]bool
	envoys    map[string]int

	lastUnchecked   rules.Finding
	lastUncheckedAt time.Time
}

func newHealth(stateDir string, log hclog.Logger) *health {
	h := &health{
		log: log, looked: make(chan struct{}),
		saved:    store.New[map[rules.ID]rules.Finding](filepath.Join(stateDir, "node"), 1, log),
		standing: map[rules.ID]rules.Finding{}, against: map[rules.ID]int{},
		bypassed: map[config.GateName]rules.Finding{}, upstreams: map[config.GateName]bool{},
	}
	saved, _ := h.saved.Get(standingKey)
	maps.Copy(h.standing, saved)
	return h
}

// observe takes one pass's verdict on a rule: a finding, or nil for none.
func (h *health) observe(id rules.ID, finding *rules.Finding) {
	h.mu.Lock()
	defer h.mu.Unlock()
	old, stands := h.standing[id]
	// A standing text stays as it is, since each change of it is a node event.
	if (finding == nil && !stands) || (finding != nil && stands && finding.Value == old.Value && finding.Severity == old.Severity) {
		h.against[id] = 0
		return
	}
	if h.against[id]++; h.against[id] < settlePasses {
		return
	}
	h.against[id] = 0
	if finding == nil {
		delete(h.standing, id)
		h.log.Info("no longer found", "rule", string(id))
	} else {
		h.standing[id] = *finding
		h.log.Warn(nodeLine(*finding), "rule", string(id))
	}
	h.saved.Put(standingKey, maps.Clone(h.standing))
}

// observeGate needs no settling: a gate counts as bypassed only after a long silence.
func (h *health) observeGate(name config.GateName, finding *rules.Finding) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch _, stands := h.bypassed[name]; {
	case finding != nil && !stands:
		h.bypassed[name] = *finding
		h.log.Warn(nodeLine(*finding), "rule", string(finding.Rule))
	case finding == nil && stands:
		delete(h.bypassed, name)
		h.log.Info("no longer found", "rule", string(rules.GateBypassed.ID), "gate", string(name))
	}
}

func (h *health) noteDecision(d hook.Decision) {
	if d.Finding.Rule != rules.CouldNotCheck.ID {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if time.Since(h.lastUncheckedAt) > uncheckedMemory {
		h.lastUnchecked = d.Finding
	}
	h.lastUncheckedAt = time.Now()
}

// update changes the fields that need no settling.
func (h *health) update(change func(*health)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	change(h)
}

// faults are the standing findings that say the mesh is at fault, in the rules' order.
func (h *health) faults() []rules.Finding {
	h.mu.Lock()
	defer h.mu.Unlock()
	var faults []rules.Finding
	for _, rule := range rules.All() {
		if finding, stands := h.standing[rule.ID]; stands && rule.ID != rules.CouldNotCheck.ID {
			faults = append(faults, finding)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(h.bypassed)) {
		faults = append(faults, h.bypassed[name])
	}
	return faults
}

// unchecked returns why the node is not fully checked, if it is not, and whether
// that has lasted or was seen at one start only.
func (h *health) unchecked() (finding rules.Finding, found, lasting bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if finding, stands := h.standing[rules.CouldNotCheck.ID]; stands {
		return finding, true, true
	}
	return h.lastUnchecked, time.Since(h.lastUncheckedAt) < uncheckedMemory, false
}

// envoyList is Consul's list as last seen. It outlasts an outage of Consul.
func (h *health) envoyList() envoy.List {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.supported
}

func nodeLine(finding rules.Finding) string { return finding.Line("Reported on the node") }
