package daemon

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"
)

// Run is the daemon's main. Its standard input is a socket to the process that
// started it, which sends the config and waits to hear that the gates listen.
func Run(ctx context.Context) error {
	starter, err := linkFromFD(syscall.Stdin)
	if err != nil {
		return errors.New("the daemon is started by the plugin, not by hand; see `connectguard status`")
	}
	if _, err := syscall.Open(os.DevNull, syscall.O_RDONLY, 0); err != nil { // takes the place of the closed stdin
		return err
	}
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM, syscall.SIGINT)
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
	prepareProcess()

	s, err := startServer(ctx, starter)
	answer := frame{Kind: kindEnd}
	if err != nil {
		answer.Error = err.Error()
	}
	_, _ = starter.send(answer), starter.Close()
	if err != nil {
		return err
	}

	for upkeep := time.Tick(upkeepInterval); s.upkeep(); {
		select {
		case <-terminated:
			s.drain("a signal")
		case <-upkeep:
		}
	}
	return nil
}

// prepareProcess does what it may: none of it is needed, and some takes root.
func prepareProcess() {
	syscall.Umask(0o077) // so that no socket is ever open to others, even for a moment
	_ = os.WriteFile("/proc/self/comm", []byte("connectguard"), 0)
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("-900"), 0)
	debug.SetGCPercent(50)
}

func startServer(ctx context.Context, starter *link) (*server, error) {
	var launched frame
	inherited := listenerFDs{}
	defer inherited.close()
	err := starter.receiveBatch(startTimeout, func(f frame) {
		if f.Kind == kindLaunch {
			launched = f
		}
		inherited.take(f)
	})
	if err != nil || launched.Config == nil {
		return nil, fmt.Errorf("read the daemon's config: %w", err)
	}

	s, err := newServer(launched.ID, *launched.Config)
	if err != nil {
		return nil, err
	}
	predecessor, err := s.listen(ctx, inherited)
	if err != nil {
		return nil, err
	}
	if predecessor != nil {
		s.succeed(predecessor)
	}
	s.log.Info("started", "pid", os.Getpid(), "id", s.id, "streams", s.status().Streams, "connection_limit", s.engineLimit)
	return s, nil
}

const (
	// maxEngineConnections is for the Docker and Podman gates together, streams
	// included. Nomad keeps three per container.
	maxEngineConnections = 20000
	// maxConsulConnections is apart, since tasks can reach that gate.
	maxConsulConnections = 2048

	fdsPerStream = 3
	spareFDs     = 512
	wantedFDs    = fdsPerStream*maxEngineConnections + 2*maxConsulConnections + spareFDs
)

// raiseFileLimit returns how many descriptors this process may have.
func raiseFileLimit() int {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) == nil && limit.Cur < wantedFDs {
		if syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: wantedFDs, Max: max(limit.Max, wantedFDs)}) != nil {
			return int(limit.Cur)
		}
	}
	return wantedFDs
}

// connectionLimits shrinks both limits alike when descriptors are short, so that
// a caller is told of a limit before the daemon runs into the kernel's.
func connectionLimits(fds int) (engine, consul int) {
	share := func(n int) int { return n * max(fds-spareFDs, spareFDs/2) / (wantedFDs - spareFDs) }
	return share(maxEngineConnections), share(maxConsulConnections)
}
