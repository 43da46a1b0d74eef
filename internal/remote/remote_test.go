package remote

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/consul/api"
)

func clearEnv(t *testing.T) {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "CONSUL_") || strings.HasPrefix(name, "NOMAD_") {
			t.Setenv(name, "")
		}
	}
}

func consulAt(t *testing.T, handler http.HandlerFunc) *Consul {
	clearEnv(t)
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	consul, err := NewConsul(ConsulSettings{Address: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	return consul
}

func TestTheTokenDoesNotLeaveTheHostInTheClear(t *testing.T) {
	clearEnv(t)
	t.Setenv("CONSUL_HTTP_TOKEN", "secret")
	for _, test := range []struct {
		settings ConsulSettings
		want     string
		sent     bool
	}{
		{ConsulSettings{Address: "127.0.0.1:8500"}, "http://198.51.100.12:8500", false},
		{ConsulSettings{Address: "unix:///run/consul.sock"}, "http://198.51.100.12:8500", false},
		{ConsulSettings{Address: "localhost:8500", PlaintextToken: true, AgentPort: 9500}, "http://198.51.100.12:9500", true},
		{ConsulSettings{Address: "https://localhost:8443"}, "https://198.51.100.12:8443", true},
		{ConsulSettings{Address: "198.51.100.11:8500"}, "http://198.51.100.12:8500", true}, // it is on the wire already
	} {
		consul, err := NewConsul(test.settings)
		if err != nil {
			t.Fatal(err)
		}
		other, err := consul.Agent("198.51.100.12") // which is never dialed
		if err != nil || string(other.Address) != test.want || other.HasToken() != test.sent {
			t.Errorf("%+v: %s with a token: %t (%v)", test.settings, other.Address, other.HasToken(), err)
		}
	}
}

func TestBothAPIsOverASocketWithATokenFileFromWindows(t *testing.T) {
	clearEnv(t)
	socket, tokenFile := filepath.Join(t.TempDir(), "s"), filepath.Join(t.TempDir(), "jeton é")
	listener, err := net.Listen("unix", socket)
	if err = errors.Join(err, os.WriteFile(tokenFile, []byte("\ufeffsecret\r\n"), 0o600)); err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, `"`+r.Header.Get("X-Consul-Token")+r.Header.Get("X-Nomad-Token")+" "+r.URL.Path+" "+r.URL.Query().Get("region")+`"`)
		}))
	}()
	consul, consulErr := NewConsul(ConsulSettings{Address: "unix://" + socket, TokenFile: tokenFile})
	nomad, nomadErr := NewNomad(NomadSettings{Address: "unix://" + socket, TokenFile: tokenFile, Region: "eu"})
	if err := errors.Join(consulErr, nomadErr); err != nil {
		t.Fatal(err)
	}
	var got string
	if _, err := consul.Get(t.Context(), "/v1/health/service/a?b#ü%", api.QueryOptions{}, &got); got != "secret /v1/health/service/a?b#ü% " {
		t.Errorf("Consul saw %q (%v)", got, err)
	}
	if _, err := nomad.Get(t.Context(), "/v1/job/"+url.PathEscape("a/b?ü"), "", nil, &got); got != "secret /v1/job/a/b?ü eu" {
		t.Errorf("Nomad saw %q (%v)", got, err)
	}
}

func TestABusyAgentIsAskedAgainButNotForever(t *testing.T) {
	for busyFor, wantStatus := range map[int32]int{attempts - 1: 0, 100: http.StatusTooManyRequests} {
		var calls atomic.Int32
		consul := consulAt(t, func(w http.ResponseWriter, _ *http.Request) {
			if calls.Add(1) <= busyFor {
				w.WriteHeader(http.StatusTooManyRequests)
			}
			_, _ = io.WriteString(w, "{}")
		})
		if _, err := consul.Get(t.Context(), "/v1/x", api.QueryOptions{}, new(any)); Status(err) != wantStatus || calls.Load() != attempts {
			t.Errorf("busy for %d: %v after %d calls", busyFor, err, calls.Load())
		}
	}
}

func TestOnlyConsulsOwnWordsProveAbsence(t *testing.T) {
	refs := []EntryRef{{Node: "n", ID: "hidden"}, {Node: "n", ID: "gone"}}
	for _, test := range []struct {
		status       int
		body         string
		absent, fail bool
	}{
		{status: 200, body: `{"Results": []}`},
		{status: 409, body: `{"Errors": [{"OpIndex": 1, "What": "service \"gone\" on node \"n\" doesn't exist"}]}`, absent: true},
		{status: 409, body: `{"Errors": [{"OpIndex": 1, "What": "Permission denied"}]}`, fail: true},
		{status: 409, body: `{"Errors": [{"OpIndex": 7, "What": "doesn't exist"}]}`, fail: true},
		{status: 409, body: `{"Errors": [null]}`, fail: true},
		{status: 404, body: `doesn't exist`, fail: true},
	} {
		consul := consulAt(t, func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(test.status)
			_, _ = io.WriteString(w, test.body)
		})
		if absent, err := consul.Absent(t.Context(), refs); absent[refs[0]] || absent[refs[1]] != test.absent || (err != nil) != test.fail {
			t.Errorf("%+v: %v, %v", test, absent, err)
		}
	}
}

func TestDeleteNeedsTheWholeName(t *testing.T) {
	consul := consulAt(t, func(http.ResponseWriter, *http.Request) { t.Error("Consul was called") })
	if err := consul.Delete(t.Context(), EntryRef{Node: "n"}, "web", 7); err == nil {
		t.Error("an empty id was taken")
	}
}
