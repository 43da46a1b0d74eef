package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"connectguard/hook/rules"
	"connectguard/internal/envoy"
	"connectguard/internal/report"
	"connectguard/internal/survey"
)

// The node meta keys from which Nomad takes a proxy's image.
var imageMetaKeys = []string{"connect.sidecar_image", "connect.gateway_image"}

// checkEnvoys judges the running proxies, and the pins that new ones would get.
func (d *doctor) checkEnvoys(ctx context.Context) {
	tooOld, target := rules.EnvoyTooOld.ID, d.options.Target
	if err := cmp.Or(d.AllocsErr, d.JobsErr); err != nil {
		d.skip("", fmt.Errorf("only Nomad can tell a proxy's version: %w", err), tooOld)
	}
	if d.FindVersions(ctx, d.Proxies, survey.VersionOptions{Exec: d.options.Exec, Target: target}) != nil {
		return
	}
	type gap struct{ node, reason string }
	gaps := map[gap][]string{}
	for _, proxy := range d.Proxies {
		switch finding, found, err := d.CheckEnvoy(proxy, target); {
		case err != nil:
			key := gap{proxy.Alloc.NodeName, err.Error()}
			gaps[key] = append(gaps[key], proxy.Service)
		case found:
			d.report.Findings = append(d.report.Findings, proxy.Place(finding))
		}
	}
	for key, services := range gaps {
		slices.Sort(services)
		d.skip(key.node, fmt.Errorf("the Envoy of %s: %s", rules.Enumerate(slices.Compact(services)), key.reason), tooOld)
	}
	d.noteForeignProxies()
	d.checkNodePins()
	if target != nil && d.AllocsErr == nil {
		d.checkJobPins(ctx, target)
	}
}

// noteForeignProxies owns up to the proxies that this Nomad does not show.
func (d *doctor) noteForeignProxies() {
	if d.AllocsErr != nil {
		return
	}
	for _, node := range slices.Sorted(maps.Keys(d.byNode)) {
		if slices.ContainsFunc(d.byNode[node], func(e *survey.Entry) bool {
			return e.Kind != "" && e.Kind != rules.Native && e.Failing == "" && e.NodeState != rules.NodeGone && d.Allocs[e.AllocID] == nil
		}) {
			d.skip(node, errors.New("it has proxies that this Nomad does not show: they are not Nomad's, another cluster's, or in a namespace that the token cannot read"), rules.EnvoyTooOld.ID)
		}
	}
}

func (d *doctor) checkNodePins() {
	for _, node := range d.ReadyNodes() {
		supported, listErr := d.Supported(node)
		if d.options.Target != nil {
			supported, listErr = survey.Supported{List: d.options.Target}, nil
		}
		for _, key := range imageMetaKeys {
			image, subject := node.Meta[key], "node meta "+key
			if image == "" || strings.Contains(image, survey.VersionVariable) {
				continue
			}
			finding, found, err := d.checkPin(subject, image, supported.List)
			if err = cmp.Or(listErr, err); err != nil {
				d.skip(node.Name, err, rules.EnvoyTooOld.ID)
			} else if found {
				finding.Fix = fmt.Sprintf("remove %s from the client's meta, or write its version as %s", key, survey.VersionVariable)
				if node.Guard.Rewrites("docker") || node.Guard.Rewrites("podman") || supported.Documented {
					finding.Severity = rules.Warning
				}
				d.add(node.Name, finding)
			}
		}
	}
}

func (d *doctor) checkJobPins(ctx context.Context, target envoy.List) {
	jobs, err := d.ReadAllJobs(ctx)
	if err != nil {
		d.skip("", fmt.Errorf("the jobs' pins: %w", err), rules.EnvoyTooOld.ID)
	}
	for _, job := range jobs {
		for _, group := range job.TaskGroups {
			for _, task := range group.Tasks {
				kind, service, isProxy := task.Proxy()
				if !isProxy {
					continue
				}
				switch finding, found, err := d.checkJobPin(kind.Describe(service), task, target); {
				case err != nil:
					d.skip("", fmt.Errorf("job %s/%s: %w", job.Namespace, job.ID, err), rules.EnvoyTooOld.ID)
				case found:
					d.report.Findings = append(d.report.Findings, report.Finding{Finding: finding, Namespace: job.Namespace, Job: job.ID})
				}
			}
		}
	}
}

func (d *doctor) checkJobPin(subject string, task survey.Task, target envoy.List) (rules.Finding, bool, error) {
	subject = "the job's " + subject
	if task.Driver == survey.GuardDriver {
		if slices.ContainsFunc(d.ReadyNodes(), func(node *survey.Node) bool { _, fits := task.Fresh(node, target); return fits }) {
			return rules.Finding{}, false, nil
		}
		return rules.Finding{
			Rule: rules.EnvoyTooOld.ID, Severity: rules.Error, Subject: subject,
			Message: fmt.Sprintf("no node has an Envoy in envoy_paths that fits %s and that the target Consul supports (%s)", subject, target),
			Fix:     fmt.Sprintf("install Envoy %s under envoy_paths, and let the task's version constraint allow it", target[0]),
		}, true, d.NodesErr
	}
	image := task.Image()
	followsNode := slices.ContainsFunc(imageMetaKeys, func(key string) bool { return image == "${meta."+key+"}" })
	if image == "" || followsNode || strings.Contains(image, survey.VersionVariable) {
		return rules.Finding{}, false, nil
	}
	finding, found, err := d.checkPin(subject, image, target)
	if finding.Rule == rules.EnvoyTooOld.ID {
		finding.Fix = fmt.Sprintf("remove the image from the job's sidecar_task, or write its version as %s", survey.VersionVariable)
	}
	return finding, found, err
}

// checkPin judges an image that nothing need be running yet.
func (d *doctor) checkPin(subject, image string, list envoy.List) (rules.Finding, bool, error) {
	version, proven := survey.TagVersion(image)
	if !proven {
		return rules.Finding{}, false, fmt.Errorf("%s pins %s, whose name does not prove an Envoy version", subject, image)
	}
	if !list.Rejects(version) {
		return rules.Finding{}, false, nil
	}
	return rules.Finding{
		Rule: rules.EnvoyTooOld.ID, Severity: rules.Error, Subject: subject, Value: version.String(),
		Message: fmt.Sprintf("%s pins Envoy %s (%s), which %s", subject, version, image, survey.Rejection(list, d.options.Target != nil)),
	}, true, nil
}
