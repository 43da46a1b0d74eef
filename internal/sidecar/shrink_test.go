package sidecar

import (
	"slices"
	"testing"
)

func TestOnlyCleanMappingsAreDropped(t *testing.T) {
	const smaps = `1000-2000 r-xp 00000000 fd:00 77 /opt/code
Anonymous: 0 kB
Swap: 0 kB
VmFlags: rd ex mr mw me
2000-3000 r--p 00001000 fd:00 77 /opt/relocated
Anonymous: 4 kB
Swap: 0 kB
3000-4000 r--p 00002000 fd:00 77 /opt/relocated and swapped
Anonymous: 0 kB
Swap: 4 kB
4000-5000 rw-p 00003000 fd:00 77 /opt/data
Anonymous: 0 kB
Swap: 0 kB
5000-6000 r-xp 00000000 00:00 0 [vdso]
Anonymous: 0 kB
Swap: 0 kB
`
	if got := cleanMappings(smaps); !slices.Equal(got, []mapping{{0x1000, 0x2000}}) {
		t.Errorf("got %x", got)
	}
}
