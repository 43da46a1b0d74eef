package installed

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"connectguard/internal/text"
)

// An identity changes whenever the program behind a path may have.
type identity struct {
	path          string
	device, inode uint64
	size          int64
	changed       unix.Timespec
	// problem is why the file must not be run, if so.
	problem string
}

func inspect(matched string) identity {
	var stat unix.Stat_t
	path, err := filepath.EvalSymlinks(matched)
	if err == nil {
		err = unix.Stat(path, &stat)
	}
	switch {
	case err != nil:
		return identity{problem: text.Line(err.Error())}
	case stat.Mode&unix.S_IFMT != unix.S_IFREG:
		return identity{problem: "it is not a regular file"}
	case stat.Mode&0o111 == 0:
		return identity{problem: "it is not executable"}
	}
	// Whoever can replace a link chooses the program too.
	for _, start := range []string{path, filepath.Dir(matched)} {
		if problem := writableByOthers(start); problem != "" {
			return identity{problem: problem}
		}
	}
	return identity{path: path, device: stat.Dev, inode: stat.Ino, size: stat.Size, changed: stat.Ctim}
}

// writableByOthers names the file or the directory above it that a user other
// than root and Nomad's could change, if there is one.
func writableByOthers(path string) string {
	for ; ; path = filepath.Dir(path) {
		var stat unix.Stat_t
		err := unix.Stat(path, &stat)
		// In a sticky directory only its owner can replace an entry.
		sticky := stat.Mode&unix.S_IFMT == unix.S_IFDIR && stat.Mode&unix.S_ISVTX != 0
		switch name := text.Clip(path, 200); {
		case err != nil:
			return fmt.Sprintf("%s: %v", name, err)
		case stat.Uid != 0 && int(stat.Uid) != os.Geteuid():
			return fmt.Sprintf("it is writable by other users, as %s belongs to uid %d", name, stat.Uid)
		case stat.Mode&0o022 != 0 && !sticky:
			return fmt.Sprintf("it is writable by other users, as %s has mode %04o", name, stat.Mode&0o7777)
		case path == "/":
			return ""
		}
	}
}
