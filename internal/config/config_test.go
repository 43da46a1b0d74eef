package config

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hcldec"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"connectguard/hook/rules"
)

func resolve(t *testing.T, block string, env map[string]string) (Config, error) {
	t.Helper()
	file, diags := hclsyntax.ParseConfig([]byte(strings.ReplaceAll(block, ";", "\n")), "test.hcl", hcl.InitialPos)
	if diags.HasErrors() {
		t.Fatal(diags)
	}
	value, diags := hcldec.Decode(file.Body, Schema(), nil)
	if diags.HasErrors() {
		t.Fatal(diags)
	}
	written, err := FromValue(value)
	if err != nil {
		t.Fatal(err)
	}
	return Resolve(written, func(name string) string { return env[name] })
}

func TestDefaults(t *testing.T) {
	c, err := resolve(t, "", map[string]string{"DOCKER_HOST": "ssh://box", "CONSUL_CACERT": "/ca.pem"})
	if err != nil || c.OnBadAddress != Rewrite || c.OnOldEnvoy != Rewrite || c.OnError != Warn || c.StateDir != "/run/connectguard" ||
		c.Consul != (Consul{Address: "127.0.0.1:8500"}) || c.Docker != (Engine{Endpoint: "unix:///var/run/docker.sock"}) || len(c.Gates()) != 0 {
		t.Errorf("the defaults are %+v (%v)", c, err)
	}
}

func TestTheGateKeepsItsUpstreamsScheme(t *testing.T) {
	const certs = `listen_cert_file = "c"; listen_key_file = "k"; `
	for block, env := range map[string]map[string]string{
		`listen = "127.0.0.1:8510"; address = "https://127.0.0.1:8501"`: nil,
		`listen = "https://127.0.0.1:8510"; address = "127.0.0.1:8501"`: nil,
		`listen = "127.0.0.1:8510"`:                                     {"CONSUL_HTTP_ADDR": "127.0.0.1:8501", "CONSUL_HTTP_SSL": "true"},
	} {
		c, err := resolve(t, "consul {;"+certs+block+";}", env)
		if err != nil || c.Consul.Listen != "https://127.0.0.1:8510" || c.Consul.Address != "https://127.0.0.1:8501" {
			t.Errorf("%s gives %+v (%v)", block, c.Consul, err)
		}
	}
}

func TestWrongSettings(t *testing.T) {
	dir := t.TempDir()
	if err := os.Symlink(dir, filepath.Join(dir, "link")); err != nil {
		t.Fatal(err)
	}
	const tls = `address = "https://127.0.0.1:8501"; `
	for block, want := range map[string]string{
		`on_bad_address = "Rewrite"`:                                                        `on_bad_address = "Rewrite": must be rewrite, refuse or warn`,
		`on_error = "rewrite"`:                                                              `on_error = "rewrite": must be warn or refuse`,
		`on_old_envoy = "a\nb"`:                                                             `on_old_envoy = "a\nb": must be`,
		`advertise = "127.0.0.1"`:                                                           `advertise = "127.0.0.1": must be a routable IP address or a go-sockaddr template`,
		`advertise = "node.test"`:                                                           `advertise = "node.test": must be`,
		`advertise = "{{ GetPrivateIP"`:                                                     `unclosed action`,
		`advertise = "{{ GetMyIP }}"`:                                                       `function "GetMyIP" not defined`,
		`state_dir = "run"`:                                                                 `state_dir = "run": must be an absolute path`,
		`envoy_paths = ["/opt/[a"]`:                                                         `envoy_paths = "/opt/[a": must be an absolute path or glob`,
		`metrics_listen = 9100`:                                                             `metrics_listen = "9100": must be host:port`,
		`exempt { job = "[" }`:                                                              `exempt[0].job = "[": must be a glob`,
		`exempt { rules = ["too-old"] }`:                                                    `exempt[0].rules = "too-old": must match loopback-address,`,
		`consul { listen = ":8510" }`:                                                       `consul.listen = ":8510": must be a loopback address`,
		`consul { listen = "198.51.100.12:8510" }`:                                          `must be a loopback address`,
		`consul { listen = "127.0.0.1:0" }`:                                                 `with a port from 1 to 65535`,
		`consul { listen = "http://localhost:8500" }`:                                       `must differ from consul.address (CONSUL_HTTP_ADDR when unset)`,
		`consul { address = "ftp://x:1" }`:                                                  `must be host:port, http://host:port, https://host:port or unix:///absolute/path`,
		`consul { ca_file = "/ca.pem" }`:                                                    `consul.ca_file = "/ca.pem": needs an https:// consul.address`,
		`consul {; address = "unix:///c.sock"; listen = "127.0.0.1:8510";}`:                 `a TCP gate would open Consul to every local user`,
		`consul {;` + tls + `listen = "unix:///g.sock";}`:                                   `must be https:// exactly when`,
		`consul {;` + tls + `listen = "127.0.0.1:8510";}`:                                   `needs consul.listen_cert_file`,
		`consul {;` + tls + `cert_file = "c";}`:                                             `needs consul.key_file`,
		`docker { listen = "tcp://127.0.0.1:2375" }`:                                        `docker.listen = "tcp://127.0.0.1:2375": must be unix:///absolute/path`,
		`docker { listen = "unix:///` + strings.Repeat("x", 107) + `" }`:                    `at most 107 bytes`,
		`podman { auth_helper = "../x" }`:                                                   `podman.auth_helper`,
		`docker { listen = "unix:///a" };podman { listen = "unix:///a" }`:                   `podman.listen = "unix:///a": must differ from docker.listen`,
		`docker {;listen = "unix://` + dir + `/link/d";endpoint = "unix://` + dir + `/d";}`: `must differ from docker.endpoint`,
		`consul {;` + tls + `listen = "127.0.0.1:8510"; listen_cert_file = "c"; listen_key_file = "k"; cert_file = "c"; key_file = "k";}`: `needs consul.ca_file to verify its callers`,
	} {
		if _, err := resolve(t, block, nil); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%s gives %v, want one line with %s", block, err, want)
		}
	}
}

func TestExemptions(t *testing.T) {
	exemptions := Exemptions{{Job: "legacy-*"}, {Namespace: "default", Job: "api", Rules: []string{"envoy-*"}}}
	for _, row := range []struct {
		namespace, job string
		rule           rules.ID
		want           bool
	}{
		{"prod", "legacy-a", "loopback-address", true},
		{"prod", "legacy-a/periodic-1700000000", "envoy-too-old", true},
		{"prod", "not-legacy-a", "loopback-address", false},
		{"default", "api", "envoy-unknown", true},
		{"", "api", "envoy-too-old", true},
		{"default", "api", "loopback-address", false},
		{"prod", "api", "envoy-too-old", false},
	} {
		if got := exemptions.Covers(row.namespace, row.job, row.rule); got != row.want {
			t.Errorf("%+v is %t", row, got)
		}
	}
}

func TestTokenFile(t *testing.T) {
	c := Consul{Token: "loses", TokenFile: filepath.Join(t.TempDir(), "token")}
	for content, want := range map[string]string{"abc": "abc", "abc\n": "abc", "\ufeff abc\r\n\r\n": "abc", "abc\ndef": "", "\xff\xfea\x00b\x00c\x00": ""} {
		if err := os.WriteFile(c.TokenFile, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		got, err := c.ReadToken()
		if got != want || (err != nil) != (want == "") || (err != nil && strings.Contains(err.Error(), "abc")) {
			t.Errorf("%q gives %q (%v), want %q", content, got, err, want)
		}
	}

	c.TokenFile += ".fifo"
	if err := syscall.Mkfifo(c.TokenFile, 0o600); err != nil {
		t.Fatal(err)
	}
	if err := (Config{Consul: c}).CheckFiles(); err == nil || !strings.Contains(err.Error(), "consul.token_file") {
		t.Errorf("a FIFO gives %v", err)
	}
}
