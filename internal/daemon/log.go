package daemon

import (
	"bytes"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/go-hclog"
)

// maxLogBytes is the size at which daemon.log becomes daemon.log.1.
const maxLogBytes = 1 << 20

func logPath(stateDir string) string { return filepath.Join(stateDir, "daemon.log") }

// logFile takes the daemon's log. Each line goes on to the plugin, and so into
// Nomad's log; the file is for the time while Nomad is stopped, and for a crash.
// A write that fails is not an error: nothing may stop for a full disk.
type logFile struct {
	path    string
	forward func(line []byte)

	mu   sync.Mutex
	file *os.File
	size int64
}

func (l *logFile) Write(line []byte) (int, error) {
	l.forward(bytes.Clone(line))
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.size > maxLogBytes {
		_ = os.Rename(l.path, l.path+".1")
	}
	if l.file == nil || l.size > maxLogBytes {
		l.open()
	}
	n, _ := l.file.Write(line)
	l.size += int64(n)
	return len(line), nil
}

// repair opens the file again if it was removed.
func (l *logFile) repair() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, err := os.Stat(l.path); err != nil {
		l.open()
	}
}

func (l *logFile) open() {
	_ = l.file.Close()
	l.file, _ = os.OpenFile(l.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	l.size = 0
	if info, err := l.file.Stat(); err == nil {
		l.size = info.Size()
		_ = debug.SetCrashOutput(l.file, debug.CrashOptions{})
	}
}

// relog repeats one of the daemon's JSON lines in the plugin's log.
func relog(log hclog.Logger, line []byte) {
	var fields map[string]any
	decoder := json.NewDecoder(bytes.NewReader(line))
	decoder.UseNumber()
	if decoder.Decode(&fields) != nil {
		return
	}
	level, _ := fields["@level"].(string)
	message, _ := fields["@message"].(string)
	var args []any
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if !strings.HasPrefix(key, "@") {
			args = append(args, key, fields[key])
		}
	}
	log.Log(hclog.LevelFromString(level), message, args...)
}
