package report

// Style colours text, or leaves it plain. The zero value is plain.
type Style struct{ Color bool }

// Bold marks a heading.
func (s Style) Bold(text string) string { return s.paint("1", text) }

// Red marks what is broken.
func (s Style) Red(text string) string { return s.paint("31", text) }

// Green marks what is well, and the way there.
func (s Style) Green(text string) string { return s.paint("32", text) }

// Yellow marks what is in doubt.
func (s Style) Yellow(text string) string { return s.paint("33", text) }

// Cyan marks a place.
func (s Style) Cyan(text string) string { return s.paint("36", text) }

func (s Style) paint(code, text string) string {
	if !s.Color {
		return text
	}
	return "\x1b[" + code + "m" + text + "\x1b[0m"
}
