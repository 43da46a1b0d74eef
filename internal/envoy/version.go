// Package envoy reads Envoy versions: from a binary's output, from an image's
// tag and from Consul's list of supported proxies. It does no I/O.
package envoy

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
)

// Version is an Envoy release. The zero value means "unknown".
type Version struct {
	Major, Minor int
	// Patch is AnyPatch when only the line is known, as in the tag v1.34-latest.
	Patch int
}

// AnyPatch stands for an unknown patch level.
const AnyPatch = -1

var (
	plainVersion = regexp.MustCompile(`^v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}|x))?(?:[-+][\w.+-]*)?$`)
	// A build string is <revision>/<version>/<status>/<build type>/<TLS library>.
	buildString = regexp.MustCompile(`(?:^|\s)[\w-]+/(\d{1,4}\.\d{1,4}\.\d{1,4}[\w.+-]*)/[^/\s]+/\w`)
)

// Parse reads a version such as 1.35.3, v1.35.3, 1.35 or 1.36.0-dev.
func Parse(s string) (Version, error) {
	m := plainVersion.FindStringSubmatch(s)
	if m == nil {
		return Version{}, fmt.Errorf("%q is not an Envoy version such as 1.35.3", s)
	}
	return fromDigits(m[1], m[2], m[3]), nil
}

// ParseBuild finds the version in the output of `envoy --version`, or in the
// version field of the admin API's /server_info.
func ParseBuild(output string) (Version, bool) {
	m := buildString.FindStringSubmatch(output)
	if m == nil {
		return Version{}, false
	}
	v, err := Parse(m[1])
	return v, err == nil && v.Known()
}

func fromDigits(major, minor, patch string) Version {
	number := func(s string) int {
		n, err := strconv.Atoi(s)
		if err != nil {
			return AnyPatch
		}
		return n
	}
	return Version{number(major), number(minor), number(patch)}
}

// Known reports whether v names a release.
func (v Version) Known() bool { return v.Major > 0 }

// Line is the major.minor part, which is all that Consul's support depends on.
func (v Version) Line() string { return fmt.Sprintf("%d.%d", v.Major, v.Minor) }

func (v Version) String() string {
	switch {
	case !v.Known():
		return "unknown"
	case v.Patch == AnyPatch:
		return v.Line()
	}
	return fmt.Sprintf("%s.%d", v.Line(), v.Patch)
}

// CompareLine orders two versions by their lines alone.
func (v Version) CompareLine(other Version) int {
	return cmp.Or(cmp.Compare(v.Major, other.Major), cmp.Compare(v.Minor, other.Minor))
}

// Compare orders two versions.
func (v Version) Compare(other Version) int {
	return cmp.Or(v.CompareLine(other), cmp.Compare(v.Patch, other.Patch))
}
