package docker

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moby/moby/api/pkg/authconfig"

	"connectguard/internal/config"
	"connectguard/internal/envoy"
)

func TestCredentials(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	write := func(name, content string) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, []byte(content), 0o700); err != nil {
			t.Fatal(err)
		}
		return path
	}
	for name, script := range map[string]string{
		"good":   `read server; echo "{\"Username\": \"helped\", \"Secret\": \"$server\"}"`,
		"empty":  `echo credentials not found in native keychain; exit 1`,
		"broken": `echo s3cret; echo s3cret >&2; exit 1`,
		"chatty": `echo s3cret`,
	} {
		write("docker-credential-"+name, "#!/bin/sh\n"+script+"\n")
	}

	const login = `{"auth": "dXNlcjpzM2NyZXQ="}` // user:s3cret
	for _, row := range []struct{ file, helper, host, want string }{
		{`{"auths": {"r.test:5000": ` + login + `}}`, "good", "r.test:5000", "user:s3cret"},
		{"\ufeff{\r\n\"auths\": {\"https://r.test/v2/\": " + login + "}}\r\n", "", "r.test", "user:s3cret"},
		{`{"auths": {"https://index.docker.io/v1/": ` + login + `}}`, "", "docker.io", "user:s3cret"},
		{`{"auths": {"docker.io": ` + login + `}}`, "", "docker.io", "user:s3cret"},
		{`{"auths": {"other.test": ` + login + `}}`, "", "r.test", ":"},
		{``, "good", "r.test", "helped:r.test"},
		{`{"credsStore": "broken", "credHelpers": {"r.test": "good"}}`, "", "r.test", "helped:r.test"},
		{`{"credsStore": "empty", "auths": {"r.test": ` + login + `}}`, "", "r.test", "user:s3cret"},
		{`{"credsStore": "broken"}`, "", "r.test", "docker-credential-broken failed (exit status 1)"},
		{`{"credsStore": "chatty"}`, "", "r.test", "docker-credential-chatty did not answer in JSON"},
		{`{"auths": s3cret}`, "", "r.test", filepath.Join(dir, "config.json") + " is not a valid Docker config file"},
	} {
		header, err := newCredentials(config.DockerGate, config.Engine{AuthConfig: write("config.json", row.file), AuthHelper: row.helper}).header(t.Context(), row.host)
		decoded, _ := authconfig.Decode(header)
		got := decoded.Username + ":" + decoded.Password
		if err != nil {
			got = err.Error()
		}
		if got != row.want {
			t.Errorf("%q for %s gives %q, want %q", row.file, row.host, got, row.want)
		}
	}
}

func TestOnlyARegistrysRefusalIsFinal(t *testing.T) {
	image, err := envoy.ParseImage("r.test/envoy:v1.35.3")
	if err != nil {
		t.Fatal(err)
	}
	for answer, final := range map[string]bool{
		"manifest for r.test/envoy:v1.35.3 not found: manifest unknown":     true,
		"no matching manifest for linux/amd64 in the manifest list entries": true,
		"Head \"http://r.test/v2/\": no basic auth credentials":             true,
		"received unexpected HTTP status: 503 Service Unavailable":          false,
		"toomanyrequests: You have reached your pull rate limit":            false,
		"dial tcp: lookup r.test: no such host":                             false,
		"dial tcp 192.0.2.1:443: connect: permission denied":                false,
	} {
		err := new(Engine).withLogin(t.Context(), image, func(string) error { return errors.New(answer) })
		if errors.Is(err, ErrNoImage) != final || !strings.Contains(err.Error(), answer) {
			t.Errorf("%q gives %v", answer, err)
		}
	}
}
