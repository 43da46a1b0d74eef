package cluster

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"time"

	consul "github.com/hashicorp/consul/api"
)

// Secrets are the credentials of a secure cluster. The files have the same
// paths on every host.
type Secrets struct {
	ConsulToken string // management
	NomadToken  string // management
	CAFile      string
	// CertFile and KeyFile serve as both server and client, on loopback and on both hosts' addresses.
	CertFile, KeyFile string

	ca    *x509.Certificate
	caKey *ecdsa.PrivateKey
	pair  tls.Certificate
}

func newSecrets(dir string) (*Secrets, error) {
	s := &Secrets{
		ConsulToken: newUUID(), NomadToken: newUUID(),
		CAFile: filepath.Join(dir, "ca.pem"), CertFile: filepath.Join(dir, "cert.pem"), KeyFile: filepath.Join(dir, "key.pem"),
	}
	var err error
	s.ca, s.caKey, err = s.sign(&x509.Certificate{
		Subject: pkix.Name{CommonName: "test cluster CA"},
		IsCA:    true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	if err != nil {
		return nil, err
	}
	if err := errors.Join(writePEM(s.CAFile, "CERTIFICATE", s.ca.Raw), s.issue(s.CertFile, s.KeyFile)); err != nil {
		return nil, err
	}
	s.pair, err = tls.LoadX509KeyPair(s.CertFile, s.KeyFile)
	return s, err
}

// NewSecrets makes a CA and a certificate under dir that no cluster trusts.
func NewSecrets(t T, dir string) *Secrets {
	t.Helper()
	s, err := newSecrets(dir)
	must(t, err)
	return s
}

// Issue writes a new certificate like CertFile, and its key.
func (s *Secrets) Issue(t T, certFile, keyFile string) {
	t.Helper()
	must(t, s.issue(certFile, keyFile))
}

// TLSConfig presents the certificate and demands one from the CA, as a client or a server.
func (s *Secrets) TLSConfig() *tls.Config {
	pool := x509.NewCertPool()
	pool.AddCert(s.ca)
	return &tls.Config{
		Certificates: []tls.Certificate{s.pair},
		RootCAs:      pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert,
	}
}

func (s *Secrets) issue(certFile, keyFile string) error {
	cert, key, err := s.sign(&x509.Certificate{
		Subject:     pkix.Name{CommonName: "test cluster"},
		DNSNames:    []string{"localhost", "server.dc1.consul"},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback, net.ParseIP(IP1), net.ParseIP(IP2)},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	})
	if err != nil {
		return err
	}
	keyDER, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return err
	}
	return errors.Join(writePEM(certFile, "CERTIFICATE", cert.Raw), writePEM(keyFile, "EC PRIVATE KEY", keyDER))
}

// sign signs with the CA, or with the new key itself while there is no CA yet.
func (s *Secrets) sign(template *x509.Certificate) (*x509.Certificate, *ecdsa.PrivateKey, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	parent, signer := s.ca, s.caKey
	if parent == nil {
		parent, signer = template, key
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	if err != nil {
		return nil, nil, err
	}
	cert, err := x509.ParseCertificate(der)
	return cert, key, err
}

func writePEM(path, kind string, der []byte) error {
	return writeFile(path, string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})), 0o600)
}

func newUUID() string {
	var b [16]byte
	rand.Read(b[:])
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

// ConsulToken makes a token that has exactly the given policy.
func (c *Cluster) ConsulToken(t T, rules string) *consul.ACLToken {
	t.Helper()
	acl := c.Host1.Consul.API.ACL()
	policy, _, err := acl.PolicyCreate(&consul.ACLPolicy{Name: "test-" + strings.ToLower(rand.Text()), Rules: rules}, nil)
	must(t, err)
	token, _, err := acl.TokenCreate(&consul.ACLToken{Policies: []*consul.ACLTokenPolicyLink{{ID: policy.ID}}}, nil)
	must(t, err)
	return token
}
