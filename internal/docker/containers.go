package docker

import (
	"context"
	"fmt"
	"regexp"
	"slices"

	"github.com/moby/moby/client"
)

// Nomad's drivers name a task's container <task>-<allocation id>.
var taskContainerName = regexp.MustCompile(`-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// Container is a running container.
type Container struct {
	// Image is the name that it was created from.
	Image, ImageID  string
	Env             []string
	Entrypoint, Cmd []string
	NetworkMode     string
	// Mounts maps paths in the container to the host's.
	Mounts map[string]string
}

// RunningTasks returns the ids of the running containers that are named as
// Nomad names them.
func (e *Engine) RunningTasks(ctx context.Context) ([]string, error) {
	list, err := e.api.ContainerList(ctx, client.ContainerListOptions{})
	if err != nil {
		return nil, fmt.Errorf("list containers: %w", err)
	}
	var ids []string
	for i := range list.Items {
		if slices.ContainsFunc(list.Items[i].Names, taskContainerName.MatchString) {
			ids = append(ids, list.Items[i].ID)
		}
	}
	return ids, nil
}

// Container inspects one container.
func (e *Engine) Container(ctx context.Context, id string) (Container, error) {
	result, err := e.api.ContainerInspect(ctx, id, client.ContainerInspectOptions{})
	if err != nil {
		return Container{}, fmt.Errorf("inspect container %.12s: %w", id, err)
	}
	found := result.Container
	if found.Config == nil || found.HostConfig == nil {
		return Container{}, fmt.Errorf("inspect container %.12s: the answer has no config", id)
	}
	container := Container{
		Image: found.Config.Image, ImageID: found.Image, Env: found.Config.Env,
		Entrypoint: found.Config.Entrypoint, Cmd: found.Config.Cmd,
		NetworkMode: string(found.HostConfig.NetworkMode), Mounts: map[string]string{},
	}
	for _, mount := range found.Mounts {
		container.Mounts[mount.Destination] = mount.Source
	}
	return container, nil
}
