// Package docker calls a container engine on the guard's own behalf. Podman
// serves the same API beside its own, so one client does for both.
package docker

import (
	"context"
	"errors"
	"fmt"
	"runtime"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/client"

	"connectguard/internal/config"
)

// ErrNoImage means that the engine, or for a pull the registry, has said that
// it will not give us the image. Asking again is of no use.
var ErrNoImage = errors.New("not available")

// Engine is one Docker or Podman service.
type Engine struct {
	api   *client.Client
	login credentials
}

// New returns a client for the engine. It connects at the first call.
func New(name config.GateName, c config.Engine) (*Engine, error) {
	api, err := client.New(client.WithHost(string(c.Endpoint)))
	if err != nil {
		return nil, fmt.Errorf("make a %s client for %s: %w", name, c.Endpoint, err)
	}
	return &Engine{api: api, login: newCredentials(name, c)}, nil
}

// Image is an image that the engine has.
type Image struct {
	ID string
	// Names are its tags and digests.
	Names           []string
	Entrypoint, Cmd []string
	Architecture    string
}

// Runnable reports whether the image was built for this CPU.
func (i Image) Runnable() bool { return i.Architecture == "" || i.Architecture == runtime.GOARCH }

// Inspect returns a local image, or ErrNoImage.
func (e *Engine) Inspect(ctx context.Context, reference string) (Image, error) {
	found, err := e.api.ImageInspect(ctx, reference)
	if errdefs.IsNotFound(err) {
		return Image{}, ErrNoImage
	}
	if err != nil {
		return Image{}, fmt.Errorf("inspect image %s: %w", reference, err)
	}
	image := Image{ID: found.ID, Names: append(found.RepoTags, found.RepoDigests...), Architecture: found.Architecture}
	if found.Config != nil {
		image.Entrypoint, image.Cmd = found.Config.Entrypoint, found.Config.Cmd
	}
	return image, nil
}
