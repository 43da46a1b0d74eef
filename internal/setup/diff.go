package setup

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// Patch is a unified diff that patch and git apply both take.
type Patch struct {
	Text string
	// Command applies it, from the working directory.
	Command string
	Notes   []string
}

const contextLines = 3

// secretLine matches a token, a gossip key, a password or a cloud credential.
var secretLine = regexp.MustCompile(`(?i)(token|encrypt|auth|password|secret\w*|access_key)"?\s*[=:]\s*("[^"]|[<\w])`)

// Diff writes the changes as a patch. It gives up lines of context rather than
// show a secret that stands near an edit.
func Diff(changes []Change) (Patch, error) {
	names, fromRoot, err := patchNames(changes)
	if err != nil {
		return Patch{}, err
	}
	patch := Patch{Command: "patch -p1"}
	if fromRoot {
		patch.Command = "patch -d / -p1"
	}
	for i, change := range changes {
		lines, context := compare(change.Old, change.New), contextLines
		for context > 0 && secretLine.MatchString(hunks(lines, context)) {
			context--
		}
		body := hunks(lines, context)
		if secretLine.MatchString(body) {
			patch.Notes = append(patch.Notes, fmt.Sprintf("An edited line of %s also holds a secret, so keep this diff private.", change.Path))
		}
		if context == 0 {
			patch.Notes = append(patch.Notes, fmt.Sprintf("The diff of %s has no context lines, as a secret stands next to an edit. "+
				"`git apply` takes it with --unidiff-zero.", change.Path))
		}
		patch.Text += fmt.Sprintf("--- %s\n+++ %s\n%s", label("a/"+names[i]), label("b/"+names[i]), body)
	}
	return patch, nil
}

// patchNames names the files from the working directory if all were given
// relative to it and lie under it, and else from the root. Neither patch nor git
// follows a symlink or "..", so the names have none.
func patchNames(changes []Change) (names []string, fromRoot bool, err error) {
	here, err := realPath(".")
	if err != nil {
		return nil, false, err
	}
	for _, change := range changes {
		name, err := realPath(change.Path)
		if err != nil {
			return nil, false, err
		}
		if slices.Contains(names, name) {
			return nil, false, fmt.Errorf("%s is loaded under two names; give each file once", name)
		}
		names = append(names, name)
		fromRoot = fromRoot || filepath.IsAbs(change.Path) || !strings.HasPrefix(name, here+"/")
	}
	if fromRoot {
		here = ""
	}
	for i, name := range names {
		names[i] = strings.TrimPrefix(name, here+"/")
	}
	return names, fromRoot, nil
}

func realPath(path string) (string, error) {
	if !filepath.IsAbs(path) {
		here, err := os.Getwd()
		if err != nil {
			return "", fmt.Errorf("find the working directory: %w", err)
		}
		path = here + "/" + path // Join would take ".." before the symlinks
	}
	return filepath.EvalSymlinks(path)
}

// label quotes a name as git does, if it holds more than plain ASCII.
func label(name string) string {
	unusual := func(b byte) bool { return b <= ' ' || b > '~' || b == '"' || b == '\\' }
	if !slices.ContainsFunc([]byte(name), unusual) {
		return name
	}
	quoted := ""
	for _, b := range []byte(name) {
		if unusual(b) && b != ' ' {
			quoted += fmt.Sprintf(`\%03o`, b)
		} else {
			quoted += string(rune(b))
		}
	}
	return `"` + quoted + `"`
}
