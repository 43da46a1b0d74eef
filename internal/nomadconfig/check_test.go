package nomadconfig

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"connectguard/internal/report"
)

const (
	guardBlock = `plugin "connectguard" {
  config {
    consul { listen = "127.0.0.1:8510" }
    docker { listen = "unix:///run/connectguard/docker.sock" }
  }
}
`
	consulBlock = `consul {
  address      = "127.0.0.1:8510"
  grpc_address = "127.0.0.1:8502"
}
`
	dockerBlock = `plugin "docker" {
  config { endpoint = "unix:///run/connectguard/docker.sock" }
}
`
	wired = guardBlock + consulBlock + dockerBlock
)

func guard(settings string) string {
	return "plugin \"connectguard\" {\nconfig {\n" + settings + "\n}\n}\n"
}

// load writes the files as 1.hcl, 2.hcl and so on, and loads their directory.
func load(t *testing.T, env map[string]string, files ...string) *Agent {
	t.Helper()
	dir := t.TempDir()
	for i, content := range files {
		write(t, filepath.Join(dir, fmt.Sprintf("%d.hcl", i+1)), content)
	}
	agent, err := Load([]string{dir}, func(name string) string { return env[name] })
	if err != nil {
		t.Fatal(err)
	}
	return agent
}

func write(t *testing.T, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

// expect compares a report with lines of the form "severity id file:line|part of the message".
func expect(t *testing.T, r report.Report, want ...string) {
	t.Helper()
	var got []string
	for _, f := range r.Findings {
		got = append(got, fmt.Sprintf("%s %s %s:%d|%s", f.Severity, f.Rule, filepath.Base(f.File), f.Line, f.Message))
	}
	for _, s := range r.Skipped {
		got = append(got, fmt.Sprintf("skipped %s %s:%d|%s", s.Rule, filepath.Base(s.File), s.Line, s.Reason))
	}
	matches := len(got) == len(want)
	for i := 0; matches && i < len(want); i++ {
		head, part, _ := strings.Cut(want[i], "|")
		matches = strings.HasPrefix(got[i], head+"|") && strings.Contains(got[i], part)
	}
	if !matches {
		t.Errorf("got:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestCheck(t *testing.T) {
	const tlsGate = `consul {
address = "https://127.0.0.1:8501"
listen = "127.0.0.1:8510"
listen_cert_file = "/c"
listen_key_file = "/k"
`
	list := func(items ...string) []string { return items }
	for name, c := range map[string]struct {
		files, want []string
		env         map[string]string
	}{
		"wired":                     {files: list(wired)},
		"nothing of ours":           {files: list(`client { enabled = true }`)},
		"an empty block":            {files: list(`plugin "connectguard" {}`)},
		"another spelling":          {files: list(wired, `Consul = { Address = "http://localhost:8510" }`)},
		"a template":                {files: list(wired, `consul { address = "{{ GetInterfaceIP \"lo\" }}:8510" }`), want: list("skipped gate-bypassed 2.hcl:1|does not give one address")},
		"a template that resolves":  {files: list(wired, `consul { address = "{{ \"127.0.0.1\" }}:8510" }`)},
		"what only HCL 1 takes":     {files: list(wired, "client { options { driver.raw_exec.enable = 1, \"a.b\" = 123456789012345678901234567890 } }\n\"data_dir\" = \"/x\"")},
		"a function":                {files: list(guard(`on_error = "${lower("WARN")}"`))},
		"a renamed binary":          {files: list(strings.Replace(wired, `"connectguard"`, `"nomad-driver-connectguard"`, 1))},
		"an empty later block":      {files: list(wired, `plugin "docker" {}`)},
		"the address from the env":  {files: list(guard(`consul { address = "127.0.0.1:9500" }`)), env: map[string]string{"CONSUL_HTTP_ADDR": "localhost:9500"}},
		"legacy options":            {files: list(guardBlock + consulBlock + `client { options = { "docker.endpoint" = "unix:///run/connectguard/docker.sock" } }`)},
		"Consul itself on our port": {files: list(guard(`consul { address = "127.0.0.1:8510" }`) + consulBlock)},
		"JSON": {files: list(`{"consul": {"address": "127.0.0.1:8510", "grpc_address": "127.0.0.1:8502"},
			"plugin": [{"connectguard": [{"config": [{"on_error": "warn", "consul": [{"listen": "127.0.0.1:8510"}]}]}]}]}`)},

		"nothing wired": {files: list(guardBlock), want: list(
			"error gate-bypassed 1.hcl:3|(the default)", "error gate-bypassed 1.hcl:4|unix:///var/run/docker.sock")},
		"a later address": {files: list(wired, "\nconsul { address = \"127.0.0.1:8500\" }"), want: list("error gate-bypassed 2.hcl:2|127.0.0.1:8500")},
		"another cluster": {files: list(wired, `consul { name = "other", address = "10.0.0.1:8500" }`), want: list(`skipped gate-bypassed 2.hcl:1|"other"`)},
		"a second docker block": {files: list(wired, `plugin "docker" { config { allow_privileged = true } }`), want: list(
			"warning bad-config 1.hcl:11|replaces it whole", "error gate-bypassed 1.hcl:4|docker gate")},
		"an empty block in the same file": {files: list(wired + `plugin "docker" {}`), want: list(
			"warning bad-config 1.hcl:11|replaces it whole", "error gate-bypassed 1.hcl:4|docker gate")},
		"legacy options under a block": {
			files: list(guardBlock+consulBlock+`client { options = { "docker.endpoint" = "unix:///run/connectguard/docker.sock" } }`, `plugin "docker" { config { allow_privileged = true } }`),
			want:  list("error gate-bypassed 1.hcl:4|docker gate")},
		"podman's sockets": {
			files: list(guard(`podman { listen = "unix:///run/connectguard/podman.sock" }`), `plugin "nomad-driver-podman" { config {
				socket { name = "app", socket_path = "unix:///run/connectguard/podman.sock" }
				socket { name = "default", socket_path = "unix:///run/podman/podman.sock" } } }`),
			want: list("error gate-bypassed 2.hcl:3|podman gate")},
		"a gate with no driver": {files: list(guard(`podman { listen = "unix:///run/p.sock" }`)), want: list("warning bad-config 1.hcl:3|does not load")},

		"no grpc_address":         {files: list(guardBlock + dockerBlock + `consul { address = "127.0.0.1:8510" }`), want: list("warning xds-unreachable 1.hcl:10|derives")},
		"no grpc_address, a URL":  {files: list(guardBlock + dockerBlock + `consul { address = "http://127.0.0.1:8510" }`), want: list("error xds-unreachable 1.hcl:10|cannot derive")},
		"no grpc_address, remote": {files: list(guard(`consul { listen = "127.0.0.1:8510", address = "10.0.0.5:8500" }`), `consul { address = "127.0.0.1:8510" }`), want: list("error xds-unreachable 2.hcl:1|10.0.0.5")},
		"grpc_address, the gate":  {files: list(wired, `consul { grpc_address = "localhost:8510" }`), want: list("error xds-unreachable 2.hcl:1|names the gate")},

		"gates off": {files: list(guard("") + consulBlock + dockerBlock), want: list(
			"error bad-config 1.hcl:7|no listen setting", "error bad-config 1.hcl:11|no listen setting")},
		"our block removed": {files: list(consulBlock + dockerBlock), want: list(
			"warning bad-config 1.hcl:2|no connectguard plugin block", "error bad-config 1.hcl:6|no connectguard plugin block")},
		"another agent":            {files: list(guard("") + `consul { address = "10.0.0.5:8500" }`), want: list("warning bad-config 1.hcl:2|10.0.0.5")},
		"a server at the gate":     {files: list(wired, `server { enabled = true }`), want: list("error bad-config 1.hcl:8|server-only")},
		"a server with no block":   {files: list(consulBlock+dockerBlock, `server { enabled = true }`), want: list("warning bad-config 1.hcl:2|server-only")},
		"a server with the block":  {files: list(guardBlock, `server { enabled = true }`), want: list("warning bad-config 1.hcl:1|no effect")},
		"a client cannot turn off": {files: list(wired, `client { enabled = true }`, "client { enabled = false }\nserver { enabled = true }")},

		"TLS to a plain gate":    {files: list(wired, `consul { ssl = true }`), want: list("error bad-config 2.hcl:1|which has none")},
		"plain to a TLS gate":    {files: list(guard(tlsGate+"}"), consulBlock), want: list("error bad-config 2.hcl:2|speaks TLS")},
		"TLS on both":            {files: list(guard(tlsGate+"}"), consulBlock, `consul { ssl = "true" }`)},
		"no client certificate":  {files: list(guard(tlsGate+`cert_file = "/a", key_file = "/b", ca_file = "/c" }`), consulBlock, `consul { ssl = true }`), want: list("error bad-config 3.hcl:1|client certificate")},
		"TLS to the Docker gate": {files: list(strings.Replace(wired, "{ endpoint", `{ tls { ca = "/ca" }, endpoint`, 1)), want: list("error bad-config 1.hcl:12|TLS")},
		"no token":               {files: list(wired, `consul { token = "secret" }`), want: list("warning could-not-check 1.hcl:3|has none")},
		"Nomad's port":           {files: list(guard(`metrics_listen = ":4646"`)), want: list("error bad-config 1.hcl:3|http port")},
		"not on the allowlist":   {files: list(wired, `client { options { "driver.allowlist" = "docker, exec" } }`), want: list("error bad-config 2.hcl:1|driver.allowlist")},
		"args":                   {files: list(`plugin "connectguard" { args = ["-v"] }`), want: list("error bad-config 1.hcl:1|args")},
		"outside config":         {files: list("plugin \"connectguard\" {\non_error = \"warn\"\n}"), want: list("error bad-config 1.hcl:2|outside")},
		"a missing comma":        {files: list("{\"region\": \"a\"\n\"datacenter\": \"b\"}"), want: list("warning bad-config 1.hcl:2|not valid JSON")},
		"JSON of objects only":   {files: list(`{"plugin": {"connectguard": {"config": {"consul": {"listen": "127.0.0.1:8510"}}}}}`), want: list("error bad-config 1.hcl:1|misreads")},
	} {
		t.Run(name, func(t *testing.T) {
			expect(t, load(t, c.env, c.files...).Check(), c.want...)
			for i, content := range c.files {
				c.files[i] = strings.ReplaceAll(content, "\n", "\r\n")
			}
			expect(t, load(t, c.env, c.files...).Check(), c.want...)
		})
	}
}

func TestAWrongSettingIsPlacedOnItsLine(t *testing.T) {
	for settings, want := range map[string]string{
		"\non_eror = \"warn\"":                             `4|no setting "on_eror" (did you mean "on_error"?)`,
		"consul {\nadress = \"x\"\n}":                      `4|no setting "consul.adress"`,
		"consul = \"127.0.0.1:8500\"":                      "3|consul must be a block",
		"consul {}\nconsul {}":                             "4|Only one",
		"envoy_paths = \"/opt/envoy\"":                     "3|envoy_paths: ",
		"advertise = \"${attr.unique.network.ip}\"":        "3|uses a variable",
		"\n\non_error = \"rewrite\"":                       "5|must be warn or refuse",
		"docker {\nlisten = \"tcp://127.0.0.1:2375\"\n}":   "4|docker.listen",
		"exempt {\nrules = [\"x\"]\n}\nexempt { job = 1 }": "4|exempt[0].rules",
	} {
		agent := load(t, nil, guard(settings))
		expect(t, agent.Check(), "error bad-config 1.hcl:"+want, "skipped gate-bypassed 1.hcl:1|once the block is right")
		if agent.Guard != nil {
			t.Errorf("%q gave a config", settings)
		}
	}
}
