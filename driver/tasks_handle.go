package driver

import (
	"encoding/json"
	"fmt"

	"connectguard/internal/envoy"
	"connectguard/internal/sidecar"
)

// handleVersion changes only if an older release would misread a handle. New fields do not change it.
const handleVersion = 1

// Handle is what Nomad stores for a started task, and all that RecoverTask gets.
type Handle struct {
	Version int32
	State   []byte
}

type handleState struct {
	Sidecar sidecar.Sidecar `json:"sidecar"`
	// Path and Version are those of the Envoy binary at the start.
	Path    string `json:"path"`
	Version string `json:"version"`
}

func (s handleState) handle() Handle {
	state, _ := json.Marshal(s) // strings and numbers
	return Handle{handleVersion, state}
}

func (s handleState) envoyVersion() envoy.Version {
	version, _ := envoy.Parse(s.Version) // or unknown
	return version
}

func (h Handle) open() (handleState, error) {
	var state handleState
	if h.Version != handleVersion {
		return state, fmt.Errorf("its handle has format %d, and this release reads %d", h.Version, handleVersion)
	}
	if err := json.Unmarshal(h.State, &state); err != nil {
		return handleState{}, fmt.Errorf("its handle is damaged: %w", err)
	}
	return state, nil
}
