package agentcheck

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
)

type object = map[string]any

// fakeAgent answers each path with JSON, or with a status if the value is an int.
type fakeAgent struct {
	mu      sync.Mutex
	answers object
	calls   map[string]int
}

func (a *fakeAgent) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	answer := a.answers[r.URL.Path]
	a.calls[r.URL.Path]++
	a.mu.Unlock()
	switch answer := answer.(type) {
	case int:
		http.Error(w, "rpc error getting client", answer)
	case time.Duration:
		<-r.Context().Done()
	default:
		w.Header().Set("X-Consul-LastContact", "0")
		_ = json.NewEncoder(w).Encode(answer)
	}
}

func (a *fakeAgent) set(path string, answer any) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.answers[path] = answer
}

func selfWith(release string, debug object) object {
	return object{"Config": object{"NodeName": "n1", "NodeID": "id-1", "Version": release}, "Member": object{"Addr": "127.0.0.1"}, "DebugConfig": debug}
}

func catalogWith(id string, services ...string) object {
	listed := object{}
	for _, service := range services {
		listed[service] = object{}
	}
	return object{"Node": object{"ID": id, "Address": "198.51.100.11"}, "Services": listed}
}

func client(address string) object {
	return object{"Service": "nomad-client", "Address": address, "Port": 4646}
}

// grpcPort serves HTTP/2, in plaintext when settings is nil.
func grpcPort(t *testing.T, settings *tls.Config) *httptest.Server {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	t.Cleanup(server.Close)
	if settings == nil {
		server.Config.Protocols = new(http.Protocols)
		server.Config.Protocols.SetUnencryptedHTTP2(true)
		server.Start()
		return server
	}
	server.TLS, server.EnableHTTP2 = settings, true
	server.StartTLS()
	return server
}

func healthy(t *testing.T, options Options) (*fakeAgent, *Checker) {
	agent := &fakeAgent{calls: map[string]int{}, answers: object{
		"/v1/status/leader":   "198.51.100.11:8300",
		"/v1/agent/self":      selfWith("1.20.0", object{"GRPCPort": 1, "GRPCAddrs": []string{"tcp://" + grpcPort(t, nil).Listener.Addr().String()}}),
		"/v1/agent/services":  object{"_nomad-client-a": client("198.51.100.12")},
		"/v1/catalog/node/n1": catalogWith("id-1", "_nomad-client-a", "_nomad-client-b"),
		"/v1/agent/members": []object{
			{"Name": "n1", "Addr": "198.51.100.12", "Status": 1},
			{"Name": "s1", "Addr": "198.51.100.11", "Status": 1, "Tags": object{"role": "consul", "port": "8300"}},
			{"Name": "s2", "Addr": "2001:db8::2", "Status": 1, "Tags": object{"role": "consul", "port": "9300"}},
		},
	}}
	server := httptest.NewServer(agent)
	t.Cleanup(server.Close)
	consul, err := api.NewClient(&api.Config{Address: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	checker := New(consul, options)
	checker.isLocal = func(host string) bool { return host == "127.0.0.1" || host == "198.51.100.12" }
	checker.dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		switch {
		case strings.HasPrefix(address, "127.0.0.1:"):
			return new(net.Dialer).DialContext(ctx, network, address)
		case address == "198.51.100.13:4646":
			conn, _ := net.Pipe()
			return conn, nil
		}
		return nil, errors.New("no route to host")
	}
	return agent, checker
}

// expect wants one finding of the rule that holds every part, or a pass for none.
func expect(t *testing.T, result Result, rule rules.ID, parts ...string) {
	t.Helper()
	if err := result.Unchecked[rule]; err != nil {
		t.Fatalf("%s was not checked: %v", rule, err)
	}
	if len(result.Findings) != min(len(parts), 1) {
		t.Fatalf("findings = %+v, want %q", result.Findings, parts)
	}
	for _, part := range parts {
		if line := result.Findings[0].Line("None"); result.Findings[0].Rule != rule || !strings.Contains(line, part) {
			t.Errorf("%s\nwant %s with %q", line, rule, part)
		}
	}
}

func TestHealthyAgentIsCheap(t *testing.T) {
	agent, checker := healthy(t, Options{})
	for range 3 {
		if result := checker.Check(t.Context()); len(result.Findings)+len(result.Unchecked) > 0 || result.Node != "n1" {
			t.Fatalf("result = %+v", result)
		}
	}
	if len(agent.calls) != 4 || agent.calls["/v1/catalog/node/n1"] != 1 {
		t.Errorf("calls = %v, want self, services, leader and one read of the catalog", agent.calls)
	}
}

func TestRPC(t *testing.T) {
	for name, test := range map[string]struct {
		path   string
		answer any
		want   []string
	}{
		"refused":    {"/v1/status/leader", 500, []string{"198.51.100.11:8300", "[2001:db8::2]:9300"}},
		"dropped":    {"/v1/status/leader", time.Hour, []string{"198.51.100.11:8300", "in time"}},
		"no leader":  {"/v1/status/leader", "", []string{"no leader"}},
		"name taken": {"/v1/catalog/node/n1", catalogWith("id-2"), []string{"id-1", "id-2", "node_name"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			agent, checker := healthy(t, Options{})
			agent.set(test.path, test.answer)
			expect(t, checker.Check(t.Context()), rules.ConsulRPC.ID, test.want...)
		})
	}
}

func TestAServiceMustStayOutOfTheCatalogToCount(t *testing.T) {
	agent, checker := healthy(t, Options{})
	now := time.Now()
	checker.now = func() time.Time { return now }
	for _, id := range []string{"a", "b", "c", "d"} { // a new one each time, as on a busy node
		now = now.Add(DefaultSyncGrace)
		agent.set("/v1/agent/services", object{id: object{"Service": "web-" + id}})
		result := checker.Check(t.Context())
		expect(t, result, rules.ConsulRPC.ID)
		if !result.Settling {
			t.Error("not settling")
		}
	}
	now = now.Add(DefaultSyncGrace)
	expect(t, checker.Check(t.Context()), rules.ConsulRPC.ID, "web-d")
}

func TestWhatCannotBeSeenIsUnchecked(t *testing.T) {
	for name, test := range map[string]struct {
		answers object
		want    int
	}{
		"no agent:read":   {object{"/v1/agent/self": 403}, 2},
		"no node:read":    {object{"/v1/catalog/node/n1": nil, "/v1/agent/members": nil}, 1},
		"no service:read": {object{"/v1/agent/services": object{}}, 1},
		"rate limit":      {object{"/v1/agent/self": 429, "/v1/agent/services": 429, "/v1/status/leader": 429}, 3},
		"all broken":      {object{"/v1/agent/self": 500, "/v1/agent/services": 500, "/v1/status/leader": 500}, 3},
	} {
		agent, checker := healthy(t, Options{})
		for path, answer := range test.answers {
			agent.set(path, answer)
		}
		if result := checker.Check(t.Context()); len(result.Findings) > 0 || len(result.Unchecked) != test.want {
			t.Errorf("%s: result = %+v, want %d unchecked", name, result, test.want)
		}
	}
}

func TestSharedAgent(t *testing.T) {
	passing := func(id string) object {
		return object{"ServiceID": id, "Status": "passing", "Output": "HTTP GET http://0.0.0.0:4646/v1/agent/health?type=client: 200 OK"}
	}
	for name, test := range map[string]struct {
		other   string
		catalog []object
		want    []string
	}{
		"a second host":           {other: "198.51.100.13", want: []string{"198.51.100.12:4646", "198.51.100.13:4646", `"n1"`}},
		"an old address":          {other: "198.51.100.99"},
		"an old address, re-used": {other: "198.51.100.13", catalog: []object{{"Node": "n1", "CreateIndex": 5}, {"Node": "n3", "CreateIndex": 9}}},
	} {
		t.Run(name, func(t *testing.T) {
			agent, checker := healthy(t, Options{})
			agent.set("/v1/agent/services", object{"_nomad-client-a": client("198.51.100.12"), "_nomad-client-b": client(test.other)})
			agent.set("/v1/agent/checks", object{"a": passing("_nomad-client-a"), "b": passing("_nomad-client-b")})
			agent.set("/v1/catalog/service/nomad-client", test.catalog)
			expect(t, checker.Check(t.Context()), rules.SharedConsulAgent.ID, test.want...)
		})
	}
}

func TestXDS(t *testing.T) {
	plain, secure := grpcPort(t, nil), grpcPort(t, &tls.Config{})
	ca := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600); err != nil {
		t.Fatal(err)
	}
	closed, http1 := grpcPort(t, nil), httptest.NewServer(http.NotFoundHandler())
	defer http1.Close()
	mutual, modern := grpcPort(t, &tls.Config{ClientAuth: tls.RequireAnyClientCert}), grpcPort(t, &tls.Config{MinVersion: tls.VersionTLS13})
	closed.Close()

	for name, test := range map[string]struct {
		port    *httptest.Server
		release string
		nomad   *NomadConsul
		want    []string
	}{
		"off":                    {want: []string{"ports.grpc"}},
		"closed":                 {port: closed, want: []string{"takes no connection"}},
		"the HTTP port":          {port: http1, nomad: &NomadConsul{}, want: []string{"not as gRPC"}},
		"client certificate":     {port: mutual, want: []string{"verify_incoming"}},
		"TLS 1.3 only":           {port: modern, want: []string{"tls_min_version"}},
		"plaintext":              {port: plain, nomad: &NomadConsul{}},
		"TLS":                    {port: secure, nomad: &NomadConsul{GRPCCAFile: ca}},
		"TLS with no CA":         {port: secure, nomad: &NomadConsul{SSL: true, CAFile: ca}, want: []string{"grpc_ca_file"}},
		"TLS by ssl before 1.14": {port: secure, release: "1.13.9+ent", nomad: &NomadConsul{SSL: true, CAFile: ca}},
		"a CA but plaintext":     {port: plain, nomad: &NomadConsul{GRPCCAFile: ca}, want: []string{"grpc_tls"}},
	} {
		t.Run(name, func(t *testing.T) {
			debug := object{"GRPCPort": -1}
			if test.port != nil {
				debug["GRPCAddrs"] = []string{"tcp://" + test.port.Listener.Addr().String()}
			}
			if test.nomad != nil {
				test.nomad.GRPCAddress = test.port.Listener.Addr().String()
			}
			agent, checker := healthy(t, Options{Nomad: test.nomad})
			agent.set("/v1/agent/self", selfWith(test.release, debug))
			expect(t, checker.Check(t.Context()), rules.XDSUnreachable.ID, test.want...)
		})
	}

	agent, checker := healthy(t, Options{})
	agent.set("/v1/agent/self", selfWith("1.20.0", object{"GRPCTLSAddrs": []string{secure.Listener.Addr().String()}}))
	if err := checker.Check(t.Context()).Unchecked[rules.XDSUnreachable.ID]; !errors.Is(err, ErrNomadUnknown) {
		t.Errorf("TLS without Nomad's config: unchecked = %v", err)
	}
}
