package docker

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/moby/moby/api/pkg/stdcopy"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"
)

const (
	// ProbeTimeout is how long an image has to answer --version.
	ProbeTimeout = 10 * time.Second

	probeLabel       = "connectguard.probe"
	probeMemoryBytes = 256 << 20
	probeProcesses   = 64
	probeOutputBytes = 16 << 10
	// probeLifetime is beyond any live probe's, whichever process runs it.
	probeLifetime = time.Minute
)

// ErrProbeTimeout means that the image started but did not finish in time.
var ErrProbeTimeout = fmt.Errorf("it did not answer --version within %s", ProbeTimeout)

var errOutputFull = errors.New("too much output")

// cannotExec matches a failed start that is the image's doing, not the engine's.
var cannotExec = regexp.MustCompile(`(?i)executable file .*not found|exec.*(no such file|permission denied|format error|is a directory)|unable to find user`)

// Probe runs `<entrypoint> --version` in a confined container of an image, and
// returns what it printed. The container is always removed.
func (e *Engine) Probe(ctx context.Context, imageID string, entrypoint []string) (string, error) {
	created, err := e.api.ContainerCreate(ctx, probeOptions(imageID, entrypoint))
	if err != nil {
		return "", fmt.Errorf("create a container to ask the image: %w", err)
	}
	defer e.remove(ctx, created.ID)

	attached, err := e.api.ContainerAttach(ctx, created.ID, client.ContainerAttachOptions{Stream: true, Stdout: true, Stderr: true})
	if err != nil {
		return "", fmt.Errorf("attach to the container that asks the image: %w", err)
	}
	defer attached.Close()
	if _, err := e.api.ContainerStart(ctx, created.ID, client.ContainerStartOptions{}); err != nil {
		if cannotExec.MatchString(err.Error()) {
			return "", nil
		}
		return "", fmt.Errorf("start a container to ask the image: %w", err)
	}

	timeout := time.AfterFunc(ProbeTimeout, attached.Close)
	output := &boundedBuffer{limit: probeOutputBytes}
	_, err = stdcopy.StdCopy(output, output, attached.Reader)
	switch {
	case !timeout.Stop():
		return string(output.bytes), ErrProbeTimeout
	case err != nil && !errors.Is(err, errOutputFull) && len(output.bytes) == 0:
		return "", fmt.Errorf("read the image's answer: %w", err)
	}
	return string(output.bytes), nil
}

func probeOptions(imageID string, entrypoint []string) client.ContainerCreateOptions {
	return client.ContainerCreateOptions{
		Config: &container.Config{
			Image: imageID, Entrypoint: entrypoint, Cmd: []string{"--version"},
			// Envoy's own entrypoint otherwise changes user, which takes capabilities.
			Env:          []string{"ENVOY_UID=0"},
			Labels:       map[string]string{probeLabel: "true"},
			Healthcheck:  &container.HealthConfig{Test: []string{"NONE"}},
			AttachStdout: true, AttachStderr: true,
		},
		HostConfig: &container.HostConfig{
			NetworkMode: "none", CapDrop: []string{"ALL"}, SecurityOpt: []string{"no-new-privileges"}, ReadonlyRootfs: true,
			LogConfig: container.LogConfig{Type: "none"},
			Resources: container.Resources{Memory: probeMemoryBytes, PidsLimit: new(int64(probeProcesses))},
		},
	}
}

// SweepProbes removes the probes that a killed process left behind.
func (e *Engine) SweepProbes(ctx context.Context) error {
	list, err := e.api.ContainerList(ctx, client.ContainerListOptions{All: true, Filters: client.Filters{}.Add("label", probeLabel)})
	if err != nil {
		return fmt.Errorf("list probe containers: %w", err)
	}
	for i := range list.Items {
		if time.Since(time.Unix(list.Items[i].Created, 0)) > probeLifetime {
			e.remove(ctx, list.Items[i].ID)
		}
	}
	return nil
}

// remove works after ctx has ended too. What it misses, SweepProbes finds.
func (e *Engine) remove(ctx context.Context, id string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 15*time.Second)
	defer cancel()
	_, _ = e.api.ContainerKill(ctx, id, client.ContainerKillOptions{}) // Podman's forced removal would wait 10 s first
	_, _ = e.api.ContainerRemove(ctx, id, client.ContainerRemoveOptions{Force: true, RemoveVolumes: true})
}

// boundedBuffer keeps the first bytes written to it, and then fails.
type boundedBuffer struct {
	limit int
	bytes []byte
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	n := min(len(p), b.limit-len(b.bytes))
	b.bytes = append(b.bytes, p[:n]...)
	if n < len(p) {
		return n, errOutputFull
	}
	return n, nil
}
