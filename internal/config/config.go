// Package config is the plugin's config block: its schema, its defaults and the
// checks that keep a gate from being weaker than what it stands before.
package config

import (
	"cmp"
	"fmt"
	"strconv"
)

// DefaultStateDir is on a tmpfs, so that a reboot clears what it also ended.
const DefaultStateDir = "/run/connectguard"

// Policy says what to do about a finding at task start.
type Policy string

// The policies.
const (
	Rewrite Policy = "rewrite"
	Refuse  Policy = "refuse"
	Warn    Policy = "warn"
)

// Config is the plugin's config block. The JSON names are the HCL keys.
type Config struct {
	OnBadAddress  Policy     `json:"on_bad_address"`
	OnOldEnvoy    Policy     `json:"on_old_envoy"`
	OnError       Policy     `json:"on_error"`
	Advertise     string     `json:"advertise"`
	StateDir      string     `json:"state_dir"`
	EnvoyPaths    []string   `json:"envoy_paths"`
	MetricsListen string     `json:"metrics_listen"`
	Consul        Consul     `json:"consul"`
	Docker        Engine     `json:"docker"`
	Podman        Engine     `json:"podman"`
	Exempt        Exemptions `json:"exempt"`
}

// Consul is the local Consul agent and the gate before it.
type Consul struct {
	Listen         Endpoint `json:"listen"`
	Address        Endpoint `json:"address"`
	Token          string   `json:"token"`
	TokenFile      string   `json:"token_file"`
	CAFile         string   `json:"ca_file"`
	CertFile       string   `json:"cert_file"`
	KeyFile        string   `json:"key_file"`
	TLSServerName  string   `json:"tls_server_name"`
	ListenCertFile string   `json:"listen_cert_file"`
	ListenKeyFile  string   `json:"listen_key_file"`
}

// Engine is a container engine and the gate before it.
type Engine struct {
	Listen   Endpoint `json:"listen"`
	Endpoint Endpoint `json:"endpoint"`
	// AuthConfig and AuthHelper give the credentials for pulling a replacement
	// image, as `config` and `helper` do in the auth block of Nomad's driver.
	AuthConfig string `json:"auth_config"`
	AuthHelper string `json:"auth_helper"`
}

// GateName is "consul", "docker" or "podman".
type GateName string

// The gates.
const (
	ConsulGate GateName = "consul"
	DockerGate GateName = "docker"
	PodmanGate GateName = "podman"
)

// Gate is where one gate listens and what it stands before.
type Gate struct {
	Name     GateName
	Listen   Endpoint
	Upstream Endpoint
	// NomadSetting is the key in Nomad's config that must name Listen.
	NomadSetting string
}

// AllGates returns every gate, on or off. One that is off has no Listen.
func (c Config) AllGates() []Gate {
	return []Gate{
		{ConsulGate, c.Consul.Listen, c.Consul.Address, "Nomad's consul.address"},
		{DockerGate, c.Docker.Listen, c.Docker.Endpoint, `the endpoint in plugin "docker"`},
		{PodmanGate, c.Podman.Listen, c.Podman.Endpoint, `the socket_path in plugin "nomad-driver-podman"`},
	}
}

// Gates returns the gates that are on.
func (c Config) Gates() []Gate {
	var gates []Gate
	for _, gate := range c.AllGates() {
		if gate.Listen != "" {
			gates = append(gates, gate)
		}
	}
	return gates
}

// Error is a wrong setting. It prints as one line.
type Error struct {
	Key, Value string
	// Problem says what is wrong with the value and what is allowed.
	Problem string
}

func (e *Error) Error() string { return fmt.Sprintf("%s = %q: %s", e.Key, e.Value, e.Problem) }

// Resolve fills in the defaults, some from the environment variables that
// Consul's and Docker's own clients read, and checks the result without I/O
// beyond following symlinks. It returns the first wrong setting as an *Error.
func Resolve(written Config, getenv func(string) string) (Config, error) {
	c := written
	c.OnBadAddress = cmp.Or(c.OnBadAddress, Rewrite)
	c.OnOldEnvoy = cmp.Or(c.OnOldEnvoy, Rewrite)
	c.OnError = cmp.Or(c.OnError, Warn)
	c.StateDir = cmp.Or(c.StateDir, DefaultStateDir)
	c.Consul = c.Consul.withDefaults(getenv)
	c.Docker.Endpoint = cmp.Or(c.Docker.Endpoint, c.Docker.inherit(getenv("DOCKER_HOST")), "unix:///var/run/docker.sock")
	c.Podman.Endpoint = cmp.Or(c.Podman.Endpoint, "unix:///run/podman/podman.sock")
	if err := c.check(); err != nil {
		return Config{}, err
	}
	return c, nil
}

// inherit takes an endpoint from the environment, unless nothing asked for one
// and it is of a kind, such as ssh://, that would only stop the agent.
func (e Engine) inherit(fromEnv string) Endpoint {
	if endpoint := Endpoint(fromEnv); e.Listen != "" || endpoint.problem("unix", "tcp") == "" {
		return endpoint
	}
	return ""
}

func (c Consul) withDefaults(getenv func(string) string) Consul {
	c.Address = cmp.Or(c.Address, Endpoint(getenv("CONSUL_HTTP_ADDR")), "127.0.0.1:8500")
	if c.Token == "" && c.TokenFile == "" {
		c.Token, c.TokenFile = getenv("CONSUL_HTTP_TOKEN"), getenv("CONSUL_HTTP_TOKEN_FILE")
	}

	// The gate keeps its upstream's scheme, so one "https://" says it for both.
	envTLS, _ := strconv.ParseBool(getenv("CONSUL_HTTP_SSL"))
	if c.Address.Scheme() == "" && (envTLS || c.Listen.TLS()) {
		c.Address = "https://" + c.Address
	}
	if !c.Address.TLS() {
		return c
	}
	if c.Listen != "" && c.Listen.Scheme() == "" {
		c.Listen = "https://" + c.Listen
	}
	c.CAFile = cmp.Or(c.CAFile, getenv("CONSUL_CACERT"))
	c.TLSServerName = cmp.Or(c.TLSServerName, getenv("CONSUL_TLS_SERVER_NAME"))
	if c.CertFile == "" && c.KeyFile == "" {
		c.CertFile, c.KeyFile = getenv("CONSUL_CLIENT_CERT"), getenv("CONSUL_CLIENT_KEY")
	}
	return c
}
