package envoy

import (
	"slices"
	"strings"
)

// List is the versions that a Consul agent supports, newest first. It may have
// gaps, and is empty when the agent gave none.
type List []Version

// NewList builds a List from Consul's strings in any order. It leaves out
// repeats and whatever is not a version.
func NewList(versions []string) List {
	var list List
	for _, s := range versions {
		if v, err := Parse(strings.TrimSpace(s)); err == nil && v.Known() {
			list = append(list, v)
		}
	}
	slices.SortFunc(list, func(a, b Version) int { return b.Compare(a) })
	return slices.Compact(list)
}

// Supports reports whether v is on a listed line, at any patch level.
func (l List) Supports(v Version) bool {
	return slices.ContainsFunc(l, func(listed Version) bool { return listed.CompareLine(v) == 0 })
}

// Rejects reports whether Consul's xDS server turns v away. It does so only
// below the oldest listed line; newer versions and gaps get through.
func (l List) Rejects(v Version) bool {
	return len(l) > 0 && v.Known() && v.CompareLine(l[len(l)-1]) < 0
}

// Strings returns the versions as text, newest first.
func (l List) Strings() []string {
	out := make([]string, len(l))
	for i, v := range l {
		out[i] = v.String()
	}
	return out
}

func (l List) String() string { return strings.Join(l.Strings(), ", ") }
