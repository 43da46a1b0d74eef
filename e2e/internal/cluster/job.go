package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	nomad "github.com/hashicorp/nomad/api"
)

// A Job is one that was submitted. Methods that concern one allocation use the newest.
type Job struct {
	ID        string
	Namespace string

	cluster *Cluster
	spec    *nomad.Job
	index   uint64 // of the registration
}

// Run submits a small job. It does not wait.
func (c *Cluster) Run(t T, spec JobSpec) *Job {
	t.Helper()
	return c.RunHCL(t, spec.HCL())
}

// RunHCL submits a job file.
func (c *Cluster) RunHCL(t T, hcl string) *Job {
	t.Helper()
	return c.RunJob(t, c.ParseHCL(t, hcl))
}

// ParseHCL parses a job file, for a test to edit and pass to RunJob.
func (c *Cluster) ParseHCL(t T, hcl string) *nomad.Job {
	t.Helper()
	job, err := c.Nomad.Jobs().ParseHCL(hcl, false)
	if err != nil {
		t.Fatalf("parsing a job: %v\n%s", err, hcl)
	}
	return job
}

// RunJob submits a job.
func (c *Cluster) RunJob(t T, spec *nomad.Job) *Job {
	t.Helper()
	job := &Job{ID: *spec.ID, Namespace: "default", cluster: c, spec: spec}
	if spec.Namespace != nil {
		job.Namespace = *spec.Namespace
	}
	response, _, err := c.Nomad.Jobs().Register(spec, &nomad.WriteOptions{Namespace: job.Namespace})
	must(t, err)
	job.index = response.JobModifyIndex
	return job
}

func (j *Job) query() *nomad.QueryOptions { return &nomad.QueryOptions{Namespace: j.Namespace} }

// Allocs returns the job's allocations, newest first.
func (j *Job) Allocs() ([]*nomad.AllocationListStub, error) {
	allocs, _, err := j.cluster.Nomad.Jobs().Allocations(j.ID, false, j.query())
	return allocs, err
}

func (j *Job) newest() (*nomad.AllocationListStub, error) {
	allocs, err := j.Allocs()
	if err != nil {
		return nil, err
	}
	if len(allocs) == 0 {
		return nil, j.whyUnplaced()
	}
	return allocs[0], nil
}

func (j *Job) whyUnplaced() error {
	evals, _, err := j.cluster.Nomad.Jobs().Evaluations(j.ID, j.query())
	for _, eval := range evals {
		for group, metric := range eval.FailedTGAllocs {
			return fmt.Errorf("group %s is not placed: filtered by %v, exhausted %v", group, metric.ConstraintFiltered, metric.DimensionExhausted)
		}
	}
	return errors.Join(errors.New("there is no allocation"), err)
}

// Alloc waits until the job has an allocation, and returns it as it is now.
func (j *Job) Alloc(t T) *nomad.AllocationListStub {
	t.Helper()
	return j.await(t, "be placed", func(*nomad.AllocationListStub) error { return nil })
}

func (j *Job) await(t T, what string, check func(*nomad.AllocationListStub) error) (alloc *nomad.AllocationListStub) {
	t.Helper()
	Eventually(t, Patience, fmt.Sprintf("job %s to %s", j.ID, what), func() (err error) {
		if alloc, err = j.newest(); err != nil {
			return err
		}
		return check(alloc)
	})
	return alloc
}

// WaitRunning waits until all tasks of all wanted allocations run. It fails at once if one has failed.
func (j *Job) WaitRunning(t T) *nomad.AllocationListStub {
	t.Helper()
	return j.await(t, "run", func(*nomad.AllocationListStub) error {
		allocs, err := j.Allocs()
		allocs = slices.DeleteFunc(allocs, func(a *nomad.AllocationListStub) bool {
			return a.DesiredStatus != nomad.AllocDesiredStatusRun || a.ClientStatus == nomad.AllocClientStatusFailed && a.CreateIndex < j.index
		})
		if len(allocs) == 0 {
			return errors.Join(errors.New("no allocation is meant to run"), err)
		}
		for _, alloc := range allocs {
			if err := allRunning(alloc); err != nil {
				return err
			}
		}
		return nil
	})
}

func allRunning(alloc *nomad.AllocationListStub) error {
	if alloc.ClientStatus == nomad.AllocClientStatusFailed {
		return GiveUp(describe(alloc))
	}
	for _, state := range alloc.TaskStates {
		if state.State == "pending" || state.Failed {
			return describe(alloc)
		}
	}
	if alloc.ClientStatus != nomad.AllocClientStatusRunning {
		return describe(alloc)
	}
	return nil
}

// WaitFailed waits until the allocation has failed.
func (j *Job) WaitFailed(t T) *nomad.AllocationListStub {
	t.Helper()
	return j.await(t, "fail", func(alloc *nomad.AllocationListStub) error {
		if alloc.ClientStatus != nomad.AllocClientStatusFailed {
			return describe(alloc)
		}
		return nil
	})
}

// WaitEvent waits until the task has an event that contains part, and returns its message.
func (j *Job) WaitEvent(t T, task, part string) string {
	t.Helper()
	alloc := j.await(t, fmt.Sprintf("have the event %q on %s", part, task), func(alloc *nomad.AllocationListStub) error {
		if len(messages(alloc, task, part)) == 0 {
			return describe(alloc)
		}
		return nil
	})
	return messages(alloc, task, part)[0]
}

// Events returns the messages of the task's events that contain part, oldest first.
func (j *Job) Events(t T, task, part string) []string {
	t.Helper()
	alloc := j.Alloc(t)
	if alloc.TaskStates[task] == nil {
		t.Fatalf("job %s has no task %s: %v", j.ID, task, describe(alloc))
	}
	return messages(alloc, task, part)
}

func messages(alloc *nomad.AllocationListStub, task, part string) []string {
	var found []string
	if state := alloc.TaskStates[task]; state != nil {
		for _, event := range state.Events {
			if strings.Contains(event.DisplayMessage, part) {
				found = append(found, event.DisplayMessage)
			}
		}
	}
	return found
}

func describe(alloc *nomad.AllocationListStub) error {
	text := fmt.Sprintf("allocation %s on %s is %s", alloc.ID, alloc.NodeName, alloc.ClientStatus)
	for task, state := range alloc.TaskStates {
		text += fmt.Sprintf("\n  %s is %s: %s", task, state.State, strings.Join(messages(alloc, task, ""), " | "))
	}
	return errors.New(text)
}

// Stop stops the job, and waits until all its tasks are dead.
func (j *Job) Stop(t T) {
	t.Helper()
	_, _, err := j.cluster.Nomad.Jobs().Deregister(j.ID, false, &nomad.WriteOptions{Namespace: j.Namespace})
	must(t, err)
	Eventually(t, Patience, "job "+j.ID+" to stop", func() error {
		allocs, err := j.Allocs()
		for _, alloc := range allocs {
			if alloc.ClientStatus == nomad.AllocClientStatusPending || alloc.ClientStatus == nomad.AllocClientStatusRunning {
				return describe(alloc)
			}
		}
		return err
	})
}

// placement returns the allocation's host, and its directory there.
func (j *Job) placement(alloc *nomad.AllocationListStub) (*Host, string) {
	host := j.cluster.Host1
	if !strings.HasPrefix(alloc.NodeName, host.Name) {
		host = j.cluster.Host2
	}
	return host, filepath.Join(host.Nomad.DataDir+strings.TrimPrefix(alloc.NodeName, host.Name), "alloc", alloc.ID)
}

// AllocDir returns the allocation's directory, as a path that the test can open.
func (j *Job) AllocDir(t T) string {
	t.Helper()
	host, dir := j.placement(j.Alloc(t))
	return host.Path(dir)
}

// Logs returns a task's "stdout" or "stderr". It reads the files, so the client may be down.
func (j *Job) Logs(t T, task, stream string) string {
	t.Helper()
	prefix := filepath.Join(j.AllocDir(t), "alloc", "logs", task+"."+stream)
	var logs []byte
	for i := 0; ; i++ {
		part, err := os.ReadFile(fmt.Sprintf("%s.%d", prefix, i))
		if i > 0 && errors.Is(err, os.ErrNotExist) {
			return string(logs)
		}
		must(t, err)
		logs = append(logs, part...)
	}
}

// CountLines returns how many of the app's numbered lines a log holds, and an
// error if one is lost or doubled.
func CountLines(log string) (int, error) {
	count := 0
	for line := range strings.Lines(log) {
		if !strings.HasSuffix(line, "\n") { // still being written
			break
		}
		if line != fmt.Sprintf("line %d\n", count+1) {
			return count, fmt.Errorf("after line %d comes %q", count, line)
		}
		count++
	}
	return count, nil
}
