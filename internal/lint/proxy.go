package lint

import (
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"connectguard/hook/rules"
	"connectguard/internal/envoy"
)

// proxy is the task that Nomad runs for a sidecar or gateway.
type proxy struct {
	service
	driver   string
	driverAt path
	// config holds what the job says. Nomad's default image is there unless discarded is set.
	config    map[string]setting
	discarded bool
	meta      map[string]string
}

type setting struct {
	value any
	at    path
}

// taskKinds are the prefixes of the Kind that Nomad gives the tasks that it injects.
var taskKinds = map[rules.Kind]string{
	rules.Sidecar: "connect-proxy:", rules.IngressGateway: "connect-ingress:",
	rules.TerminatingGateway: "connect-terminating:", rules.MeshGateway: "connect-mesh:",
}

func isProxyKind(kind string) bool {
	for _, prefix := range taskKinds {
		if strings.HasPrefix(kind, prefix) {
			return true
		}
	}
	return false
}

// proxyOf does what the servers do at submission. A job that was read back from
// them has its proxy tasks already.
func proxyOf(s service) proxy {
	p := proxy{service: s, driver: "docker", driverAt: s.path, config: map[string]setting{}}
	uses := func(driver string) bool {
		return slices.ContainsFunc(s.group.Tasks, func(t *api.Task) bool { return t != nil && t.Driver == driver })
	}
	if uses("podman") && !uses("docker") {
		p.driver = "podman"
	}
	take := func(config map[string]any, meta map[string]string, at path) {
		for key, value := range config {
			p.config[key] = setting{value, at.to("config", "Config").to(key, key)}
		}
		if meta != nil {
			p.meta = meta
		}
	}

	injected := slices.IndexFunc(s.group.Tasks, func(t *api.Task) bool { return t != nil && t.Kind == taskKinds[s.kind]+s.name })
	if injected >= 0 {
		task := s.group.Tasks[injected]
		at := s.groupPath.at("task", "Tasks", injected, task.Name)
		p.driver, p.driverAt, p.discarded = task.Driver, at.to("driver", "Driver"), true
		take(task.Config, task.Meta, at)
	}
	// A gateway's sidecar_task is applied only when its task is made.
	if override := s.Connect.SidecarTask; override != nil && (injected < 0 || s.kind == rules.Sidecar) {
		at := s.path.to("connect", "Connect").to("sidecar_task", "SidecarTask")
		if override.Driver != "" && override.Driver != p.driver {
			p.driver, p.driverAt, p.discarded = override.Driver, at.to("driver", "Driver"), true
			clear(p.config)
		}
		take(override.Config, override.Meta, at)
	}
	return p
}

func (c *checker) checkProxy(p proxy) {
	image, hasImage := p.config["image"]
	switch {
	case p.driver == guardDriver:
		c.checkGuardTask(p)
	case hasImage:
		c.checkImage(p, image)
	case p.driver != "docker" && p.driver != "podman":
		c.skip(p.driverAt, rules.EnvoyTooOld, "%s runs a program of its node under the %q driver; with driver = %q its version would be checked at start",
			p.subject(), p.driver, guardDriver)
	case p.discarded:
		severity := rules.Error
		if p.kind != rules.Sidecar && p.driver == "docker" { // it was every gateway's default before Nomad 1.8
			severity = rules.Warning
		}
		c.badJob(p.driverAt, severity, p.subject(), fmt.Sprintf("%s has no image: naming the %q driver discards Nomad's default config", p.subject(), p.driver),
			"remove the driver, or write out the image and args")
	}
}

const envoyVersionVar = "${NOMAD_envoy_version}"

func (c *checker) checkImage(p proxy, written setting) {
	name, isString := written.value.(string)
	if !isString || name == "" {
		c.badJob(written.at, rules.Error, p.subject(), "the image of "+p.subject()+" is empty or no string", "name an image, or remove the setting")
		return
	}
	if name == "${meta.connect.sidecar_image}" || name == "${meta.connect.gateway_image}" { // Nomad's default, written out
		return
	}
	name = c.interpolate(name, p.group.Meta, p.meta)
	if strings.Contains(name, envoyVersionVar) && !strings.Contains(name, "@") { // Consul chooses the version
		return
	}
	if unresolved(name) {
		c.skip(written.at, rules.EnvoyTooOld, "the image of %s, %s, is decided only when the task starts", p.subject(), name)
		return
	}

	image, err := envoy.ParseImage(strings.TrimPrefix(strings.TrimPrefix(name, "docker://"), "https://"))
	version, proven := image.TagVersion()
	switch {
	case err != nil:
		c.skip(written.at, rules.EnvoyTooOld, "the image of %s is not a name that says its version: %v", p.subject(), err)
	case !proven:
		c.skip(written.at, rules.EnvoyTooOld, "the name of %s, which %s runs, does not prove an Envoy version; the gate asks the image when the task starts", name, p.subject())
	case len(c.target) == 0:
		c.skip(written.at, rules.EnvoyTooOld, "%s pins Envoy %s; %s", p.subject(), version, needsTarget)
	default:
		finding, found := rules.CheckEnvoy(rules.EnvoyFacts{Kind: p.kind, Service: p.name, Source: name, Version: version, Supported: c.target})
		if finding.Rule == rules.EnvoyTooOld.ID { // here the pin is surely the job's
			finding.Fix = "remove the image, or write its version as " + envoyVersionVar
		}
		if found {
			c.add(written.at, finding)
		}
	}
}

const needsTarget = "give -target-consul or -target-envoy to judge it"
