package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"
)

type registration struct {
	Port  int
	Proxy struct {
		DestinationServiceName string
		LocalServiceAddress    string
		LocalServicePort       int
		Config                 struct {
			BindAddress string `json:"bind_address"`
			BindPort    int    `json:"bind_port"`
		}
		Upstreams []struct {
			DestinationName  string
			LocalBindAddress string
			LocalBindPort    int
		}
	}
}

type sidecar struct {
	bootstrap
	registration
	leaf  tls.Certificate
	roots *x509.CertPool
	peers sync.Map // the last known addresses, by service
}

// serveMesh serves the public and the upstream listeners, until one fails.
func serveMesh(config bootstrap) error {
	s := &sidecar{bootstrap: config}
	for err := s.configure(); err != nil; err = s.configure() {
		log.Printf("waiting for config: %v", err)
		time.Sleep(time.Second)
	}
	failed := make(chan error)
	proxy := s.Proxy
	inbound := &tls.Config{
		Certificates: []tls.Certificate{s.leaf},
		ClientAuth:   tls.RequireAnyClientCert, VerifyConnection: verifyPeer(s.roots, ""),
	}
	listen(failed, hostPort(proxy.Config.BindAddress, cmp.Or(proxy.Config.BindPort, s.Port)), func(conn net.Conn) error {
		caller := tls.Server(conn, inbound)
		if err := caller.Handshake(); errors.Is(err, io.EOF) { // Consul's TCP check
			return nil
		} else if err != nil {
			return err
		}
		app, err := net.DialTimeout("tcp", hostPort(proxy.LocalServiceAddress, proxy.LocalServicePort), timeout)
		if err == nil {
			splice(caller, app)
		}
		return err
	})
	for _, upstream := range proxy.Upstreams {
		listen(failed, hostPort(upstream.LocalBindAddress, upstream.LocalBindPort), func(conn net.Conn) error {
			peer, err := s.dial(upstream.DestinationName)
			if err != nil {
				return fmt.Errorf("upstream %s: %w", upstream.DestinationName, err)
			}
			splice(conn, peer)
			return nil
		})
	}
	ready.Store(true)
	return <-failed
}

func (s *sidecar) configure() error {
	// Envoy gets its config over gRPC, so without that path it serves nothing.
	for !connected.Load() {
		time.Sleep(20 * time.Millisecond)
	}
	if err := s.get("agent/service/"+s.proxyID, &s.registration); err != nil {
		return err
	}
	var leaf struct{ CertPEM, PrivateKeyPEM string }
	var ca struct{ Roots []struct{ RootCert string } }
	err := errors.Join(s.get("agent/connect/ca/roots", &ca), s.get("agent/connect/ca/leaf/"+s.Proxy.DestinationServiceName, &leaf))
	if err != nil {
		return err
	}
	s.roots = x509.NewCertPool()
	for _, root := range ca.Roots {
		s.roots.AppendCertsFromPEM([]byte(root.RootCert))
	}
	s.leaf, err = tls.X509KeyPair([]byte(leaf.CertPEM), []byte(leaf.PrivateKeyPEM))
	return err
}

func (s *sidecar) dial(service string) (net.Conn, error) {
	addresses, err := s.resolve(service)
	if err != nil {
		return nil, err
	}
	if len(addresses) == 0 {
		return nil, errors.New("no healthy upstream")
	}
	return tls.DialWithDialer(&net.Dialer{Timeout: timeout}, "tcp", addresses[rand.IntN(len(addresses))], &tls.Config{
		Certificates:       []tls.Certificate{s.leaf},
		InsecureSkipVerify: true, VerifyConnection: verifyPeer(s.roots, service), // Connect names are URIs
	})
}

// resolve returns the passing peers. Like Envoy, it keeps the last ones while Consul is away.
func (s *sidecar) resolve(service string) ([]string, error) {
	var entries []struct {
		Node, Service struct {
			Address string
			Port    int
		}
	}
	fetched := make(chan error, 1)
	go func() { fetched <- s.get("health/connect/"+service+"?passing", &entries) }()
	last, known := s.peers.Load(service)
	var impatient <-chan time.Time
	if known {
		impatient = time.After(time.Second)
	}
	select {
	case <-impatient:
		return last.([]string), nil
	case err := <-fetched:
		if err != nil && known {
			return last.([]string), nil
		} else if err != nil {
			return nil, err
		}
	}
	var addresses []string
	for _, entry := range entries {
		addresses = append(addresses, hostPort(cmp.Or(entry.Service.Address, entry.Node.Address), entry.Service.Port))
	}
	s.peers.Store(service, addresses)
	return addresses, nil
}

// verifyPeer checks the peer's chain, and its Connect identity unless service is empty.
func verifyPeer(roots *x509.CertPool, service string) func(tls.ConnectionState) error {
	return func(state tls.ConnectionState) error {
		leaf := state.PeerCertificates[0]
		options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool()}
		for _, cert := range state.PeerCertificates[1:] {
			options.Intermediates.AddCert(cert)
		}
		if _, err := leaf.Verify(options); err != nil {
			return err
		}
		if service != "" && (len(leaf.URIs) == 0 || !strings.HasSuffix(leaf.URIs[0].Path, "/svc/"+service)) {
			return fmt.Errorf("the peer is %v, not %s", leaf.URIs, service)
		}
		return nil
	}
}

func listen(failed chan<- error, address string, handle func(net.Conn) error) {
	listener, err := net.Listen("tcp", address)
	go func() {
		for err == nil {
			var conn net.Conn
			if conn, err = listener.Accept(); err == nil {
				go func() {
					defer conn.Close()
					if err := handle(conn); err != nil {
						log.Print(err)
					}
				}()
			}
		}
		failed <- err
	}()
}

// splice copies both ways until the server's side ends, and closes that side.
func splice(client, server net.Conn) {
	defer server.Close()
	go func() {
		_, _ = io.Copy(server, client)
		_ = server.(interface{ CloseWrite() error }).CloseWrite()
	}()
	_, _ = io.Copy(client, server)
}

func hostPort(host string, port int) string {
	return net.JoinHostPort(cmp.Or(host, "127.0.0.1"), strconv.Itoa(port))
}
