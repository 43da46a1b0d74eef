package config

import (
	"slices"
	"strconv"

	"github.com/gobwas/glob"

	"connectguard/hook/rules"
)

// Exemption excuses some jobs from some rules. Each field holds globs, and an
// unset one matches everything.
type Exemption struct {
	Namespace string   `json:"namespace"`
	Job       string   `json:"job"`
	Rules     []string `json:"rules"`
}

// Exemptions is the config's exempt blocks.
type Exemptions []Exemption

// Covers reports whether a job is excused from a rule.
func (all Exemptions) Covers(namespace, jobID string, rule rules.ID) bool {
	if namespace == "" {
		namespace = "default"
	}
	return slices.ContainsFunc(all, func(e Exemption) bool {
		return matches(e.Namespace, namespace) && matches(e.Job, jobID) &&
			(len(e.Rules) == 0 || slices.ContainsFunc(e.Rules, func(p string) bool { return matches(p, string(rule)) }))
	})
}

// matches lets "*" cross "/", which the ids of periodic and dispatched jobs hold.
func matches(pattern, s string) bool {
	if pattern == "" {
		return true
	}
	compiled, err := glob.Compile(pattern)
	return err == nil && compiled.Match(s)
}

func (all Exemptions) check() error {
	var ids []string
	for _, rule := range rules.All() {
		ids = append(ids, string(rule.ID))
	}
	for i, e := range all {
		block := "exempt[" + strconv.Itoa(i) + "]."
		for _, field := range [][2]string{{"namespace", e.Namespace}, {"job", e.Job}} {
			if _, err := glob.Compile(field[1]); err != nil {
				return &Error{block + field[0], field[1], `must be a glob such as "legacy-*"`}
			}
		}
		for _, pattern := range e.Rules {
			if pattern == "" || !slices.ContainsFunc(ids, func(id string) bool { return matches(pattern, id) }) {
				return &Error{block + "rules", pattern, "must match " + oneOf(ids)}
			}
		}
	}
	return nil
}
