package hook

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"connectguard/internal/config"
	"connectguard/internal/docker"
	"connectguard/internal/envoy"
)

const (
	maxProbesAtOnce = 4
	// timeoutMemory is how long an image that did not answer is left alone. It
	// may only have been a busy host.
	timeoutMemory = time.Hour
)

// probeResult is an image's answer to --version, kept by the image's id.
type probeResult struct {
	Version string `json:"version,omitempty"`
	Unknown string `json:"unknown,omitempty"`
	// Until is zero for an answer that cannot change.
	Until time.Time `json:"until,omitzero"`
}

// probe asks an image for its Envoy version, once however many tasks want it.
// An unknown version comes with the reason; an error is the engine's fault.
func (d *EngineDoor) probe(ctx context.Context, image docker.Image, program string) (envoy.Version, string, error) {
	entrypoint := image.Entrypoint
	switch {
	case program != "" && slices.Index(entrypoint, program) != 0:
		entrypoint = []string{program}
	case len(entrypoint) > 0:
	case len(image.Cmd) > 0 && isEnvoyProgram(image.Cmd[0]):
		entrypoint = image.Cmd[:1]
	default:
		entrypoint = []string{"envoy"}
	}

	key := bounded(image.ID + " " + strings.Join(entrypoint, " "))
	result, err := shared(ctx, d.guard.log, &d.probes, key, func(ctx context.Context) (probeResult, error) {
		if known, found := d.guard.probes.Get(key); found && (known.Until.IsZero() || time.Now().Before(known.Until)) {
			return known, nil
		}
		result, err := d.runProbe(ctx, image.ID, entrypoint)
		if err == nil {
			d.guard.probes.Put(key, result)
		}
		return result, err
	})
	if err != nil {
		return envoy.Version{}, "", fmt.Errorf("ask the image for its version: %w", err)
	}
	version, _ := envoy.Parse(result.Version)
	return version, result.Unknown, nil
}

func (d *EngineDoor) runProbe(ctx context.Context, imageID string, entrypoint []string) (probeResult, error) {
	ctx, cancel := context.WithTimeout(ctx, d.guard.patience.probe)
	defer cancel()
	select {
	case d.probeTurns <- struct{}{}:
		defer func() { <-d.probeTurns }()
	case <-ctx.Done():
		return probeResult{}, errors.New("too many other images are being asked")
	}

	output, err := d.engine.Probe(ctx, imageID, entrypoint)
	switch version, found := envoy.ParseBuild(output); {
	case found:
		return probeResult{Version: version.String()}, nil
	case errors.Is(err, docker.ErrProbeTimeout):
		return probeResult{Unknown: err.Error(), Until: time.Now().Add(timeoutMemory)}, nil
	case err != nil:
		return probeResult{}, err
	}
	return probeResult{Unknown: "it does not answer --version as Envoy does"}, nil
}

// SweepProbes removes the probe containers that a killed process left running.
func (d *EngineDoor) SweepProbes(ctx context.Context) error { return d.engine.SweepProbes(ctx) }

// namesByID reports whether an id in a create is the driver's doing. With Docker
// it is the job's, and as much a promise about bytes as a digest.
func (d *EngineDoor) namesByID() bool { return d.name == config.PodmanGate }
