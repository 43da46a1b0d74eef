package installed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"connectguard/internal/envoy"
)

func build(version string) string {
	return "envoy  version: 0abc/" + version + "/Clean/RELEASE/BoringSSL"
}

// newFinder takes a file's content for its answer, and counts the questions.
func newFinder(t *testing.T) (f *Finder, dir string, asked *atomic.Int32) {
	dir, asked = t.TempDir(), new(atomic.Int32)
	if err := os.Chmod(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	f = NewFinder([]string{dir + "/*", dir + "/*/envoy"}, func(ctx context.Context, path string) (string, error) {
		asked.Add(1)
		content, err := os.ReadFile(path)
		if string(content) == "hang" {
			<-ctx.Done()
			return "", ctx.Err()
		}
		return string(content), err
	}, hclog.NewNullLogger())
	f.timeout = 200 * time.Millisecond
	return f, dir, asked
}

func write(t *testing.T, path, content string, mode os.FileMode) {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o600), os.Chmod(path, mode)); err != nil {
		t.Fatal(err)
	}
}

func TestBadFilesAreSkipped(t *testing.T) {
	f, dir, asked := newFinder(t)
	write(t, dir+"/old", build("1.11.2"), 0o755)
	write(t, dir+"/new", build("1.35.3"), 0o755)
	write(t, dir+"/hangs", "hang", 0o755)
	write(t, dir+"/other", "nginx \x1b[2J1.2", 0o755)
	write(t, dir+"/readme", build("1.36.0"), 0o644)
	write(t, dir+"/group", build("1.36.0"), 0o775)
	write(t, dir+"/open/envoy", build("1.36.0"), 0o755)
	err := errors.Join(os.Chmod(dir+"/open", 0o777), os.Symlink("open/envoy", dir+"/link"), os.Symlink("gone", dir+"/dangling"), unix.Mkfifo(dir+"/pipe", 0o755))
	if err != nil {
		t.Fatal(err)
	}

	found := f.Look(t.Context())
	if got := found.Versions().String(); got != "1.35.3, 1.11.2" || found.Pending || asked.Load() != 4 {
		t.Errorf("found %+v after %d questions", found, asked.Load())
	}
	for name, reason := range map[string]string{
		"hangs": "did not answer --version", "other": `it is not Envoy: --version printed "nginx [2J1.2"`, "readme": "not executable",
		"group": "has mode 0775", "open/envoy": "open has mode 0777", "link": "open has mode 0777", "dangling": "no such file", "pipe": "not a regular file",
	} {
		if !slices.ContainsFunc(found.Skipped, func(s Skipped) bool { return s.Path == dir+"/"+name && strings.Contains(s.Reason, reason) }) {
			t.Errorf("%s is not skipped with %q: %v", name, reason, found.Skipped)
		}
	}
}

func TestAFileIsAskedAgainOnlyWhenItChanges(t *testing.T) {
	f, dir, asked := newFinder(t)
	write(t, dir+"/envoy", build("1.34.1"), 0o755)
	f.Look(t.Context())
	f.Look(t.Context())
	write(t, dir+"/envoy", build("1.35.10"), 0o755)
	if got := f.Look(t.Context()).Versions().String(); got != "1.35.10" || asked.Load() != 2 {
		t.Errorf("found %s after %d questions", got, asked.Load())
	}
	write(t, dir+"/envoy", build("1.35.10"), 0o757)
	if found := f.Look(t.Context()); len(found.Binaries) > 0 {
		t.Errorf("a file that became writable is still used: %+v", found)
	}
}

func TestAFileThatTimedOutGetsAnotherChance(t *testing.T) {
	f, dir, _ := newFinder(t)
	write(t, dir+"/envoy", "hang", 0o755)
	f.Look(t.Context())
	f.ask = func(context.Context, string) (string, error) { return build("1.35.3"), nil }
	f.files[dir+"/envoy"].retryAt = time.Now().Add(-time.Second)
	for deadline := time.Now().Add(10 * time.Second); len(f.Look(t.Context()).Binaries) == 0; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it stays skipped: %+v", f.Last())
		}
	}
}

func TestAWideGlobIsCutShort(t *testing.T) {
	f, dir, asked := newFinder(t)
	for i := range 2 * maxFiles {
		write(t, fmt.Sprintf("%s/%03d", dir, i), build("1.35.3"), 0o755)
	}
	if found := f.Look(t.Context()); asked.Load() != maxFiles || len(found.Skipped) != 1 || !strings.Contains(found.Skipped[0].Reason, "more than 64") {
		t.Errorf("%d questions, and skipped %v", asked.Load(), found.Skipped)
	}
}

func TestBest(t *testing.T) {
	list := func(versions string) envoy.List { return envoy.NewList(strings.Fields(versions)) }
	for _, test := range []struct{ installed, supported, want string }{
		{"1.38.0 1.34.1 1.11.2", "1.35.3 1.34.7", "1.34.1"},
		{"1.35.9 1.35.3 1.34.7", "1.35.3 1.34.7", "1.35.9"},
		{"1.38.0 1.36.2 1.36.1 1.11.2", "1.35.3 1.34.7", "1.36.2"},
		{"1.30.1 1.11.2", "1.33.9 1.28.7", "1.30.1"},
		{"1.20.0 1.11.2", "1.35.3", "1.20.0"},
		{"1.38.0 1.11.2", "", "1.38.0"},
		{"", "1.35.3", "unknown"},
	} {
		var binaries []Binary
		for _, version := range list(test.installed) {
			binaries = append(binaries, Binary{Version: version})
		}
		if got, found := Best(binaries, list(test.supported)); got.Version.String() != test.want || found != (test.installed != "") {
			t.Errorf("of %s for %s: got %s, want %s", test.installed, test.supported, got.Version, test.want)
		}
	}
}
