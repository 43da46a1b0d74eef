package installed

import (
	"slices"

	"connectguard/internal/envoy"
)

// Best returns the binary to run, of binaries that are newest first: the newest
// on Consul's list; else the one closest to it that Consul accepts; else the
// newest. It reports false only if there is none at all.
func Best(binaries []Binary, supported envoy.List) (Binary, bool) {
	if len(binaries) == 0 {
		return Binary{}, false
	}
	best := binaries[0]
	if i := slices.IndexFunc(binaries, func(b Binary) bool { return supported.Supports(b.Version) }); i >= 0 {
		return binaries[i], true
	}
	for _, b := range binaries {
		if len(supported) > 0 && !supported.Rejects(b.Version) && b.Version.CompareLine(best.Version) < 0 {
			best = b
		}
	}
	return best, true
}

// Versions returns the binaries' versions, each once.
func (f Found) Versions() envoy.List {
	var list envoy.List
	for _, b := range f.Binaries {
		list = append(list, b.Version)
	}
	return slices.Compact(list)
}
