package lint

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"connectguard/internal/text"
)

const (
	maxFileBytes = 8 << 20
	// stdinName stands for standard input wherever a file's name would.
	stdinName = "<stdin>"
)

// Source is the text of one job.
type Source struct {
	Name    string
	content string
	fault   *FileError
	// body is the job's HCL syntax, or nil if it is JSON or does not parse.
	body func() *hclsyntax.Body
}

func newSource(name, content string, fault *FileError) *Source {
	return &Source{Name: name, content: content, fault: fault, body: sync.OnceValue(func() *hclsyntax.Body {
		file, diagnostics := hclsyntax.ParseConfig([]byte(content), name, hcl.InitialPos)
		if diagnostics.HasErrors() {
			return nil
		}
		body, _ := file.Body.(*hclsyntax.Body)
		return body
	})}
}

// Collect reads the jobs that the paths name: files, "-" for stdin, and the job
// files anywhere under a directory. One that cannot be read fails in Run, so
// that the others are still checked.
func Collect(paths []string, stdin io.Reader) []*Source {
	var sources []*Source
	seen := map[string]bool{}
	for _, path := range paths {
		var found []*Source
		switch info, err := os.Stat(path); {
		case path == "-":
			content, fault := readAll(stdinName, stdin)
			found = []*Source{newSource(stdinName, content, fault)}
		case err == nil && info.IsDir():
			found = walk(path)
		default:
			content, fault := readFile(path)
			found = []*Source{newSource(filepath.Clean(path), content, fault)}
		}
		for _, source := range found {
			if !seen[source.Name] {
				seen[source.Name] = true
				sources = append(sources, source)
			}
		}
	}
	return sources
}

var (
	jobName = regexp.MustCompile(`\.nomad(\.hcl|\.json)?$`)
	// Other .hcl and .json files are often no jobs, so these go by their content.
	jobContent = map[string]*regexp.Regexp{
		".hcl":  regexp.MustCompile(`(?m)^\s*job\s+("[^"\n]*"|[\w-]+)\s*\{`),
		".json": regexp.MustCompile(`(?i)"TaskGroups"\s*:`),
	}
)

func walk(dir string) []*Source {
	var sources []*Source
	// The separator makes WalkDir follow dir if it is a symlink. The function never fails the walk.
	root := dir + string(filepath.Separator)
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		named, pattern := jobName.MatchString(path), jobContent[filepath.Ext(path)]
		switch {
		case err != nil:
			sources = append(sources, newSource(path, "", unreadable(path, err)))
		case path != root && strings.HasPrefix(entry.Name(), "."):
			if entry.IsDir() {
				return filepath.SkipDir
			}
		case named || pattern != nil:
			if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
				break
			}
			if content, fault := readFile(path); named || (fault == nil && pattern.MatchString(content)) || (fault != nil && mayBeJob(path, pattern)) {
				sources = append(sources, newSource(path, content, fault))
			}
		}
		return nil
	})
	if len(sources) == 0 {
		return []*Source{newSource(dir, "", &FileError{File: dir, Problem: "there is no job file under this directory; name the files themselves"})}
	}
	return sources
}

// mayBeJob looks at the start of a file that was refused, so that a large data
// file is passed over while a job in UTF-16, or one that may not be read, is not.
func mayBeJob(path string, pattern *regexp.Regexp) bool {
	file, err := os.Open(path)
	if err != nil {
		return true
	}
	defer file.Close()
	start, _ := io.ReadAll(io.LimitReader(file, maxFileBytes))
	return pattern.MatchString(strings.NewReplacer("\x00", "", "\xff\xfe", "", "\xfe\xff", "").Replace(string(start)))
}

func readFile(path string) (string, *FileError) {
	file, err := os.Open(path)
	if err != nil {
		return "", unreadable(path, err)
	}
	defer file.Close()
	return readAll(path, file)
}

func readAll(name string, r io.Reader) (string, *FileError) {
	raw, err := io.ReadAll(io.LimitReader(r, maxFileBytes+1))
	content := string(raw)
	switch {
	case err != nil:
		return "", unreadable(name, err)
	case len(raw) > maxFileBytes:
		return "", &FileError{File: name, Problem: fmt.Sprintf("it is larger than the limit of %d MiB; check that it is a job", maxFileBytes>>20)}
	case strings.Contains(content, "\x00"):
		return "", &FileError{File: name, Problem: "it is UTF-16 or binary; save it as UTF-8"}
	}
	return text.WithoutBOM(content), nil
}

func unreadable(name string, err error) *FileError {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return &FileError{File: name, Problem: fmt.Sprintf("%v; check the path", err)}
}
