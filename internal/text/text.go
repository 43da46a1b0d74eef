// Package text makes strings from jobs, images and remote APIs safe to show.
package text

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

// Line returns s as one line with nothing that a terminal would act on. Line
// breaks and tabs become spaces; other control and format characters, such as
// escapes and direction overrides, are dropped.
func Line(s string) string {
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		switch {
		case unicode.IsSpace(r):
			return ' '
		case unicode.In(r, unicode.Cc, unicode.Cf):
			return -1
		}
		return r
	}, s))
}

// Clip returns Line(s), cut to at most limit bytes plus an ellipsis.
func Clip(s string, limit int) string {
	s = Line(s)
	if len(s) <= limit {
		return s
	}
	for limit > 0 && !utf8.RuneStart(s[limit]) {
		limit--
	}
	return s[:limit] + "..."
}

// WithoutBOM drops the byte order mark that Windows editors put before UTF-8.
func WithoutBOM(s string) string {
	return strings.TrimPrefix(s, "\ufeff")
}
