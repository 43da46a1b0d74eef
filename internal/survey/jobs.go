package survey

import (
	"cmp"
	"context"
	"maps"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"connectguard/hook/rules"
)

// Job is the part of a job that says what its proxies run, and where.
type Job struct {
	ID, Namespace, Type, NodePool string
	Version                       uint64
	Datacenters                   []string
	Constraints                   []constraint
	TaskGroups                    []Group
}

// Group is a task group.
type Group struct {
	Name        string
	Constraints []constraint
	Networks    []struct{ Mode string }
	Tasks       []Task
}

// Task is a task, as Nomad's servers completed it.
type Task struct {
	Name, Driver, Kind string
	// The drivers' own keys may have any type.
	Config struct {
		Image   any `json:"image"`
		Command any `json:"command"`
		Version any `json:"version"`
	}
}

type constraint struct{ LTarget, RTarget, Operand string }

type jobKey struct {
	namespace, id string
	version       uint64
}

var proxyKinds = map[string]rules.Kind{
	"connect-proxy": rules.Sidecar, "connect-ingress": rules.IngressGateway,
	"connect-terminating": rules.TerminatingGateway, "connect-mesh": rules.MeshGateway,
}

// Proxy says whether the task is a sidecar or a gateway, and of which service.
func (t Task) Proxy() (kind rules.Kind, service string, ok bool) {
	prefix, service, _ := strings.Cut(t.Kind, ":")
	kind, ok = proxyKinds[prefix]
	return kind, service, ok
}

// Image is the image as the job wrote it.
func (t Task) Image() string { return asText(t.Config.Image) }

func asText(value any) string {
	text, _ := value.(string)
	return text
}

// HostMode reports whether the group has no network namespace of its own.
func (g *Group) HostMode() bool {
	return len(g.Networks) == 0 || g.Networks[0].Mode == "" || g.Networks[0].Mode == "host"
}

// Group returns the group that an allocation runs and its job, if that was read.
func (s *Survey) Group(alloc *Alloc) (*Job, *Group) {
	if alloc == nil {
		return nil, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if job := s.jobs[alloc.jobKey()]; job != nil {
		for i := range job.TaskGroups {
			if job.TaskGroups[i].Name == alloc.TaskGroup {
				return job, &job.TaskGroups[i]
			}
		}
	}
	return nil, nil
}

func (a *Alloc) jobKey() jobKey { return jobKey{a.Namespace, a.JobID, a.JobVersion} }

// MayRunOn reports whether Nomad might place the group on a node. It knows
// pools, datacenters and equality; any other constraint counts as met.
func (j *Job) MayRunOn(group *Group, node *Node) bool {
	inDatacenter := len(j.Datacenters) == 0 || slices.ContainsFunc(j.Datacenters, func(pattern string) bool {
		matched, err := path.Match(pattern, node.Datacenter)
		return matched || err != nil
	})
	inPool := j.NodePool == "" || j.NodePool == api.NodePoolAll || j.NodePool == node.Pool
	return node.Ready && node.Eligible && inDatacenter && inPool &&
		!slices.ContainsFunc(slices.Concat(j.Constraints, group.Constraints), func(c constraint) bool {
			return slices.Contains([]string{"=", "==", "is"}, c.Operand) && node.Interpolate(c.LTarget) != node.Interpolate(c.RTarget)
		})
}

// readJobs reads each job version once, through one of its allocations: that is
// the version which runs, even when the job has moved on.
func (s *Survey) readJobs(ctx context.Context) error {
	through := map[jobKey]*Alloc{}
	for _, alloc := range s.Allocs {
		if alloc.runs() && s.options.Filter.Matches(alloc) {
			through[alloc.jobKey()] = alloc
		}
	}
	return each(ctx, s, "Nomad's jobs", slices.Collect(maps.Values(through)), func(ctx context.Context, alloc *Alloc) error {
		return unlessGone(s.ReadJobOf(ctx, alloc))
	})
}

// ReadJobOf reads the job version that an allocation runs, unless it is known.
func (s *Survey) ReadJobOf(ctx context.Context, alloc *Alloc) error {
	if job, _ := s.Group(alloc); job != nil {
		return nil
	}
	var full struct{ Job *Job }
	if _, err := s.Nomad.Get(ctx, "/v1/allocation/"+url.PathEscape(alloc.ID), "read-job", s.query(alloc.Namespace), &full); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.jobs[alloc.jobKey()] = full.Job
	return nil
}

// ReadJob returns the newest version of a job.
func (s *Survey) ReadJob(ctx context.Context, namespace, id string) (*Job, error) {
	job := new(Job)
	_, err := s.Nomad.Get(ctx, "/v1/job/"+url.PathEscape(id), "read-job", s.query(namespace), job)
	return job, err
}

// ReadAllJobs returns every job that is not stopped, sorted. That takes in the
// periodic and parameterized ones, which may have no allocation just now.
func (s *Survey) ReadAllJobs(ctx context.Context) ([]*Job, error) {
	type stub struct {
		ID, Namespace, ParentID, Status string
		Stop                            bool
	}
	var stubs []stub
	if _, err := s.Nomad.Get(ctx, "/v1/jobs", "list-jobs", s.query(api.AllNamespacesNamespace), &stubs); err != nil {
		return nil, err
	}
	stubs = slices.DeleteFunc(stubs, func(job stub) bool { return job.Stop || job.ParentID != "" })
	var jobs []*Job
	err := each(ctx, s, "Nomad's job pins", stubs, func(ctx context.Context, listed stub) error {
		job, err := s.ReadJob(ctx, listed.Namespace, listed.ID)
		if err != nil {
			return unlessGone(err)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		jobs = append(jobs, job)
		return nil
	})
	slices.SortFunc(jobs, func(a, b *Job) int { return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.ID, b.ID)) })
	return jobs, err
}
