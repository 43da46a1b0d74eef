package sidecar

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// killPatience is how long a killed process may take to go.
	killPatience = 10 * time.Second
	// pollInterval applies where the kernel cannot tell us of an exit.
	pollInterval = 100 * time.Millisecond
	// tick is the unit of times in /proc on every architecture that Nomad runs on.
	tick = 10 * time.Millisecond
)

// A process is one process of this boot: a later one with its PID has a later start.
type process struct {
	PID   int    `json:"pid"`
	Start uint64 `json:"start"`
}

// procStat is what we use of /proc/PID/stat.
type procStat struct {
	start uint64
	// exited is set for a zombie, which has a status.
	exited bool
	status syscall.WaitStatus
	usage  Usage
}

func readStat(pid int) (procStat, error) {
	line, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return procStat{}, os.ErrProcessDone
	} else if err != nil {
		return procStat{}, err
	}
	return parseStat(line)
}

func parseStat(line []byte) (procStat, error) {
	// The fields by their numbers in proc_pid_stat(5). The second is a name that may hold anything.
	const state, utime, stime, threads, starttime, rss, exitCode = 3, 14, 15, 20, 22, 24, 52
	fields := strings.Fields(string(line[bytes.LastIndexByte(line, ')')+1:]))
	if len(fields) <= exitCode-state {
		return procStat{}, fmt.Errorf("a process's stat has too few fields: %q", line)
	}
	number := func(field int) uint64 {
		n, _ := strconv.ParseUint(fields[field-state], 10, 64)
		return n
	}
	user, system := time.Duration(number(utime))*tick, time.Duration(number(stime))*tick
	resident := number(rss) * uint64(os.Getpagesize())
	return procStat{
		start:  number(starttime),
		exited: fields[0] == "Z" && number(threads) <= 1,
		status: syscall.WaitStatus(number(exitCode)),
		usage:  Usage{CPU: user + system, User: user, System: system, RSS: resident, Memory: resident},
	}, nil
}

func identify(pid int) (process, error) {
	stat, err := readStat(pid)
	return process{pid, stat.start}, err
}

// stat returns os.ErrProcessDone once the process has been reaped.
func (p process) stat() (procStat, error) {
	stat, err := readStat(p.PID)
	if err == nil && stat.start != p.Start {
		return procStat{}, os.ErrProcessDone
	}
	return stat, err
}

// signal returns os.ErrProcessDone if the process has been reaped.
func (p process) signal(signal syscall.Signal) error {
	// From Linux 5.3 this pins whoever has the PID, so the check holds for the signal too.
	pinned, err := os.FindProcess(p.PID)
	if err != nil {
		return err
	}
	defer pinned.Release() //nolint:errcheck // cannot fail on Linux
	if _, err := p.stat(); err != nil {
		return err
	}
	return pinned.Signal(signal)
}

// wait returns the status of the process once it has exited, os.ErrProcessDone
// if it was reaped before we saw that, or ctx's error. A failure to look, as for
// want of descriptors, is never taken for an exit.
func (p process) wait(ctx context.Context) (status syscall.WaitStatus, err error) {
	over := func(uintptr) bool {
		var stat procStat
		stat, err = p.stat()
		status = stat.status
		return stat.exited || err != nil
	}
	if pidfd := p.openPollable(); pidfd != nil {
		stop := context.AfterFunc(ctx, func() { _ = pidfd.SetReadDeadline(time.Now()) })
		if conn, err := pidfd.SyscallConn(); err == nil {
			_ = conn.Read(over) // the loop below finds out why it returned
		}
		stop()
		_ = pidfd.Close()
	}
	for !over(0) || (err != nil && !errors.Is(err, os.ErrProcessDone)) {
		select {
		case <-ctx.Done():
			return 0, ctx.Err()
		case <-time.After(pollInterval):
		}
	}
	return status, err
}

// openPollable returns a file that becomes readable at the exit, with no thread
// waiting for it, or nil.
func (p process) openPollable() *os.File {
	fd, err := unix.PidfdOpen(p.PID, 0)
	if err != nil {
		return nil
	}
	_ = unix.SetNonblock(fd, true) // if not, Read fails and wait polls
	return os.NewFile(uintptr(fd), "pidfd")
}

// end signals the process, waits for its exit, and reaps it if it is our child.
func (p process) end(signal syscall.Signal) error {
	if err := p.signal(signal); errors.Is(err, os.ErrProcessDone) {
		return nil
	}
	_ = p.signal(unix.SIGCONT)
	ctx, cancel := context.WithTimeout(context.Background(), killPatience)
	defer cancel()
	switch _, err := p.wait(ctx); {
	case err == nil:
		_, _ = unix.Wait4(p.PID, nil, unix.WNOHANG, nil)
	case !errors.Is(err, os.ErrProcessDone):
		return fmt.Errorf("process %d is still there %s after %s", p.PID, killPatience, unix.SignalName(signal))
	}
	return nil
}

func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without it, start times alone must do
	return strings.TrimSpace(string(id))
}
