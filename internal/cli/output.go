package cli

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"
	"golang.org/x/term"

	"connectguard/internal/report"
)

// The values of -format.
const (
	formatText  = "text"
	formatJSON  = "json"
	formatSARIF = "sarif"
)

// formatFlag is -format: text, json, and any others that a command offers.
func formatFlag(others ...string) cli.Flag {
	return choiceFlag("format", "print the result as `FORMAT`", append([]string{formatText, formatJSON}, others...))
}

// choiceFlag takes one of a few words, by default the first.
func choiceFlag(name, usage string, choices []string) cli.Flag {
	listed := strings.Join(choices, ", ")
	return &cli.StringFlag{
		Name: name, Usage: usage + ": " + listed, Value: choices[0],
		Validator: func(value string) error {
			if !slices.Contains(choices, value) {
				return fmt.Errorf("must be one of %s", listed)
			}
			return nil
		},
	}
}

// printReport prints r in the command's -format, and returns what the command
// should: errFindings for an error-level finding, else unchecked. Pass the
// reason as unchecked when nothing could be checked, and nil otherwise.
func printReport(command *cli.Command, r report.Report, unchecked error) error {
	// In text, the reason's one line says it all.
	if command.String("format") != formatText || unchecked == nil || len(r.Findings) > 0 {
		if err := writeReport(command, r); err != nil {
			return err
		}
	}
	if r.HasErrors() {
		return errFindings
	}
	return unchecked
}

func writeReport(command *cli.Command, r report.Report) error {
	out := command.Root().Writer
	var err error
	switch command.String("format") {
	case formatJSON:
		err = r.WriteJSON(out)
	case formatSARIF:
		err = r.WriteSARIF(out, manuals())
	default:
		err = r.WriteText(out, styleFor(out))
	}
	if err != nil {
		return fmt.Errorf("print the report: %w", err)
	}
	return nil
}

// styleFor colours only what a person reads, and honours NO_COLOR.
func styleFor(w io.Writer) report.Style {
	return report.Style{Color: isTerminal(w) && os.Getenv("NO_COLOR") == ""}
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}
