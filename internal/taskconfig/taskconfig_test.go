package taskconfig

import (
	"strings"
	"testing"

	"connectguard/internal/envoy"
)

func TestWrongSettings(t *testing.T) {
	for _, test := range [][3]string{
		{"args", "", `no setting "args"`},
		{LogLevel, "--config-yaml", "no log_level"},
		{Concurrency, "-1", "not a count"},
		{Concurrency, "1.5", "not a count"},
		{Concurrency, "99999999999", "not a count"},
		{Version, "latest", "no constraint"},
	} {
		if err := new(Config).Set(test[0], test[1]); err == nil || !strings.Contains(err.Error(), test[2]) || !strings.Contains(err.Error(), ". Fix: ") {
			t.Errorf("%s = %q: got %v, want %q", test[0], test[1], err, test[2])
		}
	}
}

func TestAllows(t *testing.T) {
	for constraint, want := range map[string]bool{"": true, "1.34.7": true, "~> 1.34.0": true, ">= 1.33, < 1.35": true, "1.34": false, "> 1.35": false} {
		var c Config
		if err := c.Set(Version, constraint); err != nil || c.Allows(envoy.Version{Major: 1, Minor: 34, Patch: 7}) != want {
			t.Errorf("%q allows 1.34.7: want %t (%v)", constraint, want, err)
		}
	}
}
