package sidecar

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/landlock-lsm/go-landlock/landlock"
	"golang.org/x/sys/unix"
)

// What Envoy sees of the host, where the host has it. The rest of /etc stays
// hidden: agents' configs there often hold tokens and are readable by all.
var (
	systemCode  = []string{"/usr", "/lib", "/lib64", "/nix/store"}
	systemFiles = []string{
		"/sys", "/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/pki/tls/certs", "/etc/pki/ca-trust", "/etc/ca-certificates", "/etc/crypto-policies",
		"/etc/hosts", "/etc/nsswitch.conf", "/etc/gai.conf", "/etc/localtime", "/etc/ld.so.cache",
	}
	devices = []string{"/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"}
)

const (
	// stage is where the new root is built. Any directory would do, as each source
	// is open by then, and this is one that every host has.
	stage      = "/dev"
	resolvConf = "/etc/resolv.conf"
)

// A view is the file tree of a sidecar, laid out as in a container. Landlock
// alone would not do: before its ninth version it lets a process connect to any Unix socket.
type view struct {
	binds      []bind
	resolvConf string
	// hidden holds every allocation's directory, which a system path might include.
	hidden string
}

type bind struct {
	source, target string
	access         landlock.AccessFSSet
	// optional is for a system path; untrusted for one that the job could replace with a link.
	optional, untrusted bool
}

func viewOf(spec Spec) view {
	v := view{resolvConf: spec.ResolvConf}
	system := func(access landlock.AccessFSSet, paths ...string) {
		for _, path := range paths {
			v.binds = append(v.binds, bind{source: path, target: path, access: access, optional: true})
		}
	}
	system(runAccess, systemCode...)
	system(readAccess, systemFiles...)
	system(writeAccess, devices...)
	if spec.ResolvConf == "" {
		system(readAccess, resolvConf)
	}
	program := filepath.Dir(spec.Program)
	if filepath.Dir(program) == "/" { // as for /opt/envoy: the directory is not Envoy's own
		program = spec.Program
	}
	v.binds = append(v.binds, bind{source: program, target: program, access: runAccess})

	if spec.Task == "" {
		return v
	}
	v.hidden, _ = filepath.EvalSymlinks(filepath.Dir(spec.AllocDir))
	for _, dir := range []string{"alloc", spec.Task + "/local", spec.Task + "/secrets", spec.Task + "/tmp"} {
		v.binds = append(v.binds, bind{source: filepath.Join(spec.AllocDir, dir), target: "/" + filepath.Base(dir), access: writeAccess, untrusted: true})
	}
	outerFirst := func(a, b Volume) int { return cmp.Compare(len(a.TaskPath), len(b.TaskPath)) }
	for _, volume := range slices.SortedStableFunc(slices.Values(spec.Volumes), outerFirst) {
		b := bind{source: volume.HostPath, target: filepath.Join("/", volume.TaskPath), access: writeAccess}
		if volume.ReadOnly {
			b.access = readAccess
		}
		v.binds = append(v.binds, b)
	}
	return v
}

// enter makes the view this process's root. The process must have a mount namespace of its own.
func (v view) enter() error {
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	sources := make([]*os.File, len(v.binds)) // all close at exec
	for i, b := range v.binds {
		var err error
		if sources[i], err = b.open(); err != nil && !b.optional {
			return err
		}
	}
	if err := mount("tmpfs", stage, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755,size=1m"); err != nil {
		return err
	}
	root, err := os.OpenRoot(stage)
	if err != nil {
		return err
	}
	if err := v.furnish(root); err != nil {
		return err
	}
	for i, b := range v.binds {
		if sources[i] == nil {
			continue
		}
		if err := b.mount(sources[i], root); err != nil {
			return fmt.Errorf("%s at %s: %w", b.source, b.target, err)
		}
	}
	if err := errors.Join(mount("proc", stage+"/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""), v.hide(root)); err != nil {
		return err
	}
	return pivot()
}

func (v view) furnish(root *os.Root) error {
	err := errors.Join(root.Mkdir("proc", 0o755), root.Mkdir("etc", 0o755), root.Mkdir("dev", 0o755),
		root.Symlink("/proc/self/fd", "dev/fd"), root.Symlink("/proc/self/fd/1", "dev/stdout"), root.Symlink("/proc/self/fd/2", "dev/stderr"))
	if err != nil || v.resolvConf == "" {
		return err
	}
	return root.WriteFile(resolvConf[1:], []byte(v.resolvConf), 0o644)
}

func (v view) hide(root *os.Root) error {
	shows := func(b bind) bool {
		source, err := filepath.EvalSymlinks(b.source)
		return err == nil && b.access == runAccess && strings.HasPrefix(v.hidden+"/", source+"/")
	}
	if !slices.ContainsFunc(v.binds, shows) {
		return nil
	}
	dir, err := root.Open(v.hidden[1:])
	if err != nil {
		return err
	}
	defer dir.Close()
	return mount("tmpfs", fdPath(dir), "tmpfs", unix.MS_RDONLY, "mode=0")
}

func (b bind) open() (*os.File, error) {
	if b.untrusted {
		return os.OpenFile(b.source, unix.O_PATH|unix.O_NOFOLLOW|unix.O_DIRECTORY, 0)
	}
	return os.OpenFile(b.source, unix.O_PATH, 0)
}

// mount goes through root, since a volume's path may lead through the job's own links.
func (b bind) mount(source *os.File, root *os.Root) error {
	info, err := source.Stat()
	if err != nil {
		return err
	}
	name := b.target[1:]
	if _, err = root.Stat(name); errors.Is(err, fs.ErrNotExist) && info.IsDir() {
		err = root.MkdirAll(name, 0o755)
	} else if errors.Is(err, fs.ErrNotExist) {
		err = errors.Join(root.MkdirAll(filepath.Dir(name), 0o755), root.WriteFile(name, nil, 0o644))
	}
	if err != nil {
		return err
	}
	onTarget := func(source string, flags uintptr) error {
		target, err := root.OpenFile(name, unix.O_PATH, 0)
		if err != nil {
			return err
		}
		defer target.Close()
		return mount(source, fdPath(target), "", flags, "")
	}
	if err := onTarget(fdPath(source), unix.MS_BIND|unix.MS_REC); err != nil || b.access == writeAccess {
		return err
	}
	return onTarget("", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV)
}

func pivot() error {
	if err := os.Chdir(stage); err != nil {
		return err
	}
	err := unix.PivotRoot(".", ".")
	switch {
	case err == nil:
		err = unix.Unmount(".", unix.MNT_DETACH)
	case errors.Is(err, unix.EINVAL): // the host runs from its initramfs
		err = errors.Join(mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."))
	}
	if err != nil {
		return fmt.Errorf("change its root: %w", err)
	}
	return os.Chdir("/") // the bootstrap names Consul's socket as alloc/tmp/consul_grpc.sock
}

func fdPath(file *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", file.Fd()) }

func mount(source, target, fsType string, flags uintptr, options string) error {
	return os.NewSyscallError("mount", unix.Mount(source, target, fsType, flags, options))
}
