package config

import (
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Endpoint is an address as Nomad's config spells one: host:port, with or
// without http://, https:// or tcp://, or unix:///path.
type Endpoint string

// maxSocketPath is the kernel's limit on a Unix socket's path.
const maxSocketPath = 107

// Scheme is the part before "://", or empty.
func (e Endpoint) Scheme() string {
	if scheme, _, found := strings.Cut(string(e), "://"); found {
		return scheme
	}
	return ""
}

// TLS reports whether the endpoint is https.
func (e Endpoint) TLS() bool { return e.Scheme() == "https" }

// Network is "unix" or "tcp", as package net takes it.
func (e Endpoint) Network() string {
	if e.Scheme() == "unix" {
		return "unix"
	}
	return "tcp"
}

// Addr is the socket's path or host:port, as package net takes it.
func (e Endpoint) Addr() string {
	addr := strings.TrimPrefix(string(e), e.Scheme()+"://")
	if e.Network() == "tcp" {
		return strings.TrimSuffix(addr, "/")
	}
	return addr
}

// Socket identifies the socket that the endpoint reaches, so that two spellings
// of one compare equal: localhost and 127.0.0.1, or /var/run and /run.
func (e Endpoint) Socket() string {
	if e.Network() == "unix" {
		return "unix://" + realPath(filepath.Clean(e.Addr()))
	}
	host, port, err := net.SplitHostPort(e.Addr())
	if err != nil {
		return string(e)
	}
	ip, err := netip.ParseAddr(host)
	switch {
	case host == "", strings.EqualFold(host, "localhost"), err == nil && ip.IsUnspecified():
		host = "127.0.0.1"
	case err == nil:
		host = ip.Unmap().String()
	}
	return "tcp://" + net.JoinHostPort(host, strings.TrimLeft(port, "0"))
}

// realPath follows the symlinks in as much of path as exists.
func realPath(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if parent := filepath.Dir(path); parent != path {
		return filepath.Join(realPath(parent), filepath.Base(path))
	}
	return path
}

// Local reports whether only this host can reach the endpoint.
func (e Endpoint) Local() bool {
	if e.Network() == "unix" {
		return true
	}
	host, _, _ := net.SplitHostPort(e.Addr())
	ip, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || (err == nil && ip.IsLoopback())
}

// problem says why the endpoint is malformed, or nothing if it is well formed
// and has one of the schemes.
func (e Endpoint) problem(schemes ...string) string {
	allowed := make([]string, len(schemes))
	for i, scheme := range schemes {
		switch scheme {
		case "":
			allowed[i] = "host:port"
		case "unix":
			allowed[i] = "unix:///absolute/path"
		default:
			allowed[i] = scheme + "://host:port"
		}
	}
	mustBe := "must be " + oneOf(allowed)
	if !slices.Contains(schemes, e.Scheme()) {
		return mustBe
	}
	if e.Network() == "unix" {
		switch {
		case !filepath.IsAbs(e.Addr()), strings.HasSuffix(e.Addr(), "/"):
			return mustBe
		case len(e.Addr()) > maxSocketPath:
			return "a socket's path may have at most " + strconv.Itoa(maxSocketPath) + " bytes"
		}
		return ""
	}
	host, port, err := net.SplitHostPort(e.Addr())
	if n, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil || n == 0 || strings.ContainsAny(host, " /@") {
		return mustBe + ", with a port from 1 to 65535"
	}
	return ""
}

func oneOf(choices []string) string {
	last := len(choices) - 1
	if last == 0 {
		return choices[0]
	}
	return strings.Join(choices[:last], ", ") + " or " + choices[last]
}
