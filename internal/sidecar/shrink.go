package sidecar

import (
	"fmt"
	"os"
	"runtime/debug"
	"strings"

	"golang.org/x/sys/unix"
)

// shrink gives back what starting this large binary took, for a process that will
// now only wait. The function that it returns lets the process allocate again.
func shrink() (resume func()) {
	mappings, _ := os.ReadFile("/proc/self/smaps") // without it, the pages stay
	clean := cleanMappings(string(mappings))
	percent := debug.SetGCPercent(-1) // a periodic collection would touch them again
	debug.FreeOSMemory()
	for _, m := range clean {
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.start, m.end-m.start, unix.MADV_DONTNEED)
	}
	return func() { debug.SetGCPercent(percent) }
}

type mapping struct{ start, end uintptr }

// cleanMappings returns the read-only mappings that are just as their file has
// them, which the kernel can read in again. One that was relocated is not.
func cleanMappings(smaps string) (clean []mapping) {
	var current mapping
	var readOnlyFile bool
	for line := range strings.Lines(smaps) {
		switch fields := strings.Fields(line); {
		case len(fields) >= 5 && !strings.HasSuffix(fields[0], ":"):
			_, err := fmt.Sscanf(fields[0], "%x-%x", &current.start, &current.end)
			readOnlyFile = err == nil && !strings.Contains(fields[1], "w") && fields[4] != "0"
		case readOnlyFile && len(fields) == 3 && fields[0] == "Swap:" && fields[1] == "0":
			clean = append(clean, current) // Swap comes after Anonymous
		case len(fields) == 3 && fields[0] == "Anonymous:" && fields[1] != "0":
			readOnlyFile = false
		}
	}
	return clean
}
