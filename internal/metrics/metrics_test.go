package metrics

import (
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"connectguard/hook"
	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/daemon"
)

func scrape(m *Metrics) string {
	recorder := httptest.NewRecorder()
	m.Handler(func() Gauges {
		return Gauges{
			Daemon: daemon.Sighting{
				Config: config.Config{Docker: config.Engine{Listen: "unix:///gate"}},
				Status: daemon.Status{Gates: []daemon.GateStatus{{Name: config.DockerGate}}},
			},
			Upstreams: map[config.GateName]bool{config.DockerGate: true}, Envoys: map[string]int{"1.35.3": 2},
		}
	}).ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	return recorder.Body.String()
}

func TestOneFaultIsCountedOnceAcrossTheDoors(t *testing.T) {
	m := New()
	task := hook.TaskRef{AllocID: "a", Name: "sidecar"}
	loopback := rules.Finding{Rule: rules.LoopbackAddress.ID}
	for _, a := range []hook.Admission{
		{Door: "consul", Decisions: []hook.Decision{{Finding: loopback, Action: hook.Rewritten}}},
		{Door: "docker", Task: task, Decisions: []hook.Decision{{Finding: loopback, Action: hook.Rewritten, Echo: true}}},
		{Door: "consul", Decisions: []hook.Decision{{Finding: loopback, Action: hook.Warned}}},
		{Door: "docker", Task: task, Decisions: []hook.Decision{{Finding: loopback, Action: hook.Refused}}},
	} {
		a.Took = time.Millisecond
		m.Observe(a)
	}
	page := scrape(m)
	for _, want := range []string{
		`{action="rewrite",rule="loopback-address"} 1`, `{action="refuse",rule="loopback-address"} 1`, `{action="warn",rule="loopback-address"} 0`,
		`duration_seconds_count{door="docker"} 2`, `connectguard_gate_up{gate="docker"} 0`, `connectguard_running_envoys{version="1.35.3"} 2`,
	} {
		if !strings.Contains(page, want+"\n") {
			t.Errorf("no %s in:\n%s", want, page)
		}
	}
}

func TestAlertsAndDocsNameTheMetricsThatExist(t *testing.T) {
	m := New()
	m.Observe(hook.Admission{Door: "docker", Took: time.Millisecond})
	page := scrape(m)
	alerts, alertsErr := os.ReadFile("../../deploy/alerts.yml")
	docs, docsErr := os.ReadFile("../../docs/operations.md")
	if alertsErr != nil || docsErr != nil {
		t.Fatal(alertsErr, docsErr)
	}
	for _, name := range regexp.MustCompile(`connectguard_\w+`).FindAllString(string(alerts)+string(docs), -1) {
		if !strings.Contains(page, "# TYPE "+name+" ") {
			t.Errorf("%s is not served", name)
		}
	}
	for _, served := range regexp.MustCompile(`# TYPE (\w+)`).FindAllStringSubmatch(page, -1) {
		if !strings.Contains(string(docs), "`"+served[1]+"`") {
			t.Errorf("%s is not in the docs", served[1])
		}
	}
}
