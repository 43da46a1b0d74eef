package plugin

import (
	"connectguard/driver"
	"connectguard/hook"
	"connectguard/internal/sidecar"
	"connectguard/plugin/internal/pb"
)

// taskOf reads all of a task but its config block, which recovery must not depend on.
func taskOf(c *pb.TaskConfig) driver.Task {
	linux := c.GetResources().GetLinuxResources()
	task := driver.Task{
		ID:  c.GetId(),
		Ref: hook.TaskRef{AllocID: c.GetAllocId(), Name: c.GetName(), Namespace: c.GetNamespace(), JobID: c.GetJobId()},
		Env: c.GetEnv(), User: c.GetUser(), AllocDir: c.GetAllocDir(), Network: c.GetNetworkIsolationSpec().GetPath(),
		DNS:    driver.DNS{Servers: c.GetDns().GetServers(), Searches: c.GetDns().GetSearches(), Options: c.GetDns().GetOptions()},
		Logs:   sidecar.Logs{Stdout: c.GetStdoutPath(), Stderr: c.GetStderrPath()},
		Limits: sidecar.Limits{CPUShares: linux.GetCpuShares(), Cores: linux.GetCpusetCpus(), NomadCpuset: linux.GetCpusetCgroup()},
	}
	const mebibyte = 1 << 20
	memory := c.GetResources().GetAllocatedResources().GetMemory()
	switch reserved, most := memory.GetMemoryMb()*mebibyte, memory.GetMemoryMaxMb()*mebibyte; {
	case most < 0: // memory_max = -1
		task.Limits.SoftMemory = reserved
	case most > reserved:
		task.Limits.SoftMemory, task.Limits.Memory = reserved, most
	default:
		task.Limits.Memory = reserved
	}
	for _, port := range c.GetResources().GetPorts() {
		task.Ports = append(task.Ports, int(port.GetValue()))
	}
	for _, mount := range c.GetMounts() {
		task.Volumes = append(task.Volumes, sidecar.Volume{HostPath: mount.GetHostPath(), TaskPath: mount.GetTaskPath(), ReadOnly: mount.GetReadonly()})
	}
	return task
}
