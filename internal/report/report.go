// Package report is what a checking command found and what it could not check.
package report

import (
	"encoding/json"
	"io"
	"slices"

	"connectguard/hook/rules"
)

// Finding is a rule's finding and where it was made. The JSON names are a contract.
type Finding struct {
	rules.Finding
	Node       string `json:"node"`
	Namespace  string `json:"namespace,omitempty"`
	Job        string `json:"job,omitempty"`
	Allocation string `json:"allocation,omitempty"`
	File       string `json:"file,omitempty"`
	Line       int    `json:"line,omitempty"`
}

// Skipped is a check that did not run. It is never counted as a pass.
type Skipped struct {
	Rule   rules.ID `json:"id"`
	Node   string   `json:"node"`
	Reason string   `json:"reason"`
	File   string   `json:"file,omitempty"`
	Line   int      `json:"line,omitempty"`
}

// Report is the result of one command.
type Report struct {
	Findings []Finding `json:"findings"`
	Skipped  []Skipped `json:"skipped"`
}

// HasErrors reports whether any finding is error-level.
func (r Report) HasErrors() bool {
	return slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Severity == rules.Error })
}

// WriteJSON prints the report with both lists present, even when empty.
func (r Report) WriteJSON(w io.Writer) error {
	r.Findings = append([]Finding{}, r.Findings...)
	r.Skipped = append([]Skipped{}, r.Skipped...)
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(r)
}
