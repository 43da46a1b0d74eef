// Package plugin speaks Nomad's task driver protocol, and is the only package
// that sees protobuf. Nomad's own Go module is not open source, so the messages
// are described anew in proto/; `make generate` remakes the code from them.
package plugin

import (
	"context"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

	"connectguard/driver"
	"connectguard/plugin/internal/pb"
)

var handshake = goplugin.HandshakeConfig{
	ProtocolVersion:  2,
	MagicCookieKey:   "NOMAD_PLUGIN_MAGIC_COOKIE",
	MagicCookieValue: "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255",
}

// Launched reports whether Nomad started this process as a plugin.
func Launched() bool { return os.Getenv(handshake.MagicCookieKey) == handshake.MagicCookieValue }

// Serve serves Nomad until it ends the plugin.
func Serve() {
	// After an agent crash stderr is a broken pipe, and the plugin must live on.
	// Notify, unlike Ignore, is not inherited by the programs that we start.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	debug.SetGCPercent(50)
	// This must come first: go-plugin replaces os.Stderr with a pipe that Nomad discards.
	log := hclog.New(&hclog.LoggerOptions{Output: os.Stderr, JSONFormat: true, Level: hclog.Debug})

	d := driver.New(log)
	goplugin.Serve(&goplugin.ServeConfig{
		HandshakeConfig: handshake,
		Logger:          log,
		GRPCServer:      goplugin.DefaultGRPCServer,
		Plugins: goplugin.PluginSet{
			"base":   service{register: func(s *grpc.Server) { pb.RegisterBasePluginServer(s, &baseServer{driver: d}) }},
			"driver": service{register: func(s *grpc.Server) { pb.RegisterDriverServer(s, &driverServer{driver: d}) }},
		},
	})
}

// service is the serving half of a go-plugin plugin.
type service struct {
	goplugin.NetRPCUnsupportedPlugin
	register func(*grpc.Server)
}

func (s service) GRPCServer(_ *goplugin.GRPCBroker, server *grpc.Server) error {
	s.register(server)
	return nil
}

func (service) GRPCClient(context.Context, *goplugin.GRPCBroker, *grpc.ClientConn) (any, error) {
	return nil, os.ErrInvalid // only Nomad is a client
}
