package driver

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"connectguard/hook"
	"connectguard/hook/rules"
)

func TestABlipMovesNothing(t *testing.T) {
	// Each pass sees the fault (x) or does not (.), and the finding then stands (X) or not.
	for passes, want := range map[string]string{
		"xx.xx.x.":   "........",
		"xxxx...":    "..XXXX.",
		"xxx..x..xx": "..XXXXXXXX",
	} {
		h := newHealth(t.TempDir(), hclog.NewNullLogger())
		var got strings.Builder
		for _, pass := range passes {
			h.observe(rules.ConsulRPC.ID, map[rune]*rules.Finding{'x': {Rule: rules.ConsulRPC.ID}}[pass])
			got.WriteByte(".X"[len(h.faults())])
		}
		if got.String() != want {
			t.Errorf("%s gives %s, want %s", passes, got.String(), want)
		}
	}
}

func TestARestartedPluginRemembers(t *testing.T) {
	dir, log := t.TempDir(), hclog.NewNullLogger()
	task, decision := hook.TaskRef{AllocID: "a", Name: "t"}, hook.Decision{Finding: rules.Finding{Rule: rules.ConsulRPC.ID, Value: "v"}, Action: hook.Warned}
	before := newHealth(dir, log)
	for range settlePasses {
		before.observe(rules.ConsulRPC.ID, &decision.Finding)
	}
	if !newEvents(dir, log).tell(task, decision) {
		t.Fatal("the first event is no news")
	}

	events := newEvents(dir, log)
	decision.Finding.Message = "other words"
	if events.tell(task, decision) || len(newHealth(dir, log).faults()) != 1 {
		t.Error("the event is repeated, or the finding forgotten")
	}
	decision.Finding.Value = "another fault"
	if !events.tell(task, decision) || len(events.queue) != 1 {
		t.Error("a new fault is not told")
	}
}

func TestStoredRecordsOfVersion1(t *testing.T) {
	dir, log := t.TempDir(), hclog.NewNullLogger()
	for name, content := range map[string]string{
		"node/8accd64783894c6c0f3f89c649bd92d2.json": `{"version": 1, "key": "standing", "value": {"consul-rpc": {"id": "consul-rpc", "severity": "error", "subject": "s", "value": "v", "message": "m", "fix": "f"}}}`,
		"told/3ebd70f2c7ff1a18a7237fe45b94b91b.json": `{"version": 1, "key": "a\nt\nconsul-rpc\nv\nwarn\n", "value": "2026-01-01T00:00:00Z"}`,
	} {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	faults := newHealth(dir, log).faults()
	if got := fmt.Sprint(faults); got != "[{consul-rpc error s v m f}]" {
		t.Fatalf("the findings are %s", got)
	}
	if newEvents(dir, log).tell(hook.TaskRef{AllocID: "a", Name: "t"}, hook.Decision{Finding: faults[0], Action: hook.Warned}) {
		t.Error("an event that was told is news")
	}
}

func TestConfigPaths(t *testing.T) {
	for commandLine, want := range map[string][]string{
		"nomad agent -config /a --config=/b -log-level info": {"/a", "/b"},
		"nomad agent -config=/a -consul-address x:1":         nil,
		"nomad agent -dev -config":                           nil,
	} {
		if got := configPaths(strings.Fields(commandLine)); !slices.Equal(got, want) {
			t.Errorf("%s gives %q, want %q", commandLine, got, want)
		}
	}
}
