//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"connectguard/e2e/internal/cluster"
	"connectguard/internal/report"
)

const lintJob = `variable "envoy" {
  type = string
}

locals {
  image = "${trimspace(file("repository.txt"))}:v${var.envoy}"
}

job "shop" {
  group "café" {
    network {
      mode = "bridge"
    }
    dynamic "service" {
      for_each = ["api"]
      content {
        name = service.value
        connect {
          sidecar_service {}
          sidecar_task {
            config {
              image = local.image
            }
          }
        }
      }
    }
    service {
      name = "admin"
      connect {
        sidecar_service {}
        sidecar_task {
          driver = "connectguard"
          config {
            version = ">= 1.33"
          }
        }
      }
    }
    task "app" {
      driver = "exec"
      config {
        command = "true"
      }
    }
  }
}
`

// writeTree writes files under a new directory that the host can see, and returns it.
func writeTree(t *testing.T, host *cluster.Host, files map[string]string) string {
	t.Helper()
	root, err := os.MkdirTemp(host.Dir, "files")
	for name, content := range files {
		if err == nil {
			err = os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o755)
		}
		if err == nil {
			err = os.WriteFile(filepath.Join(root, name), []byte(content), 0o644)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	return root
}

// placesOf returns the "id file:line" of each finding in a JSON report.
func placesOf(t *testing.T, result cluster.Result) []string {
	t.Helper()
	var parsed report.Report
	if err := json.Unmarshal([]byte(result.Stdout), &parsed); err != nil {
		t.Fatalf("%v in %+v", err, result)
	}
	var places []string
	for _, f := range parsed.Findings {
		places = append(places, fmt.Sprintf("%s %s:%d", f.Rule, f.File, f.Line))
	}
	return places
}

func TestLintWithRealNomad(t *testing.T) {
	t.Parallel()
	for name, version := range map[string]string{"default": "", "oldest": oldestNomad} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cluster.Options{SingleHost: true, NomadVersion: version, Host1: cluster.HostOptions{NoDocker: true, NoNomadClient: true}})
			lintHCL(t, c.Host1)

			// What the server makes of a job gives the same finding, once.
			c.Run(t, cluster.JobSpec{Name: "api", SidecarImage: cluster.OldEnvoyImage})
			inspected := c.Host1.Output(t, "nomad", "job", "inspect", fmt.Sprintf("-address=http://127.0.0.1:%d", cluster.NomadServerPort), "api")
			result := c.Host1.Run(t, cluster.Command{Args: []string{cluster.Binary(t), "lint", "-target-consul=1.22", "-format=json", "-"}, Stdin: strings.NewReader(inspected)})
			if places := placesOf(t, result); len(places) != 1 || !strings.HasPrefix(places[0], "envoy-too-old") {
				t.Errorf("the inspected job gave %+v", result)
			}
		})
	}
}

func lintHCL(t *testing.T, host *cluster.Host) {
	dir := writeTree(t, host, map[string]string{
		"jobs/shop.nomad.hcl": lintJob,
		"jobs/plain.hcl":      cluster.JobSpec{Name: "plain"}.HCL(),
		"nœud?#1.nomad":       "\ufeff" + strings.ReplaceAll(lintJob, "\n", "\r\n"),
		"repository.txt":      "envoyproxy/envoy\n",
		"old.hcl":             "\ufeffenvoy = \"1.11.2\"\r\n",
		"broken.nomad":        "job \"a\" {\n  bogus = 1\n}\n",
		"syntax.json": `{"job": {"a": {"group": {"g": {"network": {"mode": "bridge"}, "service": {"name": "a", "connect": {
			"sidecar_service": {}, "sidecar_task": {"config": {"image": "envoyproxy/envoy:v1.11.2"}}}}}}}}}`,
	})
	const tooOld = "envoy-too-old jobs/shop.nomad.hcl:22"
	for _, c := range []struct {
		args, env, want []string
		status          int
		stderr          string
	}{
		{args: []string{"jobs/shop.nomad.hcl", "-var", "envoy=1.35.3"}},
		{args: []string{"jobs/shop.nomad.hcl", "-var", "envoy=1.11.2"}, status: 1, want: []string{tooOld}},
		{args: []string{"jobs/shop.nomad.hcl", "-var-file", "old.hcl"}, status: 1, want: []string{tooOld}},
		{args: []string{"jobs/shop.nomad.hcl", "-var-file", "old.hcl", "-var", "envoy=1.35.3"}},
		{args: []string{"jobs/shop.nomad.hcl"}, env: []string{"NOMAD_VAR_envoy=1.11.2", "NOMAD_CACERT=/none"}, status: 1, want: []string{tooOld}},
		{args: []string{"jobs", "-var", "envoy=1.11.2"}, status: 1, want: []string{tooOld}},
		{args: []string{"jobs", "-var-file", "old.hcl"}, status: 1, want: []string{tooOld}},
		{args: []string{"nœud?#1.nomad", "-var", "envoy=1.11.2"}, status: 1, want: []string{"envoy-too-old nœud?#1.nomad:22"}},
		{args: []string{"-", "-var", "envoy=1.11.2"}, status: 1, want: []string{"envoy-too-old <stdin>:22"}},
		{args: []string{"syntax.json"}, status: 1, want: []string{"envoy-too-old syntax.json:1"}},
		{args: []string{"jobs/shop.nomad.hcl"}, status: 2, stderr: `Unset variable "envoy"); give it with -var`},
		{args: []string{"broken.nomad"}, status: 2, stderr: "connectguard: broken.nomad:2: "},
	} {
		result := host.Run(t, cluster.Command{
			Args: append([]string{cluster.Binary(t), "lint", "-target-consul=1.22", "-format=json"}, c.args...),
			Env:  c.env, Dir: dir, Stdin: strings.NewReader(lintJob),
		})
		if result.ExitCode != c.status || !slices.Equal(placesOf(t, result), c.want) || !strings.Contains(result.Stderr, c.stderr) || strings.Count(result.Stderr, "\n") > 1 {
			t.Errorf("lint %q gave %+v; want status %d, %q and %q", c.args, result, c.status, c.want, c.stderr)
		}
	}
}
