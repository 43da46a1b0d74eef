package setup

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"connectguard/internal/config"
	"connectguard/internal/nomadconfig"
	"connectguard/internal/seeded"
)

func load(t rapid.TB, env map[string]string, paths ...string) *nomadconfig.Agent {
	t.Helper()
	agent, err := nomadconfig.Load(paths, func(name string) string { return env[name] })
	if err != nil {
		t.Fatal(err)
	}
	return agent
}

func write(t rapid.TB, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

// plan makes the plan for one file, and returns the file as it would be.
func plan(t *testing.T, content string, env map[string]string, options Options) (Plan, string, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "nomad.hcl")
	write(t, path, content)
	made, err := Make(load(t, env, path), options)
	for _, change := range made.Changes {
		content = change.New
	}
	return made, content, err
}

func TestTheGuardInheritsTheNodesSettings(t *testing.T) {
	const dockerGate = "unix:///run/connectguard/docker.sock"
	for name, c := range map[string]struct {
		config  string
		env     map[string]string
		options Options
		// want holds parts of the edited file, with each run of spaces as one.
		want, wantNot []string
		note          string
	}{
		"defaults": {want: []string{`on_bad_address = "warn" on_old_envoy = "warn"`, `listen = "127.0.0.1:8510" address = "127.0.0.1:8500"`,
			`consul { address = "127.0.0.1:8510" grpc_address = "127.0.0.1:8502" }`}, note: "usual gRPC port"},
		"a remote agent":  {config: `consul { address = "10.0.0.5:8500" }`, want: []string{`grpc_address = "10.0.0.5:8502"`, `address = "10.0.0.5:8500"`}},
		"a gRPC port":     {config: `consul { grpc_address = "127.0.0.1:9502" }`, want: []string{"9502"}, wantNot: []string{"8502"}},
		"a flag over one": {config: `consul { grpc_address = "127.0.0.1:9502" }`, options: Options{GRPCAddress: "[::1]:7"}, want: []string{`"[::1]:7"`}, wantNot: []string{"9502"}},
		"a Unix socket":   {config: `consul { address = "unix:///run/consul.sock" }`, want: []string{`consul { address = "unix:///run/connectguard/consul.sock"`}},
		"a template":      {config: `consul { address = "{{ \"10.0.0.7\" }}:8500" }`, want: []string{`address = "10.0.0.7:8500"`}, note: "this node only"},
		"the environment": {env: map[string]string{"DOCKER_HOST": "tcp://10.0.0.9:2375"}, want: []string{`endpoint = "tcp://10.0.0.9:2375"`}, note: "DOCKER_HOST"},
		"another cluster": {config: `consul { name = "b", address = "10.0.0.5:8500" }`, want: []string{`consul { name = "b", address = "10.0.0.5:8500" }`}},
		"a token":         {config: `consul { token = "s3cret" }`, wantNot: []string{`8500" token`}, note: "token_file"},
		"a token file":    {options: Options{TokenFile: "/etc/token"}, want: []string{`token_file = "/etc/token"`}},
		"TLS, no certificate": {config: `consul { address = "127.0.0.1:8501", ssl = true }`, want: []string{`consul { address = "https://127.0.0.1:8501" }`},
			wantNot: []string{"8510"}, note: "-listen-cert-file"},
		"TLS, unverified": {config: `consul { ssl = true, verify_ssl = false }`, wantNot: []string{"8510"}, note: "verify_ssl"},
		"TLS, a certificate": {config: `consul { address = "127.0.0.1:8501", ssl = true }`, options: Options{ListenCertFile: "/none/c", ListenKeyFile: "/none/k"},
			want: []string{`listen = "https://127.0.0.1:8510"`, `consul { address = "127.0.0.1:8510", ssl = true }`}, wantNot: []string{"grpc_address"}, note: "grpc_address is not set"},

		"legacy options":     {config: `client { options { "docker.auth.helper" = "x" } }`, want: []string{`"docker.endpoint" = "` + dockerGate, `auth_helper = "x"`}, wantNot: []string{`plugin "docker"`}},
		"a missing login":    {config: `plugin "docker" { config { auth { config = "/none/auth.json" } } }`, wantNot: []string{"auth_config"}, note: "/none/auth.json"},
		"Docker with TLS":    {config: `plugin "docker" { config { endpoint = "tcp://h:2376", tls { ca = "/ca" } } }`, wantNot: []string{dockerGate}, note: "docker gate stays off"},
		"Docker denied":      {config: `client { options { "driver.denylist" = "docker" } }`, wantNot: []string{dockerGate}},
		"an allowlist":       {config: `client { options { "driver.allowlist" = "docker" } }`, want: []string{`"docker,connectguard"`}},
		"JSON that is inert": {config: `{"plugin": {"docker": {"config": {"volumes": {"enabled": true}}}}}`, wantNot: []string{dockerGate}, note: "bring all of it into force"},
		"Podman":             {config: `plugin "nomad-driver-podman" {}`, want: []string{`config { socket_path = "unix:///run/connectguard/podman.sock" }`}},
		"Podman's sockets": {config: `plugin "nomad-driver-podman" { config { socket { name = "default", socket_path = "unix:///p.sock" } } }`,
			want: []string{`name = "default", socket_path = "unix:///run/connectguard/podman.sock"`, `endpoint = "unix:///p.sock"`}},

		"a bypassed gate": {config: `plugin "connectguard" { config { docker { listen = "unix:///g.sock" } } }` + "\n" + `plugin "docker" { config { endpoint = "unix:///d.sock" } }`,
			want: []string{`listen = "unix:///g.sock" endpoint = "unix:///d.sock"`, `config { endpoint = "unix:///g.sock" }`}, wantNot: []string{"warn", "8510"}},
		"a block with no gate": {config: `plugin "connectguard" { config { on_old_envoy = "refuse", state_dir = "/s" } }`,
			want: []string{`on_old_envoy = "refuse"`, `on_bad_address = "warn"`, "unix:///s/docker.sock"}},
		"a byte order mark": {config: "\ufeffregion = \"a\"\n", wantNot: []string{"\ufeff"}, note: "byte order mark"},
	} {
		t.Run(name, func(t *testing.T) {
			made, edited, err := plan(t, c.config, c.env, c.options)
			if err != nil {
				t.Fatal(err)
			}
			flat := strings.Join(strings.Fields(edited), " ")
			for _, part := range c.want {
				if !strings.Contains(flat, part) {
					t.Errorf("no %s in:\n%s", part, edited)
				}
			}
			for _, part := range c.wantNot {
				if strings.Contains(flat, part) {
					t.Errorf("%s in:\n%s", part, edited)
				}
			}
			if notes := strings.Join(made.Notes, "\n"); !strings.Contains(notes, c.note) {
				t.Errorf("no %q in the notes:\n%s", c.note, notes)
			}
			if again, _, err := plan(t, edited, c.env, c.options); err != nil || len(again.Changes) > 0 {
				t.Errorf("a second run gave %v, %v", again.Changes, err)
			}
		})
	}
}

func TestRefusesWhatItCannotMakeSafe(t *testing.T) {
	for _, c := range []struct {
		config, want string
		options      Options
	}{
		{config: `server { enabled = true }`, want: "server-only"},
		{config: `plugin "connectguard" { config { on_error = "x" } }`, want: "must be warn or refuse"},
		{config: `consul { address = "localhost:8510" }`, want: "-consul-listen"},
		{config: `consul { address = "{{ nonsense }}" }`, want: "on the node itself"},
		{config: `client { options { "driver.denylist" = "connectguard" } }`, want: "driver.denylist"},
		{config: `ports { http = 8510 }`, want: "Nomad's own http port"},
		{options: Options{ConsulListen: "0.0.0.0:8510"}, want: "loopback"},
		{options: Options{GRPCAddress: "8502"}, want: "host:port"},
		{options: Options{TokenFile: "token"}, want: "absolute"},
		{options: Options{ListenCertFile: "/c"}, want: "together"},
	} {
		if _, _, err := plan(t, c.config, nil, c.options); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s %+v: got %v, want an error with %q", c.config, c.options, err, c.want)
		}
	}
}

// Any mix of layouts must end up wired, with no setting or comment lost.
func TestAnyLayoutIsWiredAndKeepsItsSettings(t *testing.T) {
	fragments := map[bool][]string{
		false: {
			"client { enabled = true }", "# keep \"é\" {", "consul {}", "consul {\n\taddress = \"10.0.0.5:8500\" // keep\n}", `consul = { tags = ["a"] }`,
			`consul { name = "b" }`, `plugin "docker" {}`, "plugin docker {\n  config {\n  }\n}", `plugin "docker" { config { gc { image = false } /* keep */ } }`,
			"plugin \"docker\" {\n  config = {\n    endpoint = \"unix:///d.sock\", # keep\n    allow_privileged = true }\n}",
			`plugin "raw_exec" { config { enabled = true } }`, `client { options { "docker.privileged.enabled" = "true" } }`, "name = <<EOF\né }\nEOF",
		},
		true: {
			`"client": {"enabled": true}`, `"consul": {}`, "\"consul\": [{\n\t\"address\": \"10.0.0.5:8500\"\n}]", `"consul": {"name": "b"}`, `"name": "é }"`,
			`"plugin": {"docker": {"config": {"allow_privileged": true,}}}`, `"plugin": [{"docker": [{"config": [{"endpoint": "unix:///d.sock"}]}]}]`,
			`"plugin": {"raw_exec": [{"config": [{"enabled": true}]}]}`, `"plugin": {}`, `"client": {"options": {"docker.privileged.enabled": "true"}}`,
		},
	}
	root := t.TempDir()
	seeded.Check(t, func(t *rapid.T) {
		var paths []string
		for _, name := range []string{"a", "b", "c"}[:rapid.IntRange(1, 3).Draw(t, "files")] {
			isJSON := rapid.Bool().Draw(t, "JSON")
			parts := rapid.SliceOfN(rapid.SampledFrom(fragments[isJSON]), 0, 4).Draw(t, "parts")
			content := strings.Join(parts, "\n") + "\n"
			if isJSON {
				content = "{" + strings.Join(parts, ",\n") + "}"
			}
			paths = append(paths, filepath.Join(root, name))
			write(t, paths[len(paths)-1], strings.ReplaceAll(content, "\n", rapid.SampledFrom([]string{"\n", "\r\n"}).Draw(t, "newline")))
		}
		before := load(t, nil, paths...)
		made, err := Make(before, Options{})
		if err != nil {
			t.Fatal(err)
		}
		for _, change := range made.Changes {
			write(t, change.Path, change.New)
			if strings.Count(change.Old, "keep") != strings.Count(change.New, "keep") {
				t.Fatalf("a comment is lost:\n%s", change.New)
			}
			if strings.Contains(change.Old, "\r\n") && strings.Count(change.New, "\n") != strings.Count(change.New, "\r\n") {
				t.Fatalf("mixed line ends: %q", change.New)
			}
		}

		after := load(t, nil, paths...)
		want := []string{before.Consul.Address.Value, before.Docker.Endpoint.Value, string(nomadconfig.DefaultConsulGate), string(after.Guard.Docker.Listen)}
		got := []string{string(after.Guard.Consul.Address), string(after.Guard.Docker.Endpoint), after.Consul.Address.Value, after.Docker.Endpoint.Value}
		if diff := cmp.Diff(want, got); diff != "" || after.Guard.OnOldEnvoy != config.Warn {
			t.Fatalf("%s%v", diff, made.Changes)
		}
		if (before.Docker.Options == nil) != (after.Docker.Options == nil) {
			t.Fatalf("the docker.* options lost their force: %v", made.Changes)
		}
		if before.Docker.Plugin != nil && after.Docker.Plugin.Node.File.Path != before.Docker.Plugin.Node.File.Path {
			t.Fatalf("another docker block took over: %v", made.Changes)
		}
		kept := leaves(after.All())
		for leaf, count := range leaves(before.All()) {
			if kept[leaf] < count && !strings.Contains(leaf, "address=") && !strings.Contains(leaf, "endpoint=") {
				t.Fatalf("%s is lost: %v", leaf, made.Changes)
			}
		}
	})
}

func leaves(nodes []*nomadconfig.Node) map[string]int {
	found := map[string]int{}
	for _, node := range nodes {
		if node.Value != "" {
			found[node.Key+"="+node.Value]++
		}
		for leaf, count := range leaves(node.Children) {
			found[node.Key+"."+leaf] += count
		}
	}
	return found
}
