package cluster

import (
	"cmp"
	"fmt"
)

// AppTask is the name of the app's task in every JobSpec.
const AppTask = "app"

const (
	appPort           = 8080
	firstUpstreamPort = 9001
)

// SidecarTask returns the name that Nomad gives a service's sidecar task.
func SidecarTask(service string) string { return "connect-proxy-" + service }

// A JobSpec is a small job of one group that is neither restarted nor
// rescheduled. Its app prints "line 1", "line 2" and so on, five a second.
// Unless Plain, it is also a Connect service that answers HTTP with Greeting(Name).
type JobSpec struct {
	Name      string // of the job, the group and the service
	Node      string // the node to run on, such as Host.Name; "" for any
	Namespace string
	Count     int      // default: 1
	Plain     bool     // no service and no bridge network
	Idle      bool     // the app only sleeps, and so loads no machine that is being timed
	Upstreams []string // services that Job.Call can reach
	AppDriver string   // docker (default), exec or raw_exec
	Restarts  int      // how often a failed task is restarted

	SidecarImage  string // pins the image
	SidecarDriver string
	ServicePort   string // default: the app's number; "http" is a mapped, labelled port
	NetworkMode   string // default: bridge

	// Further HCL, inside the block of that name.
	GroupHCL, NetworkHCL, ServiceHCL, SidecarServiceHCL, SidecarTaskHCL, TaskHCL string
}

// Greeting is what the app of a JobSpec answers.
func Greeting(service string) string { return "hello from " + service }

// HCL returns the job file.
func (s JobSpec) HCL() string {
	var constraint, connect string
	if s.Node != "" {
		constraint = block("constraint", setting("attribute", "${node.unique.name}"), setting("value", s.Node))
	}
	if !s.Plain {
		connect = s.connectHCL()
	}
	return block(fmt.Sprintf("job %q", s.Name),
		setting("namespace", cmp.Or(s.Namespace, "default")),
		constraint,
		block(fmt.Sprintf("group %q", s.Name),
			fmt.Sprintf("count = %d", cmp.Or(s.Count, 1)),
			block("restart", fmt.Sprintf("attempts = %d", s.Restarts), setting("delay", "1s"), setting("mode", "fail")),
			block("reschedule", "attempts = 0", "unlimited = false"),
			block("update", "max_parallel = 0"),
			block("ephemeral_disk", "size = 110"),
			connect, s.GroupHCL, s.appHCL())) + "\n"
}

func (s JobSpec) connectHCL() string {
	var port, sidecarTask string
	if s.ServicePort == "http" {
		port = block(`port "http"`, fmt.Sprintf("to = %d", appPort))
	}
	proxy := []string{fmt.Sprintf("local_service_port = %d", appPort)}
	for i, upstream := range s.Upstreams {
		proxy = append(proxy, block("upstreams", setting("destination_name", upstream), fmt.Sprintf("local_bind_port = %d", firstUpstreamPort+i)))
	}
	overrides := s.SidecarTaskHCL
	if s.SidecarImage != "" {
		overrides = lines(overrides, block("config", setting("image", s.SidecarImage)))
	}
	if s.SidecarDriver != "" {
		overrides = lines(overrides, setting("driver", s.SidecarDriver))
	}
	if overrides != "" {
		sidecarTask = block("sidecar_task", overrides)
	}
	return lines(
		block("network", setting("mode", cmp.Or(s.NetworkMode, "bridge")), port, s.NetworkHCL),
		block("service", setting("name", s.Name), setting("port", cmp.Or(s.ServicePort, fmt.Sprint(appPort))), s.ServiceHCL,
			block("connect", block("sidecar_service", block("proxy", proxy...), s.SidecarServiceHCL), sidecarTask)))
}

func (s JobSpec) appHCL() string {
	script := `trap 'exit 0' TERM INT; i=0; while :; do i=$((i+1)); echo line $i; usleep 200000; done`
	if !s.Plain {
		script = fmt.Sprintf(`echo %s >$NOMAD_TASK_DIR/index.html; httpd -f -p 127.0.0.1:%d -h $NOMAD_TASK_DIR & %s`,
			Greeting(s.Name), appPort, script)
	}
	if s.Idle {
		script = "trap 'exit 0' TERM INT; sleep 86400 & wait"
	}
	driver, image := cmp.Or(s.AppDriver, "docker"), ""
	if driver == "docker" {
		image = setting("image", BusyboxImage)
		if s.Plain {
			image = lines(image, setting("network_mode", "none")) // dockerd has no bridge
		}
	}
	return block(fmt.Sprintf("task %q", AppTask),
		setting("driver", driver),
		block("config", image, setting("command", "/bin/busybox"), fmt.Sprintf(`args = ["sh", "-c", %q]`, script)),
		block("resources", "cpu = 100", "memory = 64"),
		s.TaskHCL)
}
