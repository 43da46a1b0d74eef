package setup

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestHunks(t *testing.T) {
	for _, c := range []struct {
		before, after string
		context       int
		want          string
	}{
		{"a\nb\nc\nd\n", "a\nB\nc\nnew\nd\n", 0, "@@ -2,1 +2,1 @@\n-b\n+B\n@@ -3,0 +4,1 @@\n+new\n"},
		{"a\nb\nc\nd\ne\n", "a\nB\nc\nnew\nd\ne\n", 1, "@@ -1,4 +1,5 @@\n a\n-b\n+B\n c\n+new\n d\n"},
		{"", "a\n", 3, "@@ -0,0 +1,1 @@\n+a\n"},
		{"a", "a\nb\n", 3, "@@ -1,1 +1,2 @@\n-a\n\\ No newline at end of file\n+a\n+b\n"},
	} {
		if got := hunks(compare(c.before, c.after), c.context); got != c.want {
			t.Errorf("%q to %q:\n%s\nwant:\n%s", c.before, c.after, got, c.want)
		}
	}
}

func TestDiffShowsNoSecretThatItCanAvoid(t *testing.T) {
	for content, note := range map[string]string{
		"consul {\naddress = \"a:1\"\ntoken = \"s3cret\"\n}\n":                                "--unidiff-zero",
		"server {\nencrypt = \"s3cret\"\n}\nclient { enabled = true }\n":                      "",
		"{\"consul\": {\n\"auth\": \"me:s3cret\",\n\"ssl\": false,\n\"address\": \"a:1\"\n}}": "",
		"{\"consul\": {\"address\": \"a:1\", \"token\": \"s3cret\"}}":                         "keep this diff private",
	} {
		made, _, err := plan(t, content, nil, Options{})
		if err != nil {
			t.Fatal(err)
		}
		patch, err := Diff(made.Changes)
		notes := strings.Join(patch.Notes, "\n")
		if err != nil || !strings.Contains(notes, note) || strings.Contains(patch.Text, "s3cret") != strings.Contains(note, "private") {
			t.Errorf("%q gave %v, the notes %q and:\n%s", content, err, notes, patch.Text)
		}
	}
}

func TestDiffNamesFilesAsPatchNeeds(t *testing.T) {
	root, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	if err := os.Mkdir(root+"/here", 0o700); err != nil {
		t.Fatal(err)
	}
	t.Chdir(root + "/here")
	for _, name := range []string{"a.hcl", "é b.hcl", "../out.hcl"} {
		write(t, name, "")
	}
	if err := os.Symlink("a.hcl", "link.hcl"); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{
		"a.hcl":              "patch -p1 a/a.hcl",
		"link.hcl":           "patch -p1 a/a.hcl",
		"é b.hcl":            `patch -p1 "a/\303\251 b.hcl"`,
		"../out.hcl":         "patch -d / -p1 a" + root + "/out.hcl",
		root + "/here/a.hcl": "patch -d / -p1 a" + root + "/here/a.hcl",
	} {
		patch, err := Diff([]Change{{Path: path, New: "x\n"}})
		header, _, _ := strings.Cut(strings.TrimPrefix(patch.Text, "--- "), "\n")
		if got := patch.Command + " " + header; err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", path, got, err, want)
		}
	}
}
