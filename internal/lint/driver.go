package lint

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"connectguard/hook/rules"
	"connectguard/internal/envoy"
	"connectguard/internal/taskconfig"
)

const guardDriver = "connectguard"

// checkGuardTask checks the config of sidecar_task { driver = "connectguard" }.
func (c *checker) checkGuardTask(p proxy) {
	wrong := func(at path, problem, fix string) {
		c.badJob(at, rules.Error, p.subject(), fmt.Sprintf("%s would not start: %s", p.subject(), problem), fix)
	}
	if len(p.config) == 0 {
		wrong(p.driverAt, "Nomad fails a task whose config is empty, whatever its driver", `add a setting to sidecar_task, such as config { log_level = "info" }`)
	}
	for _, key := range slices.Sorted(maps.Keys(p.config)) {
		written, value := p.config[key], ""
		if written.value != nil {
			value = c.interpolate(fmt.Sprint(written.value), p.group.Meta, p.meta)
		}
		if taskconfig.Schema()[key] != nil && unresolved(value) {
			rule := BadJob
			if key == taskconfig.Version {
				rule = rules.EnvoyTooOld
			}
			c.skip(written.at, rule, "the %s of %s, %s, is decided only when the task starts", key, p.subject(), value)
			continue
		}

		var config taskconfig.Config
		if fault, found := errors.AsType[*taskconfig.Error](config.Set(key, value)); found {
			wrong(written.at, fault.Problem, fault.Fix)
		} else if key == taskconfig.Version && value != "" {
			if allowed := allowedLines(config); len(allowed) > 0 {
				c.checkAllowed(p, written.at, value, allowed)
			} else {
				wrong(written.at, fmt.Sprintf("version %q is no constraint that an Envoy could meet", value), `write one such as ">= 1.34" or "~> 1.35.0"`)
			}
		}
	}
}

// allowedLines returns the Envoy lines, newest first, on which some release
// would meet the constraint. The bounds are far beyond any release.
func allowedLines(config taskconfig.Config) []envoy.Version {
	const maxMinor, maxPatch = 99, 49
	var lines []envoy.Version
	for minor := maxMinor; minor >= 0; minor-- {
		for patch := range maxPatch + 1 {
			if config.Allows(envoy.Version{Major: 1, Minor: minor, Patch: patch}) {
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
