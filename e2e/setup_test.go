//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"connectguard/e2e/internal/cluster"
)

// runGuard runs a connectguard command in dir, and fails unless it ends with the status.
func runGuard(t *testing.T, host *cluster.Host, dir string, status int, args ...string) cluster.Result {
	t.Helper()
	result := host.Run(t, cluster.Command{Args: append([]string{cluster.Binary(t)}, args...), Dir: dir})
	if result.ExitCode != status {
		t.Fatalf("connectguard %q gave %+v, want status %d", args, result, status)
	}
	return result
}

// applySetup pipes setup's diff into a program, and checks that nothing is then left to do.
func applySetup(t *testing.T, host *cluster.Host, dir string, apply []string, args ...string) (diff string) {
	t.Helper()
	args = append([]string{"setup"}, args...)
	diff = runGuard(t, host, dir, 0, args...).Stdout
	if applied := host.Run(t, cluster.Command{Args: apply, Dir: dir, Stdin: strings.NewReader(diff)}); applied.ExitCode != 0 || strings.Contains(applied.Stdout, "fuzz") {
		t.Fatalf("%q gave %+v for:\n%s", apply, applied, diff)
	}
	if again := runGuard(t, host, dir, 0, args...); again.Stdout != "" {
		t.Fatalf("after %q, setup still wants:\n%s", apply, again.Stdout)
	}
	return diff
}

// A stock node with both faults goes to warn with setup's diff, and to a working mesh with two words more.
func TestSetupGuardsAStockNode(t *testing.T) {
	t.Parallel()
	for name, secure := range map[string]bool{"default": false, "secure": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			stock := cluster.NomadConfig{NetworkInterface: "lo", Plugin: cluster.Binary(t)}
			if !secure {
				stock.ConsulGRPCAddress = "-"
			}
			c := cluster.Start(t, cluster.Options{Secure: secure, Host2: cluster.HostOptions{Nomad: stock}})
			host, configDir := c.Host2, c.Host2.Nomad.ConfigDir()
			args := []string{configDir}
			if secure {
				token := c.ConsulToken(t, `agent_prefix "" { policy = "read" }`+"\n"+`service_prefix "" { policy = "read" }`)
				args = append(args, "-consul-token-file", writeTree(t, host, map[string]string{"token": token.SecretID})+"/token")
			}
			diff := applySetup(t, host, "", []string{"patch", "-d", "/", "-p1"}, args...)
			if secure && strings.Contains(diff, c.Secrets.ConsulToken) {
				t.Error("the diff shows Nomad's token")
			}
			if got := runGuard(t, host, "", 0, "validate", configDir).Stdout; got != "No faults found.\n" {
				t.Errorf("validate says:\n%s", got)
			}
			host.Nomad.Config.KeepFiles = true
			host.Nomad.Restart(t)

			warned := c.Run(t, cluster.JobSpec{Name: "warned", Node: host.Name, SidecarImage: cluster.OldEnvoyImage})
			warned.WaitRunning(t)
			warned.WaitEvent(t, cluster.SidecarTask("warned"), "loopback-address")
			warned.WaitEvent(t, cluster.SidecarTask("warned"), "envoy-too-old")
			cluster.Eventually(t, cluster.Patience, "the gRPC path", warned.XDSConnected)
			if version, address := warned.EnvoyVersion(t), c.WaitSidecar(t, "warned").Service.Address; version != "1.11.2" || address != "127.0.0.1" {
				t.Errorf("warn changed the sidecar: Envoy %s at %s", version, address)
			}

			host.Output(t, "sed", "-i", `s/"warn"/"rewrite"/`, configDir+"/client.hcl")
			host.Nomad.Restart(t)
			api := c.Run(t, cluster.JobSpec{Name: "api", Node: host.Name, SidecarImage: cluster.OldEnvoyImage})
			web := c.Run(t, cluster.JobSpec{Name: "web", Node: c.Host1.Name, Upstreams: []string{"api"}})
			api.WaitRunning(t)
			web.WaitRunning(t)
			web.WaitCall(t, "api")
			if got, want := api.EnvoyVersion(t), cluster.DefaultEnvoyVersions[0]; got != want {
				t.Errorf("the sidecar runs Envoy %s, want %s", got, want)
			}
		})
	}
}

// Both programs must take the diff of any layout, and Nomad the result.
func TestSetupDiffApplies(t *testing.T) {
	t.Parallel()
	const client = "data_dir = \"/none\"\nclient {\n  enabled = true\n}\n"
	const clientJSON = `"data_dir": "/none", "client": {"enabled": true}`
	layouts := map[string]map[string]string{
		"Windows":        {"d/nœud 1.hcl": "\ufeff" + strings.ReplaceAll(client+`plugin "docker" { config { allow_privileged = true } }`, "\n", "\r\n")},
		"several files":  {"d/a.hcl": client, "d/b.json": `{"consul": {"address": "10.0.0.5:8500"}}`, "d/c.hcl": "plugin \"docker\" {\n  config {}\n}\n"},
		"legacy options": {"d/a.hcl": client + `client { options = { "docker.volumes.enabled" = "true" } }`},
		"a token":        {"d/a.hcl": "consul {\n  address = \"127.0.0.1:8500\"\n  token = \"s3cret\"\n}\n" + client},
		"bare JSON":      {"d/a.json": "{" + clientJSON + "}"},
		"JSON objects":   {"d/a.json": "{" + clientJSON + `, "consul": {"auto_advertise": true}, "plugin": {"raw_exec": {"config": {"enabled": true}}}}`},
		"JSON lists":     {"d/a.json": "{" + clientJSON + `, "consul": [{"ssl": false}], "plugin": [{"docker": [{"config": [{"allow_privileged": true}]}]}]}`},
	}
	for name, version := range map[string]string{"default": "", "oldest": oldestNomad} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			host := cluster.Start(t, cluster.Options{SingleHost: true, ConsulOnly: true, NomadVersion: version}).Host1
			for layout, files := range layouts {
				git := []string{"env", "GIT_CEILING_DIRECTORIES=" + host.Dir, "git", "apply"}
				if layout == "a token" {
					git = append(git, "--unidiff-zero")
				}
				for _, apply := range [][]string{{"patch", "-p1"}, git} {
					dir := writeTree(t, host, files)
					applySetup(t, host, dir, apply, "d")
					runGuard(t, host, dir, 0, "validate", "d")
					if result := host.Run(t, cluster.Command{Args: []string{"nomad", "config", "validate", "d"}, Dir: dir}); result.ExitCode != 0 {
						t.Errorf("%s: nomad rejects the result: %+v", layout, result)
					}
				}
			}
		})
	}
}

// validate must fail exactly when the agent does, or when it starts with our settings lost.
func TestValidateAgreesWithTheAgent(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{SingleHost: true, Host1: cluster.HostOptions{
		NoDocker: true, NoNomadClient: true, Nomad: cluster.NomadConfig{Plugin: cluster.Binary(t)},
	}})
	host, agent := c.Host1, c.Host1.Nomad
	guard := func(settings string) string {
		return fmt.Sprintf("plugin \"connectguard\" {\nconfig {\n%s\n}\n}\n", settings)
	}
	shared := writeTree(t, host, map[string]string{"open/file": ""}) + "/open"
	for _, config := range []string{
		guard(`on_eror = "warn"`),
		guard(`on_error = "rewrite"`),
		guard(`envoy_paths = "/opt/envoy"`),
		guard(`advertise = "${attr.unique.network.ip-address}"`),
		guard("consul {}\nconsul {}"),
		guard(`consul { listen = "localhost:8500" }`),
		guard(`consul { token_file = "/none" }`),
		guard(`state_dir = "` + shared + `/file", consul { listen = "127.0.0.1:8510" }`),
		guard(`state_dir = "` + shared + `", consul { listen = "127.0.0.1:8510" }`),
		guard(`docker { listen = "unix://` + shared + `/file" }`),
		guard(`consul { listen = "127.0.0.1:4646" }`),
		guard(`on_error = warn`),
		"\ufeff" + guard(""),
		`plugin "connectguard" { args = ["version"] }`,
		`{"plugin": {"connectguard": {"config": {"on_error": "warn", "exempt": [{"rules": ["none"]}]}}}}`,
	} {
		agent.Config.ExtraHCL = config
		agent.WriteConfig(t)
		if got := runGuard(t, host, "", 1, "validate", agent.ConfigDir()).Stdout; !strings.Contains(got, "the agent would not start") {
			t.Errorf("%s\nvalidate says:\n%s", config, got)
		}
		t.Logf("starting on %q", config)
		agent.StartFails(t)
	}

	// The wrong value in each is one that the plugin never sees.
	for config, status := range map[string]int{
		guard(`on_error = "x"`) + guard(`on_error = "${lower("WARN")}", exempt { job = 1 }, exempt = { "rules" = ["envoy-*",] }`): 0,
		`plugin "connectguard" { on_error = "x" }`:                              1,
		`{"plugin": {"connectguard": {"config": {"consul": {"listen": "x"}}}}}`: 1,
	} {
		agent.Config.ExtraHCL = config
		agent.Restart(t)
		if got := runGuard(t, host, "", status, "validate", agent.ConfigDir()).Stdout; strings.Contains(got, "would not start") {
			t.Errorf("%s\nthe agent started, but validate says:\n%s", config, got)
		}
	}

	if err := os.Remove(filepath.Join(agent.PluginDir(), "connectguard")); err != nil {
		t.Fatal(err)
	}
	if got := runGuard(t, host, "", 1, "validate", agent.ConfigDir()).Stdout; !strings.Contains(got, "without the plugin") {
		t.Errorf("with no binary, validate says:\n%s", got)
	}
}

// The handshake between Nomad and the gate must work before the restart, not after it.
func TestValidateChecksTheGatesCertificate(t *testing.T) {
	t.Parallel()
	host := cluster.Start(t, cluster.Options{SingleHost: true, ConsulOnly: true}).Host1
	ours, foreign := cluster.NewSecrets(t, writeTree(t, host, nil)), cluster.NewSecrets(t, writeTree(t, host, nil))
	dir := writeTree(t, host, map[string]string{"a.hcl": fmt.Sprintf("consul {\nssl = true\nca_file = %q\ncert_file = %q\nkey_file = %q\n}\n", ours.CAFile, ours.CertFile, ours.KeyFile)})
	refused := runGuard(t, host, dir, 0, "setup", "a.hcl", "-listen-cert-file", foreign.CertFile, "-listen-key-file", foreign.KeyFile)
	if strings.Contains(refused.Stdout, "8510") || !strings.Contains(refused.Stderr, "stays off") {
		t.Errorf("setup took a certificate that Nomad does not trust: %+v", refused)
	}

	applySetup(t, host, dir, []string{"patch", "-p1"}, "a.hcl")
	runGuard(t, host, dir, 0, "validate", "a.hcl")
	foreign.Issue(t, ours.CertFile, ours.KeyFile)
	got := runGuard(t, host, dir, 1, "validate", "a.hcl").Stdout
	if !strings.Contains(got, "Nomad would not trust the Consul gate") || !strings.Contains(got, "gate would not trust Nomad") {
		t.Errorf("with a foreign certificate, validate says:\n%s", got)
	}
}
