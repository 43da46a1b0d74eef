//go:build e2e

package e2e

import (
	"debug/elf"
	"fmt"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"connectguard/e2e/internal/cluster"
)

// released returns the file of one format that `make e2e` packaged, and its version.
func released(t *testing.T, format string) (path, version string) {
	t.Helper()
	suffix := "_linux_" + runtime.GOARCH + "." + format
	paths, _ := filepath.Glob(filepath.Join(cluster.ModuleDir(), "bin", "e2e", "dist", "connectguard_*"+suffix))
	if len(paths) != 1 {
		t.Fatalf("bin/e2e/dist has %d such files; run this test through `make e2e`", len(paths))
	}
	return paths[0], strings.TrimSuffix(strings.TrimPrefix(filepath.Base(paths[0]), "connectguard_"), suffix)
}

func TestRelease(t *testing.T) {
	t.Parallel()
	const pluginDir = "/opt/nomad/data/plugins"
	for format, install := range map[string]string{
		"zip": `mkdir -p "$2" && busybox unzip -q "$1" -d /opt && install /opt/connectguard "$2"`,
		// The overlay and the package database are this host's alone.
		"deb": `mkdir -p /run/usr /run/work /run/dpkg && mount --make-private / && mount -t overlay -o lowerdir=/usr,upperdir=/run/usr,workdir=/run/work overlay /usr &&
			dpkg --admindir=/run/dpkg --log=/dev/null --install "$1" && connectguard version`,
	} {
		t.Run(format, func(t *testing.T) {
			t.Parallel()
			path, version := released(t, format)
			options := guardedLoopback("")
			options.NoNomadClient, options.Nomad.ExtraHCL = true, `plugin_dir = "`+pluginDir+`"`
			c := cluster.Start(t, cluster.Options{Host2: options})
			host := c.Host2
			host.Output(t, "sh", "-c", `cd "$1" && sha256sum --check connectguard_*_SHA256SUMS`, "-", filepath.Dir(path))
			host.Output(t, "sh", "-c", install, "-", path, pluginDir)
			host.Nomad.Start(t)

			runMainJob(t, c)
			host.Nomad.WaitAttribute(t, "version", version)
			plugin := host.Plugin(t)
			if plugin.Args[0] != pluginDir+"/connectguard" {
				t.Errorf("Nomad runs %s", plugin.Args[0])
			}
			wantStatic(t, fmt.Sprintf("/proc/%d/exe", plugin.PID))
		})
	}
}

func wantStatic(t *testing.T, path string) {
	t.Helper()
	binary, err := elf.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer binary.Close()
	if binary.Section(".interp") != nil {
		t.Error("the binary is not static")
	}
}
