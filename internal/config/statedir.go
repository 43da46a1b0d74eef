package config

import (
	"os"
	"slices"
	"strings"
)

// ownNames start the names of all that connectguard keeps in state_dir.
var ownNames = []string{"control.sock", "daemon.log", "sidecars", "images", "told", "node", "tasks"}

// SharedStateDir reports whether dir is open to other users and in use by other
// programs. We must not close such a directory to them: the setting might be /run.
func SharedStateDir(dir string) bool {
	info, err := os.Stat(dir)
	if err != nil || info.Mode().Perm()&0o077 == 0 {
		return false
	}
	entries, _ := os.ReadDir(dir)
	return info.Mode()&os.ModeSticky != 0 || slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		return entry.Type()&os.ModeSocket == 0 && !slices.ContainsFunc(ownNames, func(own string) bool { return strings.HasPrefix(entry.Name(), own) })
	})
}
