package hook

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"

	"connectguard/internal/config"
	"connectguard/internal/docker"
	"connectguard/internal/envoy"
	"connectguard/internal/gate"
	"connectguard/internal/host"
)

const (
	allocID  = "0f8e2c1a-0000-4000-8000-000000000001"
	parentID = "_nomad-task-" + allocID + "-group-g-api-8080"
	nodeIP   = "198.51.100.12"
)

// fixture is a Guard with stand-ins for Consul, the engine and the host. The
// same doors run against the real ones in e2e.
type fixture struct {
	*Guard
	door   *EngineDoor
	engine *fakeEngine
	cniDir string

	mu         sync.Mutex
	list       any
	entries    map[string]*api.AgentService
	consulDown bool
	calls      int
	admissions []Admission
}

func newFixture(t testing.TB, written config.Config) *fixture {
	f := &fixture{engine: &fakeEngine{images: map[string]string{}, registry: map[string]string{}}, cniDir: t.TempDir()}
	f.list = []string{"1.35.3", "1.34.7", "1.33.9", "1.32.12"}
	f.entries = map[string]*api.AgentService{}
	f.addSidecar("api", nodeIP)
	server := httptest.NewServer(f)
	t.Cleanup(server.Close)

	written.StateDir, written.Docker.Listen = t.TempDir(), "unix:///gate.sock"
	written.Consul = config.Consul{Listen: "127.0.0.1:1", Address: config.Endpoint(server.URL)}
	c, err := config.Resolve(written, func(string) string { return "" })
	if err == nil {
		f.Guard, err = New(c, hclog.NewNullLogger(), func(a Admission) { f.change(func() { f.admissions = append(f.admissions, a) }) })
	}
	if err == nil {
		f.door, err = f.Engine(config.DockerGate)
	}
	if err == nil {
		record := fmt.Sprintf(`{"config": %s, "capabilityArgs": {"portMappings": [{"HostPort": 21000}]}}`, marshal([]byte(`{"capabilities": {"portMappings": true}}`)))
		err = os.WriteFile(filepath.Join(f.cniDir, "nomad-"+allocID+"-eth0"), []byte(record), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
	f.door.engine = f.engine
	f.patience.firstRetry, f.patience.register, f.patience.call, f.patience.consul = time.Millisecond, time.Minute, time.Minute, time.Minute
	f.host = hostFacts{
		network: func() (host.Network, error) {
			return host.Network{Local: []netip.Addr{netip.MustParseAddr(nodeIP)}}, nil
		},
		ports:   func(id string) (host.Ports, error) { return host.ReadPorts(f.cniDir, id) },
		resolve: func(context.Context, string) ([]netip.Addr, error) { return nil, os.ErrNotExist },
	}
	return f
}

func (f *fixture) change(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}

func (f *fixture) addSidecar(service, address string) string {
	id := strings.Replace(parentID, "api", service, 1) + "-sidecar-proxy"
	f.change(func() {
		f.entries[id] = &api.AgentService{
			ID: id, Kind: api.ServiceKindConnectProxy, Address: address, Port: 21000, Proxy: &api.AgentServiceConnectProxyConfig{DestinationServiceName: service},
		}
	})
	return id
}

func (f *fixture) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.calls++
	switch {
	case f.consulDown:
		w.WriteHeader(http.StatusInternalServerError)
	case r.URL.Path == "/v1/agent/self":
		fmt.Fprintf(w, `{"Member": {"Addr": %q}, "xDS": {"SupportedProxies": {"envoy": %s}}}`, nodeIP, marshal(f.list))
	default:
		_, _ = w.Write(marshal(f.entries))
	}
}

// lines returns what was decided since the last call.
func (f *fixture) lines() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	var lines []string
	for _, a := range f.admissions {
		for _, d := range a.Decisions {
			lines = append(lines, d.Line())
		}
	}
	f.admissions = nil
	return strings.Join(lines, "\n")
}

func marshal(value any) []byte {
	encoded, _ := json.Marshal(value)
	return encoded
}

func registrationBody(address string) []byte {
	return fmt.Appendf(nil, `{"ID": %q, "Name": "api", "Connect": {"SidecarService": {"Address": %q, "Port": 21000,
		"Checks": [{"AliasService": "x"}, {"TCP": "%[2]s:21000"}, {"TCP": "%[2]s:9"}],
		"Proxy": {"Config": {"envoy_stats_tags": ["nomad.job=api", "nomad.namespace=default"]}}}}}`, parentID, address)
}

func createBody(image string, more ...string) []byte {
	return fmt.Appendf(nil, `{%s"Image": %s, "Env": ["NOMAD_ALLOC_ID=%s", "NOMAD_TASK_NAME=mesh", "NOMAD_JOB_ID=api", "NOMAD_ENVOY_ADMIN_ADDR_api=x"]}`,
		strings.Join(more, ""), marshal(image), allocID)
}

func (f *fixture) create(body []byte) gate.Verdict {
	return f.door.create(context.Background(), body, parseDockerCreate)
}

// fakeEngine maps image names to the version inside, which is also the id.
type fakeEngine struct {
	engine
	mu               sync.Mutex
	images, registry map[string]string
	pullErr          error
}

func (e *fakeEngine) Inspect(_ context.Context, name string) (docker.Image, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if version, found := e.images[name]; found {
		return docker.Image{ID: "sha256:" + version}, nil
	}
	return docker.Image{}, docker.ErrNoImage
}

func (e *fakeEngine) Pull(_ context.Context, image envoy.Image) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	version, found := e.registry[image.String()]
	switch {
	case e.pullErr != nil:
		return e.pullErr
	case !found:
		return docker.ErrNoImage
	}
	e.images[image.String()] = version
	return nil
}

func (*fakeEngine) Probe(_ context.Context, id string, _ []string) (string, error) {
	if id == "sha256:panic" {
		panic("in a probe")
	}
	return "envoy  version: a/" + strings.TrimPrefix(id, "sha256:") + "/Clean/RELEASE/BoringSSL", nil
}
