package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/hashicorp/consul/api"

	"connectguard/internal/config"
	"connectguard/internal/consul"
)

// ConsulSettings override Consul's environment variables where they are set.
type ConsulSettings struct {
	Address, TokenFile                            string
	CAFile, CAPath, CertFile, KeyFile, ServerName string
	// AgentPort is the API's port on the other agents; by default that of Address.
	AgentPort int
	// PlaintextToken lets the token go to other agents without TLS, although it
	// does not leave this host on its way to Address.
	PlaintextToken bool
}

// Consul is one Consul agent's API.
type Consul struct {
	API     *api.Client
	Address config.Endpoint

	base      api.Config
	settings  ConsulSettings
	token     string
	withheld  bool
	transport *http.Transport
	client    *http.Client
	origin    string // what comes before /v1 in a URL
}

// NewConsul returns the agent that the settings and the environment name. It does not connect.
func NewConsul(settings ConsulSettings) (*Consul, error) {
	base := api.DefaultConfig()
	files := &base.TLSConfig
	files.CAFile, files.CAPath = cmp.Or(settings.CAFile, files.CAFile), cmp.Or(settings.CAPath, files.CAPath)
	files.CertFile, files.KeyFile = cmp.Or(settings.CertFile, files.CertFile), cmp.Or(settings.KeyFile, files.KeyFile)
	files.Address = cmp.Or(settings.ServerName, files.Address)
	secure, err := api.SetupTLSConfig(files)
	if err != nil {
		return nil, fmt.Errorf("load the TLS files for Consul: %w; check CONSUL_CACERT, CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY", err)
	}
	token, err := readToken(base.Token, cmp.Or(settings.TokenFile, base.TokenFile))
	if err != nil {
		return nil, fmt.Errorf("read Consul's token: %w", err)
	}

	address := config.Endpoint(strings.TrimSpace(cmp.Or(settings.Address, base.Address)))
	if address.Scheme() == "" || (address.Scheme() == "http" && base.Scheme == "https") {
		address = config.Endpoint(base.Scheme + "://" + address.Addr())
	}
	if err := checkURL(string(address)); err != nil {
		return nil, fmt.Errorf("the address of Consul %w; set CONSUL_HTTP_ADDR or -consul-address to one such as 127.0.0.1:8500", err)
	}
	c := &Consul{Address: address, base: *base, settings: settings, token: token, transport: newTransport(secure)}
	return c, c.connect()
}

func readToken(token, file string) (string, error) {
	token, err := config.Consul{Token: strings.TrimSpace(token), TokenFile: file}.ReadToken()
	if bad, ok := errors.AsType[*config.Error](err); ok {
		return "", fmt.Errorf("%s %s", bad.Value, bad.Problem)
	}
	return token, err
}

func checkURL(address string) error {
	parsed, err := url.Parse(address)
	switch {
	case err != nil: // not quoted: it may hold a password
		return errors.New("is no URL")
	case parsed.Scheme == "unix" && parsed.Path != "":
	case (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.Host == "":
		return fmt.Errorf("is %q, which is no http://, https:// or unix:// address", parsed.Redacted())
	}
	return nil
}

func (c *Consul) connect() (err error) {
	settings := c.base
	settings.Address, settings.Scheme, settings.TokenFile = string(c.Address), "http", ""
	c.origin = strings.TrimSuffix(string(c.Address), "/")
	if c.Address.Network() == "unix" {
		settings.Address, c.origin, c.transport.Proxy = "localhost", "http://localhost", nil
		c.transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", c.Address.Addr())
		}
	}
	c.client = &http.Client{Transport: tokenTransport{c.token, c.transport}, CheckRedirect: keepRedirect}
	settings.HttpClient = c.client
	c.API, err = api.NewClient(&settings)
	return err
}

// tokenTransport has the last word on the token, as the library would fall back
// on the environment's.
type tokenTransport struct {
	token string
	next  http.RoundTripper
}

func (t tokenTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Header.Del("X-Consul-Token")
	if t.token != "" {
		request.Header.Set("X-Consul-Token", t.token)
	}
	return t.next.RoundTrip(request)
}

// Agent returns another agent of the cluster, at an address that gossip gave.
// Close it after use.
func (c *Consul) Agent(host string) (*Consul, error) {
	scheme, port := "http", "8500"
	if c.Address.TLS() {
		scheme, port = "https", "8501"
	}
	ownHost, ownPort, err := net.SplitHostPort(c.Address.Addr())
	if _, numberErr := strconv.Atoi(ownPort); err == nil && numberErr == nil {
		port = ownPort
	}
	if c.settings.AgentPort != 0 {
		port = strconv.Itoa(c.settings.AgentPort)
	}

	other := *c
	other.Address = config.Endpoint(scheme + "://" + net.JoinHostPort(host, port))
	other.transport = newTransport(c.transport.TLSClientConfig.Clone())
	if secure := other.transport.TLSClientConfig; secure.ServerName == "" && c.Address.Local() {
		secure.ServerName = ownHost // the certificates that Consul makes name localhost, not the node
	}
	if c.Address.Local() && !other.Address.TLS() && !other.Address.Local() && !c.settings.PlaintextToken {
		other.token, other.base.HttpAuth, other.withheld = "", nil, c.token != ""
	}
	return &other, other.connect()
}

// Close ends the idle connections.
func (c *Consul) Close() { c.transport.CloseIdleConnections() }

// HasToken reports whether calls carry a token.
func (c *Consul) HasToken() bool { return c.token != "" }

// Get decodes one read into out, whose names must have the case of Consul's. Of
// the options it takes AllowStale, Namespace and Partition. It reports whether
// Consul says that ACLs cut the answer.
func (c *Consul) Get(ctx context.Context, path string, options api.QueryOptions, out any) (cut bool, err error) {
	query := url.Values{}
	for name, value := range map[string]string{"ns": cmp.Or(options.Namespace, c.base.Namespace), "partition": cmp.Or(options.Partition, c.base.Partition)} {
		if value != "" {
			query.Set(name, value)
		}
	}
	if options.AllowStale {
		query.Set("stale", "")
	}
	target := c.origin + (&url.URL{Path: path, RawQuery: query.Encode()}).String()
	err = withRetries(ctx, func(ctx context.Context) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, target, nil)
		if err != nil {
			return err
		}
		if login := c.base.HttpAuth; login != nil {
			request.SetBasicAuth(login.Username, login.Password)
		}
		header, err := read(c.client.Do, request, out)
		if refused, ok := errors.AsType[refusal](err); ok {
			err = api.StatusError{Code: refused.status, Body: refused.body}
		}
		cut = header.Get("X-Consul-Results-Filtered-By-ACLs") == "true"
		return c.Explain(consul.Failed(path, err))
	})
	return cut, err
}

// Put makes one write, and never repeats it.
func (c *Consul) Put(ctx context.Context, path string, options api.WriteOptions, in, out any) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return c.Explain(consul.Put(ctx, c.API, path, options, in, out))
}

// Explain adds what to try to an error from package consul.
func (c *Consul) Explain(err error) error {
	if err == nil {
		return nil
	}
	explained := &Error{what: err.Error(), cause: err}
	answer, answered := errors.AsType[api.StatusError](err)
	explained.Status = answer.Code
	switch {
	case answer.Code == http.StatusForbidden && c.withheld:
		explained.try = "the token does not go to other agents without TLS unless you pass -plaintext-token"
	case answer.Code == http.StatusForbidden:
		explained.try = "set CONSUL_HTTP_TOKEN to a valid token with agent:read, node:read and service:read (service:write to prune)"
	case tlsTrouble(explained.what):
		explained.try = "check the scheme in CONSUL_HTTP_ADDR, and CONSUL_CACERT, CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY"
	case strings.Contains(answer.Body, "rpc error"), strings.Contains(answer.Body, "No known Consul servers"):
		explained.try = "point CONSUL_HTTP_ADDR at an agent that reaches the servers"
	case !answered:
		explained.try = "check that CONSUL_HTTP_ADDR or -consul-address names a running Consul agent"
	}
	return explained
}
