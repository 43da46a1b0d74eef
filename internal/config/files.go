package config

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"

	"connectguard/internal/text"
)

// maxFileBytes bounds a token, key or certificate bundle.
const maxFileBytes = 4 << 20

type namedFile struct{ key, path string }

func (c Consul) tlsFiles() []namedFile {
	return []namedFile{
		{"consul.ca_file", c.CAFile}, {"consul.cert_file", c.CertFile}, {"consul.key_file", c.KeyFile},
		{"consul.listen_cert_file", c.ListenCertFile}, {"consul.listen_key_file", c.ListenKeyFile},
	}
}

// CheckFiles reads every file that the config names, and returns the first
// that is missing or malformed as an *Error.
func (c Config) CheckFiles() error {
	_, tokenErr := c.Consul.ReadToken()
	_, caErr := c.Consul.ReadCA()
	_, certErr := c.Consul.ReadClientCert()
	_, listenErr := c.Consul.ReadListenCert()
	_, dockerErr := namedFile{"docker.auth_config", c.Docker.AuthConfig}.read()
	_, podmanErr := namedFile{"podman.auth_config", c.Podman.AuthConfig}.read()
	return cmp.Or(tokenErr, caErr, certErr, listenErr, dockerErr, podmanErr)
}

// ReadToken returns the token that is in force now. As in Consul's own CLI,
// token_file wins over token.
func (c Consul) ReadToken() (string, error) {
	if c.TokenFile == "" {
		return c.Token, nil
	}
	file := namedFile{"consul.token_file", c.TokenFile}
	content, err := file.read()
	if err != nil {
		return "", err
	}
	token := strings.TrimSpace(string(content))
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", &Error{file.key, file.path, "must hold one token and nothing else, in ASCII or UTF-8"}
	}
	return token, nil
}

// ReadCA returns the certificates in ca_file, or nil for the system's.
func (c Consul) ReadCA() (*x509.CertPool, error) {
	file := namedFile{"consul.ca_file", c.CAFile}
	content, err := file.read()
	if err != nil || file.path == "" {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(content) {
		return nil, &Error{file.key, file.path, "must hold certificates in PEM form"}
	}
	return pool, nil
}

// ReadClientCert returns the certificate to show to Consul, if there is one.
func (c Consul) ReadClientCert() ([]tls.Certificate, error) {
	return readKeyPair(namedFile{"consul.cert_file", c.CertFile}, namedFile{"consul.key_file", c.KeyFile})
}

// ReadListenCert returns the certificate that the gate shows, if there is one.
func (c Consul) ReadListenCert() ([]tls.Certificate, error) {
	return readKeyPair(namedFile{"consul.listen_cert_file", c.ListenCertFile}, namedFile{"consul.listen_key_file", c.ListenKeyFile})
}

func readKeyPair(cert, key namedFile) ([]tls.Certificate, error) {
	certPEM, certErr := cert.read()
	keyPEM, keyErr := key.read()
	if err := cmp.Or(certErr, keyErr); err != nil || cert.path == "" {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return nil, &Error{cert.key, cert.path, fmt.Sprintf("must be a PEM certificate whose key is in %s (%v)", key.key, err)}
	}
	return []tls.Certificate{pair}, nil
}

// read returns nothing for a file that is not set.
func (f namedFile) read() ([]byte, error) {
	if f.path == "" {
		return nil, nil
	}
	content, err := readRegular(f.path)
	if err != nil {
		return nil, &Error{f.key, f.path, fmt.Sprintf("must be a readable file (%v)", err)}
	}
	return []byte(text.WithoutBOM(string(content))), nil
}

func readRegular(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a FIFO must not hang us
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxFileBytes {
		return nil, fmt.Errorf("not a regular file of at most %d MiB", maxFileBytes>>20)
	}
	return io.ReadAll(io.LimitReader(file, maxFileBytes))
}
