package nomadconfig

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"pgregory.net/rapid"

	"connectguard/internal/seeded"
)

func noEnv(string) string { return "" }

func TestFilesLoadInNomadsOrder(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.MkdirAll("d/sub.hcl", 0o700); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"first.conf", "d/b.json", "d/a.hcl", "d/Z.hcl", "d/é.hcl", "d/.#a.hcl", "d/a.hcl~", "d/a.hcl.orig", "d/sub.hcl/x.hcl"} {
		write(t, name, "")
	}
	agent, err := Load([]string{"first.conf", "d/"}, noEnv)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, file := range agent.Files {
		got = append(got, file.Path)
	}
	if want := []string{"first.conf", "d/Z.hcl", "d/a.hcl", "d/b.json", "d/é.hcl"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestUnreadablePaths(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "big.conf", strings.Repeat("#", maxFileBytes+1))
	if err := syscall.Mkfifo("pipe", 0o600); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{"none": "no such file", ".": "no .hcl or .json file", "big.conf": "limit of 1 MiB", "pipe": "not a regular file"} {
		if _, err := Load([]string{path}, noEnv); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", path, err, want)
		}
	}
}

func TestSyntaxErrorsGiveTheLineAndNoSecret(t *testing.T) {
	for content, want := range map[string]string{
		"consul {\n  token = s3cret\n}":          "f:2: expected a value",
		"consul {\n  token = \"s3cret\n}":        "f:2: literal not terminated",
		"consul {\n  token = \"s3cret\\400\"\n}": "f: a string has a bad escape",
		"client {\n":                             "f:2: object expected closing",
		"{\n\"token\": s3cret}":                  "f:2: invalid character",
		"\xff\xfec\x00":                          "f: it is UTF-16",
		"# caf\xe9\n":                            "f:1: it is not UTF-8",
	} {
		_, err := parse("f", content)
		if _, ok := errors.AsType[*SyntaxError](err); !ok || !strings.HasPrefix(err.Error(), want) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%q: got %v, want %s", content, err, want)
		}
	}
}

func TestADamagedFileNeverPanics(t *testing.T) {
	samples := []string{wired + "x = [{a = 1}, {b = <<E\nc\nE\n}]", `{"consul": [{"ssl": true}], "plugin": {"connectguard": {"config": {"envoy_paths": ["/a"], "exempt": [{"job": null}]}}}}`}
	seeded.Check(t, func(t *rapid.T) {
		content := rapid.SampledFrom(samples).Draw(t, "sample")
		for range rapid.IntRange(1, 3).Draw(t, "edits") {
			start := rapid.IntRange(0, len(content)).Draw(t, "start")
			end := min(len(content), start+rapid.IntRange(0, 12).Draw(t, "cut"))
			content = content[:start] + rapid.SampledFrom([]string{"", "{", "}", "[", "]", `"`, ",", ":", "=", "\r\n", "${", "1"}).Draw(t, "put") + content[end:]
		}
		if file, err := parse("f", content); err == nil {
			for _, finding := range merge([]*File{file}, noEnv).Check().Findings {
				if finding.Line > 1+strings.Count(content, "\n") {
					t.Fatalf("line %d is past the end", finding.Line)
				}
			}
		}
	})
}

func TestCheckHost(t *testing.T) {
	dir := t.TempDir()
	check := func(settings string, want ...string) {
		t.Helper()
		expect(t, load(t, nil, guard(settings), `data_dir = "`+dir+`"`).CheckHost(), want...)
	}
	binary := filepath.Join(dir, "plugins", "connectguard")
	check("", "skipped bad-config 1.hcl:1|may not be the node")
	if err := os.Mkdir(filepath.Join(dir, "client"), 0o700); err != nil {
		t.Fatal(err)
	}
	check("", "error bad-config 1.hcl:1|there is no "+binary)
	if err := os.Mkdir(filepath.Dir(binary), 0o700); err != nil {
		t.Fatal(err)
	}
	write(t, binary, "not a token")
	check("", "error bad-config 1.hcl:1|not an executable file")
	if err := os.Chmod(binary, 0o700); err != nil {
		t.Fatal(err)
	}
	check("")
	const gate = `consul { listen = "127.0.0.1:8510" }`
	check(`state_dir = "`+binary+`"`, "warning bad-config 1.hcl:3|not a directory")
	check(`state_dir = "`+binary+`/sub", `+gate, "error bad-config 1.hcl:3|not a directory")
	check(`state_dir = "` + filepath.Dir(binary) + `", ` + gate)
	if err := os.Chmod(filepath.Dir(binary), 0o755); err != nil {
		t.Fatal(err)
	}
	check(`state_dir = "`+filepath.Dir(binary)+`", `+gate, "error bad-config 1.hcl:3|other programs")
	check(`docker { listen = "unix://`+binary+`" }`, "error bad-config 1.hcl:3|in the way")
	check("consul {\ntoken_file = \""+binary+"\"\n}", "error bad-config 1.hcl:4|one token")
	check("consul {\ntoken_file = \""+dir+"/none\"\n}", "error bad-config 1.hcl:4|readable file")
}
