// Command envoy stands in for Envoy in the test cluster.
//
// It takes Envoy's arguments and bootstrap file, and carries real Connect mTLS.
// It does not speak xDS: it reads its config, certificates and peers from
// Consul's HTTP API, and only opens HTTP/2 on the gRPC address to show whether
// that path works. It does not enforce intentions.
//
// The version it reports is in a file beside it, named like it plus ".version".
package main

import (
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

var connected, ready atomic.Bool

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	version, err := readVersion()
	if err != nil {
		return err
	}
	build := "0000000000000000000000000000000000000000/" + version + "/Clean/RELEASE/BoringSSL"
	if slices.Contains(args, "--version") {
		if version == "hang" {
			time.Sleep(24 * time.Hour)
		}
		fmt.Printf("\nenvoy  version: %s\n\n", build)
		return nil
	}
	flag := slices.IndexFunc(args, func(arg string) bool { return arg == "-c" || arg == "--config-path" })
	if flag < 0 || flag == len(args)-1 {
		return errors.New("usage: envoy --version | envoy -c BOOTSTRAP")
	}
	logSignals()
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM, syscall.SIGINT)
	config, err := readBootstrap(args[flag+1])
	if err != nil {
		return err
	}
	log.Printf("envoy stand-in %s for %s, with arguments %q", version, config.proxyID, args)
	admin, err := net.Listen("tcp", config.adminAddress)
	if err != nil {
		return err
	}
	failed := make(chan error, 2)
	go func() { failed <- http.Serve(admin, adminHandler(build)) }()
	go func() { failed <- serveMesh(config) }()
	go watchGRPC(config)
	select {
	case err := <-failed:
		return err
	case received := <-stop:
		log.Printf("caught %v, exiting", received)
		return nil
	}
}

func readVersion() (string, error) {
	self, err := os.Executable()
	if err != nil { // no /proc
		self = os.Args[0]
	}
	version, err := os.ReadFile(self + ".version")
	return strings.TrimSpace(string(version)), err
}

func adminHandler(build string) http.Handler {
	state := func() string {
		if ready.Load() {
			return "LIVE"
		}
		return "PRE_INITIALIZING"
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/server_info", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, "{\"version\": %q, \"state\": %q}\n", build, state())
	})
	mux.HandleFunc("/stats", func(w http.ResponseWriter, _ *http.Request) {
		value := 0
		if connected.Load() {
			value = 1
		}
		fmt.Fprintf(w, "control_plane.connected_state: %d\n", value)
	})
	mux.HandleFunc("/ready", func(w http.ResponseWriter, _ *http.Request) {
		if !ready.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprintln(w, state())
	})
	mux.HandleFunc("/probe/{name}", serveProbe)
	return mux
}
