package hook

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"connectguard/internal/config"
	"connectguard/internal/host"
	"connectguard/internal/seeded"
)

// otherFields draws members of a JSON object that no door knows, each with its comma.
func otherFields(t *rapid.T, label string) string {
	value := rapid.SampledFrom([]string{
		`18446744073709551615123`, `1.10e+400`, `null`, `"<\u00e9\/é>"`, `{"Address": "::1", "Image": "x:1"}`, `[[{"TCP": 1}], "]}\""]`,
	})
	space := rapid.SampledFrom([]string{"", " ", "\r\n\t"})
	var fields strings.Builder
	for _, key := range rapid.SliceOfN(rapid.StringMatching(`x[a-z.*#@|]{0,4}`), 0, 4).Draw(t, label) {
		fmt.Fprintf(&fields, "%q%s:%s,%s", key, space.Draw(t, "space"), value.Draw(t, "value"), space.Draw(t, "space"))
	}
	return fields.String()
}

func TestARegistrationEditChangesOnlyTheAddressAndItsCheck(t *testing.T) {
	f := newFixture(t, config.Config{})
	seeded.Check(t, func(t *rapid.T) {
		outer, inner := otherFields(t, "outer"), otherFields(t, "inner")
		key := rapid.SampledFrom([]string{"Address", "address", "ADDRESS"}).Draw(t, "key")
		bad := rapid.SampledFrom([]string{"127.0.0.1", "127.0.1.1", "169.254.0.9", "localhost"}).Draw(t, "address")
		body := func(sidecar string) []byte {
			return fmt.Appendf(nil, `{%s"ID": %q, "Address": %q, "Check": {"TCP": "%[3]s:21000"}, "Connect": {"SidecarService": {%s%q : %q, "Port": 21000,
				"Checks": [{"TCP": "%[3]s:9"}, {"TCP": "%[6]s:21000"}]}}}`, outer, parentID, bad, inner, key, sidecar)
		}
		once := f.register(t.Context(), body(bad))
		if !bytes.Equal(once.Body, body(nodeIP)) {
			t.Fatalf("the edit is\n%s\nwant\n%s", once.Body, body(nodeIP))
		}
		if twice := f.register(t.Context(), once.Body); twice.Body != nil {
			t.Fatalf("a second admission changed it to %s", twice.Body)
		}
	})
}

func TestARewriteIsToldOnceAndOutlivesItsFacts(t *testing.T) {
	f := newFixture(t, config.Config{})
	want := f.register(t.Context(), registrationBody("127.0.0.1")).Body
	if lines := f.lines(); !strings.Contains(lines, "Rewritten to "+nodeIP) {
		t.Fatalf("the decision is %q", lines)
	}
	for name, fail := range map[string]func(){
		"Consul":       func() { f.agentSeen.Store(nil); f.change(func() { f.consulDown = true }) },
		"CNI's record": func() { f.cniDir = t.TempDir() },
		"a hook":       func() { f.host.network = func() (host.Network, error) { panic("in a hook") } },
	} {
		fail()
		if got := f.register(t.Context(), registrationBody("127.0.0.1")).Body; !bytes.Equal(got, want) || f.lines() != "" {
			t.Errorf("when %s fails, the registration is %s", name, got)
		}
	}

	f.InterceptConsul(httptest.NewRequest(http.MethodPut, "/v1/agent/service/deregister/"+parentID, nil))
	if left := Rewrites(f.config.StateDir); len(left) > 0 {
		t.Errorf("after the deregistration there are the rewrites %v", left)
	}
}

func TestARewriteIsKnownAgainAfterAReboot(t *testing.T) {
	for own, want := range map[string]int{"127.0.0.1:21000": 1, "127.0.0.1:8080": 0, nodeIP + ":21000": 0} {
		f := newFixture(t, config.Config{})
		f.create(bytes.Replace(createBody("envoyproxy/envoy:v1.35.3"), []byte(`"Env": [`), []byte(`"Env": ["NOMAD_HOST_ADDR_p=`+own+`", `), 1))
		if got := Rewrites(f.config.StateDir); len(got) != want {
			t.Errorf("with Nomad's port at %s the rewrites are %v", own, got)
		}
	}
}

func TestRegistrationsThatPassUnchanged(t *testing.T) {
	loopback := string(registrationBody("127.0.0.1"))
	for name, row := range map[string]struct {
		config config.Config
		body   string
		// next is what the Docker gate then says of the task.
		next string
	}{
		"not Nomad's":       {body: strings.Replace(loopback, "_nomad", "_other", 1), next: "registered before the Consul gate"},
		"a huge name":       {body: strings.Replace(loopback, `"api"`, `"`+strings.Repeat("x", 1<<20)+`"`, 1), next: "registered before the Consul gate"},
		"a doubled key":     {body: strings.Replace(loopback, `"Port"`, `"address": "127.0.0.1", "Port"`, 1), next: "the key Address twice"},
		"bound to loopback": {body: strings.Replace(loopback, `"envoy_stats`, `"bind_address": "127.0.0.1", "envoy_stats`, 1), next: "binds 127.0.0.1"},
		"warn":              {config.Config{OnBadAddress: config.Warn}, loopback, "would move it to " + nodeIP},
		"refuse":            {config.Config{OnBadAddress: config.Refuse}, loopback, `Refused, as on_bad_address is "refuse"`},
		"exempt by the tags alone": {
			config.Config{Exempt: config.Exemptions{{Job: "old"}}}, strings.Replace(loopback, "job=api", "job=old", 1), "",
		},
	} {
		f := newFixture(t, row.config)
		if verdict := f.register(t.Context(), []byte(row.body)); verdict.Body != nil || verdict.Status != 0 {
			t.Errorf("%s: the verdict is %d %s", name, verdict.Status, verdict.Body)
		}
		f.lines()
		f.addSidecar("api", "127.0.0.1")
		f.create(createBody("envoyproxy/envoy:v1.35.3"))
		if lines := f.lines(); !strings.Contains(lines, row.next) || (lines == "") != (row.next == "") {
			t.Errorf("%s: the Docker gate says %q, want %q", name, lines, row.next)
		}
	}
}

func TestStoredRecordsOfVersion1(t *testing.T) {
	f := newFixture(t, config.Config{})
	for name, content := range map[string]string{
		"sidecars/61b20406d434bf03964c27b4c11323ea.json": `{"version": 1, "key": "` + parentID + `-sidecar-proxy", "value": {
			"task": {"alloc_id": "` + allocID + `", "namespace": "default", "job_id": "api"}, "service": "api", "target": "198.51.100.7", "rewritten": true,
			"finding": {"id": "loopback-address", "severity": "error", "subject": "s", "value": "127.0.0.1:21000", "message": "m", "fix": "f"}}}`,
		"images/d4c11fd43a39d6323dbf45f9b827ced0.json": `{"version": 1, "key": "sha256:1.35.3 envoy", "value": {"version": "1.36.0"}}`,
	} {
		path := filepath.Join(f.config.StateDir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	if got, want := fmt.Sprint(Rewrites(f.config.StateDir)), "[{"+allocID+" default api api 127.0.0.1:21000 198.51.100.7}]"; got != want {
		t.Errorf("the rewrites are %s, want %s", got, want)
	}
	f.addSidecar("api", "198.51.100.7")
	f.engine.images["proxy"] = "1.35.3"
	f.create(createBody("proxy"))
	if lines := f.lines(); !strings.Contains(lines, "m. Rewritten to 198.51.100.7. Fix: f") || !strings.Contains(lines, "Envoy 1.36.0") {
		t.Errorf("the decisions are %q, want those of the stored records", lines)
	}
}

func FuzzRegister(f *testing.F) {
	f.Add(registrationBody("127.0.0.1"))
	f.Add(bytes.ToLower(registrationBody("")))
	fixture := newFixture(f, config.Config{})
	f.Fuzz(func(t *testing.T, body []byte) {
		verdict := fixture.register(context.Background(), body)
		var edited serviceRequest
		if verdict.Body != nil && (json.Unmarshal(verdict.Body, &edited) != nil || edited.Connect.SidecarService.Address != nodeIP) {
			t.Errorf("the edit is %s", verdict.Body)
		}
		if lines := fixture.lines(); verdict.Status != 0 || strings.Contains(lines, "internal error") {
			t.Errorf("the verdict is %d, and the decisions %q", verdict.Status, lines)
		}
	})
}
