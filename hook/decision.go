package hook

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/text"
)

// Action is what a door did about a finding.
type Action string

// The actions.
const (
	Rewritten Action = "rewrite"
	Refused   Action = "refuse"
	Warned    Action = "warn"
	// Waiting is no verdict: it tells a task why its start is slow.
	Waiting Action = "wait"
)

// The keys in the details of a task event.
const (
	DetailRule   = "connectguard_rule"
	DetailAction = "connectguard_action"
	// DetailEnvoy is the version that runs after the action.
	DetailEnvoy = "connectguard_envoy"
	// DetailReplacement is the image or address that was, or at a restart would
	// be, used in place of the job's.
	DetailReplacement = "connectguard_replacement"
)

// Decision is a finding and what was done about it.
type Decision struct {
	Finding rules.Finding `json:"finding"`
	Action  Action        `json:"action"`
	// Outcome is the action in words.
	Outcome     string `json:"outcome"`
	Envoy       string `json:"envoy,omitempty"`
	Replacement string `json:"replacement,omitempty"`
	// Passing marks a refusal whose cause may go away by itself.
	Passing bool `json:"passing,omitempty"`
	// Echo marks the Consul gate's decision, repeated where the task's name is known.
	Echo bool `json:"echo,omitempty"`
}

// Line is the decision as the task's owner reads it.
func (d Decision) Line() string { return d.Finding.Line(d.Outcome) }

// Details returns the same for programs.
func (d Decision) Details() map[string]string {
	details := map[string]string{DetailRule: string(d.Finding.Rule), DetailAction: string(d.Action)}
	if d.Envoy != "" {
		details[DetailEnvoy] = d.Envoy
	}
	if d.Replacement != "" {
		details[DetailReplacement] = d.Replacement
	}
	return details
}

// Door says where an admission was decided: a gate's name, or one of these.
type Door string

// The doors that are not gates.
const (
	StartTaskDoor Door = "driver"
	// WatchDoor reports on tasks that already run.
	WatchDoor Door = "watch"
)

// Admission is the passage of one Connect task, or its registration, through a
// door. With no decisions, nothing was wrong.
type Admission struct {
	Door Door `json:"door"`
	// Task has no Name at the Consul gate, which cannot know it.
	Task      TaskRef    `json:"task"`
	Decisions []Decision `json:"decisions,omitempty"`
	// Took is zero for a notice that is not the admission's result.
	Took time.Duration `json:"took,omitempty"`
}

// Refusal is the error of a task that must not start.
type Refusal struct {
	Message string
	// Passing means that Nomad should try again, under the job's restart policy.
	Passing bool
}

func (r *Refusal) Error() string { return r.Message }

// refusal joins the refusals among the decisions. It is nil if there are none.
func refusal(decisions []Decision) *Refusal {
	var lines []string
	passing := true
	for _, d := range decisions {
		if d.Action == Refused {
			lines = append(lines, d.Line())
			passing = passing && d.Passing
		}
	}
	if len(lines) == 0 {
		return nil
	}
	return &Refusal{strings.Join(lines, "; "), passing}
}

func (g *Guard) publish(a Admission) {
	a.Log(g.log)
	g.report(a)
}

// Allowed reports whether this door found nothing wrong.
func (a Admission) Allowed() bool {
	return !slices.ContainsFunc(a.Decisions, func(d Decision) bool { return !d.Echo })
}

// Log writes one line per decision.
func (a Admission) Log(log hclog.Logger) {
	where := []any{"door", string(a.Door), "alloc_id", a.Task.AllocID, "task", text.Clip(a.Task.Name, 200)}
	for _, d := range a.Decisions {
		level := hclog.Warn
		if d.Action == Rewritten || d.Action == Waiting {
			level = hclog.Info
		}
		if !d.Echo {
			log.Log(level, d.Line(), append(where, "rule", string(d.Finding.Rule), "action", string(d.Action))...)
		}
	}
	if a.Allowed() {
		log.Info("allowed", where...)
	}
}

func (g *Guard) exempt(task TaskRef, ids ...rules.ID) bool {
	return !slices.ContainsFunc(ids, func(id rules.ID) bool { return !g.config.Exempt.Covers(task.Namespace, task.JobID, id) })
}

// factError is why a fact could not be had, with what to do about it.
type factError struct {
	error
	fix string
}

func (e *factError) Unwrap() error { return e.error }

func fixFor(cause error, otherwise string) string {
	if known, ok := errors.AsType[*factError](cause); ok {
		return known.fix
	}
	return otherwise
}

// unchecked applies on_error to an aspect of a task that could not be checked.
func (g *Guard) unchecked(task TaskRef, subject, aspect string, cause error) []Decision {
	if g.exempt(task, rules.CouldNotCheck.ID) {
		return nil
	}
	fix := fixFor(cause, "check that the container engine is up and not overloaded")
	d := Decision{Finding: rules.Unchecked(subject, aspect, cause, fix), Action: Warned, Outcome: "Started unchecked"}
	if g.config.OnError == config.Refuse {
		d.Action, d.Outcome, d.Passing = Refused, `Refused for now, as on_error is "refuse"`, true
	}
	return []Decision{d}
}
