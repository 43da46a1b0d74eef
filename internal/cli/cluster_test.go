package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"
)

type fields = map[string]any

// oneSidecar is both APIs of a cluster with one node and one sidecar. It shows
// the states that the test cluster cannot, such as a real Envoy's log.
type oneSidecar struct {
	driver                 string
	config                 fields
	guard                  map[string]string // attributes; nil for no guard
	health, image, address string
	events                 []fields
	log                    string
	unregistered           bool
}

const sidecarAlloc = "0badc0de-0000-4000-8000-000000000001"

var sidecarStart = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

func (c oneSidecar) answers() fields {
	attributes := fields{"unique.consul.name": "n1", "consul.datacenter": "dc1"}
	for name, value := range c.guard {
		attributes["driver.connectguard."+name] = value
	}
	task := fields{"Name": "proxy", "Kind": "connect-proxy:api", "Driver": cmp.Or(c.driver, "docker"), "Config": c.config}
	if c.config == nil && c.driver == "" {
		task["Config"] = fields{"image": "${meta.connect.sidecar_image}"}
	}
	entry := func(id string, service fields) []fields {
		maps.Copy(service, fields{"ID": id, "Address": cmp.Or(c.address, "198.51.100.12")})
		return []fields{{"Node": fields{"Node": "n1", "Datacenter": "dc1"}, "Service": service, "Checks": []fields{{"CheckID": "serfHealth"}}}}
	}
	answers := fields{
		"/v1/agent/self": fields{
			"Config": fields{"NodeName": "s1"}, "DebugConfig": fields{},
			"xDS": fields{"SupportedProxies": fields{"envoy": []string{"1.35.3", "1.34.7", "1.33.9"}}},
		},
		"/v1/agent/members": []fields{
			{"Name": "s1", "Status": 1, "Tags": fields{"build": "1.22.0:a", "role": "consul"}},
			{"Name": "n1", "Status": 1, "Addr": "127.0.0.1", "Tags": fields{"build": "1.22.0:a"}},
		},
		"/v1/acl/token/self":       http.StatusUnauthorized,
		"/v1/catalog/services":     fields{"proxy": nil, "other": nil},
		"/v1/health/service/other": entry("other", fields{"Service": "other"}),
		"/v1/health/service/proxy": entry("_nomad-task-"+sidecarAlloc+"-x", fields{"Service": "proxy", "Kind": "connect-proxy", "Proxy": fields{"DestinationServiceName": "api"}}),
		"/v1/nodes":                []fields{{"ID": "1"}},
		"/v1/node/1": fields{
			"ID": "1", "Name": "n1", "Status": "ready", "Attributes": attributes,
			"Meta":    fields{"connect.sidecar_image": cmp.Or(c.image, "envoyproxy/envoy:v${NOMAD_envoy_version}")},
			"Drivers": fields{"connectguard": fields{"Detected": c.guard != nil, "HealthDescription": c.health}},
		},
		"/v1/allocations": []fields{{
			"ID": sidecarAlloc, "Namespace": "default", "JobID": "api", "TaskGroup": "g", "NodeID": "1", "NodeName": "n1", "DesiredStatus": "run", "ClientStatus": "running",
			"TaskStates": fields{"proxy": fields{"State": "running", "StartedAt": sidecarStart, "Events": c.events}},
		}},
		"/v1/allocation/" + sidecarAlloc:     fields{"Job": fields{"Type": "service", "TaskGroups": []fields{{"Name": "g", "Tasks": []fields{task}}}}},
		"/v1/client/fs/logs/" + sidecarAlloc: c.log,
		"/v1/jobs":                           []fields{},
	}
	if c.unregistered {
		answers["/v1/health/service/proxy"] = []fields{}
	}
	return answers
}

func serveCluster(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "CONSUL_") || strings.HasPrefix(name, "NOMAD_") {
			t.Setenv(name, "")
		}
	}
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	t.Setenv("NOMAD_ADDR", server.URL)
	t.Setenv("CONSUL_HTTP_ADDR", server.URL)
	return server
}

func runCommand(t *testing.T, args ...string) (stdout, stderr string, status int) {
	var out, errs strings.Builder
	status = Run(t.Context(), append([]string{"connectguard"}, args...), nil, &out, &errs)
	return out.String(), errs.String(), status
}

func TestWhatASidecarRunsAndWhatWouldHelp(t *testing.T) {
	guard := func(pairs ...string) map[string]string {
		attributes := map[string]string{"envoy_supported": "1.35.3,1.34.7,1.33.9", "docker_gate": "active", "on_old_envoy": "rewrite", "on_bad_address": "rewrite"}
		for i := 0; i < len(pairs); i += 2 {
			attributes[pairs[i]] = pairs[i+1]
		}
		return attributes
	}
	started, restarting := fields{"Type": "Started"}, fields{"Type": "Restarting"}
	pulled := fields{"Type": "Driver", "Details": fields{"image": "envoyproxy/envoy:v1.30.1"}}
	ours := func(action, version, replacement string) fields {
		return fields{"Type": "Driver", "Details": fields{
			"connectguard_rule": "envoy-too-old", "connectguard_action": action, "connectguard_envoy": version, "connectguard_replacement": replacement,
		}}
	}
	warned := []fields{started, ours("warn", "1.30.1", "envoyproxy/envoy:v1.35.3")}
	rejected := func(at time.Duration) string {
		return fmt.Sprintf("[%s][1][warning][config] DeltaAggregatedResources gRPC config stream closed: 3, Envoy 1.29.4 is too old and is not supported by Consul\n",
			sidecarStart.Add(at).Format("2006-01-02 15:04:05.000"))
	}
	const unknown, fine = "no event, pin or log line", "No sidecar is too old"

	for name, test := range map[string]struct {
		cluster       oneSidecar
		command, want string
	}{
		"no evidence":                    {oneSidecar{}, "doctor", unknown},
		"the pull of this run":           {oneSidecar{events: []fields{pulled, started}}, "doctor", "runs Envoy 1.30.1"},
		"the pull of an earlier run":     {oneSidecar{events: []fields{pulled, started, restarting, started}}, "doctor", unknown},
		"a rejection in the log":         {oneSidecar{log: rejected(time.Hour)}, "doctor", "runs Envoy 1.29.4"},
		"a rejection of an earlier run":  {oneSidecar{log: rejected(-time.Hour)}, "doctor", unknown},
		"a pin in node meta is no proof": {oneSidecar{image: "envoyproxy/envoy:v1.11.2"}, "doctor", unknown},
		"but it is reported":             {oneSidecar{image: "envoyproxy/envoy:v1.11.2"}, "doctor", "node meta connect.sidecar_image pins Envoy 1.11.2"},
		"a rewritten pin":                {oneSidecar{guard: guard(), config: fields{"image": "envoyproxy/envoy:v1.11.2"}, events: []fields{pulled, ours("rewrite", "1.35.3", ""), started}}, "refresh", fine},
		"whose event was pushed out":     {oneSidecar{guard: guard(), config: fields{"image": "envoyproxy/envoy:v1.11.2"}}, "refresh", fine},
		"the watch has a replacement":    {oneSidecar{guard: guard(), events: warned}, "refresh", "restart proxy, Envoy 1.30.1 to envoyproxy/envoy:v1.35.3"},
		"which has become too old too":   {oneSidecar{guard: guard(), events: []fields{started, ours("warn", "1.30.1", "envoyproxy/envoy:v1.32.1")}}, "refresh", "0 planned"},
		"its gate is bypassed":           {oneSidecar{guard: guard("docker_gate", "bypassed"), events: warned}, "refresh", "pass -replace"},
		"which doctor reports":           {oneSidecar{guard: guard("docker_gate", "bypassed")}, "doctor", "the docker gate listens but Nomad does not use it"},
		"its address would be refused":   {oneSidecar{guard: guard(), events: warned, address: "127.0.0.1"}, "refresh", "a start could be refused"},
		"its job is exempt":              {oneSidecar{guard: guard("exempt", `[{"job": "a*"}]`), events: warned}, "refresh", fine},
		"on Nomad's bridge":              {oneSidecar{address: "172.26.64.1"}, "doctor", "Nomad bridge"},
		"long missing from the catalog":  {oneSidecar{unregistered: true}, "doctor", "are not in the catalog"},

		"our driver, well":          {oneSidecar{driver: "connectguard", guard: guard("envoy_installed", "1.38.0,1.35.3,1.30.1")}, "refresh", fine},
		"our driver, and a target":  {oneSidecar{driver: "connectguard", guard: guard("envoy_installed", "1.38.0,1.35.3,1.30.1")}, "doctor -target-envoy 1.38.0", "runs Envoy 1.35.3"},
		"our driver, either of two": {oneSidecar{driver: "connectguard", guard: guard("envoy_installed", "1.35.3,1.33.9")}, "doctor -target-envoy 1.35.3", "nothing shows which"},
		"our driver, too old":       {oneSidecar{driver: "connectguard", guard: guard("envoy_installed", "1.38.0,1.34.7,1.30.1"), events: warned}, "refresh", "Envoy 1.30.1 to 1.34.7"},
		"our driver, held back":     {oneSidecar{driver: "connectguard", config: fields{"version": "< 1.33"}, guard: guard("envoy_installed", "1.34.7,1.30.1")}, "refresh", "would find no binary"},

		"the watch's own words": {oneSidecar{
			guard:  guard("findings", "consul-rpc,xds-unreachable", "mesh_ready", "false"),
			health: "connectguard: consul-rpc: port 8300 is shut. Reported on the node. Fix: open it; twice; connectguard: xds-unreachable: b. Reported on the node. Fix: c",
		}, "doctor", "node n1: port 8300 is shut\n    Fix: open it; twice\n"},
	} {
		t.Run(name, func(t *testing.T) {
			answers := test.cluster.answers()
			serveCluster(t, func(w http.ResponseWriter, r *http.Request) {
				switch answer := answers[r.URL.Path].(type) {
				case nil:
					http.NotFound(w, r)
				case int:
					w.WriteHeader(answer)
				case string:
					_, _ = io.WriteString(w, answer)
				default:
					_ = json.NewEncoder(w).Encode(answer)
				}
			})
			if stdout, stderr, _ := runCommand(t, append(strings.Fields(test.command), "-no-exec")...); !strings.Contains(stdout, test.want) {
				t.Errorf("want %q in\n%s%s", test.want, stdout, stderr)
			}
		})
	}
}

func TestClusterCommandsFailInOneLine(t *testing.T) {
	wantOneLine := func(t *testing.T, want string, args ...string) {
		t.Helper()
		stdout, stderr, status := runCommand(t, args...)
		if status != exitUsage || stdout != "" || strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, want) || strings.Contains(stderr, "\x1b") {
			t.Errorf("%q: status %d with\n%s%s\nwant one line with %q", args, status, stdout, stderr, want)
		}
	}
	for name, test := range map[string]struct {
		status     int
		body, want string
	}{
		"denied":       {403, "Permission\ndenied\x1b[2J", "_TOKEN"},
		"a web server": {200, "<html>", "names a running"},
		"https":        {400, "Client sent an HTTP request to an HTTPS server.", "_CACERT"},
		"closed":       {0, "", "connection refused"},
	} {
		t.Run(name, func(t *testing.T) {
			server := serveCluster(t, func(w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(test.status)
				_, _ = io.WriteString(w, test.body)
			})
			if test.status == 0 {
				server.Close()
			}
			for _, command := range []string{"doctor", "prune", "refresh"} {
				wantOneLine(t, test.want, command)
			}
		})
	}

	serveCluster(t, func(http.ResponseWriter, *http.Request) { t.Error("wrong usage reached the cluster") })
	for want, args := range map[string][]string{
		"-help":                {"doctor", "-aply"},
		"takes flags only":     {"prune", "apply"},
		"is no http://":        {"doctor", "-address", "nomad.example:4646"},
		"-consul-address":      {"doctor", "-consul-address", "ftp://127.0.0.1"},
		"TLS files for Nomad":  {"refresh", "-ca-cert", "/nonexistent"},
		"must be a readable":   {"prune", "-consul-token-file", "/nonexistent"},
		"-config: ":            {"doctor", "-config", "/nonexistent"},
		"with -config PATH":    {"doctor", "-unit", "nomad"},
		"needs -node":          {"prune", "-apply", "-service-id", "web"},
		"-node is empty":       {"prune", "-apply", "-node", ""},
		"-service-id is empty": {"prune", "-apply", "-node", "n1", "-service-id", ""},
		"-job is empty":        {"refresh", "-apply", "-job", ""},
		"-restore: ":           {"prune", "-restore", "/nonexistent"},
		"must not be negative": {"prune", "-watch", "-1s"},
		"must be longer":       {"refresh", "-timeout", "1s"},
	} {
		wantOneLine(t, want, args...)
	}
}
