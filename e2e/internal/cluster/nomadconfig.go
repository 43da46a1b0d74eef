package cluster

import (
	"cmp"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
)

// Where Guard puts the gates.
const (
	ConsulGateAddress = "127.0.0.1:8510"
	DockerGateSocket  = "/run/connectguard/docker.sock"
)

// NomadConfig is what a test can vary in a Nomad client's config.
type NomadConfig struct {
	Guard *Guard // nil for stock Nomad

	NetworkInterface string // default: Interface
	Meta             map[string]string
	ClientHCL        string // inside the client block
	ExtraHCL         string // a further config file

	ConsulAddress     string // default: the gate, else ConsulAddress
	ConsulGRPCAddress string // default: ConsulGRPCAddress; "-" leaves it unset
	ConsulHCL         string // inside the consul block
	DockerEndpoint    string // default: the gate, else DockerSocket
	DockerHCL         string // inside the Docker plugin's config block

	Env []string
	// Plugin is copied into plugin_dir as connectguard. With a Guard it defaults to Binary.
	Plugin string
	// KeepFiles starts Nomad on ConfigDir as it is, for tests that edit it.
	KeepFiles bool
}

// Guard installs connectguard and wires Nomad through its gates. In a secure
// cluster the Consul gate is https:// and has the certificates, but no token.
type Guard struct {
	NoConsulGate bool
	NoDockerGate bool

	HCL           string // inside the plugin's config block
	ConsulHCL     string // inside its consul block, such as a token
	DockerHCL     string // inside its docker block
	ConsulListen  string // default: ConsulGateAddress
	ConsulAddress string // the gate's upstream; default: ConsulAddress
}

func (g *Guard) hcl(secrets *Secrets) string {
	var scheme string
	var consulBlock, dockerBlock []string
	if secrets != nil {
		scheme = "https://"
		consulBlock = append(consulBlock, setting("ca_file", secrets.CAFile),
			setting("cert_file", secrets.CertFile), setting("key_file", secrets.KeyFile))
	}
	consulBlock = append(consulBlock, setting("address", cmp.Or(g.ConsulAddress, scheme+ConsulAddress)))
	if !g.NoConsulGate {
		listen := cmp.Or(g.ConsulListen, scheme+ConsulGateAddress)
		consulBlock = append(consulBlock, setting("listen", listen))
		if secrets != nil && strings.HasPrefix(listen, "https://") {
			consulBlock = append(consulBlock, setting("listen_cert_file", secrets.CertFile), setting("listen_key_file", secrets.KeyFile))
		}
	}
	dockerBlock = append(dockerBlock, setting("endpoint", "unix://"+DockerSocket))
	if !g.NoDockerGate {
		dockerBlock = append(dockerBlock, setting("listen", "unix://"+DockerGateSocket))
	}
	return block(`plugin "connectguard"`, block("config", g.HCL,
		block("consul", append(consulBlock, g.ConsulHCL)...),
		block("docker", append(dockerBlock, g.DockerHCL)...)))
}

func (n *Nomad) hcl() (string, error) {
	config, secrets := n.Config, n.host.cluster.Secrets
	consulAddress, dockerSocket, guard := ConsulAddress, DockerSocket, ""
	if g := config.Guard; g != nil {
		guard = g.hcl(secrets)
		if !g.NoConsulGate {
			consulAddress = cmp.Or(strings.TrimPrefix(g.ConsulListen, "https://"), ConsulGateAddress)
		}
		if !g.NoDockerGate {
			dockerSocket = DockerGateSocket
		}
	}
	var grpcAddress string
	if config.ConsulGRPCAddress != "-" {
		grpcAddress = setting("grpc_address", cmp.Or(config.ConsulGRPCAddress, ConsulGRPCAddress))
	}
	busybox, err := exec.LookPath("busybox")
	if err != nil {
		return "", err
	}
	return lines(
		n.commonHCL(n.NodeName, n.DataDir, n.Port),
		setting("plugin_dir", n.PluginDir()),
		block("client",
			"enabled = true",
			fmt.Sprintf("servers = [%q]", IP1+":4647"),
			setting("network_interface", cmp.Or(config.NetworkInterface, Interface)),
			setting("cni_path", cniDir()),
			"cpu_total_compute = 100000",
			"memory_total_mb = 65536",
			"gc_disk_usage_threshold = 100",
			"gc_inode_usage_threshold = 100",
			"gc_max_allocs = 1000",
			block("options =",
				setting(`"fingerprint.denylist"`, "env_aws,env_gce,env_azure,env_digitalocean"),
				setting(`"driver.denylist"`, "java,qemu")),
			block("chroot_env", setting(fmt.Sprintf("%q", busybox), "/bin/busybox")), // the default copies all of /usr
			block("meta", settings(config.Meta)),
			config.ClientHCL),
		consulHCL(secrets, cmp.Or(config.ConsulAddress, consulAddress), grpcAddress, config.ConsulHCL),
		block(`plugin "docker"`, block("config",
			setting("endpoint", cmp.Or(config.DockerEndpoint, "unix://"+dockerSocket)),
			setting("infra_image", BusyboxImage),
			block("gc", "image = false"),
			config.DockerHCL)),
		block(`plugin "raw_exec"`, block("config", "enabled = true")),
		guard,
	) + "\n", nil
}

// commonHCL is the part that clients and the server share.
func (a *agent) commonHCL(name, dataDir string, port int) string {
	return lines(
		setting("name", name),
		setting("data_dir", dataDir),
		"disable_update_check = true",
		block("ports", fmt.Sprintf("http = %d", port)),
		block("advertise", setting("http", a.host.IP), setting("rpc", a.host.IP), setting("serf", a.host.IP)),
		block("acl", fmt.Sprintf("enabled = %t", a.host.cluster.Secrets != nil)),
		block("limits", "http_max_conns_per_client = 0"),
		block("telemetry", setting("collection_interval", "5s")))
}

func consulHCL(secrets *Secrets, address string, more ...string) string {
	body := []string{setting("address", address), "server_auto_join = false", "client_auto_join = false"}
	if secrets != nil {
		body = append(body, setting("token", secrets.ConsulToken))
	}
	if secrets != nil && !consulOlderThan("1.14") { // earlier, the consul command has no such flag and uses ca_file
		body = append(body, setting("grpc_ca_file", secrets.CAFile))
	}
	if secrets != nil && !strings.HasPrefix(address, "unix://") {
		body = append(body, "ssl = true", setting("ca_file", secrets.CAFile),
			setting("cert_file", secrets.CertFile), setting("key_file", secrets.KeyFile))
	}
	return block("consul", append(body, more...)...)
}

func setting(key, value string) string { return fmt.Sprintf("%s = %q", key, value) }

func settings(values map[string]string) string {
	var body []string
	for _, key := range slices.Sorted(maps.Keys(values)) {
		body = append(body, setting(fmt.Sprintf("%q", key), values[key]))
	}
	return lines(body...)
}

// lines joins the parts that are not empty.
func lines(parts ...string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(parts), func(part string) bool { return part == "" }), "\n")
}

func block(header string, body ...string) string {
	return strings.ReplaceAll(lines(header+" {", lines(body...)), "\n", "\n  ") + "\n}"
}
