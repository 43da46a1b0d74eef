package remote

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/nomad/api"

	"connectguard/internal/text"
)

const (
	execTimeout    = 10 * time.Second
	maxOutputBytes = 16 << 10
)

// NomadSettings override Nomad's environment variables where they are set.
type NomadSettings struct {
	Address, Region, TokenFile                    string
	CAFile, CAPath, CertFile, KeyFile, ServerName string
	SkipVerify                                    bool
}

// Nomad is a Nomad region's API.
type Nomad struct {
	api    *api.Client
	config api.Config
}

// The library tries a task's node directly before it lets the agent forward. No
// time for that keeps the token on the path that the operator chose.
var throughTheAgent = sync.OnceFunc(func() { api.ClientConnTimeout = time.Nanosecond })

// NewNomad returns the API that the settings and the environment name. It does not connect.
func NewNomad(settings NomadSettings) (_ *Nomad, err error) {
	throughTheAgent()
	base := api.DefaultConfig()
	base.Address, base.Region = strings.TrimSpace(cmp.Or(settings.Address, base.Address)), cmp.Or(settings.Region, base.Region)
	base.Namespace = "" // each call names its own
	if err := checkURL(base.Address); err != nil {
		return nil, fmt.Errorf("the address of Nomad %w; set NOMAD_ADDR or -address to one such as http://127.0.0.1:4646", err)
	}
	if base.SecretID, err = readToken(base.SecretID, settings.TokenFile); err != nil {
		return nil, fmt.Errorf("read Nomad's token: %w", err)
	}
	files := base.TLSConfig
	files.CACert, files.CAPath = cmp.Or(settings.CAFile, files.CACert), cmp.Or(settings.CAPath, files.CAPath)
	files.ClientCert, files.ClientKey = cmp.Or(settings.CertFile, files.ClientCert), cmp.Or(settings.KeyFile, files.ClientKey)
	files.TLSServerName, files.Insecure = cmp.Or(settings.ServerName, files.TLSServerName), settings.SkipVerify || files.Insecure
	if !strings.HasPrefix(base.Address, "unix://") { // the library has its own client for a socket
		base.HttpClient = &http.Client{Transport: newTransport(&tls.Config{MinVersion: tls.VersionTLS12}), CheckRedirect: keepRedirect}
		if err := api.ConfigureTLS(base.HttpClient, files); err != nil {
			return nil, fmt.Errorf("load the TLS files for Nomad: %w; check NOMAD_CACERT, NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY", err)
		}
	}
	written := *base // NewClient changes it
	client, err := api.NewClient(base)
	if err != nil {
		return nil, fmt.Errorf("make a Nomad client: %w", err)
	}
	return &Nomad{client, written}, nil
}

// Get decodes one read into out, whose names must have the case of Nomad's, and
// returns the token of the next page, if any. Escape the path's segments. A
// denial is explained with needs, the capability that the call takes.
func (n *Nomad) Get(ctx context.Context, path, needs string, query url.Values, out any) (next string, err error) {
	origin := strings.TrimSuffix(n.config.Address, "/")
	if strings.HasPrefix(origin, "unix://") {
		origin = "http://localhost"
	}
	target := origin + path + "?" + query.Encode()
	if n.config.Region != "" {
		target += "&region=" + url.QueryEscape(n.config.Region)
	}
	err = withRetries(ctx, func(ctx context.Context) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, target, nil)
		if err != nil {
			return err
		}
		if n.config.SecretID != "" {
			request.Header.Set("X-Nomad-Token", n.config.SecretID)
		}
		if login := n.config.HttpAuth; login != nil {
			request.SetBasicAuth(login.Username, login.Password)
		}
		header, err := read(n.api.Raw().Do, request, out)
		next = header.Get("X-Nomad-NextToken")
		return explainNomad(err, path, needs)
	})
	return next, err
}

// TaskRef names one task of an allocation.
type TaskRef struct{ Namespace, AllocID, NodeID, Task string }

func (t TaskRef) alloc() *api.Allocation { return &api.Allocation{ID: t.AllocID, NodeID: t.NodeID} }

func (t TaskRef) options(ctx context.Context) *api.QueryOptions {
	return (&api.QueryOptions{Namespace: t.Namespace}).WithContext(ctx)
}

// Restart restarts one task in place. It returns once the task has exited.
func (n *Nomad) Restart(ctx context.Context, task TaskRef) error {
	return explainNomad(n.api.Allocations().Restart(task.alloc(), task.Task, task.options(ctx)), "the restart", "alloc-lifecycle")
}

// Stop stops a task's allocation, which makes Nomad place a new one.
func (n *Nomad) Stop(ctx context.Context, task TaskRef) error {
	_, err := n.api.Allocations().Stop(task.alloc(), task.options(ctx))
	return explainNomad(err, "the stop", "alloc-lifecycle")
}

// Stderr returns the end of a task's standard error.
func (n *Nomad) Stderr(ctx context.Context, task TaskRef) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, execTimeout)
	defer cancel()
	options := task.options(ctx)
	options.Params = map[string]string{"task": task.Task, "type": "stderr", "plain": "true", "origin": "end", "offset": strconv.Itoa(maxOutputBytes)}
	body, err := n.api.Raw().Response("/v1/client/fs/logs/"+url.PathEscape(task.AllocID), options)
	if err != nil {
		return "", explainNomad(err, "the log request", "read-logs")
	}
	defer body.Close()
	tail, err := io.ReadAll(io.LimitReader(body, 2*maxOutputBytes))
	return string(tail), explainNomad(err, "the log request", "read-logs")
}

// Exec runs a command in a task, and returns its output and exit status.
func (n *Nomad) Exec(ctx context.Context, task TaskRef, command ...string) (string, int, error) {
	ctx, cancel := context.WithTimeout(ctx, execTimeout)
	defer cancel()
	var output boundedBuffer
	type exit struct {
		status int
		err    error
	}
	exited := make(chan exit, 1)
	go func() { // the library's handshake heeds no context
		status, err := n.api.Allocations().Exec(ctx, task.alloc(), task.Task, false, command, strings.NewReader(""), &output, &output, nil, task.options(ctx))
		exited <- exit{status, err}
	}()
	select {
	case <-ctx.Done():
		return "", 0, explainNomad(ctx.Err(), "alloc exec", "")
	case result := <-exited:
		return output.String(), result.status, explainNomad(result.err, "alloc exec", "alloc-exec and node:read")
	}
}

// boundedBuffer keeps the start of what a job's program prints.
type boundedBuffer struct {
	mu   sync.Mutex
	kept bytes.Buffer
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.kept.Write(p[:min(len(p), maxOutputBytes-b.kept.Len())])
	return len(p), nil
}

func (b *boundedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.kept.String()
}

func explainNomad(err error, call, needs string) error {
	if err == nil {
		return nil
	}
	explained := &Error{cause: err, what: fmt.Sprintf("%s failed in Nomad: %s", call, text.Clip(err.Error(), 200))}
	answer, answered := errors.AsType[refusal](err)
	if unexpected, ok := errors.AsType[api.UnexpectedResponseError](err); ok {
		answer, answered = refusal{unexpected.StatusCode(), unexpected.Body()}, true
	}
	failed, unanswered := errors.AsType[*url.Error](err)
	switch {
	case answered:
		explained.Status = answer.status
		explained.what = fmt.Sprintf("Nomad answered %s with %d (%s)", call, explained.Status, text.Clip(answer.body, 200))
	case errors.Is(err, context.DeadlineExceeded):
		explained.what = fmt.Sprintf("Nomad did not answer %s in time", call)
	case unanswered:
		explained.what = fmt.Sprintf("Nomad could not be asked for %s: %v", call, failed.Err)
	}
	switch {
	// A stream is denied after its handshake, so with no status.
	case explained.Status == http.StatusForbidden, strings.Contains(err.Error(), api.PermissionDeniedErrorContent):
		explained.Status, explained.try = http.StatusForbidden, "set NOMAD_TOKEN to a valid token with "+needs
	case tlsTrouble(explained.what):
		explained.try = "check the scheme in NOMAD_ADDR, and NOMAD_CACERT, NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY"
	case unanswered, errors.Is(err, errNotJSON):
		explained.try = "check that NOMAD_ADDR or -address names a running Nomad agent"
	}
	return explained
}
