package rules

import (
	"testing"

	"connectguard/internal/envoy"
)

func TestCheckEnvoy(t *testing.T) {
	gapped := envoy.NewList([]string{"1.33.9", "1.32.12", "1.29.4", "1.28.7"})
	for version, want := range map[string]ID{
		"1.9.0": EnvoyTooOld.ID, "1.27.99": EnvoyTooOld.ID,
		"1.28.0": "", "1.29": "", "1.33.40": "",
		"1.30.1": EnvoyUnlisted.ID, "1.38.4": EnvoyUnlisted.ID, "2.0.0": EnvoyUnlisted.ID,
		"none": EnvoyUnknown.ID,
	} {
		parsed, _ := envoy.Parse(version)
		got, _ := CheckEnvoy(EnvoyFacts{Kind: Sidecar, Version: parsed, Supported: gapped})
		if got.Rule != want || (got.Severity == Error) != (want == EnvoyTooOld.ID) {
			t.Errorf("Envoy %s gives %+v, want %q", version, got, want)
		}
	}
	if got, found := CheckEnvoy(EnvoyFacts{Kind: Sidecar, Version: envoy.Version{Major: 1}}); found {
		t.Errorf("without a list there is the finding %+v", got)
	}
}
