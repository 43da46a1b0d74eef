package lint

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	goversion "github.com/hashicorp/go-version"

	"connectguard/hook/rules"
	"connectguard/internal/envoy"
)

const guardDriver = "connectguard"

var envoyLogLevels = []string{"trace", "debug", "info", "warning", "warn", "error", "critical", "off"}

// checkGuardTask checks the config of sidecar_task { driver = "connectguard" }.
func (c *checker) checkGuardTask(p proxy) {
	for _, key := range slices.Sorted(maps.Keys(p.config)) {
		written := p.config[key]
		value := c.interpolate(fmt.Sprint(written.value), p.group.Meta, p.meta)
		wrong := func(problem, fix string) {
			c.badJob(written.at, rules.Error, p.subject(), fmt.Sprintf("%s would not start: %s", p.subject(), problem), fix)
		}
		switch {
		case key != "version" && key != "log_level" && key != "concurrency":
			wrong(fmt.Sprintf("the connectguard driver has no setting %q", key), "remove it; the driver takes version, log_level and concurrency, and chooses the program and its arguments itself")
		case written.value == nil || value == "":
		case unresolved(value):
			rule := BadJob
			if key == "version" {
				rule = rules.EnvoyTooOld
			}
			c.skip(written.at, rule, "the %s of %s, %s, is decided only when the task starts", key, p.subject(), value)
		case key == "log_level" && !slices.Contains(envoyLogLevels, value):
			wrong(fmt.Sprintf("Envoy has no log_level %q", value), "use one of "+strings.Join(envoyLogLevels, ", "))
		case key == "concurrency":
			if _, err := strconv.ParseUint(value, 10, 32); err != nil {
				wrong(fmt.Sprintf("concurrency %q is not a count", value), "give the number of Envoy's worker threads, such as 2")
			}
		case key == "version":
			constraint, err := goversion.NewConstraint(value)
			if allowed := allowedLines(constraint); err == nil && len(allowed) > 0 {
				c.checkAllowed(p, written.at, value, allowed)
			} else {
				wrong(fmt.Sprintf("version %q is no constraint that an Envoy could meet", value), `write one such as ">= 1.34" or "~> 1.35.0"`)
			}
		}
	}
}

// allowedLines returns the Envoy lines, newest first, on which some release
// would meet the constraint. The bounds are far beyond any release.
func allowedLines(constraint goversion.Constraints) []envoy.Version {
	const maxMinor, maxPatch = 99, 49
	var lines []envoy.Version
	for minor := maxMinor; minor >= 0; minor-- {
		for patch := range maxPatch + 1 {
			if release, err := goversion.NewVersion(fmt.Sprintf("1.%d.%d", minor, patch)); err == nil && constraint.Check(release) {
				lines = append(lines, envoy.Version{Major: 1, Minor: minor, Patch: envoy.AnyPatch})
				break
			}
		}
	}
	return lines
}

// checkAllowed passes a constraint that allows any listed line, and else judges the newest that it allows.
func (c *checker) checkAllowed(p proxy, at path, constraint string, allowed []envoy.Version) {
	if len(c.target) == 0 {
		c.skip(at, rules.EnvoyTooOld, "%s holds Envoy to %q; %s", p.subject(), constraint, needsTarget)
		return
	}
	if slices.ContainsFunc(allowed, c.target.Supports) {
		return
	}
	finding, _ := rules.CheckEnvoy(rules.EnvoyFacts{Kind: p.kind, Service: p.name, Version: allowed[0], Supported: c.target})
	finding.Value = constraint
	finding.Message = fmt.Sprintf("%s holds Envoy to %q, which allows none of the versions that Consul supports: %s", p.subject(), constraint, c.target)
	finding.Fix = "remove version, or let it allow Envoy " + c.target[0].Line()
	c.add(at, finding)
}
