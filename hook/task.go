package hook

import (
	"cmp"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
	"connectguard/internal/consul"
)

const (
	adminAddrPrefix = "NOMAD_ENVOY_ADMIN_ADDR_"
	// Nomad gives this socket only to groups that have a native service.
	nativeSocket      = "/tmp/consul_http.sock"
	bootstrapCommand  = ".envoy_bootstrap.cmd"
	maxBootstrapBytes = 16 << 10
)

// TaskRef names a task.
type TaskRef struct {
	AllocID   string `json:"alloc_id"`
	Name      string `json:"name,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	JobID     string `json:"job_id,omitempty"`
}

// maxNameBytes is beyond any name that Nomad can use, as it makes files of them.
const maxNameBytes = 1 << 10

// bounded copies a name that is to be kept, so that a job cannot fill the daemon.
func bounded(name string) string { return strings.Clone(name[:min(len(name), maxNameBytes)]) }

// sign is how sure the environment makes us that a task is part of the mesh.
type sign int

const (
	// maybeNative is CONSUL_HTTP_ADDR alone, which any task may set.
	maybeNative sign = iota + 1
	surelyNative
	proxy
)

// Task is a task that shows a sign of Connect. Nomad tells neither a driver nor
// an engine a task's kind, and its name can be overridden.
type Task struct {
	TaskRef
	sign     sign
	hostMode bool
	// serviceKey is a proxy's service name as it stands in a variable's name.
	serviceKey string
	bootstrap  bootstrapArgs
	// hostPorts are the group's ports, at the addresses that Nomad gave them.
	hostPorts []netip.AddrPort
}

// Recognize returns the Connect task that has this environment, if it is one.
// secretsDir is the host's path of the task's secrets, and hostMode says that
// the task does not run in a network namespace of its group.
func Recognize(env map[string]string, secretsDir string, hostMode bool) (Task, bool) {
	task := Task{
		TaskRef:  TaskRef{bounded(env["NOMAD_ALLOC_ID"]), bounded(env["NOMAD_TASK_NAME"]), bounded(env["NOMAD_NAMESPACE"]), bounded(env["NOMAD_JOB_ID"])},
		hostMode: hostMode,
	}
	if !consul.IsAllocID(task.AllocID) {
		return Task{}, false
	}
	for name, value := range env {
		if strings.HasPrefix(name, "NOMAD_HOST_ADDR_") {
			if address, err := netip.ParseAddrPort(value); err == nil {
				task.hostPorts = append(task.hostPorts, address)
			}
		}
		if key, found := strings.CutPrefix(name, adminAddrPrefix); found && (task.sign != proxy || key < task.serviceKey) {
			task.sign, task.serviceKey = proxy, bounded(key)
		}
	}
	switch address := env["CONSUL_HTTP_ADDR"]; {
	case task.sign == proxy:
		task.bootstrap = readBootstrapArgs(secretsDir)
	case strings.HasSuffix(address, nativeSocket):
		task.sign = surelyNative
	case address != "":
		task.sign = maybeNative
	}
	if task.sign != proxy {
		task.bootstrap.namespace = bounded(env["CONSUL_NAMESPACE"])
	}
	return task, task.sign != 0
}

// IsProxy reports whether the task is a sidecar or a gateway.
func (t Task) IsProxy() bool { return t.sign == proxy }

// entries picks the task's own from its allocation's Consul entries: one for a
// proxy, and every native service for a native task.
func (t Task) entries(services map[string]*api.AgentService) []*api.AgentService {
	if own, found := services[t.bootstrap.proxyID]; found {
		return []*api.AgentService{own}
	}
	var matches []*api.AgentService
	for _, service := range services {
		kind, name, inMesh := describeEntry(service)
		switch {
		case !inMesh, (kind == rules.Native) == t.IsProxy():
		case !t.IsProxy():
			matches = append(matches, service)
		case t.bootstrap.proxyID != "": // it names another entry, which has yet to appear
		case t.Name == defaultTaskName(kind, name):
			return []*api.AgentService{service}
		case envKey(name) == t.serviceKey:
			matches = append(matches, service)
		}
	}
	if t.IsProxy() && len(matches) > 1 { // as for "a-b" and "a_b": better none than the wrong one
		return nil
	}
	slices.SortFunc(matches, func(a, b *api.AgentService) int { return cmp.Compare(a.ID, b.ID) })
	return matches
}

// describe gives the task's kind and service, from its entry if we have that.
func (t Task) describe(entries []*api.AgentService) (rules.Kind, string) {
	if len(entries) > 0 {
		kind, name, _ := describeEntry(entries[0])
		return kind, name
	}
	if !t.IsProxy() {
		return rules.Native, t.Name
	}
	for kind, prefix := range taskPrefixes {
		if name, found := strings.CutPrefix(t.Name, prefix); found && envKey(name) == t.serviceKey {
			return kind, name
		}
	}
	if kind, found := consul.MeshKind(api.ServiceKind(t.bootstrap.gateway+"-gateway"), false); found {
		return kind, t.serviceKey
	}
	return rules.Sidecar, t.serviceKey
}

func describeEntry(service *api.AgentService) (kind rules.Kind, name string, inMesh bool) {
	kind, inMesh = consul.MeshKind(service.Kind, service.Connect != nil && service.Connect.Native)
	if kind == rules.Sidecar && service.Proxy != nil {
		return kind, service.Proxy.DestinationServiceName, inMesh
	}
	return kind, service.Service, inMesh
}

var taskPrefixes = map[rules.Kind]string{
	rules.Sidecar:            "connect-proxy-",
	rules.IngressGateway:     "connect-ingress-",
	rules.TerminatingGateway: "connect-terminating-",
	rules.MeshGateway:        "connect-mesh-",
}

func defaultTaskName(kind rules.Kind, service string) string { return taskPrefixes[kind] + service }

// envKey spells a service name as Nomad does in a variable's name.
func envKey(service string) string {
	key := []byte(service)
	for i, c := range key {
		if (c < 'a' || c > 'z') && (c < 'A' || c > 'Z') && (c < '0' || c > '9') && c != '.' {
			key[i] = '_'
		}
	}
	return string(key)
}

// bootstrapArgs is what we keep of the command with which Nomad bootstrapped a
// proxy. The command may also hold a token.
type bootstrapArgs struct{ proxyID, gateway, namespace string }

// readBootstrapArgs gives nothing rather than an error: the job controls the
// directory, and the environment is enough for all but odd names.
func readBootstrapArgs(secretsDir string) bootstrapArgs {
	if !filepath.IsAbs(secretsDir) {
		return bootstrapArgs{}
	}
	const untrusted = syscall.O_RDONLY | syscall.O_NOFOLLOW | syscall.O_NONBLOCK | syscall.O_CLOEXEC
	dir, err := syscall.Open(filepath.Clean(secretsDir), untrusted|syscall.O_DIRECTORY, 0)
	if err != nil {
		return bootstrapArgs{}
	}
	defer syscall.Close(dir)
	fd, err := syscall.Openat(dir, bootstrapCommand, untrusted, 0)
	if err != nil {
		return bootstrapArgs{}
	}
	file := os.NewFile(uintptr(fd), bootstrapCommand)
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return bootstrapArgs{}
	}
	command, _ := io.ReadAll(io.LimitReader(file, maxBootstrapBytes))
	return parseBootstrapArgs(string(command))
}

func parseBootstrapArgs(command string) bootstrapArgs {
	// The arguments are joined unquoted, and a group's name may hold spaces.
	_, rest, _ := strings.Cut(command, " -proxy-id ")
	proxyID, rest, found := strings.Cut(rest, " -bootstrap")
	if !found {
		return bootstrapArgs{}
	}
	words := strings.Fields(rest)
	flag := func(name string) string {
		if i := slices.Index(words, name); i >= 0 && i+1 < len(words) {
			return words[i+1]
		}
		return ""
	}
	return bootstrapArgs{strings.Clone(proxyID), strings.Clone(flag("-gateway")), strings.Clone(flag("-namespace"))}
}

func envMap(pairs []string) map[string]string {
	env := make(map[string]string, len(pairs))
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		env[name] = value
	}
	return env
}
