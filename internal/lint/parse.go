package lint

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/nomad/api"
	"github.com/tidwall/gjson"

	"connectguard/internal/text"
)

const (
	nomadTimeout    = time.Minute
	maxProblemBytes = 500
)

func (s *Source) isJSON() bool {
	content := strings.TrimSpace(s.content)
	return strings.HasPrefix(content, "{") || strings.HasPrefix(content, "[")
}

// isAPIJob tells the API's JSON from HCL, which also has a JSON syntax: job, then a label, then group.
func (s *Source) isAPIJob() bool {
	return s.isJSON() && (!gjson.Valid(s.content) || !gjson.Get(s.content, "job.*.group").Exists())
}

// mayDeclare is false only if the job surely has no such variable.
func (s *Source) mayDeclare(name string) bool {
	if s.isAPIJob() {
		return false
	}
	return s.fault != nil || s.body() == nil || slices.ContainsFunc(s.body().Blocks, func(block *hclsyntax.Block) bool {
		_, short := block.Body.Attributes[name]
		return (block.Type == "variable" && slices.Contains(block.Labels, name)) || (block.Type == "variables" && short)
	})
}

// parse returns the job and a way to find its lines. If the variables are
// shared with other jobs, each takes only those that it declares.
func (s *Source) parse(ctx context.Context, options Options, shared bool) (*api.Job, locator, *FileError) {
	switch {
	case s.fault != nil:
		return nil, nil, s.fault
	case strings.TrimSpace(s.content) == "":
		return nil, nil, &FileError{File: s.Name, Problem: "it is empty; give a job in HCL or JSON"}
	case s.isAPIJob():
		job, fault := decodeJob(s.Name, s.content)
		return job, jsonLocator(s.content), fault
	}
	args := []string{"job", "run", "-output", "-no-color", "-hcl2-strict=" + strconv.FormatBool(!shared)}
	for _, pair := range options.Vars {
		if name, _, _ := strings.Cut(pair, "="); s.mayDeclare(name) {
			args = append(args, "-var="+pair)
		}
	}
	for _, path := range options.VarFiles {
		args = append(args, "-var-file="+path)
	}
	output, fault := s.runNomad(ctx, args)
	if fault != nil {
		return nil, nil, fault
	}
	job, fault := decodeJob(s.Name, output)
	if fault != nil {
		fault.Line = 0 // it would be one of nomad's output
	}
	return job, hclLocator(s.body()), fault
}

func decodeJob(name, content string) (*api.Job, *FileError) {
	var either struct {
		api.Job
		Wrapped *api.Job `json:"Job"`
	}
	err := json.Unmarshal([]byte(content), &either)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, &FileError{name, lineAt(content, int(syntax.Offset)-1), fmt.Sprintf("it is not valid JSON (%v); correct the syntax", err)}
	}
	const wanted = "give one job, as `nomad job run -output` or `nomad job inspect` prints it"
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return nil, &FileError{name, lineAt(content, int(wrong.Offset)-1), fmt.Sprintf("%s cannot be a JSON %s; %s", wrong.Field, wrong.Value, wanted)}
	}
	job := &either.Job
	if either.Wrapped != nil {
		job = either.Wrapped
	}
	if err != nil || len(job.TaskGroups) == 0 {
		return nil, &FileError{File: name, Problem: "it holds no job with a task group; " + wanted}
	}
	return job, nil
}

// runNomad has Nomad's own CLI evaluate HCL. With -output it calls no server.
// The job goes by stdin, since nomad would take some file names for URLs.
func (s *Source) runNomad(ctx context.Context, args []string) (string, *FileError) {
	ctx, cancel := context.WithTimeout(ctx, nomadTimeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	command := exec.CommandContext(ctx, "nomad", append(args, "-")...)
	command.Stdin, command.Stdout, command.Stderr = strings.NewReader(s.content), &stdout, &stderr
	command.WaitDelay = time.Second
	// Of Nomad's settings only variables matter; a stale NOMAD_CACERT would fail the run.
	command.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool {
		return strings.HasPrefix(pair, "NOMAD_") && !strings.HasPrefix(pair, "NOMAD_VAR_")
	})

	err := command.Run()
	switch _, exited := errors.AsType[*exec.ExitError](err); {
	case err == nil:
		return stdout.String(), nil
	case ctx.Err() != nil:
		return "", &FileError{File: s.Name, Problem: fmt.Sprintf("nomad did not evaluate it within %v; try `nomad job run -output` on it", nomadTimeout)}
	case !exited:
		return "", &FileError{File: s.Name, Problem: fmt.Sprintf("an HCL job needs the nomad program (%v); put it on PATH, or give the job as JSON", err)}
	}
	return "", nomadFault(s.Name, stderr.String(), err)
}

var (
	nomadPreamble = regexp.MustCompile(`(?s)^.*Error parsing job file from -:\s*`)
	nomadPosition = regexp.MustCompile(`^(?:stdin:(\d+),[\d,-]+|<nil>): `)
)

// nomadFault keeps the first of Nomad's complaints, and its line.
func nomadFault(name, stderr string, exit error) *FileError {
	first, _, _ := strings.Cut(nomadPreamble.ReplaceAllString(strings.TrimSpace(stderr), ""), "\n")
	fault := &FileError{File: name}
	if m := nomadPosition.FindStringSubmatch(first); m != nil {
		fault.Line, _ = strconv.Atoi(m[1])
		first = first[len(m[0]):]
	}
	advice := "`nomad job run -output` shows all that is wrong"
	switch {
	case first == "":
		first = exit.Error()
	case strings.HasPrefix(first, "Unset variable"):
		first, _, _ = strings.Cut(first, ";")
		advice = "give it with -var, -var-file or NOMAD_VAR_<name>"
	}
	fault.Problem = fmt.Sprintf("nomad cannot read the job (%s); %s", strings.TrimSuffix(text.Clip(first, maxProblemBytes), "."), advice)
	return fault
}
