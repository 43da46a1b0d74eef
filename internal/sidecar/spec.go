package sidecar

// Spec says what to run, and what it may reach.
type Spec struct {
	// Program's directory is visible, read-only, at its usual path.
	Program string
	Args    []string
	User    User
	// Network is the path of the namespace to join, HostNetwork or NoNetwork.
	Network string
	// LowPorts lets the program bind ports below 1024.
	LowPorts bool

	// AllocDir is the host's directory of the allocation, and Task the name of the
	// task's own in it. Without them the program can write nowhere.
	AllocDir, Task string
	Volumes        []Volume
	// ResolvConf replaces the host's /etc/resolv.conf, unless it is empty.
	ResolvConf string
}

// The networks that have no path.
const (
	HostNetwork = ""
	NoNetwork   = "none"
)

// A Volume is a file or directory of the host that the task sees.
type Volume struct {
	HostPath, TaskPath string
	ReadOnly           bool
}

// launch is what the copy that becomes Envoy reads on its standard input.
type launch struct {
	Spec
	// Cgroups are the directories of the cgroups to join.
	Cgroups []string
}

// A report is written to reportFD: the PID by the holder, and an error by either
// copy. The pipe closes once Envoy runs.
type report struct {
	PID   int    `json:",omitempty"`
	Error string `json:",omitempty"`
}

const reportFD = 3
