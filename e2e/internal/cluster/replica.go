package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"

	consul "github.com/hashicorp/consul/api"
)

// A Replica is a Connect proxy's requests in the form that Nomad sends them, for
// what Nomad cannot be made to send here: gateways, Podman, and thousands at once.
// Nomad removes services that it does not know, so its client should be stopped.
type Replica struct {
	AllocID, Service string
	Gateway          string // ingress, terminating or mesh; "" for a sidecar
	Address          string
	Port             int
	Image            string
}

// ReplicaAllocID returns the nth of some allocation ids.
func ReplicaAllocID(n int) string { return fmt.Sprintf("%08x-0000-4000-8000-000000000000", n) }

// ServiceID is the id of the proxy's entry in Consul.
func (r Replica) ServiceID() string {
	if r.Gateway == "" {
		return r.Registration().ID + "-sidecar-proxy"
	}
	return r.Registration().ID
}

// Task is the proxy task's name.
func (r Replica) Task() string {
	if r.Gateway == "" {
		return SidecarTask(r.Service)
	}
	return "connect-" + r.Gateway + "-" + r.Service
}

// Registration is the body of PUT /v1/agent/service/register.
func (r Replica) Registration() *consul.AgentServiceRegistration {
	id := fmt.Sprintf("_nomad-task-%s-group-%[2]s-%[2]s-8080", r.AllocID, r.Service)
	service := &consul.AgentServiceRegistration{ID: id, Name: r.Service, Port: 8080, Meta: map[string]string{"external-source": "nomad"}}
	if r.Gateway != "" {
		service.Kind, service.Address, service.Port = consul.ServiceKind(r.Gateway+"-gateway"), r.Address, r.Port
		service.Proxy = &consul.AgentServiceConnectProxyConfig{Config: map[string]any{"connect_timeout_ms": 5000}}
		return service
	}
	service.Connect = &consul.AgentServiceConnect{SidecarService: &consul.AgentServiceRegistration{
		Address: r.Address, Port: r.Port,
		Proxy: &consul.AgentServiceConnectProxyConfig{Config: map[string]any{
			"bind_address": "0.0.0.0", "bind_port": r.Port,
			"envoy_stats_tags": []string{"nomad.alloc_id=" + r.AllocID, "nomad.group=" + r.Service, "nomad.job=" + r.Service, "nomad.namespace=default"},
		}},
		Checks: consul.AgentServiceChecks{{Name: "Connect Sidecar Aliasing " + id, AliasService: id}},
	}}
	// The agent dials a check's address, so only one that is surely on its own host gets one.
	if ip := net.ParseIP(r.Address); ip.IsLoopback() {
		sidecar := service.Connect.SidecarService
		sidecar.Checks = append(sidecar.Checks, &consul.AgentServiceCheck{
			Name: "Connect Sidecar Listening", TCP: net.JoinHostPort(r.Address, strconv.Itoa(r.Port)), Interval: "10s",
		})
	}
	return service
}

func (r Replica) env() map[string]string {
	key := strings.ReplaceAll(r.Service, "-", "_")
	return map[string]string{
		"NOMAD_ALLOC_ID": r.AllocID, "NOMAD_TASK_NAME": r.Task(), "NOMAD_GROUP_NAME": r.Service, "NOMAD_JOB_ID": r.Service, "NOMAD_NAMESPACE": "default",
		"NOMAD_ENVOY_ADMIN_ADDR_" + key: "127.0.0.2:19001", "NOMAD_ENVOY_READY_ADDR_" + key: "127.0.0.1:19101",
	}
}

var envoyArgs = []string{"-c", "/secrets/envoy_bootstrap.json", "-l", "info", "--concurrency", "1", "--disable-hot-restart"}

// DockerCreate is the path and body with which the Docker driver creates the container.
func (r Replica) DockerCreate() (path string, body any) {
	var env []string
	for name, value := range r.env() {
		env = append(env, name+"="+value)
	}
	return "/v1.41/containers/create?name=" + r.Task() + "-" + r.AllocID, map[string]any{
		"Image": r.Image, "Cmd": envoyArgs, "Env": env, "Labels": map[string]string{"com.hashicorp.nomad.alloc_id": r.AllocID},
		"HostConfig": map[string]any{"NetworkMode": "host", "Memory": 128 << 20},
	}
}

// LibpodCreate is the same for the Podman driver, which names the image by its id.
func (r Replica) LibpodCreate(imageID string) (path string, body any) {
	return "/v1.0.0/libpod/containers/create", map[string]any{
		"name": r.Task() + "-" + r.AllocID, "image": imageID, "command": envoyArgs, "env": r.env(), "netns": map[string]string{"nsmode": "host"},
	}
}

// Send makes one request, with a body in JSON unless it is nil or bytes, and
// returns the answer's status and body.
func Send(client *http.Client, method, url string, body any) (int, string, error) {
	content, isBytes := body.([]byte)
	if !isBytes && body != nil {
		var err error
		if content, err = json.Marshal(body); err != nil {
			return 0, "", err
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(content))
	if err != nil {
		return 0, "", err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := client.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	return response.StatusCode, string(answer), err
}

// MapPort writes the record that CNI would for a replica's allocation, with its
// port mapped on every address.
func (h *Host) MapPort(t T, r Replica) {
	t.Helper()
	record, err := json.Marshal(map[string]any{
		"kind": "cniCacheV1", "networkName": "nomad", "config": []byte(`{"plugins": [{"capabilities": {"portMappings": true}}]}`),
		"capabilityArgs": map[string]any{"portMappings": []any{map[string]any{"HostPort": r.Port, "ContainerPort": r.Port, "Protocol": "tcp", "HostIP": ""}}},
	})
	must(t, err)
	h.WriteFile(t, "/var/lib/cni/results/nomad-"+r.AllocID+"-eth0", string(record), 0o600)
}
