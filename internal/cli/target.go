package cli

import (
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/urfave/cli/v3"

	"connectguard/internal/envoy"
)

const (
	flagTargetConsul = "target-consul"
	flagTargetEnvoy  = "target-envoy"
)

// targetFlags name the Consul to judge Envoy versions against.
func targetFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: flagTargetConsul, Usage: "judge Envoy versions against those documented for Consul `VERSION`, such as 1.21"},
		&cli.StringFlag{Name: flagTargetEnvoy, Usage: "judge Envoy versions against this `LIST`, such as 1.35.3,1.34.7"},
	}
}

// targetList returns the Envoy versions that targetFlags name, or nil if neither was given.
func targetList(command *cli.Command) (envoy.List, error) {
	switch byConsul, byEnvoy := command.IsSet(flagTargetConsul), command.IsSet(flagTargetEnvoy); {
	case byConsul && byEnvoy:
		return nil, errors.New("give -target-consul or -target-envoy, not both")
	case byConsul:
		list, err := envoy.ForConsul(command.String(flagTargetConsul))
		if err != nil {
			return nil, fmt.Errorf("-target-consul: %w; or name the Envoy versions with -target-envoy", err)
		}
		return list, nil
	case byEnvoy:
		return parseEnvoyList(command.String(flagTargetEnvoy))
	}
	return nil, nil
}

// parseEnvoyList also takes the JSON array from Consul's /v1/agent/self, pasted as it is.
func parseEnvoyList(written string) (envoy.List, error) {
	versions := strings.FieldsFunc(written, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`,[]"`, r) })
	if len(versions) == 0 {
		return nil, errors.New("-target-envoy: name at least one version, such as 1.35.3,1.34.7")
	}
	for _, s := range versions {
		// Parse would read the range 1.32-1.35 as 1.32 with a suffix.
		if v, err := envoy.Parse(s); err != nil || !v.Known() || strings.Contains(s, "-1.") {
			return nil, fmt.Errorf("-target-envoy: %q is not an Envoy version; list each one, as in 1.35.3,1.34.7", s)
		}
	}
	return envoy.NewList(versions), nil
}
