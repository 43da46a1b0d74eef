package prune

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func sample(t *testing.T) string {
	t.Helper()
	content, err := os.ReadFile("testdata/backup-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

func written(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "sauvegarde é.json")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestVersion1Opens(t *testing.T) {
	for name, content := range map[string]string{"clean": sample(t), "from Windows": "\ufeff" + strings.ReplaceAll(sample(t), "\n", "\r\n")} {
		stored, err := readBackup(written(t, content))
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		entry := stored.Entries[0]
		if id, _ := entry.identity(); id.Node != "worker-2" || id.ID != "größe-sidecar-proxy" || id.modifyIndex != 41 || !entry.OnAgent || len(entry.Checks) != 1 {
			t.Errorf("%s: %+v", name, id)
		}
	}
}

func TestABadBackupIsNamedAndNeverOverwritten(t *testing.T) {
	for want, content := range map[string]string{
		"JSON in UTF-8":    sample(t)[:200],
		"has no version":   `{"Job": {}}`,
		"has version 2":    `{"version": 2, "entries": {}}`,
		"backup.entries":   `{"version": 1, "datacenter": "dc1", "entries": 3}`,
		"entry 1 of":       strings.Replace(sample(t), `"ID": "größe-sidecar-proxy"`, `"ID": ""`, 1),
		`datacenter "dc2"`: strings.Replace(sample(t), `"datacenter": "dc1"`, `"datacenter": "dc2"`, 1),
	} {
		path := written(t, content)
		if err := addToBackup(path, "dc1", nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want %q", err, want)
		}
		if after, _ := os.ReadFile(path); string(after) != content {
			t.Errorf("%s: the file changed", want)
		}
	}
	if _, err := readBackup(t.TempDir()); err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Errorf("a directory: %v", err)
	}
}

func TestAddingKeepsWhatWasSaved(t *testing.T) {
	path := written(t, sample(t))
	entry := savedEntry{Node: json.RawMessage(`{"Node": "worker-3"}`), Service: json.RawMessage(`{"ID": "db", "Service": "db"}`)}
	for range 2 { // as after Ctrl-C
		if err := addToBackup(path, "dc1", []savedEntry{entry}); err != nil {
			t.Fatal(err)
		}
	}
	stored, err := readBackup(path)
	if err != nil || len(stored.Entries) != 2 || !strings.Contains(string(stored.Entries[0].Service), "9007199254740993") {
		t.Errorf("%+v, %v", stored, err)
	}
	if files, _ := os.ReadDir(filepath.Dir(path)); len(files) != 1 {
		t.Errorf("files were left: %v", files)
	}
}
