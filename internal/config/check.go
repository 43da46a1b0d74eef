package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"text/template"

	sockaddr "github.com/hashicorp/go-sockaddr/template"

	"connectguard/hook/rules"
)

// maxStateDir leaves room for the names of the sockets inside it.
const maxStateDir = maxSocketPath - len("/control.sock.new")

func (c Config) check() error {
	return cmp.Or(
		checkPolicy("on_bad_address", c.OnBadAddress, Rewrite, Refuse, Warn),
		checkPolicy("on_old_envoy", c.OnOldEnvoy, Rewrite, Refuse, Warn),
		checkPolicy("on_error", c.OnError, Warn, Refuse),
		checkAdvertise(c.Advertise),
		checkStateDir(c.StateDir),
		checkEnvoyPaths(c.EnvoyPaths),
		checkEndpoint("metrics_listen", Endpoint(c.MetricsListen), ""),
		c.Consul.check(),
		c.Docker.check(DockerGate),
		c.Podman.check(PodmanGate),
		c.checkSocketsDiffer(),
		c.Exempt.check(),
	)
}

func checkPolicy(key string, value Policy, allowed ...Policy) error {
	if slices.Contains(allowed, value) {
		return nil
	}
	names := make([]string, len(allowed))
	for i, policy := range allowed {
		names[i] = string(policy)
	}
	return &Error{key, string(value), "must be " + oneOf(names)}
}

func checkEndpoint(key string, value Endpoint, schemes ...string) error {
	if problem := value.problem(schemes...); value != "" && problem != "" {
		return &Error{key, string(value), problem}
	}
	return nil
}

// checkAdvertise does not run a template: its interface may come up after Nomad.
func checkAdvertise(value string) error {
	const allowed = "must be a routable IP address or a go-sockaddr template"
	if strings.Contains(value, "{{") {
		_, err := template.New("advertise").
			Funcs(sockaddr.SourceFuncs).Funcs(sockaddr.SortFuncs).Funcs(sockaddr.FilterFuncs).Funcs(sockaddr.HelperFuncs).Parse(value)
		if err != nil {
			return &Error{"advertise", value, fmt.Sprintf("%s (%v)", allowed, err)}
		}
		return nil
	}
	_, err := netip.ParseAddr(value)
	_, unroutable := rules.CheckAddress(rules.AddressFacts{Kind: rules.Sidecar, Address: value})
	if value != "" && (err != nil || unroutable) {
		return &Error{"advertise", value, allowed}
	}
	return nil
}

func checkStateDir(dir string) error {
	if !filepath.IsAbs(dir) || len(dir) > maxStateDir {
		return &Error{"state_dir", dir, fmt.Sprintf("must be an absolute path of at most %d bytes", maxStateDir)}
	}
	return nil
}

func checkEnvoyPaths(patterns []string) error {
	for _, pattern := range patterns {
		if _, err := filepath.Match(pattern, ""); err != nil || !filepath.IsAbs(pattern) {
			return &Error{"envoy_paths", pattern, `must be an absolute path or glob, such as "/opt/envoy/*/envoy"`}
		}
	}
	return nil
}

func (c Consul) check() error {
	schemes := []string{"", "http", "https", "unix"}
	if err := cmp.Or(checkEndpoint("consul.address", c.Address, schemes...), checkEndpoint("consul.listen", c.Listen, schemes...)); err != nil {
		return err
	}
	for _, file := range c.tlsFiles() {
		if file.path != "" && !c.Address.TLS() {
			return &Error{file.key, file.path, fmt.Sprintf("needs an https:// consul.address, not %q", c.Address)}
		}
	}
	switch {
	case c.CertFile != "" && c.KeyFile == "":
		return &Error{"consul.cert_file", c.CertFile, "needs consul.key_file as well"}
	case c.KeyFile != "" && c.CertFile == "":
		return &Error{"consul.key_file", c.KeyFile, "needs consul.cert_file as well"}
	case c.Listen == "":
		return nil
	}

	var problem string
	switch {
	case !c.Listen.Local():
		problem = "must be a loopback address or a unix:// socket"
	case c.Address.Network() == "unix" && c.Listen.Network() != "unix":
		problem = "must be a unix:// socket, as consul.address is: a TCP gate would open Consul to every local user"
	case c.Listen.TLS() != c.Address.TLS():
		problem = fmt.Sprintf("must be https:// exactly when consul.address (%q) is, since Nomad picks the gRPC port by the scheme", c.Address)
	case c.Listen.TLS() && (c.ListenCertFile == "" || c.ListenKeyFile == ""):
		problem = "an https:// gate needs consul.listen_cert_file and consul.listen_key_file"
	case c.CertFile != "" && c.CAFile == "":
		problem = "with consul.cert_file set, the gate needs consul.ca_file to verify its callers"
	default:
		return nil
	}
	return &Error{"consul.listen", string(c.Listen), problem}
}

func (e Engine) check(name GateName) error {
	block := string(name) + "."
	if strings.ContainsAny(e.AuthHelper, "/ ") {
		return &Error{block + "auth_helper", e.AuthHelper, `must be the end of a docker-credential-* program's name, such as "ecr-login"`}
	}
	// The engine's socket is root on the host, so its gate is never on TCP.
	return cmp.Or(checkEndpoint(block+"listen", e.Listen, "unix"), checkEndpoint(block+"endpoint", e.Endpoint, "unix", "tcp"))
}

// checkSocketsDiffer keeps a gate from calling itself or taking another's socket.
func (c Config) checkSocketsDiffer() error {
	taken := map[string]string{
		c.Consul.Address.Socket():  "consul.address (CONSUL_HTTP_ADDR when unset)",
		c.Docker.Endpoint.Socket(): "docker.endpoint (DOCKER_HOST when unset)",
		c.Podman.Endpoint.Socket(): "podman.endpoint",
	}
	if c.MetricsListen != "" {
		taken[Endpoint(c.MetricsListen).Socket()] = "metrics_listen"
	}
	for _, gate := range c.Gates() {
		key := string(gate.Name) + ".listen"
		if other, found := taken[gate.Listen.Socket()]; found {
			return &Error{key, string(gate.Listen), "must differ from " + other}
		}
		taken[gate.Listen.Socket()] = key
	}
	return nil
}
