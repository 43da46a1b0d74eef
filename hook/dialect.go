package hook

import (
	"encoding/json"
	"strings"
)

// secretsMount is where Nomad's container drivers put a task's secrets.
const secretsMount = "/secrets"

// containerSpec is a container as either API describes it.
type containerSpec struct {
	image           string
	env             map[string]string
	entrypoint, cmd []string
	secretsDir      string
	groupNetwork    bool
}

func (s containerSpec) task() (Task, bool) { return Recognize(s.env, s.secretsDir, !s.groupNetwork) }

// words is a command, which Docker takes as a list or as one string.
type words []string

func (w *words) UnmarshalJSON(data []byte) error {
	var one string
	if len(data) > 0 && data[0] == '"' && json.Unmarshal(data, &one) == nil {
		*w = words{one}
		return nil
	}
	return json.Unmarshal(data, (*[]string)(w))
}

// parseDockerCreate reads the body of POST /containers/create.
func parseDockerCreate(body []byte) (containerSpec, error) {
	var request struct {
		Image           string
		Env             []string
		Entrypoint, Cmd words
		HostConfig      struct {
			NetworkMode string
			Binds       []string
		}
	}
	if err := decode(body, &request); err != nil {
		return containerSpec{}, err
	}
	spec := containerSpec{
		image: request.Image, env: envMap(request.Env), entrypoint: request.Entrypoint, cmd: request.Cmd,
		groupNetwork: joinsNetwork(request.HostConfig.NetworkMode),
	}
	for _, bind := range request.HostConfig.Binds {
		// Nomad's own come first; a job's volumes follow.
		if parts := strings.Split(bind, ":"); len(parts) > 1 && parts[1] == secretsMount && spec.secretsDir == "" {
			spec.secretsDir = parts[0]
		}
	}
	return spec, nil
}

// parseLibpodCreate reads the body of POST /libpod/containers/create.
func parseLibpodCreate(body []byte) (containerSpec, error) {
	var request struct {
		Image               string
		Env                 map[string]string
		Entrypoint, Command []string
		NetNS               struct{ NSMode string }
		Mounts              []struct{ Source, Destination string }
	}
	if err := decode(body, &request); err != nil {
		return containerSpec{}, err
	}
	spec := containerSpec{
		image: request.Image, env: request.Env, entrypoint: request.Entrypoint, cmd: request.Command,
		groupNetwork: request.NetNS.NSMode == "path" || request.NetNS.NSMode == "container",
	}
	for _, mount := range request.Mounts {
		if mount.Destination == secretsMount && spec.secretsDir == "" {
			spec.secretsDir = mount.Source
		}
	}
	return spec, nil
}

// joinsNetwork reports whether a network mode names a namespace made by another.
func joinsNetwork(mode string) bool {
	return strings.HasPrefix(mode, "container:") || strings.HasPrefix(mode, "ns:")
}
