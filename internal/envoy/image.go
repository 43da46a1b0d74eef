package envoy

import (
	_ "crypto/sha256" // reference accepts only digests whose hash is linked in
	_ "crypto/sha512"
	"fmt"
	"regexp"
	"strings"

	"github.com/distribution/reference"
)

// Image is a container image reference, as a job spelled it.
type Image struct {
	written  string
	registry string
	path     string
	tag      string
	digest   string
}

var (
	officialPath = regexp.MustCompile(`^(envoyproxy/envoy(-(alpine|contrib|debug|distroless|tools|google-vrp))*|hashicorp/envoy(-fips)?)$`)
	// A version in a tag: 1.35.3, 1.35-latest or 1.35, with what borders on it.
	versionInTag = regexp.MustCompile(`(?:^|[^\d.]|\D\.)((\d{1,4})\.(\d{1,4})(?:\.(\d{1,4})|-latest)?)(?:$|[^\d.]|\.\D)`)
)

// ParseImage reads a reference such as envoyproxy/envoy:v1.35.3. A bare image
// id is not one.
func ParseImage(s string) (Image, error) {
	if IsImageID(s) {
		return Image{}, fmt.Errorf("image %q is an id, not a name", s)
	}
	named, err := reference.ParseNormalizedNamed(s)
	if err != nil {
		return Image{}, fmt.Errorf("image %q: %w", s, err)
	}
	image := Image{written: s, registry: reference.Domain(named), path: reference.Path(named)}
	if tagged, ok := named.(reference.Tagged); ok {
		image.tag = tagged.Tag()
	}
	if digested, ok := named.(reference.Digested); ok {
		image.digest = digested.Digest().String()
	}
	return image, nil
}

// IsImageID reports whether s is an image id in full.
func IsImageID(s string) bool {
	s = strings.TrimPrefix(s, "sha256:")
	return len(s) == 64 && strings.Trim(s, "0123456789abcdef") == ""
}

func (i Image) String() string { return i.written }

// Registry is the host that serves the image; docker.io when none was written.
func (i Image) Registry() string { return i.registry }

// Pinned reports whether the reference has a digest, which is a promise about
// bytes and so is never rewritten.
func (i Image) Pinned() bool { return i.digest != "" }

// Same reports whether two references name the same thing, however spelled.
func (i Image) Same(other Image) bool {
	if i.Pinned() || other.Pinned() {
		return i.digest == other.digest
	}
	latest := func(tag string) string {
		if tag == "" {
			return "latest"
		}
		return tag
	}
	return i.registry == other.registry && i.path == other.path && latest(i.tag) == latest(other.tag)
}

// TagVersion returns the Envoy version when the tag alone proves it: only in
// Envoy's and HashiCorp's own repositories, and only without a digest.
func (i Image) TagVersion() (Version, bool) {
	if i.Pinned() || i.registry != "docker.io" || !officialPath.MatchString(i.path) {
		return Version{}, false
	}
	found := i.tagVersions()
	if len(found) == 0 || found[0].version.Major != 1 {
		return Version{}, false
	}
	return found[0].version, true
}

// Retag returns the references that would hold Envoy `to`, given that this one
// holds `from`. Only the version changes. There are none for a digest, or for a
// tag that does not spell `from`.
func (i Image) Retag(from, to Version) []Image {
	if i.Pinned() {
		return nil
	}
	for _, found := range i.tagVersions() {
		floats := found.version.Patch == AnyPatch
		if found.version.CompareLine(from) != 0 || (!floats && found.version != from) {
			continue
		}
		var images []Image
		with := func(version string) {
			next := i
			next.tag = i.tag[:found.start] + version + i.tag[found.end:]
			next.written = strings.TrimSuffix(i.written, i.tag) + next.tag
			images = append(images, next)
		}
		if to.Patch != AnyPatch {
			with(to.String())
		}
		if floats { // a mirror may carry only the floating tags
			with(to.Line() + strings.TrimLeft(i.tag[found.start:found.end], "0123456789."))
		}
		return images
	}
	return nil
}

// Retaggable reports whether the tag spells v, so that Retag can change it.
func (i Image) Retaggable(v Version) bool { return len(i.Retag(v, v)) > 0 }

type taggedVersion struct {
	version    Version
	start, end int
}

func (i Image) tagVersions() []taggedVersion {
	var found []taggedVersion
	for from := 0; ; {
		rest := i.tag[from:]
		m := versionInTag.FindStringSubmatchIndex(rest)
		if m == nil {
			return found
		}
		patch := ""
		if m[8] >= 0 {
			patch = rest[m[8]:m[9]]
		}
		found = append(found, taggedVersion{fromDigits(rest[m[4]:m[5]], rest[m[6]:m[7]], patch), from + m[2], from + m[3]})
		from += m[3]
	}
}
