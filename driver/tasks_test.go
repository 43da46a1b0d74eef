package driver

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"connectguard/internal/config"
	"connectguard/internal/envoy"
	"connectguard/internal/installed"
	"connectguard/internal/sidecar"
)

const handleSampleV1 = `{"sidecar":{"boot":"5e0c8a9e-6a0b-4c39-9d0e-0d3f1b2c4a55","envoy":{"pid":4102,"start":91234},"holder":{"pid":4097,"start":91233},` +
	`"cgroup":{"memory":"/sys/fs/cgroup/memory/connectguard/a.b"}},"path":"/opt/envoy/1.35.3/envoy","version":"1.35.3"}`

func TestHandleVersion1(t *testing.T) {
	state, err := Handle{1, []byte(handleSampleV1)}.open()
	s := state.Sidecar
	if err != nil || s.Envoy.PID != 4102 || s.Envoy.Start != 91234 || s.Holder.PID != 4097 || len(s.Cgroup) != 1 || state.envoyVersion().String() != "1.35.3" {
		t.Fatalf("got %+v (%v)", state, err)
	}
	if again := state.handle(); again.Version != 1 || !bytes.Equal(again.State, []byte(handleSampleV1)) {
		t.Errorf("it is written as version %d: %s", again.Version, again.State)
	}
	for want, handle := range map[string]Handle{"format 2": {2, []byte(handleSampleV1)}, "damaged": {1, []byte(handleSampleV1[:40])}} {
		if _, err := handle.open(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestEnvoysFingerprint(t *testing.T) {
	list := func(versions string) envoy.List { return envoy.NewList(strings.Fields(versions)) }
	holding := func(versions string, skipped ...installed.Skipped) installed.Found {
		found := installed.Found{Skipped: skipped}
		for _, version := range list(versions) {
			found.Binaries = append(found.Binaries, installed.Binary{Version: version})
		}
		return found
	}
	full := kernel{cgroups: 2, landlock: 6}
	for name, test := range map[string]struct {
		found           installed.Found
		supported       string
		kernel          kernel
		runs, described string
	}{
		"supported":    {holding("1.38.0 1.34.1"), "1.35.3 1.34.7", full, "1.34.1", ""},
		"no list":      {holding("1.38.0 1.34.1"), "", full, "1.38.0", ""},
		"unsupported":  {holding("1.38.0 1.11.2"), "1.35.3 1.34.7", full, "", "holds Envoy 1.38.0, 1.11.2, and Consul supports 1.35.3, 1.34.7"},
		"empty":        {holding(""), "", full, "", `["/opt/*/envoy"] holds no Envoy`},
		"pending":      {installed.Found{Pending: true}, "1.35.3", full, "", "being asked"},
		"skipped":      {holding("1.35.3", installed.Skipped{Path: "/opt/a/envoy", Reason: "why"}), "1.35.3", full, "1.35.3", "/opt/a/envoy (why)"},
		"no cgroups":   {holding("1.35.3"), "1.35.3", kernel{landlock: 1}, "1.35.3", "without memory and CPU limits"},
		"no Landlock ": {holding("1.35.3"), "1.35.3", kernel{cgroups: 1}, "1.35.3", "has no Landlock"},
	} {
		got := (&envoys{paths: []string{"/opt/*/envoy"}}).fingerprint(test.found, list(test.supported), test.kernel)
		if got.Healthy != (test.runs != "") || got.Attributes["envoy_version"] != test.runs ||
			!strings.Contains(got.Description, test.described) || (got.Description == "") != (test.described == "") ||
			(got.Attributes["cgroups"] == "none") != (test.kernel.cgroups == 0) || (got.Attributes["landlock"] == "none") != (test.kernel.landlock == 0) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestLastListOutlivesThePlugin(t *testing.T) {
	c := config.Config{StateDir: t.TempDir()}
	newEnvoys(c, hclog.NewNullLogger()).lastList(envoy.NewList([]string{"1.34.7", "1.35.3"}))
	if got := newEnvoys(c, hclog.NewNullLogger()).lastList(nil).String(); got != "1.35.3, 1.34.7" {
		t.Errorf("got %q", got)
	}
}

func TestResolvConf(t *testing.T) {
	const host = "nameserver 10.0.0.1\nsearch lan\n"
	for want, dns := range map[string]DNS{
		host: {},
		"nameserver 10.0.0.8\nnameserver 10.0.0.9\nsearch lan\n": {Servers: []string{"10.0.0.8", "10.0.0.9"}},
		"search a b c\noptions ndots:2\nnameserver 10.0.0.1\n":   {Searches: []string{"a", "b\nc"}, Options: []string{"ndots:2"}},
	} {
		if got := dns.resolvConf(host); got != want {
			t.Errorf("%+v: got %q, want %q", dns, got, want)
		}
	}
}

func TestCPUIsAveragedSinceTheLastSample(t *testing.T) {
	first := sample{sidecar.Usage{CPU: time.Hour, User: time.Hour}, time.Now()}
	second := sample{sidecar.Usage{CPU: time.Hour + time.Second, User: time.Hour + time.Second/2, System: time.Second / 2}, first.at.Add(2 * time.Second)}
	if got := first.since(sample{}, 3000); got.Percent != 0 {
		t.Errorf("the first sample gives %+v", got)
	}
	if got := second.since(first, 3000); got.Percent != 50 || got.UserPercent != 25 || got.SystemPercent != 25 || got.MHz != 1500 {
		t.Errorf("got %+v", got)
	}
}
