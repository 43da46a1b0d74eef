// Package store keeps small records under state_dir, one JSON file each, so that
// a later process knows what an earlier one did.
//
// The disk is a courtesy: a Store serves its own writes from memory, so a full
// or wiped state_dir costs nothing until the process ends too. Only one process
// should write a given key; any may read it.
package store

import (
	"container/list"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
)

// formatVersion is in every file. New fields do not change it; a file with
// another version is ignored, so that a downgrade forgets rather than misreads.
const formatVersion = 1

type file[T any] struct {
	Version int    `json:"version"`
	Key     string `json:"key"`
	Value   T      `json:"value"`
}

// Store is a bounded map from string to T. Past its limit the record that was
// written longest ago goes.
type Store[T any] struct {
	dir   string
	limit int
	log   hclog.Logger

	mu      sync.Mutex
	byKey   map[string]*list.Element
	byAge   list.List // of file[T], oldest first
	trimmed bool
	failing bool
}

// New returns the store in dir, which is made at the first write.
func New[T any](dir string, limit int, log hclog.Logger) *Store[T] {
	return &Store[T]{dir: dir, limit: limit, log: log, byKey: map[string]*list.Element{}}
}

// Get returns the record for key.
func (s *Store[T]) Get(key string) (T, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if element, found := s.byKey[key]; found {
		return s.record(element).Value, true
	}
	record, found := readFile[T](s.path(key))
	return record.Value, found
}

// Put sets the record for key.
func (s *Store[T]) Put(key string, value T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.trimmed {
		s.trimmed = true
		s.trimInherited()
	}
	if element, found := s.byKey[key]; found {
		s.byAge.Remove(element)
	}
	record := file[T]{formatVersion, key, value}
	s.byKey[key] = s.byAge.PushBack(record)
	s.write(record)
	if s.byAge.Len() > s.limit {
		s.remove(s.record(s.byAge.Front()).Key)
	}
}

// Delete forgets key.
func (s *Store[T]) Delete(key string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(key)
}

// All returns every record, by key.
func (s *Store[T]) All() map[string]T {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := map[string]T{}
	entries, _ := os.ReadDir(s.dir) // no directory is an empty store
	for _, entry := range entries {
		if record, ok := readFile[T](filepath.Join(s.dir, entry.Name())); ok && strings.HasSuffix(entry.Name(), ".json") {
			all[record.Key] = record.Value
		}
	}
	for key, element := range s.byKey {
		all[key] = s.record(element).Value
	}
	return all
}

// Repair writes this process's records again if the disk lost or refused them.
func (s *Store[T]) Repair() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, err := os.Stat(s.dir); err == nil && !s.failing {
		return
	}
	for element := s.byAge.Front(); element != nil; element = element.Next() {
		if !s.write(s.record(element)) {
			return
		}
	}
	s.failing = false
}

func (*Store[T]) record(element *list.Element) file[T] {
	record, _ := element.Value.(file[T])
	return record
}

func (s *Store[T]) remove(key string) {
	if element, found := s.byKey[key]; found {
		s.byAge.Remove(element)
		delete(s.byKey, key)
	}
	_ = os.Remove(s.path(key))
}

// path hashes the key, which jobs may choose.
func (s *Store[T]) path(key string) string {
	sum := sha256.Sum256([]byte(key))
	return filepath.Join(s.dir, hex.EncodeToString(sum[:16])+".json")
}

func (s *Store[T]) write(record file[T]) bool {
	path := s.path(record.Key)
	err := writeFile(path, record)
	if err == nil {
		return true
	}
	_ = os.Remove(path) // an outdated record is worse than none
	if !s.failing {
		s.log.Warn("cannot write to state_dir; keeping records in memory", "error", err)
	}
	s.failing = true
	return false
}

// trimInherited bounds what earlier processes left, which this one may never touch.
func (s *Store[T]) trimInherited() {
	entries, _ := os.ReadDir(s.dir)
	if len(entries) <= s.limit {
		return
	}
	written := map[string]time.Time{}
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			written[entry.Name()] = info.ModTime()
		}
	}
	slices.SortFunc(entries, func(a, b os.DirEntry) int { return written[b.Name()].Compare(written[a.Name()]) })
	for _, entry := range entries[s.limit:] {
		_ = os.Remove(filepath.Join(s.dir, entry.Name()))
	}
}

func writeFile(path string, record any) error {
	content, err := json.Marshal(record)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	temp := path + ".new"
	if err := os.WriteFile(temp, content, 0o600); err != nil {
		_ = os.Remove(temp)
		return err
	}
	return os.Rename(temp, path)
}

func readFile[T any](path string) (file[T], bool) {
	var record file[T]
	content, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(content, &record) != nil || record.Version != formatVersion {
		return file[T]{}, false
	}
	return record, true
}
