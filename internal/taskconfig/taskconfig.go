// Package taskconfig is the config block of a task with driver = "connectguard".
package taskconfig

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	goversion "github.com/hashicorp/go-version"
	"github.com/hashicorp/hcl/v2/hcldec"
	"github.com/zclconf/go-cty/cty"

	"connectguard/internal/envoy"
	"connectguard/internal/text"
)

// The keys of the block.
const (
	Version     = "version"
	LogLevel    = "log_level"
	Concurrency = "concurrency"
)

var logLevels = []string{"trace", "debug", "info", "warning", "warn", "error", "critical", "off"}

// Schema describes the block to Nomad. HCL turns a number into a string, and a
// string can be an interpolation that comes out empty.
func Schema() hcldec.ObjectSpec {
	spec := hcldec.ObjectSpec{}
	for _, key := range []string{Version, LogLevel, Concurrency} {
		spec[key] = &hcldec.AttrSpec{Name: key, Type: cty.String}
	}
	return spec
}

// Config is a checked block. The zero value is an empty one.
type Config struct {
	constraint            goversion.Constraints
	logLevel, concurrency string
}

// Error is a wrong setting.
type Error struct{ Problem, Fix string }

func (e *Error) Error() string { return e.Problem + ". Fix: " + e.Fix }

// FromValue checks a block that was decoded with Schema.
func FromValue(block cty.Value) (Config, error) {
	var c Config
	if block.IsNull() {
		return c, nil
	}
	for settings := block.ElementIterator(); settings.Next(); {
		if key, value := settings.Element(); !value.IsNull() {
			if err := c.Set(key.AsString(), value.AsString()); err != nil {
				return Config{}, err
			}
		}
	}
	return c, nil
}

// Set takes one setting; an empty value is its default. The error is an *Error.
func (c *Config) Set(key, value string) error {
	shown := text.Clip(value, 100)
	switch {
	case Schema()[key] == nil:
		return &Error{fmt.Sprintf("the connectguard driver has no setting %q", key), "remove it; the driver takes version, log_level and concurrency, and chooses the program and its arguments itself"}
	case value == "":
	case key == LogLevel:
		if !slices.Contains(logLevels, value) {
			return &Error{fmt.Sprintf("Envoy has no log_level %q", shown), "use one of " + strings.Join(logLevels, ", ")}
		}
		c.logLevel = value
	case key == Concurrency:
		if _, err := strconv.ParseUint(value, 10, 32); err != nil {
			return &Error{fmt.Sprintf("concurrency %q is not a count", shown), "give the number of Envoy's worker threads, such as 2"}
		}
		c.concurrency = value
	default:
		constraint, err := goversion.NewConstraint(value)
		if err != nil {
			return &Error{fmt.Sprintf("version %q is no constraint that an Envoy could meet", shown), `write one such as ">= 1.34" or "~> 1.35.0"`}
		}
		c.constraint = constraint
	}
	return nil
}

// Constraint is version as written, or "" if any Envoy will do.
func (c Config) Constraint() string { return c.constraint.String() }

// Allows reports whether an Envoy meets the constraint.
func (c Config) Allows(version envoy.Version) bool {
	release, err := goversion.NewVersion(version.String())
	return err == nil && c.constraint.Check(release)
}

// Args returns the arguments, with the defaults, that Nomad gives Envoy in a container.
func (c Config) Args() []string {
	return []string{"-c", "/secrets/envoy_bootstrap.json", "-l", cmp.Or(c.logLevel, "info"), "--concurrency", cmp.Or(c.concurrency, "1"), "--disable-hot-restart"}
}
