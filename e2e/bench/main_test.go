//go:build e2e

// Package bench measures connectguard beside direct calls. Each test prints its
// figures, and fails on a missed target. They run one at a time.
package bench

import (
	"os"
	"testing"

	"connectguard/e2e/internal/cluster"
)

func TestMain(m *testing.M) { os.Exit(cluster.Main(m.Run)) }
