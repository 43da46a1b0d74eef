package survey

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"connectguard/hook"
	"connectguard/hook/rules"
)

// allocsPerPage bounds the memory that one answer takes.
const allocsPerPage = 500

// Alloc is a Nomad allocation.
type Alloc struct {
	ID, Name, Namespace, JobID, TaskGroup, NodeID, NodeName string
	ClientStatus, DesiredStatus                             string
	// NextAllocation is the one that replaced it.
	NextAllocation string
	// Migrate is set when it was stopped so that another takes its place.
	DesiredTransition struct{ Migrate bool }
	JobVersion        uint64
	CreateTime        int64
	TaskStates        map[string]TaskState
}

// TaskState is the state of one task.
type TaskState struct {
	State     string
	Failed    bool
	Restarts  uint64
	StartedAt time.Time
	Events    []Event
}

// Running reports whether the task runs.
func (t TaskState) Running() bool { return t.State == "running" }

// Event is a task event.
type Event struct {
	Type, DisplayMessage string
	Time                 int64
	Details              struct {
		Image       string      `json:"image"`
		Rule        rules.ID    `json:"connectguard_rule"`
		Action      hook.Action `json:"connectguard_action"`
		Envoy       string      `json:"connectguard_envoy"`
		Replacement string      `json:"connectguard_replacement"`
	}
}

// Wanted reports whether Nomad means the allocation to run.
func (a *Alloc) Wanted() bool { return a.DesiredStatus == api.AllocDesiredStatusRun }

func (a *Alloc) state() rules.AllocState {
	switch a.ClientStatus {
	case api.AllocClientStatusComplete, api.AllocClientStatusFailed:
		return rules.AllocFinished
	case api.AllocClientStatusLost, api.AllocClientStatusUnknown:
		return rules.AllocLost
	}
	return rules.AllocLive
}

func (a *Alloc) runs() bool {
	return a.Wanted() && (a.ClientStatus == api.AllocClientStatusRunning || a.ClientStatus == api.AllocClientStatusPending)
}

func (s *Survey) readAllocs(ctx context.Context) error {
	allocs := map[string]*Alloc{}
	query := s.query(api.AllNamespacesNamespace)
	query.Set("per_page", strconv.Itoa(allocsPerPage))
	query.Set("task_states", strconv.FormatBool(s.options.Jobs))
	for {
		s.Progress("reading Nomad's allocations: %d", len(allocs))
		var page []Alloc
		next, err := s.Nomad.Get(ctx, "/v1/allocations", "read-job", query, &page)
		if err != nil {
			return err
		}
		for _, alloc := range page {
			if !alloc.runs() {
				alloc.TaskStates = nil
			}
			allocs[alloc.ID] = &alloc
		}
		switch next {
		case "":
			s.Allocs = allocs
			return nil
		case query.Get("next_token"):
			return errors.New("the list of allocations from Nomad does not end")
		}
		query.Set("next_token", next)
	}
}

// ReadAllocs returns the allocations of a job as they are now.
func (s *Survey) ReadAllocs(ctx context.Context, namespace, job string) ([]*Alloc, error) {
	var allocs []*Alloc
	_, err := s.Nomad.Get(ctx, "/v1/job/"+url.PathEscape(job)+"/allocations", "read-job", s.query(namespace), &allocs)
	return slices.DeleteFunc(allocs, func(a *Alloc) bool { return a == nil }), err
}

// Filter chooses allocations. An empty field matches all.
type Filter struct {
	Namespace, Job string
	// Node is a node's name, or its id, or the 8 characters of that which Nomad shows.
	Node string
}

// Matches reports whether the allocation is chosen.
func (f Filter) Matches(a *Alloc) bool {
	return (f.Namespace == "" || f.Namespace == api.AllNamespacesNamespace || f.Namespace == a.Namespace) &&
		(f.Job == "" || f.Job == a.JobID) &&
		(f.Node == "" || f.Node == a.NodeName || (len(f.Node) >= 8 && strings.HasPrefix(a.NodeID, f.Node)))
}
