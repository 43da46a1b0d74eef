package agentcheck

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"

	"golang.org/x/net/http2"

	"connectguard/hook/rules"
	"connectguard/internal/config"
)

// probe finds out what answers at a gRPC address, and why if that is an error.
// It first speaks as expected, so that a healthy agent sees one well-formed
// connection and logs nothing. It sends no request and no token.
func (c *Checker) probe(ctx context.Context, address string, expectTLS bool, roots *x509.CertPool) (rules.GRPCState, string) {
	attempts := []func(net.Conn) (rules.GRPCState, error){
		tryPlaintext,
		func(conn net.Conn) (rules.GRPCState, error) { return tryTLS12(conn, roots) },
		tryTLS13,
	}
	if expectTLS {
		attempts[0], attempts[1] = attempts[1], attempts[0]
	}
	for _, attempt := range attempts {
		state, err := c.connect(ctx, config.Endpoint(address), attempt)
		if state == rules.GRPCForeign {
			continue
		}
		var failed *net.OpError
		switch {
		case errors.As(err, &failed):
			return state, failed.Err.Error()
		case err != nil:
			return state, err.Error()
		}
		return state, ""
	}
	return rules.GRPCForeign, ""
}

func (c *Checker) connect(ctx context.Context, endpoint config.Endpoint, attempt func(net.Conn) (rules.GRPCState, error)) (rules.GRPCState, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	conn, err := c.dial(ctx, endpoint.Network(), endpoint.Addr())
	if err != nil {
		return rules.GRPCClosed, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	return attempt(conn)
}

func tryPlaintext(conn net.Conn) (rules.GRPCState, error) {
	if !speaksHTTP2(conn) {
		return rules.GRPCForeign, nil
	}
	return rules.GRPCPlaintext, nil
}

// tryTLS12 shakes hands as Envoy does: TLS 1.2 at most, no client certificate,
// and the chain checked against the CA but the name not at all.
func tryTLS12(conn net.Conn, roots *x509.CertPool) (rules.GRPCState, error) {
	askedForCert := false
	settings := probeTLS(tls.VersionTLS12)
	settings.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		askedForCert = true
		return &tls.Certificate{}, nil
	}
	secure := tls.Client(conn, settings)
	switch err := secure.Handshake(); {
	case err != nil && askedForCert:
		return rules.GRPCWantsClientCert, nil
	case err != nil, !speaksHTTP2(secure):
		return rules.GRPCForeign, nil
	case roots == nil:
		return rules.GRPCTLS, nil
	}
	chain := secure.ConnectionState().PeerCertificates
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool()}
	for _, certificate := range chain[1:] {
		options.Intermediates.AddCert(certificate)
	}
	if _, err := chain[0].Verify(options); err != nil {
		return rules.GRPCUntrusted, err
	}
	return rules.GRPCTLS, nil
}

func tryTLS13(conn net.Conn) (rules.GRPCState, error) {
	// The server picks 1.3 whenever it can, so this says something only after
	// 1.2 has failed, and only if what follows is HTTP/2 or a demand for a certificate.
	askedForCert := false
	settings := probeTLS(tls.VersionTLS13)
	settings.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		askedForCert = true
		return &tls.Certificate{}, nil
	}
	if secure := tls.Client(conn, settings); secure.Handshake() != nil || (!askedForCert && !speaksHTTP2(secure)) {
		return rules.GRPCForeign, nil
	}
	return rules.GRPCOnlyTLS13, nil
}

func probeTLS(version uint16) *tls.Config {
	return &tls.Config{
		MinVersion: version, MaxVersion: version, NextProtos: []string{http2.NextProtoTLS},
		InsecureSkipVerify: true, //nolint:gosec // nothing is sent, and tryTLS12 checks the chain as Envoy would
	}
}

// speaksHTTP2 exchanges the connection prefaces.
func speaksHTTP2(conn net.Conn) bool {
	framer := http2.NewFramer(conn, conn)
	framer.SetMaxReadFrameSize(1 << 10)
	if _, err := io.WriteString(conn, http2.ClientPreface); err != nil || framer.WriteSettings() != nil {
		return false
	}
	frame, err := framer.ReadFrame()
	return err == nil && frame.Header().Type == http2.FrameSettings
}
