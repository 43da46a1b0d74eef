package lint

import (
	"fmt"
	"strings"
	"testing"

	"connectguard/internal/envoy"
)

var listed = envoy.NewList([]string{"1.35.3", "1.34.7", "1.33.9", "1.32.12"})

// lintJSON returns what is said of a job, as "severity id: message" lines.
func lintJSON(t *testing.T, job string, target envoy.List) string {
	t.Helper()
	result, err := Run(t.Context(), Collect([]string{"-"}, strings.NewReader(job)), Options{Target: target})
	if err != nil {
		t.Fatal(err)
	}
	var said []string
	for _, f := range result.Findings {
		said = append(said, fmt.Sprintf("%s %s: %s", f.Severity, f.Rule, f.Message))
	}
	for _, s := range result.Skipped {
		said = append(said, fmt.Sprintf("skipped %s: %s", s.Rule, s.Reason))
	}
	return strings.Join(said, "\n")
}

// expect takes "severity id|part of the message", or nothing for a clean job.
func expect(t *testing.T, job, want string) {
	t.Helper()
	got := lintJSON(t, job, listed)
	head, part, _ := strings.Cut(want, "|")
	if (got == "") != (want == "") || strings.Contains(got, "\n") || !strings.HasPrefix(got, head) || !strings.Contains(got, part) {
		t.Errorf("%s\ngot:  %s\nwant: %s", job, got, want)
	}
}

const bridge = `"Networks": [{"Mode": "bridge"}]`

func job(group, service string) string {
	return `{"ID": "j", "Meta": {"envoy": "1.20.0"}, "TaskGroups": [{"Name": "g", ` + group + `, "Services": [{"Name": "api", ` + service + `}]}]}`
}

func sidecar(task string) string {
	return `"Connect": {"SidecarService": {}, "SidecarTask": {` + task + `}}`
}

func TestImages(t *testing.T) {
	digest := "@sha256:" + strings.Repeat("a", 64)
	for image, want := range map[string]string{
		"envoyproxy/envoy:v1.11.2":                          "error envoy-too-old|1.11.2",
		"docker.io/envoyproxy/envoy:distroless-v1.30.1":     "error envoy-too-old|1.30.1",
		"docker://envoyproxy/envoy:v1.31-latest":            "error envoy-too-old|1.31",
		"envoyproxy/envoy:v${NOMAD_META_envoy}":             "error envoy-too-old|1.20.0",
		"envoyproxy/envoy:v${NOMAD_META_ENVOY}":             "error envoy-too-old|1.20.0",
		"hashicorp/envoy-fips:1.38.4-fips1403":              "warning envoy-unlisted|1.38.4",
		"envoyproxy/envoy:v1.35.4":                          "",
		"envoyproxy/envoy:v1.32.1":                          "",
		"envoyproxy/envoy:v1.34-latest":                     "",
		"registry.test/envoy:v${NOMAD_envoy_version}":       "",
		"${meta.connect.sidecar_image}":                     "",
		"registry.test:5000/envoyproxy/envoy:v1.18.2":       "skipped envoy-too-old|does not prove",
		"registry.test/team/proxy:1.0.3":                    "skipped envoy-too-old|does not prove",
		"hashicorp/consul:1.15.4":                           "skipped envoy-too-old|does not prove",
		"envoyproxy/envoy":                                  "skipped envoy-too-old|does not prove",
		"envoyproxy/envoy:v1.35.3" + digest:                 "skipped envoy-too-old|does not prove",
		"envoyproxy/envoy:v${NOMAD_envoy_version}" + digest: "skipped envoy-too-old|only when the task starts",
		"envoyproxy/envoy:${meta.envoy}":                    "skipped envoy-too-old|only when the task starts",
		"Not An Image":                                      "skipped envoy-too-old|not a name",
		"":                                                  "error bad-job|empty",
	} {
		expect(t, job(bridge, sidecar(`"Config": {"image": "`+image+`"}`)), want)
	}
}

func TestAPinIsNeverPassedWithoutATarget(t *testing.T) {
	for _, task := range []string{`"Config": {"image": "envoyproxy/envoy:v1.35.3"}`, `"Driver": "connectguard", "Config": {"version": ">= 1.30"}`} {
		if got := lintJSON(t, job(bridge, sidecar(task)), nil); !strings.HasPrefix(got, "skipped") || !strings.Contains(got, "-target-consul") {
			t.Errorf("%s: %s", task, got)
		}
	}
}

func TestTheConnectguardDriver(t *testing.T) {
	for config, want := range map[string]string{
		``: "error bad-job|config is empty",
		`"version": ">= 1.30, < 1.33", "log_level": "debug", "concurrency": 2`: "",
		`"version": "1.34.1", "concurrency": "4"`:                              "",
		`"version": "~> 1.31"`:                                                 "",
		`"version": "~> 1.31.0"`:                                               "error envoy-too-old|allows none",
		`"version": "${NOMAD_META_envoy}"`:                                     "error envoy-too-old|1.20.0",
		`"version": "> 1.36"`:                                                  "warning envoy-unlisted|allows none",
		`"version": "${meta.envoy}"`:                                           "skipped envoy-too-old|only when the task starts",
		`"version": "newest"`:                                                  "error bad-job|no constraint",
		`"version": "> 1.34, < 1.33"`:                                          "error bad-job|no constraint",
		`"log_level": "loud"`:                                                  "error bad-job|no log_level",
		`"concurrency": 1.5`:                                                   "error bad-job|not a count",
		`"image": "envoyproxy/envoy:v1.11.2"`:                                  `error bad-job|no setting "image"`,
	} {
		expect(t, job(bridge, sidecar(`"Driver": "connectguard", "Config": {`+config+`}`)), want)
	}
}

func TestAddresses(t *testing.T) {
	const (
		host        = `"Networks": [{"Mode": "host"}]`
		ports       = `"Networks": [{"Mode": "bridge", "ReservedPorts": [{"Label": "lo", "Value": 8443, "HostNetwork": "loopback"}], "DynamicPorts": [{"Label": "wan", "HostNetwork": "public"}]}]`
		native      = `"Connect": {"Native": true}`
		terminating = `"Connect": {"Gateway": {"Terminating": {}}}`
	)
	for _, c := range [][3]string{
		{bridge, `"Address": "127.0.0.1", "Connect": {"SidecarService": {"Proxy": {"LocalServiceAddress": "127.0.0.1"}}}`, ""},
		{bridge, `"Address": "127.0.0.1"`, ""},
		{ports, `"PortLabel": "lo", "Connect": {"SidecarService": {}}`, ""},
		{ports, `"PortLabel": "lo", "Address": "127.0.0.1", "Connect": {"Gateway": {"Ingress": {}}}`, ""},
		{bridge, `"Address": "172.18.1.102", ` + terminating, ""},
		{ports, `"PortLabel": "lo", "Address": "::1", ` + terminating, "error loopback-address|[::1]:8443,"},
		{bridge, `"Address": "localhost", "Connect": {"Gateway": {"Mesh": {}}}`, "error loopback-address|mesh gateway \"api\" advertises localhost,"},
		{bridge, `"Address": "gw.example", ` + terminating, "error unroutable-address|host name"},
		{bridge, `"Address": "127.0.0.1", ` + native, "error loopback-address|"},
		{host, `"Address": "127.0.0.1", ` + native, "warning loopback-address|one host only"},
		{bridge, `"Address": "${attr.unique.network.ip-address}", ` + native, "skipped loopback-address|only its node"},
		{bridge, `"AddressMode": "alloc", ` + native, "error unroutable-address|bridge"},
		{`"Networks": [{"Mode": "cni/flat"}]`, `"AddressMode": "alloc", ` + native, "skipped unroutable-address|cni/flat"},
		{ports, `"Connect": {"SidecarService": {"Port": "lo"}}`, "warning loopback-address|as its name says"},
		{ports, `"PortLabel": "wan", ` + terminating, "skipped loopback-address|each node defines"},
	} {
		expect(t, job(c[0], c[1]), c[2])
	}
}

func TestTasksAsNomadBuildsThem(t *testing.T) {
	const (
		old      = `"Config": {"image": "envoyproxy/envoy:v1.11.2"}`
		injected = bridge + `, "Tasks": [null, {"Kind": "connect-proxy:api", "Driver": "docker", ` + old + `}]`
	)
	for _, c := range [][3]string{
		{injected, `"Connect": {"SidecarService": {}}`, "error envoy-too-old|"},
		{injected, sidecar(`"Config": {"image": "envoyproxy/envoy:v1.35.3"}`), ""},
		{injected, sidecar(`"Driver": "connectguard", "Config": {"log_level": "info"}`), ""},
		{bridge + `, "Tasks": [{"Kind": "connect-proxy:api", "Driver": "connectguard", "Config": {"log_level": "info"}}]`, sidecar(""), ""},
		{bridge + `, "Tasks": [{"Driver": "docker", ` + old + `}]`, sidecar(""), ""},
		{bridge + `, "Tasks": [{"Name": "t", "Driver": "connectguard"}]`, sidecar(""), `error bad-job|task "t"`},
		{bridge, `"Connect": {"Gateway": {"Ingress": {}}, "SidecarTask": {` + old + `}}`, "error envoy-too-old|ingress gateway"},
		{bridge, sidecar(`"Driver": "docker"`), ""},
		{bridge, sidecar(`"Driver": "podman"`), "error bad-job|no image"},
		{bridge + `, "Tasks": [{"Driver": "podman"}]`, sidecar(`"Driver": "podman"`), ""},
		{bridge, sidecar(`"Driver": "exec"`), `skipped envoy-too-old|"exec" driver`},
		{bridge, sidecar(`"Meta": {"envoy": "1.35.0"}, "Config": {"image": "envoyproxy/envoy:v${NOMAD_META_envoy}"}`), ""},
		{`"Networks": [null]`, sidecar(""), `error bad-job|network mode "host"`},
		{bridge + `, "Meta": {"connect.sidecar_image": "x"}`, sidecar(""), "warning bad-job|no effect"},
	} {
		expect(t, job(c[0], c[1]), c[2])
	}
	dispatched := strings.Replace(job(bridge, sidecar(`"Config": {"image": "envoyproxy/envoy:v${NOMAD_META_envoy}"}`)), "{", `{"ParameterizedJob": {"MetaOptional": ["envoy"]}, `, 1)
	expect(t, dispatched, "skipped envoy-too-old|only when the task starts")
}

func TestWhatIsNoJobIsNeverAPass(t *testing.T) {
	for content, want := range map[string]string{
		" \n":                   "empty",
		`{}`:                    "no job",
		`{"Job": null}`:         "no job",
		`[{"TaskGroups": []}]`:  "no job",
		`{"TaskGroups": "g"}`:   "TaskGroups cannot be a JSON string",
		`{"TaskGroups": [{}],}`: "not valid JSON",
		"\xff\xfe{\x00":         "UTF-16",
	} {
		expect(t, content, "skipped could-not-check|"+want)
	}
	if got := lintJSON(t, strings.Repeat(" ", maxFileBytes+1), nil); !strings.Contains(got, "limit of 8 MiB") {
		t.Errorf("a large file: %s", got)
	}
}
