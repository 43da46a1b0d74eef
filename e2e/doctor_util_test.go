//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"connectguard/e2e/internal/cluster"
)

// cliReport is the JSON of doctor, prune and refresh, as a user's script would read it.
type cliReport struct {
	Findings []cliFinding
	Skipped  []struct{ ID, Node, Reason string }
	Entries  []struct {
		Node, Outcome, Detail string
		ServiceID             string `json:"service_id"`
	}
	Sidecars []struct{ Job, Allocation, From, To, Action, Outcome, Detail string }
	Backup   string

	cluster.Result `json:"-"`
}

type cliFinding struct{ ID, Severity, Node, Subject, Value, Message, Fix, Job string }

// operator runs the cluster commands on one host.
type operator struct {
	cluster *cluster.Cluster
	host    *cluster.Host
	env     []string
}

func operatorOn(c *cluster.Cluster, host *cluster.Host, env ...string) operator {
	return operator{c, host, env}
}

func (o operator) command(t *testing.T, args ...string) cluster.Command {
	server := fmt.Sprintf("NOMAD_ADDR=http://%s:%d", cluster.IP1, cluster.NomadServerPort)
	return cluster.Command{Args: append([]string{cluster.Binary(t)}, args...), Env: slices.Concat(o.cluster.CLIEnv(), []string{server}, o.env)}
}

func (o operator) text(t *testing.T, args ...string) cluster.Result {
	t.Helper()
	return o.host.Run(t, o.command(t, args...))
}

func (o operator) json(t *testing.T, args ...string) (r cliReport) {
	t.Helper()
	r.Result = o.text(t, append(args, "-format", "json")...)
	if err := json.Unmarshal([]byte(r.Stdout), &r); err != nil {
		t.Fatalf("%q printed no JSON (%v): %+v", args, err, r.Result)
	}
	return r
}

// await runs a command until its report passes a check.
func (o operator) await(t *testing.T, check func(cliReport) error, args ...string) (r cliReport) {
	t.Helper()
	cluster.Eventually(t, cluster.Patience, fmt.Sprintf("%q on %s", args, o.host.Name), func() error {
		r = o.json(t, args...)
		if err := check(r); err != nil {
			return fmt.Errorf("%w; exit %d with\n%s%s", err, r.ExitCode, r.Stdout, r.Stderr)
		}
		return nil
	})
	return r
}

// reports wants a finding, such as "error consul-rpc", that holds every part.
func reports(what string, parts ...string) func(cliReport) error {
	return func(r cliReport) error {
		for _, f := range r.Findings {
			line := fmt.Sprintf("node=%s job=%s %s. Fix: %s", f.Node, f.Job, f.Message, f.Fix)
			if f.Severity+" "+f.ID == what && !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) }) {
				if f.Severity == "error" && r.ExitCode != 1 {
					return fmt.Errorf("exit %d with an error", r.ExitCode)
				}
				return nil
			}
		}
		return fmt.Errorf("no %s with %q", what, parts)
	}
}

func skips(id, part string) func(cliReport) error {
	return func(r cliReport) error {
		for _, s := range r.Skipped {
			if s.ID == id && strings.Contains(s.Reason, part) {
				return nil
			}
		}
		return fmt.Errorf("%s is not skipped with %q", id, part)
	}
}

func findsNo(id string) func(cliReport) error {
	return func(r cliReport) error {
		if slices.ContainsFunc(r.Findings, func(f cliFinding) bool { return f.ID == id || id == "" }) {
			return fmt.Errorf("there is a finding %s", id)
		}
		return nil
	}
}

func (r cliReport) must(t *testing.T, checks ...func(cliReport) error) {
	t.Helper()
	for _, check := range checks {
		if err := check(r); err != nil {
			t.Fatalf("%v; exit %d with\n%s%s", err, r.ExitCode, r.Stdout, r.Stderr)
		}
	}
}

func exits(status int) func(cliReport) error {
	return func(r cliReport) error {
		if r.ExitCode != status {
			return fmt.Errorf("want exit %d", status)
		}
		return nil
	}
}

// wantOneLine wants a command to have failed with one line that holds every part.
func wantOneLine(t *testing.T, result cluster.Result, parts ...string) {
	t.Helper()
	missing := slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(result.Stderr, part) })
	if result.ExitCode != 2 || strings.Count(result.Stderr, "\n") != 1 || missing {
		t.Errorf("got %+v, want exit 2 and one line with %q", result, parts)
	}
}

func mustDo(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// inCatalog asks the server whether it has an entry.
func inCatalog(t *testing.T, c *cluster.Cluster, node, id string) bool {
	t.Helper()
	listed, _, err := c.Host1.Consul.API.Catalog().Node(node, nil)
	mustDo(t, err)
	return listed != nil && listed.Services[id] != nil
}

// registerOnAgent registers a service and waits until the catalog has it.
func registerOnAgent(t *testing.T, c *cluster.Cluster, host *cluster.Host, service *consul.AgentServiceRegistration) {
	t.Helper()
	mustDo(t, host.Consul.API.Agent().ServiceRegister(service))
	cluster.Eventually(t, cluster.Patience, service.ID+" to sync", func() error {
		if !inCatalog(t, c, host.Name, service.ID) {
			return fmt.Errorf("it is not in the catalog")
		}
		return nil
	})
}
