package prune

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/hashicorp/consul/api"

	"connectguard/internal/remote"
	"connectguard/internal/survey"
	"connectguard/internal/text"
)

const (
	backupVersion  = 1
	maxBackupBytes = 64 << 20
)

// backup is the stored format, which docs/prune.md describes.
type backup struct {
	Version    int          `json:"version"`
	Datacenter string       `json:"datacenter"`
	Entries    []savedEntry `json:"entries"`
}

// savedEntry keeps Consul's own JSON, so that no field is lost.
type savedEntry struct {
	SavedAt time.Time `json:"saved_at"`
	Reason  string    `json:"reason"`
	// OnAgent says that the node's agent held the entry.
	OnAgent bool              `json:"on_agent"`
	Node    json.RawMessage   `json:"node"`
	Service json.RawMessage   `json:"service"`
	Checks  []json.RawMessage `json:"checks"`
}

// identity is the part of a saved entry that prune itself reads.
type identity struct {
	remote.EntryRef
	service     string
	modifyIndex uint64
}

func (e savedEntry) identity() (identity, error) {
	var node struct{ Node, Address string }
	var service struct {
		ID, Service, Namespace, Partition string
		ModifyIndex                       uint64
	}
	if errors.Join(json.Unmarshal(e.Node, &node), json.Unmarshal(e.Service, &service)) != nil || node.Node == "" || service.ID == "" || service.Service == "" {
		return identity{}, errors.New("lacks node.Node, service.ID or service.Service")
	}
	ref := remote.EntryRef{Node: node.Node, ID: service.ID, Namespace: service.Namespace, Partition: service.Partition}
	return identity{ref, service.Service, service.ModifyIndex}, nil
}

// capture reads each candidate in full, and fails those that changed meanwhile.
func capture(ctx context.Context, s *survey.Survey, going []*candidate) (map[*candidate]savedEntry, error) {
	type version struct {
		savedEntry
		index uint64
	}
	current, read := map[remote.EntryRef]version{}, map[string]bool{}
	saved := map[*candidate]savedEntry{}
	for _, c := range going {
		if c.outcome == Failed {
			continue
		}
		if !read[c.Service] {
			read[c.Service] = true
			var instances []struct {
				Node, Service json.RawMessage
				Checks        []json.RawMessage
			}
			if _, err := s.Consul.Get(ctx, "/v1/health/service/"+c.Service, api.QueryOptions{}, &instances); err != nil {
				return nil, err
			}
			for _, instance := range instances {
				entry := savedEntry{Node: instance.Node, Service: instance.Service, Checks: instance.Checks}
				if id, err := entry.identity(); err == nil {
					current[id.EntryRef] = version{entry, id.modifyIndex}
				}
			}
		}
		switch entry, exists := current[c.EntryRef]; {
		case !exists:
			c.outcome, c.detail = Absent, "it had already gone"
		case entry.index != c.ModifyIndex:
			c.fail(errChanged)
		default:
			entry.SavedAt, entry.Reason, entry.OnAgent = time.Now().UTC().Truncate(time.Second), c.Finding.Message, c.owner != nil
			saved[c] = entry.savedEntry
		}
	}
	return saved, nil
}

func readBackup(path string) (backup, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a FIFO must not hang us
	if err != nil {
		return backup{}, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxBackupBytes {
		return backup{}, fmt.Errorf("%s is not a regular file of at most %d MiB", path, maxBackupBytes>>20)
	}
	content, err := io.ReadAll(io.LimitReader(file, maxBackupBytes))
	if err != nil {
		return backup{}, err
	}
	content = []byte(text.WithoutBOM(string(content)))

	// The version first: another one may have another shape.
	var header struct{ Version int }
	var stored backup
	if err := json.Unmarshal(content, &header); err != nil {
		return backup{}, fmt.Errorf("%s is not a backup of prune, which is JSON in UTF-8: %w", path, err)
	}
	switch {
	case header.Version == 0:
		return backup{}, fmt.Errorf("%s is not a backup of prune: it has no version", path)
	case header.Version != backupVersion:
		return backup{}, fmt.Errorf("%s has version %d, and this connectguard reads version %d; use the release that wrote it", path, header.Version, backupVersion)
	}
	if err := json.Unmarshal(content, &stored); err != nil {
		return backup{}, fmt.Errorf("%s is not as prune wrote it: %w", path, err)
	}
	if stored.Datacenter == "" {
		return backup{}, fmt.Errorf("%s is not as prune wrote it: it has no datacenter", path)
	}
	for i, entry := range stored.Entries {
		if _, err := entry.identity(); err != nil {
			return backup{}, fmt.Errorf("entry %d of %s %w", i+1, path, err)
		}
	}
	return stored, nil
}

// addToBackup keeps what the file holds, so that the same command can run again.
// The file is whole, and on disk, before it returns.
func addToBackup(path, datacenter string, entries []savedEntry) error {
	stored, err := readBackup(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		stored = backup{Version: backupVersion, Datacenter: datacenter}
	case err != nil:
		return err
	case stored.Datacenter != datacenter:
		return fmt.Errorf("%s holds entries of datacenter %q", path, stored.Datacenter)
	}
	newer := map[remote.EntryRef]bool{}
	for _, entry := range entries {
		id, _ := entry.identity() // capture has read it
		newer[id.EntryRef] = true
	}
	stored.Entries = append(slices.DeleteFunc(stored.Entries, func(old savedEntry) bool {
		id, _ := old.identity() // so has readBackup
		return newer[id.EntryRef]
	}), entries...)

	content, err := json.MarshalIndent(stored, "", "  ")
	if err != nil {
		return err
	}
	if len(content) >= maxBackupBytes {
		return fmt.Errorf("%s would pass %d MiB", path, maxBackupBytes>>20)
	}
	return writeDurably(path, append(content, '\n'))
}

// writeDurably replaces a file in one step. It is for its owner only, as a
// proxy's config may hold secrets.
func writeDurably(path string, content []byte) error {
	file, err := os.CreateTemp(filepath.Dir(path), ".connectguard-prune-*")
	if err != nil {
		return fmt.Errorf("make a file in %s: %w", filepath.Dir(path), errors.Unwrap(err))
	}
	defer os.Remove(file.Name())
	_, err = file.Write(content)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	if directory, err := os.Open(filepath.Dir(path)); err == nil {
		_ = directory.Sync() // not every file system can
		_ = directory.Close()
	}
	return nil
}
