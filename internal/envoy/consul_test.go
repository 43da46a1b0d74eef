package envoy

import (
	"strings"
	"testing"
)

func TestForConsul(t *testing.T) {
	for consul, want := range map[string]string{
		"1.8":        "1.14, 1.13, 1.12, 1.11",
		"v1.19.2":    "1.33, 1.32, 1.29, 1.28, 1.27, 1.26",
		"1.21.3+ent": "1.34, 1.33, 1.32, 1.31",
		"1.22.x":     "1.35, 1.34, 1.33",
		"2.0.0-rc1":  "1.38, 1.37, 1.36, 1.35",
	} {
		if list, err := ForConsul(consul); err != nil || list.String() != want {
			t.Errorf("Consul %s: got %v, %v; want %s", consul, list, err, want)
		}
	}
}

func TestForConsulNeverGuesses(t *testing.T) {
	for consul, want := range map[string]string{
		"1.7.3": "covers Consul 1.8 to 2.0", "1.2": "Consul 1.2 are not known", "2.1": "Consul 2.1 are not known",
		"latest": "not a Consul version", "2": "not a Consul version", "": "not a Consul version",
	} {
		if list, err := ForConsul(consul); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Consul %q: got %v, %v; want an error with %q", consul, list, err, want)
		}
	}
}
