package envoy

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestParseBuild(t *testing.T) {
	for output, want := range map[string]string{
		"\nenvoy  version: 7bba38b743bb3bca22dffb4a21c38ccc155fbef8/1.27.2/Clean/RELEASE/BoringSSL\n": "1.27.2",
		"/usr/local/bin/envoy  version: 0/1.36.0-dev/Modified/DEBUG/BoringSSL-FIPS":                   "1.36.0",
		"a banner first\r\nenvoy  version: abc/1.11.2/clean-getenvoy-af8a2e7/RELEASE/BoringSSL\r\n":   "1.11.2",
		"abc/1.35.3/Clean/RELEASE/BoringSSL":                                                          "1.35.3",
		"Consul v1.15.4\nRevision abc":                                                                "unknown",
		"sh: /opt/tool/1.2.3/bin/tool: not found":                                                     "unknown",
		"": "unknown",
	} {
		if got, _ := ParseBuild(output); got.String() != want {
			t.Errorf("ParseBuild(%q) = %s, want %s", output, got, want)
		}
	}
}

func TestOddLists(t *testing.T) {
	list := NewList([]string{"1.9.1", "", "v1.33.9", "latest", " 1.35.3", "1.33.9", "1.34", "0.0.0", "99999999999999999999.1.1"})
	if got, want := list.String(), "1.35.3, 1.34, 1.33.9, 1.9.1"; got != want {
		t.Errorf("the list is %s, want %s", got, want)
	}
	if empty := NewList(nil); empty.Rejects(Version{1, 0, 0}) || empty.Supports(Version{1, 35, 3}) {
		t.Error("an empty list has a verdict")
	}
}

func TestTagVersion(t *testing.T) {
	for reference, want := range map[string]string{
		"envoyproxy/envoy:v1.11.2":                                      "1.11.2",
		"docker.io/envoyproxy/envoy:contrib-distroless-v1.30.1":         "1.30.1",
		"index.docker.io/envoyproxy/envoy-distroless:v1.26.2":           "1.26.2",
		"envoyproxy/envoy:v1.34-latest":                                 "1.34",
		"hashicorp/envoy:1.26.4":                                        "1.26.4",
		"hashicorp/envoy-fips:1.38.4-fips1403":                          "1.38.4",
		"envoyproxy/envoy:dev":                                          "unknown",
		"envoyproxy/envoy":                                              "unknown",
		"envoyproxy/gateway:v1.2.0":                                     "unknown",
		"envoyproxy/envoy-build-ubuntu:1.2.3":                           "unknown",
		"hashicorp/consul:1.15.4":                                       "unknown",
		"registry.test:5000/envoyproxy/envoy:v1.18.2":                   "unknown",
		"envoyproxy/envoy:v1.35.3@sha256:" + strings.Repeat("0123", 16): "unknown",
	} {
		image, err := ParseImage(reference)
		if got, _ := image.TagVersion(); err != nil || got.String() != want {
			t.Errorf("%s proves %s (%v), want %s", reference, got, err, want)
		}
	}
}

func TestRetag(t *testing.T) {
	from, to := Version{1, 18, 2}, Version{1, 35, 3}
	for reference, want := range map[string][]string{
		"envoyproxy/envoy:v1.18.2":                             {"envoyproxy/envoy:v1.35.3"},
		"docker.io/envoyproxy/envoy:distroless-v1.18.2":        {"docker.io/envoyproxy/envoy:distroless-v1.35.3"},
		"hashicorp/envoy-fips:1.18.2-fips1402":                 {"hashicorp/envoy-fips:1.35.3-fips1402"},
		"10.1.18.2:5000/1.18.2/envoy:1.18.2":                   {"10.1.18.2:5000/1.18.2/envoy:1.35.3"},
		"team/proxy:2.0.1-envoy1.18.2.final":                   {"team/proxy:2.0.1-envoy1.35.3.final"},
		"envoyproxy/envoy:v1.18-latest":                        {"envoyproxy/envoy:v1.35.3", "envoyproxy/envoy:v1.35-latest"},
		"team/proxy:1.18":                                      {"team/proxy:1.35.3", "team/proxy:1.35"},
		"team/proxy:1.18.20":                                   nil,
		"team/proxy:11.18.2":                                   nil,
		"team/proxy:1.0.3":                                     nil,
		"team/proxy":                                           nil,
		"team/proxy:1.18.2@sha256:" + strings.Repeat("ab", 32): nil,
	} {
		image, err := ParseImage(reference)
		if got := image.Retag(from, to); err != nil || fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("%s becomes %v (%v), want %v", reference, got, err, want)
		}
	}
}

func FuzzImage(f *testing.F) {
	for _, seed := range []string{"envoyproxy/envoy:v1.11.2", "r.test:5000/a/b:x-1.18-latest", "a:1.2.3.4.5", "a@sha256:00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, reference string) {
		image, err := ParseImage(reference)
		if err != nil {
			return
		}
		for _, found := range image.tagVersions() {
			for _, next := range image.Retag(found.version, Version{1, 35, 3}) {
				again, err := ParseImage(next.String())
				if len(next.tag) <= 128 && (err != nil || again != next || again.path != image.path || again.registry != image.registry) {
					t.Errorf("%s became %s, which reads as %+v (%v)", image, next, again, err)
				}
			}
		}
	})
}

func FuzzVersions(f *testing.F) {
	f.Add("envoy  version: a/1.27.2/Clean/RELEASE/BoringSSL", "1.35.3,v1.9,x")
	f.Fuzz(func(t *testing.T, output, listed string) {
		version, found := ParseBuild(output)
		if again, err := Parse(version.String()); found && (err != nil || again != version) {
			t.Errorf("%s reads back as %s (%v)", version, again, err)
		}
		list := NewList(strings.Split(listed, ","))
		if slices.ContainsFunc(list, list.Rejects) || (list.Supports(version) && list.Rejects(version)) {
			t.Errorf("the list %s rejects what it supports", list)
		}
	})
}
