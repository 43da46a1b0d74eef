package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net"
	"time"
)

const (
	preface       = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
	emptySettings = "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
	settingsAck   = "\x00\x00\x00\x04\x01\x00\x00\x00\x00"
	settingsType  = 4
)

// watchGRPC keeps an HTTP/2 connection to Consul open, and logs each change of outcome.
func watchGRPC(config bootstrap) {
	var last string
	for ; ; time.Sleep(time.Second) {
		err := holdGRPC(config)
		if connected.Swap(false) || err.Error() != last {
			log.Printf("grpc: %s failed: %v", config.grpcAddress, err)
		}
		last = err.Error()
	}
}

// holdGRPC returns why the connection could not be made, or ended.
func holdGRPC(config bootstrap) error {
	conn, err := net.DialTimeout(config.grpcNetwork, config.grpcAddress, timeout)
	if err != nil {
		return err
	}
	defer conn.Close()
	if config.grpcTLS {
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM([]byte(config.grpcCA))
		// Like Envoy under Consul's bootstrap: TLS 1.2 at most, and no check of the name.
		conn = tls.Client(conn, &tls.Config{
			NextProtos: []string{"h2"}, MaxVersion: tls.VersionTLS12,
			InsecureSkipVerify: true, VerifyConnection: verifyPeer(roots, ""),
		})
	}
	_ = conn.SetDeadline(time.Now().Add(timeout))
	if _, err := io.WriteString(conn, preface+emptySettings); err != nil {
		return err
	}
	var header [9]byte
	if _, err := io.ReadFull(conn, header[:]); err != nil {
		return fmt.Errorf("connection termination: %w", err)
	}
	if header[3] != settingsType {
		return fmt.Errorf("the answer is not HTTP/2: %q", header)
	}
	if _, err := io.WriteString(conn, settingsAck); err != nil {
		return err
	}
	_ = conn.SetDeadline(time.Time{})
	connected.Store(true)
	log.Printf("grpc: connected to %s", config.grpcAddress)
	if _, err := io.Copy(io.Discard, conn); err != nil {
		return err
	}
	return io.EOF
}
