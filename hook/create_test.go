package hook

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"pgregory.net/rapid"

	"connectguard/internal/config"
	"connectguard/internal/envoy"
	"connectguard/internal/seeded"
)

func TestACreateEditChangesOnlyTheImage(t *testing.T) {
	f := newFixture(t, config.Config{})
	seeded.Check(t, func(t *rapid.T) {
		fields := otherFields(t, "fields")
		image := rapid.SampledFrom([]string{"envoyproxy/envoy:v%s", "docker.io/hashicorp/envoy-fips:%s-fips1402", "r.test:5000/a/b:x-%s"}).Draw(t, "image")
		old := fmt.Sprintf("1.%d.%d", rapid.IntRange(0, 31).Draw(t, "minor"), rapid.IntRange(0, 40).Draw(t, "patch"))
		f.engine.images[fmt.Sprintf(image, old)], f.engine.registry[fmt.Sprintf(image, "1.34.7")] = old, "1.34.7"

		once, want := f.create(createBody(fmt.Sprintf(image, old), fields)), createBody(fmt.Sprintf(image, "1.34.7"), fields)
		if !bytes.Equal(once.Body, want) {
			t.Fatalf("the verdict is %s %s, want\n%s", once.Message, once.Body, want)
		}
		if twice := f.create(once.Body); twice.Body != nil || twice.Status != 0 {
			t.Fatalf("a second admission gives %s %s", twice.Message, twice.Body)
		}
	})
}

func TestAVersionOnAListedLineIsNeverTouched(t *testing.T) {
	f := newFixture(t, config.Config{OnOldEnvoy: config.Refuse, OnError: config.Refuse})
	seeded.Check(t, func(t *rapid.T) {
		minors := rapid.SliceOfN(rapid.IntRange(0, 120), 1, 8).Draw(t, "minors")
		list := []any{"junk", 7, nil}
		for _, minor := range minors {
			list = append(list, fmt.Sprintf("1.%d.%d", minor, rapid.IntRange(0, 20).Draw(t, "listed patch")))
		}
		f.change(func() { f.list = list })
		image := fmt.Sprintf("envoyproxy/envoy:v1.%d%s", rapid.SampledFrom(minors).Draw(t, "minor"), rapid.StringMatching(`\.[0-9]{1,2}|-latest`).Draw(t, "patch"))
		if verdict, lines := f.create(createBody(image)), f.lines(); verdict.Body != nil || verdict.Status != 0 || lines != "" {
			t.Fatalf("%s with the list %v gives %+v and %q", image, list, verdict, lines)
		}
	})
}

func TestCreate(t *testing.T) {
	const old = "envoyproxy/envoy:v1.11.2"
	strict := config.Config{OnError: config.Refuse}
	for name, row := range map[string]struct {
		config config.Config
		setUp  func(*fixture)
		body   []byte
		status int
		image  string
		says   string
	}{
		"a passing fault falls back on what is here": {body: createBody(old), image: "envoyproxy/envoy:v1.33.9", says: "Rewritten", setUp: func(f *fixture) {
			f.engine.pullErr, f.engine.images["envoyproxy/envoy:v1.33.9"] = errors.New("503"), "1.33.9"
		}},
		"a passing fault with nothing here": {body: createBody(old), status: http.StatusNotFound, says: "unexpected end of stream", setUp: func(f *fixture) {
			f.engine.pullErr = errors.New("unexpected EOF")
		}},
		"a replacement whose tag lies": {body: createBody("p:1.11.2"), image: "p:1.34.7", says: "Rewritten", setUp: func(f *fixture) {
			f.engine.images = map[string]string{"p:1.11.2": "1.11.2", "p:1.35.3": "1.11.2", "p:1.34.7": "1.34.7"}
		}},
		"an image id": {body: createBody(strings.Repeat("ab", 32)), status: http.StatusForbidden, says: "named by its id", setUp: func(f *fixture) {
			f.engine.images[strings.Repeat("ab", 32)] = "1.11.2"
		}},
		"the job's own Envoy": {body: createBody(old, `"Cmd": ["/local/envoy", "-c"],`), says: "/local/envoy, whose Envoy version is unknown"},
		"an empty list":       {body: createBody(old), says: "could-not-check", setUp: func(f *fixture) { f.list = []string{"latest"} }},
		"a malformed list":    {body: createBody(old), says: "could-not-check", setUp: func(f *fixture) { f.list = "1.35.3" }},
		"a panic": {body: createBody("p"), says: "could-not-check: the Envoy version of sidecar of \"api\" could not be checked: ask the image for its version: internal error",
			setUp: func(f *fixture) { f.engine.images["p"] = "panic" }},
		"a panic elsewhere": {config: strict, body: createBody(old), status: http.StatusNotFound, says: "internal error", setUp: func(f *fixture) { f.host.network = nil }},
		"an exempt job while Consul is down": {config: config.Config{OnError: config.Refuse, Exempt: config.Exemptions{{Rules: []string{"*-address", "envoy-too-old"}}}},
			body: createBody(old), setUp: func(f *fixture) { f.consulDown = true }},
		"a task that only talks to Consul while it is down": {config: strict, setUp: func(f *fixture) { f.consulDown = true },
			body: []byte(`{"Image": "app", "Env": ["NOMAD_ALLOC_ID=` + allocID + `", "CONSUL_HTTP_ADDR=x:1"]}`)},
	} {
		f := newFixture(t, row.config)
		if row.setUp != nil {
			row.setUp(f)
		}
		verdict := f.create(row.body)
		edited, _ := parseDockerCreate(verdict.Body)
		said := verdict.Message + f.lines()
		if verdict.Status != row.status || edited.image != row.image || !strings.Contains(said, row.says) || (said == "") != (row.says == "") {
			t.Errorf("%s: status %d, image %q, %q", name, verdict.Status, edited.image, said)
		}
	}
}

func TestNoSignOfConnectMakesNoCall(t *testing.T) {
	f := newFixture(t, config.Config{})
	for _, body := range []string{
		`{"Image": "envoyproxy/envoy:v1.11.2", "Env": ["NOMAD_ALLOC_ID=` + allocID + `"]}`,
		`{"Image": "envoyproxy/envoy:v1.11.2", "Env": ["NOMAD_ALLOC_ID=../x", "NOMAD_ENVOY_ADMIN_ADDR_api=x"]}`,
	} {
		if verdict := f.create([]byte(body)); verdict.Body != nil || verdict.Status != 0 || f.calls > 0 || len(f.admissions) > 0 {
			t.Errorf("%s gives %+v after %d calls", body, verdict, f.calls)
		}
	}
}

func TestNamesThatTheEnvironmentCannotTellApart(t *testing.T) {
	f := newFixture(t, config.Config{})
	bad := f.addSidecar("a-b", "127.0.0.1")
	f.addSidecar("a_b", nodeIP)
	command := []byte("connect envoy -proxy-id " + bad + " -bootstrap -token secret\n")
	outside := filepath.Join(t.TempDir(), bootstrapCommand)

	for name, row := range map[string]struct {
		make func(path string) error
		says string
	}{
		"the bootstrap command decides": {func(path string) error { return os.WriteFile(path, command, 0o600) }, `loopback-address: sidecar of "a-b"`},
		"a symlink is not followed": {func(path string) error {
			return errors.Join(os.WriteFile(outside, command, 0o600), os.Symlink(outside, path))
		}, "could-not-check"},
		"a FIFO does not hang": {func(path string) error { return syscall.Mkfifo(path, 0o600) }, "could-not-check"},
	} {
		secrets := t.TempDir()
		if err := row.make(filepath.Join(secrets, bootstrapCommand)); err != nil {
			t.Fatal(err)
		}
		body := createBody("envoyproxy/envoy:v1.35.3", `"HostConfig": {"Binds": ["`+secrets+`:/secrets:z"]},`)
		f.create(bytes.Replace(body, []byte("ADDR_api"), []byte("ADDR_a_b"), 1))
		if lines := f.lines(); !strings.Contains(lines, row.says) || strings.Contains(lines, "secret") {
			t.Errorf("%s: the decisions are %q", name, lines)
		}
	}
}

func TestADigestAndATagOfOneImageBothCountAsTheDigest(t *testing.T) {
	digest := "r.test/envoy@sha256:" + strings.Repeat("ab", 32)
	names := parseImages([]string{"r.test/envoy:v1.18.2", digest})
	var asked askedNames
	take := func() envoy.Image {
		image, _ := asked.take(names)
		return image
	}
	asked.add(digest)
	asked.add("r.test/envoy:v1.18.2")
	asked.add("r.test/other:v1.18.2")
	if first, second := take(), take(); !first.Pinned() || !second.Pinned() {
		t.Errorf("the names are %s and %s", first, second)
	}
	asked.add("r.test/envoy:v1.18.2")
	if later := take(); later != names[0] {
		t.Errorf("a later task's name is %s", later)
	}
}

func TestIsStream(t *testing.T) {
	for request, want := range map[string]bool{
		"POST /v1.41/containers/x/wait": true, "GET /containers/x/logs?follow=1": true, "GET /v1.0.0/libpod/containers/x/logs": true,
		"GET /containers/x/stats": true, "GET /events": true, "POST /images/create": true, "DELETE /containers/x": true,
		"GET /containers/x/stats?stream=0": false, "GET /v1.41/containers/logs/json": false, "HEAD /_ping": false,
	} {
		method, target, _ := strings.Cut(request, " ")
		if got := new(EngineDoor).IsStream(httptest.NewRequest(method, target, nil)); got != want {
			t.Errorf("%s is a stream: %t", request, got)
		}
	}
}

func FuzzCreate(f *testing.F) {
	f.Add(createBody("envoyproxy/envoy:v1.11.2", `"Entrypoint": "envoy",`), "x -proxy-id a b -bootstrap -gateway mesh -namespace")
	fixture := newFixture(f, config.Config{})
	fixture.engine.images["envoyproxy/envoy:v1.35.3"] = "1.35.3"
	f.Fuzz(func(t *testing.T, body []byte, command string) {
		if args := parseBootstrapArgs(command); !strings.Contains(command, args.proxyID) {
			t.Errorf("%q gives %+v", command, args)
		}
		for _, parse := range []func([]byte) (containerSpec, error){parseDockerCreate, parseLibpodCreate} {
			verdict := fixture.door.create(t.Context(), body, parse)
			if edited, err := parse(verdict.Body); verdict.Body != nil && (err != nil || edited.image != "envoyproxy/envoy:v1.35.3") {
				t.Errorf("the edit is %s", verdict.Body)
			}
			if lines := fixture.lines(); strings.Contains(lines, "internal error") {
				t.Error(lines)
			}
		}
	})
}
