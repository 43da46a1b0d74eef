package nomadconfig

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/hashicorp/hcl"
	"github.com/hashicorp/hcl/hcl/ast"
	hclparser "github.com/hashicorp/hcl/hcl/parser"

	"connectguard/internal/text"
)

// maxFileBytes bounds one config file.
const maxFileBytes = 1 << 20

// File is one parsed config file.
type File struct {
	Path string
	// Raw is the file as it is on disk, and Text the same without a byte order mark.
	Raw, Text string
	// JSON goes by the content, as in Nomad, and not by the name.
	JSON bool
	Root *Node

	plugins []pluginBlock
}

// pluginBlock is a plugin block as HCL's own decoder reads it. In JSON that
// decoder has quirks, and only what it reads reaches the plugin.
type pluginBlock struct {
	Name   string         `hcl:",key"`
	Args   []string       `hcl:"args"`
	Config map[string]any `hcl:"config"`
}

// SyntaxError is a file that Nomad cannot parse.
type SyntaxError struct {
	File string
	// Line is 0 when the parser gives none.
	Line    int
	Problem string
}

func (e *SyntaxError) Error() string {
	place := e.File
	if e.Line > 0 {
		place = fmt.Sprintf("%s:%d", e.File, e.Line)
	}
	return fmt.Sprintf("%s: %s; correct the file, as Nomad cannot read it either", place, e.Problem)
}

// readFiles parses the files that `nomad agent` would for the same -config
// paths, in its order. A file that does not parse gives a *SyntaxError.
func readFiles(paths []string) ([]*File, error) {
	var files []*File
	for _, path := range paths {
		names, err := expand(path)
		if err != nil {
			return nil, fmt.Errorf("%w; give the paths that Nomad's -config flags name, as a user who may read them", err)
		}
		for _, name := range names {
			content, err := readFile(name)
			if err != nil {
				return nil, err
			}
			file, err := parse(name, content)
			if err != nil {
				return nil, err
			}
			files = append(files, file)
		}
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("no .hcl or .json file in %s; give the paths that Nomad's -config flags name", strings.Join(paths, ", "))
	}
	return files, nil
}

// expand lists a directory's config files by name, without its subdirectories
// or an editor's lock files.
func expand(path string) ([]string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{filepath.Clean(path)}, err
	}
	entries, err := os.ReadDir(path)
	var names []string
	for _, entry := range entries {
		extension := filepath.Ext(entry.Name())
		if !entry.IsDir() && (extension == ".hcl" || extension == ".json") && !strings.HasPrefix(entry.Name(), ".#") {
			names = append(names, filepath.Join(path, entry.Name()))
		}
	}
	return names, err
}

func readFile(path string) (string, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() { // opening a FIFO would hang
		return "", fmt.Errorf("%s is not a regular file; check the path", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("%w; check the path, and that this user may read it", err)
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if len(content) > maxFileBytes {
		return "", fmt.Errorf("%s is larger than the limit of %d MiB for a config file", path, maxFileBytes>>20)
	}
	return string(content), err
}

// parse reads one file's content with HCL 1, which is what Nomad's agent uses.
func parse(path, content string) (file *File, err error) {
	defer func() {
		if recover() != nil { // HCL 1 panics on some literals; its text could quote a secret
			file, err = nil, &SyntaxError{File: path, Problem: "a string has a bad escape, or a number is out of range"}
		}
	}()
	file = &File{Path: path, Raw: content, Text: text.WithoutBOM(content)}
	file.JSON = strings.HasPrefix(strings.TrimSpace(file.Text), "{")
	if strings.HasPrefix(content, "\xff\xfe") || strings.HasPrefix(content, "\xfe\xff") {
		return nil, &SyntaxError{File: path, Problem: "it is UTF-16 and must be UTF-8"}
	}

	parsed, err := hcl.Parse(file.Text)
	if err != nil {
		return nil, file.syntaxError(err)
	}
	list, isList := parsed.Node.(*ast.ObjectList)
	switch {
	case !isList:
		return nil, &SyntaxError{File: path, Problem: "it holds no settings"}
	case file.JSON:
		file.Root = jsonRoot(file)
	default:
		file.Root = hclRoot(file, list)
	}

	var decoded struct { // decoding changes the syntax tree, so it comes last
		Plugins []*pluginBlock `hcl:"plugin"`
	}
	if err := hcl.DecodeObject(&decoded, list); err != nil {
		return nil, file.syntaxError(err)
	}
	for _, block := range decoded.Plugins {
		file.plugins = append(file.plugins, *block)
	}
	return file, nil
}

func (f *File) syntaxError(err error) *SyntaxError {
	found := &SyntaxError{File: f.Path, Problem: err.Error()}
	if positioned, ok := errors.AsType[*hclparser.PosError](err); ok {
		found.Line, found.Problem = positioned.Pos.Line, positioned.Err.Error()
	}
	// The parser quotes the token that it stumbled on, which may be an unquoted secret.
	if strings.HasPrefix(found.Problem, "Unknown token") || strings.Contains(found.Problem, "unknown token") {
		found.Problem = "expected a value, such as a string in quotes; an agent's config has no variables or functions"
	}
	if line, problem := f.strictJSONFault(); problem != "" {
		found.Line, found.Problem = line, problem
	}
	if !utf8.ValidString(f.Text) {
		found.Problem = "it is not UTF-8"
	}
	return found
}

// strictJSONFault says where a JSON file breaks the standard, if it does.
func (f *File) strictJSONFault() (line int, problem string) {
	if !f.JSON {
		return 0, ""
	}
	fault, ok := errors.AsType[*json.SyntaxError](json.Unmarshal([]byte(f.Text), new(json.RawMessage)))
	if !ok {
		return 0, ""
	}
	return 1 + strings.Count(f.Text[:max(fault.Offset-1, 0)], "\n"), fault.Error()
}
