package cluster

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Binary returns the path of the connectguard binary under test.
func Binary(t T) string {
	t.Helper()
	if sandbox.BinaryError != "" {
		t.Fatalf("%s", sandbox.BinaryError)
	}
	return sandbox.Binary
}

// ModuleDir returns the root of the checkout.
func ModuleDir() string { return sandbox.Module }

func findTools(nomadVersions []string) error {
	goMod, err := output(exec.Command("go", "env", "GOMOD"))
	if err != nil {
		return err
	}
	sandbox.Module = filepath.Dir(goMod)
	if _, err := script("packages"); err != nil {
		return err
	}
	if sandbox.Consul, err = script("tool", "consul"); err != nil {
		return err
	}
	sandbox.Nomad = map[string]string{}
	if sandbox.Nomad[""], err = script("tool", "nomad", os.Getenv("CONNECTGUARD_NOMAD_VERSION")); err != nil {
		return err
	}
	for _, version := range nomadVersions {
		if sandbox.Nomad[version], err = script("tool", "nomad", version); err != nil {
			return err
		}
	}
	if sandbox.StandIn, err = build("envoy", "-ldflags=-s -w", "./e2e/internal/envoy"); err != nil {
		return err
	}
	if path := os.Getenv("CONNECTGUARD_BINARY"); path != "" {
		sandbox.Binary, err = filepath.Abs(path)
		return err
	}
	// Only the tests that use the product fail when it does not build.
	if sandbox.Binary, err = build("connectguard", "-ldflags=-s -w", "."); err != nil {
		sandbox.BinaryError = err.Error()
	}
	return nil
}

// build writes to a fixed path, so that Go skips the link when nothing changed.
func build(name string, args ...string) (string, error) {
	path := filepath.Join(sandbox.Module, "bin", "e2e", name)
	cmd := exec.Command("go", append([]string{"build", "-trimpath", "-o", path}, args...)...)
	cmd.Dir = sandbox.Module
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	_, err := output(cmd)
	return path, err
}

func script(name string, args ...string) (string, error) {
	cmd := exec.Command(filepath.Join(sandbox.Module, "scripts", name), args...)
	cmd.Stderr = os.Stderr
	return output(cmd)
}

// stageTools copies what was built, so that a rebuild cannot change it under a run.
func stageTools() error {
	for name, path := range map[string]*string{"envoy": &sandbox.StandIn, "connectguard": &sandbox.Binary} {
		if name == "connectguard" && sandbox.BinaryError != "" {
			continue
		}
		staged := filepath.Join(sandbox.Dir, "bin", name)
		if err := copyProgram(*path, staged); err != nil {
			return err
		}
		*path = staged
	}
	return nil
}

// copyProgram replaces to with a copy of from, also while the old one runs.
// install(1) does the writing: a file that this process held open during a
// fork could not be run until that child had called exec.
func copyProgram(from, to string) error {
	_, err := output(exec.Command("install", "-D", "-m", "755", from, to))
	return err
}

func output(cmd *exec.Cmd) (string, error) {
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return "", fmt.Errorf("%s: %w\n%s", cmd, err, exit.Stderr)
	}
	return strings.TrimSpace(string(out)), err
}

// ip runs ip(8) commands in the calling thread's network namespace.
func ip(commands ...string) error {
	cmd := exec.Command("ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	_, err := output(cmd)
	return err
}

func writeFile(path, content string, mode os.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), mode)
}

func cniDir() string {
	for _, dir := range []string{"/opt/cni/bin", "/usr/libexec/cni"} {
		if _, err := os.Stat(filepath.Join(dir, "bridge")); err == nil {
			return dir
		}
	}
	return "/usr/lib/cni"
}
