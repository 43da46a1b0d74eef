//go:build e2e

package e2e

import (
	"cmp"
	"flag"
	"os"
	"strings"
	"testing"

	"connectguard/e2e/internal/cluster"
)

// oldestNomad is the oldest release that connectguard supports.
const oldestNomad = "1.6.3"

// nomadVersions are those that run the main job: the oldest and the newest, or
// the list that `make matrix` gives.
func nomadVersions() []string {
	return strings.Fields(cmp.Or(os.Getenv("CONNECTGUARD_NOMAD_MATRIX"), oldestNomad+" 1.11.3"))
}

func TestMain(m *testing.M) {
	// The cluster package caps the load. Go's own cap would deadlock: tests that
	// wait for a cluster would hold the places that running subtests need.
	if err := flag.Set("test.parallel", "256"); err != nil {
		panic(err)
	}
	os.Exit(cluster.Main(m.Run, append(nomadVersions(), oldestNomad)...))
}
