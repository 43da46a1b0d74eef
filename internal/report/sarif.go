package report

import (
	"encoding/json"
	"io"
	"net/url"
	"path/filepath"
	"slices"

	"connectguard/hook/rules"
	"connectguard/internal/text"
	"connectguard/internal/version"
)

// object is a JSON object of SARIF 2.1.0, of which little is needed.
type object = map[string]any

// WriteSARIF prints the report for code-scanning tools, with the manual of each
// rule that it names. A skipped check is a result of level "note", so that it is
// seen on its line and not taken for a pass.
func (r Report) WriteSARIF(w io.Writer, manuals []rules.Rule) error {
	results, used := []object{}, []rules.ID{}
	add := func(id rules.ID, level, message, file string, line int) {
		result := object{"ruleId": id, "level": level, "message": sarifText(text.Line(message))}
		if file != "" {
			result["locations"] = []object{{"physicalLocation": object{
				"artifactLocation": object{"uri": fileURI(file)},
				"region":           object{"startLine": max(line, 1)},
			}}}
		}
		results, used = append(results, result), append(used, id)
	}
	for _, f := range r.Findings {
		add(f.Rule, string(f.Severity), f.Message+". Fix: "+f.Fix, f.File, f.Line)
	}
	for _, s := range r.Skipped {
		add(s.Rule, "note", "Not checked: "+s.Reason, s.File, s.Line)
	}

	descriptors := []object{}
	for _, rule := range manuals {
		if slices.Contains(used, rule.ID) {
			descriptors = append(descriptors, object{
				"id": rule.ID, "shortDescription": sarifText(rule.Summary), "fullDescription": sarifText(rule.Cause),
				"help": sarifText("Confirm: " + rule.Confirm + "\n\nFix: " + rule.Fix),
			})
		}
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(object{
		"$schema": "https://json.schemastore.org/sarif-2.1.0.json",
		"version": "2.1.0",
		"runs": []object{{
			"tool":    object{"driver": object{"name": "connectguard", "version": version.Version, "rules": descriptors}},
			"results": results,
		}},
	})
}

func sarifText(s string) object { return object{"text": s} }

// fileURI leaves a relative path relative, so that a service can find it in its checkout.
func fileURI(path string) string {
	uri := url.URL{Path: filepath.ToSlash(path)}
	if filepath.IsAbs(path) {
		uri.Scheme = "file"
	}
	return uri.String()
}
