// Package remote connects the operator's commands to a cluster's Nomad and Consul
// APIs. It takes the environment that the nomad and consul CLIs take, bounds
// every call in time, and turns a failure into one line that says what to try.
package remote

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"strings"
	"time"
)

const (
	// Connections is the most that one agent is asked to hold. A Consul agent
	// allows 200 per address and a Nomad agent 100, shared with all else on a host.
	Connections = 8

	dialTimeout = 3 * time.Second
	callTimeout = 30 * time.Second
	// A busy agent answers 429 or resets the connection; both pass quickly.
	attempts   = 3
	retryPause = 250 * time.Millisecond
)

// Error is a failed call and what to try about it.
type Error struct {
	// Status is the HTTP status, or 0 if there was no answer.
	Status int
	what   string
	try    string
	cause  error
}

func (e *Error) Unwrap() error { return e.cause }

func (e *Error) Error() string {
	if e.try == "" {
		return e.what
	}
	return e.what + "; " + e.try
}

// Status returns the HTTP status behind an error from this package, or 0.
func Status(err error) int {
	if failed, ok := errors.AsType[*Error](err); ok {
		return failed.Status
	}
	return 0
}

// TimedOut reports whether the peer was silent, as it is behind a firewall.
func TimedOut(err error) bool {
	failed, ok := errors.AsType[net.Error](err)
	return ok && failed.Timeout()
}

func newTransport(settings *tls.Config) *http.Transport {
	return &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: dialTimeout}).DialContext,
		TLSClientConfig:     settings,
		TLSHandshakeTimeout: 10 * time.Second,
		MaxConnsPerHost:     Connections,
		MaxIdleConnsPerHost: Connections,
	}
}

// keepRedirect follows none: it would take the token along.
func keepRedirect(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }

// withRetries repeats a read that an overloaded agent turned away.
func withRetries(ctx context.Context, try func(context.Context) error) error {
	for attempt := 1; ; attempt++ {
		call, cancel := context.WithTimeout(ctx, callTimeout)
		err := try(call)
		cancel()
		busy := Status(err) == http.StatusTooManyRequests || (err != nil && strings.Contains(err.Error(), "connection reset"))
		if !busy || attempt == attempts || Pause(ctx, time.Duration(attempt)*retryPause) != nil {
			return err
		}
	}
}

// Pause waits, or returns the context's error if that ends first.
func Pause(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// tlsTrouble reports whether an error, or an answer's body, points at TLS settings.
func tlsTrouble(message string) bool {
	for _, sign := range []string{"tls:", "x509:", "HTTPS server", "HTTPS client", "malformed HTTP response"} {
		if strings.Contains(message, sign) {
			return true
		}
	}
	return false
}
