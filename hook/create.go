package hook

import (
	"context"
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/sync/singleflight"

	"connectguard/internal/config"
	"connectguard/internal/docker"
	"connectguard/internal/envoy"
	"connectguard/internal/gate"
)

// engine is what the doors need of Docker or Podman.
type engine interface {
	Inspect(ctx context.Context, reference string) (docker.Image, error)
	Pull(ctx context.Context, image envoy.Image) error
	Pullable(ctx context.Context, image envoy.Image) error
	Probe(ctx context.Context, imageID string, entrypoint []string) (string, error)
	SweepProbes(ctx context.Context) error
	RunningTasks(ctx context.Context) ([]string, error)
	Container(ctx context.Context, id string) (docker.Container, error)
}

// EngineDoor is the door of a Docker or Podman gate.
type EngineDoor struct {
	guard  *Guard
	name   config.GateName
	gated  bool
	engine engine

	pulls, probes singleflight.Group
	probeTurns    chan struct{}
	asked         askedNames

	// containers is what Running has inspected, by id; nil for one that is not a Connect task.
	containers map[string]*Running
	// registry is what the watch has asked of registries.
	registry []registryAnswer
}

// Engine returns the door for the Docker or the Podman engine.
func (g *Guard) Engine(name config.GateName) (*EngineDoor, error) {
	settings := g.config.Docker
	if name == config.PodmanGate {
		settings = g.config.Podman
	}
	client, err := docker.New(name, settings)
	if err != nil {
		return nil, err
	}
	return &EngineDoor{guard: g, name: name, gated: settings.Listen != "", engine: client, probeTurns: make(chan struct{}, maxProbesAtOnce)}, nil
}

// Intercept picks the requests that create a container.
func (d *EngineDoor) Intercept(request *http.Request) gate.Hook {
	path := apiPath(request.URL)
	switch post := request.Method == http.MethodPost; {
	case post && path == "/containers/create":
		return func(ctx context.Context, body []byte) gate.Verdict { return d.create(ctx, body, parseDockerCreate) }
	case post && path == "/libpod/containers/create":
		return func(ctx context.Context, body []byte) gate.Verdict { return d.create(ctx, body, parseLibpodCreate) }
	case strings.HasPrefix(path, "/libpod/images/") && strings.HasSuffix(path, "/json"):
		d.asked.add(strings.TrimSuffix(strings.TrimPrefix(path, "/libpod/images/"), "/json"))
	}
	return nil
}

// IsStream picks the requests that must outlive the daemon: those that last, and
// those that change something, which Nomad does not send twice. Other reads are
// short, and Go's client repeats one that a kept connection drops.
func (*EngineDoor) IsStream(request *http.Request) bool {
	if request.Method != http.MethodGet && request.Method != http.MethodHead {
		return true
	}
	switch path := apiPath(request.URL); {
	case strings.HasSuffix(path, "/stats"):
		stream := strings.ToLower(request.URL.Query().Get("stream"))
		return stream != "0" && stream != "false"
	default:
		return strings.HasSuffix(path, "/logs") || strings.HasSuffix(path, "/events")
	}
}

// apiPath drops the API version, as in /v1.41/info.
func apiPath(u *url.URL) string {
	if rest, found := strings.CutPrefix(u.Path, "/v"); found && rest != "" && rest[0] >= '0' && rest[0] <= '9' {
		if _, path, found := strings.Cut(rest, "/"); found {
			return "/" + path
		}
	}
	return u.Path
}

func (d *EngineDoor) create(ctx context.Context, body []byte, parse func([]byte) (containerSpec, error)) gate.Verdict {
	spec, err := parse(body)
	if err != nil {
		d.guard.log.Warn("passing a container create unchecked: cannot parse its body", "error", err)
		return gate.Verdict{}
	}
	task, found := spec.task()
	if !found {
		return gate.Verdict{}
	}
	// An edit that cannot be made must be known before the task is told of it.
	if _, err := setString(body, spec.image, "Image"); err != nil {
		d.guard.log.Warn("passing a container create unchecked: cannot parse its body", "error", err)
		return gate.Verdict{}
	}

	var check *imageCheck
	if task.IsProxy() {
		check = &imageCheck{door: d, task: task.TaskRef, spec: spec}
	}
	decisions := d.guard.admit(ctx, Door(d.name), task, check)
	if refused := refusal(decisions); refused != nil {
		return refusalVerdict(refused)
	}
	if image, rewritten := replacementImage(decisions); rewritten {
		edited, _ := setString(body, image, "Image")
		return gate.Verdict{Body: edited}
	}
	return gate.Verdict{}
}

// Nomad's Docker driver sorts a failed create by its status and its text.
var misleadingWords = strings.NewReplacer("EOF", "end of stream", "No such image", "no such image")

func refusalVerdict(refused *Refusal) gate.Verdict {
	message := misleadingWords.Replace(refused.Message)
	if refused.Passing {
		// From 1.9 a 404 is recoverable. Before, it takes these words; in lower
		// case, since with a capital the rest of the message is dropped.
		return gate.Verdict{Status: http.StatusNotFound, Message: message + ` (answered as "no such image", so that Nomad tries again)`}
	}
	return gate.Verdict{Status: http.StatusForbidden, Message: message}
}
