// Package consul reads from a Consul agent. The guard on a node never writes.
package consul

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/hashicorp/consul/api"

	"connectguard/internal/config"
	"connectguard/internal/text"
)

const (
	// maxConnections is per process. The agent allows 200 per address, and on
	// loopback we share those with Nomad.
	maxConnections   = 4
	maxResponseBytes = 32 << 20
)

// NewClient returns a client for the node's agent. It reads the token file anew
// for each request.
func NewClient(c config.Consul) (*api.Client, error) {
	link := NewLink(c)
	transport := &http.Transport{
		DialContext:         func(ctx context.Context, _, _ string) (net.Conn, error) { return link.Dial(ctx) },
		MaxConnsPerHost:     maxConnections,
		MaxIdleConnsPerHost: maxConnections,
		IdleConnTimeout:     90 * time.Second,
		DisableCompression:  true,
	}
	client, err := api.NewClient(&api.Config{
		Address: "consul", Scheme: "http", // the link chooses the socket and does the TLS
		HttpClient: &http.Client{
			Transport:     agentTransport{c, transport},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	})
	if err != nil {
		return nil, fmt.Errorf("make a Consul client: %w", err)
	}
	return client, nil
}

// agentTransport adds the current token and bounds the answer.
type agentTransport struct {
	config config.Consul
	next   http.RoundTripper
}

func (t agentTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	token, err := t.config.ReadToken()
	if err != nil {
		return nil, err
	}
	request = request.Clone(request.Context())
	request.Host = "localhost"
	if t.config.Address.Network() == "tcp" {
		request.Host = t.config.Address.Addr()
	}
	request.Header.Del("X-Consul-Token")
	if token != "" {
		request.Header.Set("X-Consul-Token", token)
	}
	response, err := t.next.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	response.Body = struct {
		io.Reader
		io.Closer
	}{io.LimitReader(response.Body, maxResponseBytes), response.Body}
	return response, nil
}

// Denied reports whether ACLs refused the call.
func Denied(err error) bool { return HasStatus(err, http.StatusForbidden) }

// HasStatus reports whether Consul answered the call with an HTTP status.
func HasStatus(err error, status int) bool {
	var answer api.StatusError
	return errors.As(err, &answer) && answer.Code == status
}

// Get decodes one read into out. The error names the call, in one line.
func Get(ctx context.Context, client *api.Client, path string, options api.QueryOptions, out any) error {
	_, err := Query(ctx, client, path, options, out)
	return err
}

type callError struct {
	path  string
	cause error
}

func (e *callError) Unwrap() error { return e.cause }

func (e *callError) Error() string {
	var answer api.StatusError
	var failed *url.Error
	switch {
	case errors.As(e.cause, &answer):
		return fmt.Sprintf("Consul answered %s with %d (%s)", e.path, answer.Code, text.Clip(answer.Body, 200))
	case errors.Is(e.cause, context.DeadlineExceeded):
		return fmt.Sprintf("Consul did not answer %s in time", e.path)
	case errors.As(e.cause, &failed):
		return fmt.Sprintf("Consul could not be asked for %s: %v", e.path, failed.Err)
	}
	return fmt.Sprintf("Consul's answer to %s is unreadable: %v", e.path, e.cause)
}
