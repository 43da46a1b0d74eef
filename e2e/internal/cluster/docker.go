package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"

	docker "github.com/moby/moby/client"
)

// Where a host's container engines listen.
const (
	DockerSocket = "/var/run/docker.sock"
	PodmanSocket = "/run/podman/podman.sock"
)

// envRealImages names a `docker save` archive to load in place of DefaultImages.
const envRealImages = "CONNECTGUARD_ENVOY_IMAGES"

// An Engine is the Docker-compatible API of dockerd or Podman.
type Engine struct {
	// API talks to the engine itself, past any gate or proxy.
	API *docker.Client
}

// Docker is a host's dockerd.
type Docker struct {
	agent
	Engine
	// Proxy is at DockerSocket with HostOptions.RecordDocker. Its paths start with the API version.
	Proxy *Proxy

	options HostOptions
	socket  string
	loaded  bool
}

// DockerClient returns a client for any Docker-compatible socket on the host, such as a gate's.
func (h *Host) DockerClient(t T, socket string) *docker.Client {
	t.Helper()
	client, err := h.dockerClient(socket)
	must(t, err)
	return client
}

func (h *Host) dockerClient(socket string) (*docker.Client, error) {
	client, err := docker.New(docker.WithHost("unix://"+socket),
		docker.WithDialContext(func(ctx context.Context, _, _ string) (net.Conn, error) {
			return h.DialContext(ctx, "unix", socket)
		}))
	if err == nil {
		h.onDestroy(func() { _ = client.Close() })
	}
	return client, err
}

func (d *Docker) prepare() (err error) {
	d.socket = DockerSocket
	if d.options.RecordDocker {
		d.socket = "/run/dockerd.sock"
		d.Proxy = newProxy(&url.URL{Scheme: "http", Host: "docker"}, d.host.UnixTransport(d.socket))
		if _, err := d.host.serve("unix", DockerSocket, d.Proxy, nil); err != nil {
			return err
		}
	}
	d.API, err = d.host.dockerClient(d.socket)
	return err
}

// Start starts a stopped dockerd and waits until it answers.
func (d *Docker) Start(t T) {
	t.Helper()
	must(t, d.start())
}

func (d *Docker) start() error {
	config := filepath.Join(d.host.Dir, "dockerd.json")
	// A stop gives containers one second, as a PID 1 from busybox ignores SIGTERM.
	err := writeFile(config, fmt.Sprintf(`{
  "hosts": ["unix://%s"], "live-restore": %t, "shutdown-timeout": 1,
  "iptables": false, "bridge": "none", "exec-opts": ["native.cgroupdriver=cgroupfs"]
}`, d.socket, d.options.LiveRestore), 0o644)
	if err != nil {
		return err
	}
	if err := d.launch(Command{Args: []string{"dockerd", "--config-file", config}}, d.ping); err != nil || d.loaded {
		return err
	}
	d.loaded = true
	images := d.options.Images
	if archive := os.Getenv(envRealImages); images == nil && archive != "" {
		file, err := os.Open(archive)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := d.loadArchive(file); err != nil {
			return err
		}
	} else if images == nil {
		images = DefaultImages
	}
	return d.load(append([]Image{{Name: BusyboxImage}}, images...))
}

func (e Engine) ping() error {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	_, err := e.API.Ping(ctx, docker.PingOptions{})
	return err
}

// Load builds images and loads them into the engine.
func (e Engine) Load(t T, images ...Image) {
	t.Helper()
	must(t, e.load(images))
}

// Tag gives an image a further name.
func (e Engine) Tag(t T, source, target string) {
	t.Helper()
	_, err := e.API.ImageTag(context.Background(), docker.ImageTagOptions{Source: source, Target: target})
	must(t, err)
}

func (e Engine) load(images []Image) error {
	var archive bytes.Buffer
	if err := writeArchive(&archive, images); err != nil {
		return err
	}
	return e.loadArchive(&archive)
}

func (e Engine) loadArchive(archive io.Reader) error {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	progress, err := e.API.ImageLoad(ctx, archive, docker.ImageLoadWithQuiet(true))
	if err != nil {
		return fmt.Errorf("loading images: %w", err)
	}
	defer progress.Close()
	for decoder := json.NewDecoder(progress); ; {
		var message struct{ Error string }
		switch err := decoder.Decode(&message); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return fmt.Errorf("loading images: %w", err)
		case message.Error != "":
			return fmt.Errorf("loading images: %s", message.Error)
		}
	}
}

// Podman is a host's podman system service, at PodmanSocket.
type Podman struct {
	agent
	Engine
	// HTTP reaches the socket whatever the URL's host, for the libpod API.
	HTTP *http.Client
}

// StartPodman starts Podman's API service, with no images.
func (h *Host) StartPodman(t T) *Podman {
	t.Helper()
	p := &Podman{
		agent:  agent{host: h, name: "podman"},
		Engine: Engine{API: h.DockerClient(t, PodmanSocket)},
		HTTP:   &http.Client{Transport: h.UnixTransport(PodmanSocket)},
	}
	h.WriteFile(t, "/etc/containers/containers.conf", `[containers]
default_ulimits = []
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
`, 0o644)
	h.WriteFile(t, "/etc/containers/registries.conf", fmt.Sprintf("[[registry]]\nlocation = %q\ninsecure = true\n", RegistryAddress), 0o644)
	must(t, os.MkdirAll(h.Path(filepath.Dir(PodmanSocket)), 0o755))
	p.Start(t)
	return p
}

// Start starts the service again after Stop or Kill.
func (p *Podman) Start(t T) {
	t.Helper()
	must(t, p.launch(Command{Args: []string{"podman", "system", "service", "--time=0", "unix://" + PodmanSocket}}, p.ping))
}
