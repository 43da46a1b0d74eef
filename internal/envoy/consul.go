package envoy

import (
	"fmt"
	"slices"
	"strings"
)

// consulLines holds, for each Consul release line from the oldest on, the Envoy
// 1.x lines that Consul's documentation gives for it. A patch release may know
// fewer, so an agent's own list is always the better source.
var consulLines = []struct {
	consul         Version
	oldest, newest int
	gaps           []int
}{
	{Version{1, 8, AnyPatch}, 11, 14, nil},
	{Version{1, 9, AnyPatch}, 13, 16, nil},
	{Version{1, 10, AnyPatch}, 15, 18, nil},
	{Version{1, 11, AnyPatch}, 17, 20, nil},
	{Version{1, 12, AnyPatch}, 19, 22, nil},
	{Version{1, 13, AnyPatch}, 20, 23, nil},
	{Version{1, 14, AnyPatch}, 21, 24, nil},
	{Version{1, 15, AnyPatch}, 22, 29, nil},
	{Version{1, 16, AnyPatch}, 23, 26, nil},
	{Version{1, 17, AnyPatch}, 24, 27, nil},
	{Version{1, 18, AnyPatch}, 25, 33, nil},
	{Version{1, 19, AnyPatch}, 26, 33, []int{30, 31}},
	{Version{1, 20, AnyPatch}, 30, 33, nil},
	{Version{1, 21, AnyPatch}, 31, 34, nil},
	{Version{1, 22, AnyPatch}, 33, 35, nil},
	{Version{2, 0, AnyPatch}, 35, 38, nil},
}

// ForConsul returns the Envoy lines that are documented for a Consul version
// such as 1.21, v1.21.3 or 1.21.3+ent. They have no patch levels.
func ForConsul(consulVersion string) (List, error) {
	consul, err := Parse(strings.TrimSpace(consulVersion))
	if err != nil {
		return nil, fmt.Errorf("%q is not a Consul version such as 1.21 or 1.21.3", consulVersion)
	}
	for _, row := range consulLines {
		if row.consul.CompareLine(consul) != 0 {
			continue
		}
		var list List
		for minor := row.newest; minor >= row.oldest; minor-- {
			if !slices.Contains(row.gaps, minor) {
				list = append(list, Version{1, minor, AnyPatch})
			}
		}
		return list, nil
	}
	return nil, fmt.Errorf("the Envoy versions of Consul %s are not known to this release, which covers Consul %s to %s",
		consul.Line(), consulLines[0].consul, consulLines[len(consulLines)-1].consul)
}
