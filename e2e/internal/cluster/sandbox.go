package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// The program runs itself again in each of these roles.
const (
	roleKeeper = "keeper" // outlives the caller, to clean up after it
	roleInside = "inside" // PID 1 of the sandbox; runs the tests
	roleHost   = "host"   // PID 1 of one host

	envRole    = "E2E_SANDBOX_ROLE"
	envSandbox = "E2E_SANDBOX"
	envKeep    = "CONNECTGUARD_E2E_KEEP"
)

// sandboxSpec is what the first process finds out while it still has a network.
type sandboxSpec struct {
	Dir         string
	Module      string
	Binary      string
	BinaryError string
	StandIn     string
	Consul      string
	Nomad       map[string]string // by version; "" is the default
	Cgroups     []hierarchy
}

var sandbox sandboxSpec

// Main calls run in a sandbox with no network, and returns its exit status.
// Call it first in TestMain or main. However the program ends, the sandbox's
// processes, files and cgroups go with it.
//
// nomadVersions are those that Options.NomadVersion may name. They are
// installed first, as nothing can be fetched from inside.
func Main(run func() int, nomadVersions ...string) int {
	status, err := playRole(run, nomadVersions)
	if err != nil {
		fmt.Fprintln(os.Stderr, "test cluster:", err)
		return 1
	}
	return status
}

func playRole(run func() int, nomadVersions []string) (int, error) {
	role := os.Getenv(envRole)
	if role == "" {
		return launch(nomadVersions)
	}
	if err := json.Unmarshal([]byte(os.Getenv(envSandbox)), &sandbox); err != nil {
		return 0, fmt.Errorf("reading %s: %w", envSandbox, err)
	}
	switch role {
	case roleKeeper:
		return keep()
	case roleHost:
		return 0, initHost(os.Args[1], os.Args[2])
	default:
		if err := enterSandbox(); err != nil {
			return 0, err
		}
		return run(), nil
	}
}

func roleEnv(role string) []string {
	spec, _ := json.Marshal(sandbox) // strings only: cannot fail
	return []string{envRole + "=" + role, envSandbox + "=" + string(spec)}
}

// passedEnv leaves out proxies, and the addresses and tokens of real clusters.
func passedEnv() []string {
	env := []string{"PATH=" + os.Getenv("PATH") + ":/usr/sbin:/sbin"}
	for _, entry := range os.Environ() {
		for _, prefix := range []string{"CONNECTGUARD_", "GO", "HOME=", "TERM=", "NO_COLOR=", "XDG_CACHE_HOME="} {
			if strings.HasPrefix(entry, prefix) && !strings.HasPrefix(entry, "GOOGLE") {
				env = append(env, entry)
			}
		}
	}
	return env
}

// launch builds as the calling user, then starts the keeper as root.
func launch(nomadVersions []string) (int, error) {
	if err := findTools(nomadVersions); err != nil {
		return 0, err
	}
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	args := append(append([]string{"env", "-i"}, passedEnv()...), roleEnv(roleKeeper)...)
	args = append(append(args, self), os.Args[1:]...)
	root := os.Geteuid() == 0
	if !root {
		if _, err := exec.LookPath("sudo"); err != nil {
			return 0, errors.New("namespaces and dockerd need root: run as root, or install sudo")
		}
		fmt.Fprintln(os.Stderr, "The test cluster needs root for its namespaces; using sudo.")
		args = append([]string{"sudo"}, args...)
	}
	keeper := exec.Command(args[0], args[1:]...)
	keeper.Stdout, keeper.Stderr = os.Stdout, os.Stderr
	// A session of its own spares the keeper a kill of our process group. sudo needs the terminal.
	keeper.SysProcAttr = &syscall.SysProcAttr{Setsid: root}
	lifeline, err := keeper.StdinPipe()
	if err != nil {
		return 0, err
	}
	onInterrupt(func() { _ = lifeline.Close() })
	return exitStatus(keeper.Run())
}

// keep runs the sandbox until it ends or our standard input closes, then cleans up.
func keep() (status int, err error) {
	runtime.LockOSThread() // Pdeathsig follows the thread that forked
	stop := make(chan struct{}, 2)
	onInterrupt(func() { stop <- struct{}{} })
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop <- struct{}{}
	}()

	// Not TMPDIR: Unix socket paths must stay short, and hosts hide /run and /var/lib.
	if sandbox.Dir, err = os.MkdirTemp("/tmp", "cg-"); err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, removeCgroups(sandbox.Cgroups, ""), removeSandboxDir()) }()
	if err := os.Chmod(sandbox.Dir, 0o755); err != nil {
		return 0, err
	}
	if sandbox.Cgroups, err = findHierarchies("connectguard-e2e-" + filepath.Base(sandbox.Dir)); err != nil {
		return 0, err
	}
	if err := makeCgroups(sandbox.Cgroups, ""); err != nil {
		return 0, err
	}

	inside := exec.Command("/proc/self/exe", os.Args[1:]...)
	inside.Env = append(passedEnv(), roleEnv(roleInside)...)
	inside.Stdout, inside.Stderr = os.Stdout, os.Stderr
	inside.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		Pdeathsig:  syscall.SIGKILL,
	}
	if err := inside.Start(); err != nil {
		return 0, fmt.Errorf("making namespaces (a container must be privileged): %w", err)
	}
	go func() {
		<-stop
		_ = inside.Process.Kill() // the kernel then ends its whole PID namespace
	}()
	return exitStatus(inside.Wait())
}

func removeSandboxDir() error {
	if os.Getenv(envKeep) != "" {
		fmt.Fprintln(os.Stderr, "Configs and logs are kept in", sandbox.Dir)
		return nil
	}
	return os.RemoveAll(sandbox.Dir)
}

func enterSandbox() error {
	if err := privateMounts(); err != nil {
		return err
	}
	// The agents sync to disk all the time, which memory makes free.
	if err := mount("tmpfs", memoryDir(), "mode=755"); err != nil {
		return err
	}
	tmp := filepath.Join(sandbox.Dir, "tmp")
	err := errors.Join(os.Mkdir(tmp, 0o755), os.Setenv("TMPDIR", tmp), os.Unsetenv(envRole), os.Unsetenv(envSandbox))
	if err != nil {
		return err
	}
	if err := stageTools(); err != nil {
		return err
	}
	return ip("link set lo up")
}

func memoryDir() string { return filepath.Join(sandbox.Dir, "mem") }

func onInterrupt(then func()) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	go func() {
		<-signals
		then()
	}()
}

// exitStatus gives a command's status as a shell would, or the error that kept it from running.
func exitStatus(err error) (int, error) {
	exit, ok := errors.AsType[*exec.ExitError](err)
	if !ok {
		return 0, err
	}
	if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return exit.ExitCode(), nil
}
