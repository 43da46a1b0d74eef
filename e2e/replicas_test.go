//go:build e2e

package e2e

import (
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	docker "github.com/moby/moby/client"
	"github.com/tidwall/gjson"

	"connectguard/e2e/internal/cluster"
)

const podmanGateSocket = "/run/connectguard/podman.sock"

// gates sends replicas of Nomad's requests through a host's real gates.
type gates struct {
	host                   *cluster.Host
	consul, docker, podman *http.Client
}

// gatesWithoutNomad stops the host's Nomad, which leaves its daemon running.
func gatesWithoutNomad(t *testing.T, host *cluster.Host) gates {
	host.Nomad.Stop(t)
	return gates{
		host, &http.Client{Transport: host.Transport()},
		&http.Client{Transport: host.UnixTransport(cluster.DockerGateSocket)}, &http.Client{Transport: host.UnixTransport(podmanGateSocket)},
	}
}

func send(t *testing.T, client *http.Client, method, url string, body any, wantStatus int) string {
	t.Helper()
	status, answer, err := cluster.Send(client, method, url, body)
	if err != nil || status != wantStatus {
		t.Errorf("%s %s gives %d %s (%v), want %d", method, url, status, answer, err, wantStatus)
	}
	return answer
}

// register returns the address at which Consul then has the proxy.
func (g gates) register(t *testing.T, r cluster.Replica) string {
	t.Helper()
	g.host.MapPort(t, r)
	send(t, g.consul, http.MethodPut, "http://"+cluster.ConsulGateAddress+"/v1/agent/service/register", r.Registration(), http.StatusOK)
	entry, _, err := g.host.Consul.API.Agent().Service(r.ServiceID(), nil)
	if err != nil {
		t.Fatal(err)
	}
	return entry.Address
}

// create returns the new container's image, or the message of the refusal.
func (g gates) create(t *testing.T, r cluster.Replica, wantStatus int) string {
	t.Helper()
	path, body := r.DockerCreate()
	return createdImage(t, g.host.Docker.Engine, send(t, g.docker, http.MethodPost, "http://docker"+path, body, wantStatus))
}

func createdImage(t *testing.T, engine cluster.Engine, answer string) string {
	t.Helper()
	id := gjson.Get(answer, "Id").Str
	if id == "" {
		return gjson.Get(answer, "message").Str
	}
	container, err := engine.API.ContainerInspect(t.Context(), id, docker.ContainerInspectOptions{})
	if err != nil {
		t.Error(err)
		return ""
	}
	return container.Container.Config.Image
}

func (g gates) log(t *testing.T) string {
	t.Helper()
	log, err := os.ReadFile(g.host.Path("/run/connectguard/daemon.log"))
	if err != nil {
		t.Fatal(err)
	}
	return string(log)
}

func TestReplicas(t *testing.T) {
	t.Parallel()
	options := guarded(`podman { listen = "unix://` + podmanGateSocket + `" }`)
	options.RecordDocker = true
	c := cluster.Start(t, cluster.Options{SingleHost: true, ProxyConsul: true, Host1: options})
	host, g := c.Host1, gatesWithoutNomad(t, c.Host1)
	host.Consul.SetEnvoyVersions(t, cluster.DefaultEnvoyVersions...)
	host.Output(t, "ip", "address", "add", "198.51.100.99/32", "dev", "lo")
	count := 0
	replica := func(gateway, address, image string) cluster.Replica {
		count++
		return cluster.Replica{AllocID: cluster.ReplicaAllocID(count), Service: "edge.v2-a", Gateway: gateway, Address: address, Port: 21000 + count, Image: image}
	}

	t.Run("sidecar addresses", func(t *testing.T) {
		for address, want := range map[string]string{
			"127.0.1.1": cluster.IP1, "::1": cluster.IP1, "::ffff:127.0.0.1": cluster.IP1, "localhost": cluster.IP1, "fe80::1": cluster.IP1,
			"0.0.0.0": cluster.IP1, "api.example.test": cluster.IP1, "198.51.100.99": "198.51.100.99", "2001:db8::12": "2001:db8::12",
		} {
			r := replica("", address, cluster.NewEnvoyImage)
			if got := g.register(t, r); got != want {
				t.Errorf("a sidecar at %s is registered at %s, want %s", address, got, want)
			}
			g.create(t, r, http.StatusCreated)
		}
		wantText(t, g.log(t), `unroutable-address: sidecar of \"edge.v2-a\" advertises [fe80::1]:`)
	})

	t.Run("gateways", func(t *testing.T) { testGateways(t, g, replica) })
	t.Run("podman", func(t *testing.T) { testPodman(t, g, replica) })

	t.Run("fifty sidecars ask an image once", func(t *testing.T) {
		host.Docker.Load(t, cluster.Image{Name: mirror + "herd:1", Envoy: "1.33.1"})
		host.Docker.Proxy.Record()
		var starts sync.WaitGroup
		r := replica("", cluster.IP1, mirror+"herd:1")
		var herd []cluster.Replica
		for i := range 50 {
			r.AllocID = cluster.ReplicaAllocID(1000 + i)
			g.register(t, r)
			herd = append(herd, r)
		}
		for _, r := range herd {
			starts.Go(func() { g.create(t, r, http.StatusCreated) })
		}
		starts.Wait()
		if creates := len(host.Docker.Proxy.Requests("/containers/create")); creates != 51 {
			t.Errorf("dockerd saw %d creates, want 50 and one probe", creates)
		}
	})

	t.Run("bad input", func(t *testing.T) {
		pid := host.Daemon(t).PID
		host.Docker.Proxy.Record()
		bodies := []string{`{"Image": `, `{"Image": 7}`, strings.Repeat("[", 100_000), `{"Image": "` + strings.Repeat("x", 3<<20) + `"}`}
		for i, body := range bodies {
			status, answer, err := cluster.Send(g.docker, http.MethodPost, "http://docker/containers/create", []byte(body))
			seen := host.Docker.Proxy.Requests("/containers/create")
			if err != nil || status < 400 || strings.Contains(answer, "connectguard") || len(seen) != i+1 || string(seen[i].Body) != body {
				t.Errorf("body %d gives %d %.100s (%v); want dockerd to get it whole and to answer", i, status, answer, err)
			}
		}
		send(t, g.consul, http.MethodPut, "http://"+cluster.ConsulGateAddress+"/v1/agent/service/register", []byte(`{"Name": `), http.StatusBadRequest)
		wantText(t, g.log(t), "container create unchecked: cannot parse", "nests more than", "too large", "registration unchecked: cannot parse")
		if host.Daemon(t).PID != pid {
			t.Error("the daemon did not live through it")
		}
	})

	t.Run("gRPC is off", func(t *testing.T) {
		host.Consul.Stop(t)
		host.Consul.ExtraHCL = "ports { grpc = -1 }"
		host.Consul.Start(t)
		r := replica("", cluster.IP1, cluster.OldEnvoyImage)
		g.register(t, r)
		if image := g.create(t, r, http.StatusCreated); image != cluster.OldEnvoyImage {
			t.Errorf("the image is %s, want it untouched", image)
		}
		wantText(t, g.log(t), "xds-unreachable", "ports.grpc")
	})
}

func testGateways(t *testing.T, g gates, replica func(gateway, address, image string) cluster.Replica) {
	for _, row := range []struct {
		gateway, address string
		status           int
		want             string
	}{
		{"ingress", "127.0.0.1", http.StatusCreated, cluster.NewEnvoyImage},
		{"mesh", cluster.IP1, http.StatusCreated, cluster.NewEnvoyImage},
		{"terminating", cluster.IP1, http.StatusCreated, cluster.NewEnvoyImage},
		{"mesh", "127.0.0.1", http.StatusForbidden, `loopback-address: mesh gateway "edge.v2-a" advertises 127.0.0.1:`},
		{"terminating", "127.0.0.1", http.StatusForbidden, "Nomad restores the address of a terminating gateway"},
	} {
		r := replica(row.gateway, row.address, cluster.OldEnvoyImage)
		if got := g.register(t, r); got != row.address {
			t.Errorf("a %s gateway at %s is registered at %s", row.gateway, row.address, got)
		}
		wantText(t, g.create(t, r, row.status), row.want)
	}
}

func testPodman(t *testing.T, g gates, replica func(gateway, address, image string) cluster.Replica) {
	podman, registry := g.host.StartPodman(t), g.host.StartRegistry(t, mirrorLogin)
	g.host.WriteFile(t, "/run/containers/0/auth.json", mirrorLogin.DockerConfig(), 0o600)
	podman.Load(t, cluster.DefaultImages...)
	digest := registry.Push(t, cluster.Image{Name: mirror + "envoy:v1.18.2", Envoy: "1.18.2"})
	registry.Push(t, cluster.Image{Name: mirror + "envoy:v1.34.7", Envoy: "1.34.7"})
	for _, name := range []string{mirror + "envoy:v1.18.2", mirror + "envoy@" + digest} {
		send(t, g.podman, http.MethodPost, "http://podman/v1.0.0/libpod/images/pull?reference="+name, nil, http.StatusOK)
	}

	for _, row := range []struct {
		gateway, address, image string
		status                  int
		want                    string
	}{
		{"", cluster.IP1, "docker.io/" + cluster.NewEnvoyImage, http.StatusCreated, cluster.NewEnvoyImage},
		{"", "127.0.0.1", "docker.io/" + cluster.OldEnvoyImage, http.StatusCreated, cluster.NewEnvoyImage},
		{"", cluster.IP1, mirror + "envoy@" + digest, http.StatusForbidden, "a digest is never rewritten"},
		{"", cluster.IP1, mirror + "envoy:v1.18.2", http.StatusCreated, mirror + "envoy:v1.34.7"},
		{"mesh", "127.0.0.1", "docker.io/" + cluster.NewEnvoyImage, http.StatusForbidden, "loopback-address"},
	} {
		r := replica(row.gateway, row.address, row.image)
		g.register(t, r)
		image := send(t, g.podman, http.MethodGet, "http://podman/v1.0.0/libpod/images/"+row.image+"/json", nil, http.StatusOK)
		path, body := r.LibpodCreate(gjson.Get(image, "Id").Str)
		wantText(t, createdImage(t, podman.Engine, send(t, g.podman, http.MethodPost, "http://podman"+path, body, row.status)), row.want)
	}
	left, err := podman.API.ContainerList(t.Context(), docker.ContainerListOptions{All: true})
	if err != nil || len(left.Items) != 3 {
		t.Errorf("Podman has %d containers (%v), want the three that were admitted and no probe", len(left.Items), err)
	}
}

func TestEmptyAddressOnLoopbackConsulNode(t *testing.T) {
	t.Parallel()
	options := guarded(`advertise = "` + cluster.IP1 + `"`)
	options.ConsulHCL = `bind_addr = "127.0.0.1"` + "\n" + `advertise_addr = "127.0.0.1"`
	c := cluster.Start(t, cluster.Options{SingleHost: true, Host1: options})
	wantRefused(t, c.Host1, c.RunHCL(t, nativeJob("native", c.Host1, "bridge", "8080")), "app", "takes its Consul node's, 127.0.0.1:8080", "advertise_addr")

	sidecar := cluster.Replica{AllocID: cluster.ReplicaAllocID(1), Service: "api", Port: 21000}
	if got := gatesWithoutNomad(t, c.Host1).register(t, sidecar); got != cluster.IP1 {
		t.Errorf("a sidecar with no address is registered at %q, want %s", got, cluster.IP1)
	}
}
