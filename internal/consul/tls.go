package consul

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"sync"
	"time"

	"connectguard/internal/config"
)

const connectTimeout = 10 * time.Second

// Link opens connections to the agent, and gives the gate its TLS settings. It
// reads the certificates for every handshake, so that new ones apply at once.
type Link struct {
	config     config.Consul
	ca         lastGood[*x509.CertPool]
	clientCert lastGood[[]tls.Certificate]
	listenCert lastGood[[]tls.Certificate]
}

// NewLink returns a Link to the agent in c.
func NewLink(c config.Consul) *Link {
	link := &Link{config: c}
	// Read once now, so that there is something to fall back on.
	_, _ = link.ca.load(c.ReadCA)
	_, _ = link.clientCert.load(c.ReadClientCert)
	_, _ = link.listenCert.load(c.ReadListenCert)
	return link
}

// Dial connects to the agent, over TLS if its address is https.
func (l *Link) Dial(ctx context.Context) (net.Conn, error) {
	address := l.config.Address
	dialer := &net.Dialer{Timeout: connectTimeout}
	if !address.TLS() {
		return dialer.DialContext(ctx, address.Network(), address.Addr())
	}
	roots, caErr := l.ca.load(l.config.ReadCA)
	certs, certErr := l.clientCert.load(l.config.ReadClientCert)
	if err := cmp.Or(caErr, certErr); err != nil {
		return nil, err
	}
	secure := tls.Dialer{NetDialer: dialer, Config: &tls.Config{
		MinVersion: tls.VersionTLS12, RootCAs: roots, Certificates: certs, ServerName: l.config.TLSServerName,
	}}
	return secure.DialContext(ctx, "tcp", address.Addr())
}

// GateTLS returns the gate's side of TLS, or nil for a gate without it. When we
// hold a client certificate, callers must show one too: otherwise the gate
// would lend ours to anyone.
func (l *Link) GateTLS() *tls.Config {
	if !l.config.Listen.TLS() {
		return nil
	}
	return &tls.Config{MinVersion: tls.VersionTLS12, GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		roots, caErr := l.ca.load(l.config.ReadCA)
		certs, certErr := l.listenCert.load(l.config.ReadListenCert)
		current := &tls.Config{MinVersion: tls.VersionTLS12, Certificates: certs, SessionTicketsDisabled: true}
		if l.config.CertFile != "" {
			current.ClientAuth, current.ClientCAs = tls.RequireAndVerifyClientCert, roots
		}
		return current, cmp.Or(caErr, certErr)
	}}
}

// lastGood bridges the moment in which a rotation has replaced a certificate
// but not yet its key.
type lastGood[T any] struct {
	mu    sync.Mutex
	value T
	has   bool
}

func (g *lastGood[T]) load(read func() (T, error)) (T, error) {
	value, err := read()
	g.mu.Lock()
	defer g.mu.Unlock()
	if err == nil {
		g.value, g.has = value, true
	} else if !g.has {
		return value, err
	}
	return g.value, nil
}
