package sidecar

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const (
	startTimeout = time.Minute
	// readerPatience is how long Nomad's log collector may take to open its pipes.
	readerPatience = 10 * time.Second
	maxOutputBytes = 4 << 10
)

// Logs are the paths of the pipes that Nomad reads, or /dev/null.
type Logs struct{ Stdout, Stderr string }

// Start returns once the program runs. It first kills one that an earlier start
// of the same task has left. On failure nothing is left.
func Start(spec Spec, limits Limits, logs Logs) (Sidecar, error) {
	holder := again(context.Background(), holdRole, filepath.Join(spec.AllocDir, spec.Task))
	stdout, err := openLog(logs.Stdout, spec)
	if err != nil {
		return Sidecar{}, err
	}
	defer stdout.Close()
	stderr, err := openLog(logs.Stderr, spec)
	if err != nil {
		return Sidecar{}, err
	}
	defer stderr.Close()
	holder.Stdout, holder.Stderr = stdout, stderr

	s := Sidecar{Boot: bootID(), Cgroup: cgroupFor(filepath.Base(spec.AllocDir), spec.Task, limits.NomadCpuset)}
	dirs, err := s.Cgroup.create(limits)
	if err != nil {
		return Sidecar{}, errors.Join(fmt.Errorf("make its cgroup: %w", err), s.Cgroup.remove())
	}
	pid, err := run(holder, launch{spec, dirs})
	if holder.Process != nil {
		var holderErr, envoyErr error
		s.Holder, holderErr = identify(holder.Process.Pid)
		s.Envoy, envoyErr = identify(pid)
		_ = holder.Process.Release() // Destroy reaps it, so that no thread has to wait
		if err == nil && errors.Join(holderErr, envoyErr) != nil {
			err = fmt.Errorf("its holder has lost it: %w", errors.Join(holderErr, envoyErr))
		}
	}
	if err != nil {
		return Sidecar{}, errors.Join(err, s.Destroy())
	}
	return s, nil
}

// Output runs the program to its end, confined but in no cgroup, and returns the
// start of what it printed. When ctx ends, it is killed with all that it started.
func Output(ctx context.Context, spec Spec) (string, error) {
	var output clipped
	cmd := confiner(ctx)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, &output, time.Second
	_, err := run(cmd, launch{Spec: spec})
	if cmd.Process == nil {
		return "", err
	}
	if err != nil {
		_ = cmd.Process.Kill()
	}
	waitErr := cmd.Wait()
	return string(output), cmp.Or(ctx.Err(), err, waitErr)
}

// clipped keeps the start of what is written to it.
type clipped []byte

func (c *clipped) Write(p []byte) (int, error) {
	*c = append(*c, p[:min(len(p), maxOutputBytes-len(*c))]...)
	return len(p), nil
}

// run starts a copy of this binary, and reads its reports until the program runs.
func run(cmd *exec.Cmd, l launch) (pid int, err error) {
	input, toInput, err := os.Pipe()
	if err != nil {
		return 0, err
	}
	defer toInput.Close()
	reports, toReports, err := os.Pipe()
	if err != nil {
		return 0, errors.Join(err, input.Close())
	}
	defer reports.Close()
	cmd.Stdin, cmd.ExtraFiles = input, []*os.File{toReports}
	if err := errors.Join(cmd.Start(), input.Close(), toReports.Close()); err != nil {
		return 0, err
	}

	deadline := time.Now().Add(startTimeout)
	_, _ = toInput.SetWriteDeadline(deadline), reports.SetReadDeadline(deadline)
	_ = json.NewEncoder(toInput).Encode(l) // the reports say why nothing read it
	for decoder := json.NewDecoder(reports); ; {
		var r report
		if readErr := decoder.Decode(&r); errors.Is(readErr, io.EOF) {
			return pid, err
		} else if readErr != nil {
			return pid, fmt.Errorf("wait for it to start: %w", readErr)
		}
		if pid = cmp.Or(r.PID, pid); r.Error != "" {
			err = errors.New(r.Error)
		}
	}
}

// openLog opens a log pipe for Envoy. Other tasks can write to its directory.
func openLog(path string, spec Spec) (*os.File, error) {
	if path == os.DevNull {
		return os.OpenFile(path, os.O_WRONLY, 0)
	}
	name, err := filepath.Rel(spec.AllocDir, path)
	if err != nil {
		return nil, fmt.Errorf("open its log: %w", err)
	}
	root, err := os.OpenRoot(spec.AllocDir)
	if err != nil {
		return nil, fmt.Errorf("open its log: %w", err)
	}
	defer root.Close()

	var pipe *os.File
	for deadline := time.Now().Add(readerPatience); ; time.Sleep(2 * time.Millisecond) {
		pipe, err = root.OpenFile(name, os.O_WRONLY|unix.O_NONBLOCK, 0)
		if !errors.Is(err, unix.ENXIO) || time.Now().After(deadline) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("open its log: %w", err)
	}
	info, err := pipe.Stat()
	if err == nil && info.Mode().Type() != fs.ModeNamedPipe {
		err = errors.New("it is not a pipe")
	}
	if err == nil {
		// A full pipe must hold Envoy up, not lose a line. It owns the pipe so that it can open /dev/stdout.
		err = errors.Join(unix.SetNonblock(int(pipe.Fd()), false), pipe.Chown(spec.User.UID, spec.User.GID))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open its log %s: %w", path, err), pipe.Close())
	}
	return pipe, nil
}
