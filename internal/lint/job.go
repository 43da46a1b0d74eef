package lint

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"connectguard/hook/rules"
	"connectguard/internal/envoy"
	"connectguard/internal/report"
)

// checker gathers the report of one job.
type checker struct {
	job    *api.Job
	file   string
	line   locator
	target envoy.List
	report report.Report
}

// service is a Connect service and its place in the job.
type service struct {
	*api.Service
	kind      rules.Kind
	name      string
	path      path
	group     *api.TaskGroup
	groupPath path
}

func (s service) subject() string { return s.kind.Describe(s.name) }

func (s service) networkMode() string {
	if len(s.group.Networks) == 0 || s.group.Networks[0] == nil {
		return "host"
	}
	return cmp.Or(s.group.Networks[0].Mode, "host")
}

func checkJob(job *api.Job, file string, line locator, target envoy.List) report.Report {
	c := &checker{job: job, file: file, line: line, target: target}
	c.checkMeta(job.Meta, nil)
	for i, group := range job.TaskGroups {
		if group != nil {
			c.checkGroup(group, path{}.at("group", "TaskGroups", i, valueOf(group.Name)))
		}
	}
	slices.SortStableFunc(c.report.Findings, func(a, b report.Finding) int { return a.Line - b.Line })
	return c.report
}

func (c *checker) checkGroup(group *api.TaskGroup, at path) {
	c.checkMeta(group.Meta, at)
	for i, written := range group.Services {
		kind, isConnect := kindOf(written)
		if !isConnect {
			continue
		}
		s := service{Service: written, kind: kind, group: group, groupPath: at, path: at.at("service", "Services", i, written.Name),
			name: cmp.Or(written.Name, c.jobID()+"-"+valueOf(group.Name))}
		if mode := s.networkMode(); kind == rules.Sidecar && mode != "bridge" && !strings.HasPrefix(mode, "cni/") {
			c.badJob(at.to("network", "Networks").to("mode", "Mode"), rules.Error, s.subject(),
				fmt.Sprintf("%s is in a group with network mode %q, so Nomad rejects the job", s.subject(), mode), `give the group network { mode = "bridge" }`)
		}
		c.checkAddress(s)
		if kind != rules.Native {
			c.checkProxy(proxyOf(s))
		}
	}
	for i, task := range group.Tasks {
		if task != nil && task.Driver == guardDriver && !isProxyKind(task.Kind) {
			subject := fmt.Sprintf("task %q", task.Name)
			c.badJob(at.at("task", "Tasks", i, task.Name).to("driver", "Driver"), rules.Error, subject,
				subject+" names the connectguard driver, which refuses all but sidecars and gateways", "name it in a service's connect { sidecar_task { ... } } instead")
		}
	}
}

func kindOf(s *api.Service) (rules.Kind, bool) {
	switch {
	case s == nil || s.Connect == nil:
		return "", false
	case s.Connect.SidecarService != nil:
		return rules.Sidecar, true
	case s.Connect.Native:
		return rules.Native, true
	case s.Connect.Gateway == nil:
		return "", false
	case s.Connect.Gateway.Terminating != nil:
		return rules.TerminatingGateway, true
	case s.Connect.Gateway.Mesh != nil:
		return rules.MeshGateway, true
	}
	return rules.IngressGateway, true
}

// checkMeta finds a pin that looks like one and is none.
func (c *checker) checkMeta(meta map[string]string, at path) {
	for _, key := range []string{"connect.sidecar_image", "connect.gateway_image"} {
		if _, found := meta[key]; found {
			c.badJob(at.to("meta", "Meta").to(key, key), rules.Warning, "meta "+key,
				key+" has no effect in a job's meta: Nomad reads it from the node's", "remove it, or set the image in sidecar_task { config { ... } }")
		}
	}
}

func (c *checker) jobID() string { return cmp.Or(valueOf(c.job.ID), valueOf(c.job.Name)) }

func (c *checker) add(at path, finding rules.Finding) {
	c.report.Findings = append(c.report.Findings, report.Finding{
		Finding: finding, Namespace: valueOf(c.job.Namespace), Job: c.jobID(), File: c.file, Line: c.line(at),
	})
}

func (c *checker) badJob(at path, severity rules.Severity, subject, message, fix string) {
	c.add(at, rules.Finding{Rule: BadJob.ID, Severity: severity, Subject: subject, Message: message, Fix: fix})
}

func (c *checker) skip(at path, rule rules.Rule, format string, args ...any) {
	c.report.Skipped = append(c.report.Skipped, report.Skipped{Rule: rule.ID, Reason: fmt.Sprintf(format, args...), File: c.file, Line: c.line(at)})
}

func valueOf(s *string) string {
	if s == nil {
		return ""
	}
	return *s
}
