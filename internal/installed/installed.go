// Package installed keeps track of the Envoy binaries in envoy_paths.
package installed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"connectguard/internal/envoy"
	"connectguard/internal/text"
)

const (
	// maxFiles keeps a glob such as /usr/bin/* from running every program there.
	maxFiles       = 64
	maxAskedAtOnce = 4
	askTimeout     = 10 * time.Second
	// A file that gave no version is asked again, at pauses that double: the
	// node may have been busy, or a library missing.
	firstRetry, lastRetry = 30 * time.Second, 30 * time.Minute
)

// A Binary is an Envoy that can be run.
type Binary struct {
	// Path has no symbolic links, so it stays the file that was asked.
	Path    string
	Version envoy.Version
}

// Skipped is a file in envoy_paths that is not used.
type Skipped struct{ Path, Reason string }

func (s Skipped) String() string { return fmt.Sprintf("%s (%s)", text.Clip(s.Path, 200), s.Reason) }

// Found is what envoy_paths holds.
type Found struct {
	// Binaries are newest first.
	Binaries []Binary
	Skipped  []Skipped
	// Pending is set while a new file has yet to answer.
	Pending bool
}

// Ask runs a program with --version, and returns what it printed.
type Ask func(ctx context.Context, path string) (string, error)

// A Finder asks each file for its version once, and again when it changes.
type Finder struct {
	patterns []string
	ask      Ask
	timeout  time.Duration
	log      hclog.Logger
	turns    chan struct{}

	mu    sync.Mutex
	files map[string]*file // by the path that matched
}

type file struct {
	identity identity
	// answered is closed once version or reason is set.
	answered chan struct{}
	version  envoy.Version
	reason   string
	// retryAt is zero while no further question is due.
	retryAt time.Time
	pause   time.Duration
}

// NewFinder returns a Finder that has yet to look.
func NewFinder(patterns []string, ask Ask, log hclog.Logger) *Finder {
	return &Finder{patterns: patterns, ask: ask, timeout: askTimeout, log: log, turns: make(chan struct{}, maxAskedAtOnce)}
}

// Look returns what the paths hold now. It waits for new files' answers until
// ctx ends; the questions go on after that.
func (f *Finder) Look(ctx context.Context) Found {
	for _, answered := range f.scan() {
		select {
		case <-answered:
		case <-ctx.Done():
		}
	}
	return f.Last()
}

// Last returns what is known, with no I/O.
func (f *Finder) Last() Found {
	f.mu.Lock()
	defer f.mu.Unlock()
	var found Found
	for _, path := range slices.Sorted(maps.Keys(f.files)) {
		switch file := f.files[path]; {
		case file.version.Known():
			found.Binaries = append(found.Binaries, Binary{file.identity.path, file.version})
		case file.reason != "":
			found.Skipped = append(found.Skipped, Skipped{path, file.reason})
		default:
			found.Pending = true
		}
	}
	slices.SortStableFunc(found.Binaries, func(a, b Binary) int { return b.Version.Compare(a.Version) })
	return found
}

func (f *Finder) scan() (answers []chan struct{}) {
	var paths []string
	for _, pattern := range f.patterns {
		matches, _ := filepath.Glob(pattern) // the config's check has seen the pattern
		paths = append(paths, matches...)
	}
	identities := map[string]identity{}
	for i, path := range paths[:min(len(paths), maxFiles+1)] {
		if identities[path] = inspect(path); i == maxFiles {
			identities[path] = identity{problem: fmt.Sprintf("envoy_paths matches more than %d files, so this and the later ones are left out", maxFiles)}
		}
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	files := map[string]*file{}
	for path, identity := range identities {
		known := f.files[path]
		switch {
		case known == nil || known.identity != identity:
			known = &file{identity: identity, answered: make(chan struct{})}
			if identity.problem == "" {
				go f.question(path, known)
			} else {
				f.settle(path, known, identity.problem)
			}
		case !known.retryAt.IsZero() && time.Now().After(known.retryAt):
			known.retryAt = time.Time{}
			go f.question(path, known)
		}
		files[path], answers = known, append(answers, known.answered)
	}
	f.files = files
	return answers
}

func (f *Finder) question(path string, file *file) {
	f.turns <- struct{}{}
	ctx, cancel := context.WithTimeout(context.Background(), f.timeout)
	output, err := f.ask(ctx, file.identity.path)
	cancel()
	<-f.turns

	version, isEnvoy := envoy.ParseBuild(output)
	var reason string
	switch said := text.Clip(output, 120); {
	case errors.Is(err, context.DeadlineExceeded):
		reason = fmt.Sprintf("it did not answer --version within %s", f.timeout)
	case err != nil && said == "":
		reason = "--version failed: " + text.Line(err.Error())
	case err != nil:
		reason = fmt.Sprintf("--version failed: %s: %q", text.Line(err.Error()), said)
	case !isEnvoy:
		reason = fmt.Sprintf("it is not Envoy: --version printed %q", said)
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	if reason == "" {
		file.version = version
		f.log.Info("found Envoy", "path", path, "envoy", version.String())
	} else {
		file.pause = min(cmp.Or(2*file.pause, firstRetry), lastRetry)
		file.retryAt = time.Now().Add(file.pause)
	}
	f.settle(path, file, reason)
}

// settle keeps a file's first reason: each change of it would be a node event.
func (f *Finder) settle(path string, file *file, reason string) {
	select {
	case <-file.answered:
		return
	default:
	}
	if file.reason = reason; reason != "" {
		f.log.Warn("skipping a file in envoy_paths", "path", path, "reason", reason)
	}
	close(file.answered)
}
