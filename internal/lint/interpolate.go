package lint

import (
	"regexp"
	"slices"
	"strings"
)

var reference = regexp.MustCompile(`\$\{[\w.-]+\}`)

// interpolate fills in the ${NOMAD_META_<key>} references that the job itself
// decides, from its meta and then that of the levels inside it. Whatever needs
// a node or an allocation stays as it is.
func (c *checker) interpolate(s string, inner ...map[string]string) string {
	return reference.ReplaceAllStringFunc(s, func(written string) string {
		wanted, isMeta := strings.CutPrefix(written[2:len(written)-1], "NOMAD_META_")
		names := func(key string) bool { return key == wanted || strings.ToUpper(key) == wanted }
		if dispatch := c.job.ParameterizedJob; !isMeta || (dispatch != nil && slices.ContainsFunc(slices.Concat(dispatch.MetaRequired, dispatch.MetaOptional), names)) {
			return written
		}
		value := written
		for _, meta := range append([]map[string]string{c.job.Meta}, inner...) {
			if found, exact := meta[wanted]; exact {
				value = found
				continue
			}
			for key, found := range meta {
				if names(key) {
					value = found
				}
			}
		}
		return value
	})
}

func unresolved(s string) bool { return strings.Contains(s, "${") }
