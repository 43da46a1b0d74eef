//go:build e2e

package e2e

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	docker "github.com/moby/moby/client"
	"github.com/tidwall/gjson"

	"connectguard/e2e/internal/cluster"
)

const mirror = cluster.RegistryAddress + "/"

var mirrorLogin = cluster.Login{Username: "node", Password: "s3cret-registry-password"}

// An imageCase is a job that pins an image, and what must come of it.
type imageCase struct {
	image string
	// runs is the image that the container must have; "" if it must be refused.
	runs string
	// event has the parts of the one event; nil for none.
	event []string
}

func (want imageCase) check(t *testing.T, c *cluster.Cluster, name string) {
	t.Helper()
	job, task := c.Run(t, cluster.JobSpec{Name: name, SidecarImage: want.image}), cluster.SidecarTask(name)
	if want.runs == "" {
		wantRefused(t, c.Host1, job, task, want.event...)
		return
	}
	alloc := job.WaitRunning(t)
	container, err := c.Host1.Docker.API.ContainerInspect(t.Context(), task+"-"+alloc.ID, docker.ContainerInspectOptions{})
	if err != nil || container.Container.Config.Image != want.runs {
		t.Errorf("the container has the config %+v (%v), want the image %s", container.Container.Config, err, want.runs)
	}
	if want.event != nil {
		job.WaitEvent(t, task, want.event[len(want.event)-1])
	}
	// On a busy machine any pull may be slow enough for a notice.
	events := slices.DeleteFunc(job.Events(t, task, ourEvents), func(event string) bool { return strings.Contains(event, "the task waits") })
	if len(events) != min(len(want.event), 1) {
		t.Fatalf("the events are %q, want one with %q", events, want.event)
	}
	wantText(t, strings.Join(events, ""), want.event...)
}

func TestImages(t *testing.T) {
	t.Parallel()
	const envoyScript = "#!/bin/sh\nexec " + cluster.EnvoyPath + ` "$@"` + "\n"
	const otherProxy = "#!/bin/sh\n[ \"$1\" = --version ] && echo Consul v1.15.4 && exit\nexec sleep 86400\n"
	options := guarded("")
	options.RecordDocker = true
	options.Nomad.Env = []string{"DOCKER_CONFIG=/etc/node-docker"}
	options.Nomad.DockerHCL = `auth { config = "/etc/node-docker/config.json" }`
	options.Images = append([]cluster.Image{
		{Name: "envoyproxy/envoy:distroless-v1.30.1", Envoy: "1.30.1"}, {Name: "envoyproxy/envoy:distroless-v1.35.3", Envoy: "1.35.3"},
		{Name: "envoyproxy/envoy:v1.35.4", Envoy: "1.35.4"}, {Name: "envoyproxy/envoy:v1.32.1", Envoy: "1.32.1"},
		{Name: "envoyproxy/envoy:v1.34-latest", Envoy: "1.34.7"}, {Name: "hashicorp/envoy-fips:1.38.4-fips1403", Envoy: "1.38.4"},
		{Name: mirror + "team/proxy:1.0.3", Envoy: "1.33.2", Entrypoint: []string{"/start"}, Files: map[string]string{"/start": envoyScript}},
		{Name: mirror + "team/old:1.35.3", Envoy: "1.20.0"},
		{Name: "hashicorp/consul:1.15.4", Entrypoint: []string{"/proxy"}, Files: map[string]string{"/proxy": otherProxy}},
		{Name: mirror + "team/hangs:1", Envoy: cluster.EnvoyHangs},
	}, cluster.DefaultImages...)
	c := cluster.Start(t, cluster.Options{SingleHost: true, ProxyConsul: true, Host1: options})
	host := c.Host1
	host.Consul.SetEnvoyVersions(t, cluster.DefaultEnvoyVersions...)
	host.WriteFile(t, "/etc/node-docker/config.json", mirrorLogin.DockerConfig(), 0o600)
	host.Docker.Proxy.Record()

	registry := host.StartRegistry(t, mirrorLogin)
	push := func(repository string, versions ...string) (digest string) {
		for _, version := range versions {
			digest = registry.Push(t, cluster.Image{Name: mirror + repository + ":v" + version, Envoy: version})
		}
		return digest
	}
	push("envoyproxy/envoy", "1.18.2", "1.34.7")
	push("bare/envoy", "1.18.2")
	push("arch/envoy", "1.18.2", "1.33.9")
	push("slow/envoy", "1.18.2", "1.35.3")
	push("flaky/envoy", "1.18.2", "1.35.3")
	push("helped/envoy", "1.18.2", "1.35.3")
	digest := push("pinned/envoy", "1.35.3", "1.16.1")
	registry.Push(t, cluster.Image{Name: mirror + "library/envoy:latest", Envoy: "1.34.1"})
	registry.PushIndex(t, mirror+"arch/envoy:v1.35.3", cluster.Image{Envoy: "1.35.3", Arch: cluster.OtherArch()})
	registry.Push(t, cluster.Image{Name: mirror + "arch/envoy:v1.34.7", Envoy: "1.34.7", Arch: cluster.OtherArch()})

	untouched := func(image string, event ...string) imageCase { return imageCase{image, image, event} }
	rewritten := func(from, to string) imageCase {
		return imageCase{from, to, []string{"envoy-too-old", "Rewritten to " + to + "."}}
	}
	cases := map[string]imageCase{
		"flavour":   rewritten("docker.io/envoyproxy/envoy:distroless-v1.30.1", "docker.io/envoyproxy/envoy:distroless-v1.35.3"),
		"mirror":    rewritten(mirror+"envoyproxy/envoy:v1.18.2", mirror+"envoyproxy/envoy:v1.34.7"),
		"other-cpu": rewritten(mirror+"arch/envoy:v1.18.2", mirror+"arch/envoy:v1.33.9"),
		"none-to-be-had": {mirror + "bare/envoy:v1.18.2", "", []string{
			"envoy-too-old", "tried " + mirror + "bare/envoy:v1.35.3", "v1.34.7", "v1.33.9", "v1.32.12", "Error response from daemon: connectguard",
		}},
		"digest":       {mirror + "pinned/envoy@" + digest, "", []string{"Envoy 1.16.1", "a digest is never rewritten"}},
		"lying-tag":    {mirror + "team/old:1.35.3", "", []string{"Envoy 1.20.0", "its tag does not hold the version"}},
		"newer-patch":  untouched("envoyproxy/envoy:v1.35.4"),
		"older-patch":  untouched("envoyproxy/envoy:v1.32.1"),
		"floating-tag": untouched("envoyproxy/envoy:v1.34-latest"),
		"no-tag":       untouched(mirror + "library/envoy"),
		"own-version":  untouched(mirror + "team/proxy:1.0.3"),
		"unlisted":     untouched("hashicorp/envoy-fips:1.38.4-fips1403", "envoy-unlisted", "Envoy 1.38.4"),
		"not-envoy":    untouched("hashicorp/consul:1.15.4", "envoy-unknown"),
		"hangs":        untouched(mirror+"team/hangs:1", "envoy-unknown", "did not answer --version within 10s"),
	}
	subtests := map[string]func(*testing.T){}
	for name, want := range cases {
		subtests[name] = func(t *testing.T) { want.check(t, c, name) }
	}
	concurrently(t, subtests)

	t.Run("a slow pull is told", func(t *testing.T) {
		defer registry.Inject(cluster.Fault{PathPrefix: "/v2/slow/envoy/manifests/v1.35.3", Delay: 4 * time.Second, Times: 1})()
		job := c.Run(t, cluster.JobSpec{Name: "slow", SidecarImage: mirror + "slow/envoy:v1.18.2"})
		job.WaitRunning(t)
		wantEvents(t, job, cluster.SidecarTask("slow"), "Pulling "+mirror+"slow/envoy:v1.35.3", "Rewritten to")
	})

	t.Run("a registry fault is recoverable", func(t *testing.T) { testRegistryFault(t, c, registry) })

	t.Run("a credential helper gives the login", func(t *testing.T) {
		host.WriteFile(t, "/opt/helpers/docker-credential-node", fmt.Sprintf("#!/bin/sh\necho '{\"Username\": %q, \"Secret\": %q}'\n", mirrorLogin.Username, mirrorLogin.Password), 0o755)
		host.WriteFile(t, "/etc/node-docker/config.json", fmt.Sprintf(`{"credHelpers": {%q: "node"}}`, cluster.RegistryAddress), 0o600)
		path := strings.TrimSpace(host.Output(t, "sh", "-c", "echo $PATH"))
		host.Nomad.Config.Env = append(host.Nomad.Config.Env, "PATH=/opt/helpers:"+path)
		host.Nomad.Config.Meta = map[string]string{"connect.sidecar_image": cluster.OldEnvoyImage}
		host.Nomad.Restart(t)
		rewritten(mirror+"helped/envoy:v1.18.2", mirror+"helped/envoy:v1.35.3").check(t, c, "helped")
	})

	t.Run("a pin in node meta", func(t *testing.T) { rewritten("", cluster.NewEnvoyImage).check(t, c, "meta") })

	t.Run("a gap in the list", func(t *testing.T) {
		host.Consul.SetEnvoyVersions(t, "1.33.9", "1.32.12", "1.29.4", "1.28.7")
		untouched("envoyproxy/envoy:distroless-v1.30.1", "envoy-unlisted", "1.29.4").check(t, c, "gap")
	})

	t.Run("probes are confined, made once and removed", func(t *testing.T) {
		probed := map[string]int{}
		for _, request := range host.Docker.Proxy.Requests("/containers/create") {
			if body := string(request.Body); strings.Contains(body, "connectguard.probe") {
				probed[gjson.Get(body, "Image").Str]++
				wantText(t, body, `"NetworkMode":"none"`, `"CapDrop":["ALL"]`, `"Binds":null`, `"ReadonlyRootfs":true`, `"Memory":268435456`)
			}
		}
		if counts := slices.Collect(maps.Values(probed)); len(counts) < 8 || slices.Max(counts) != 1 {
			t.Errorf("the probes per image are %v, want one each, also across the restart", probed)
		}
		left, err := host.Docker.API.ContainerList(t.Context(), docker.ContainerListOptions{All: true, Filters: docker.Filters{}.Add("label", "connectguard.probe")})
		if err != nil || len(left.Items) > 0 {
			t.Errorf("probes are left: %v (%v)", left.Items, err)
		}
		wantSecretKept(t, host, mirrorLogin.Password)
	})
}

func testRegistryFault(t *testing.T, c *cluster.Cluster, registry *cluster.Registry) {
	mend := registry.Inject(cluster.Fault{PathPrefix: "/v2/flaky/envoy/manifests/v1.3", Status: http.StatusServiceUnavailable})
	job, task := c.Run(t, cluster.JobSpec{Name: "flaky", SidecarImage: mirror + "flaky/envoy:v1.18.2", Restarts: 50}), cluster.SidecarTask("flaky")
	wantText(t, job.WaitEvent(t, task, "Refused"), "503", "so that Nomad tries again")
	mend()
	job.WaitRunning(t)
	wantEnvoy(t, job, "1.35.3")
	if allocs, err := job.Allocs(); err != nil || len(allocs) != 1 {
		t.Errorf("the job has %d allocations (%v), want the first to have recovered", len(allocs), err)
	}
}

// Nomad's Docker client changed in 1.9, and with it what makes a failed create recoverable.
func TestRegistryFaultOnOldestNomad(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{SingleHost: true, ProxyConsul: true, NomadVersion: oldestNomad, Host1: guarded("")})
	c.Host1.Consul.SetEnvoyVersions(t, cluster.DefaultEnvoyVersions...)
	registry := c.Host1.StartRegistry(t, cluster.Login{})
	for _, version := range []string{"1.18.2", "1.35.3"} {
		registry.Push(t, cluster.Image{Name: mirror + "flaky/envoy:v" + version, Envoy: version})
	}
	testRegistryFault(t, c, registry)
}
