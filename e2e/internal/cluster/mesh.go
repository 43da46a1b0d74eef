package cluster

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	consul "github.com/hashicorp/consul/api"
	"github.com/tidwall/gjson"
)

// Get makes an HTTP request from inside the allocation's network, and returns the body of a 200.
// It needs neither Docker nor the Nomad client.
func (j *Job) Get(url string) (string, error) {
	alloc, err := j.newest()
	if err != nil {
		return "", err
	}
	host, _ := j.placement(alloc)
	namespace, err := host.allocNetwork(alloc.ID)
	if err != nil {
		return "", err
	}
	client := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			return dialIn(ctx, namespace, network, address)
		},
	}}
	response, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return strings.TrimSpace(string(body)), err
}

// allocNetwork returns the path of the namespace that CNI set up for an allocation.
func (h *Host) allocNetwork(allocID string) (string, error) {
	records, _ := filepath.Glob(h.Path("/var/lib/cni/results/*-" + allocID + "-eth0")) // the pattern is valid
	if len(records) == 0 {
		return "", fmt.Errorf("allocation %s has no network on %s", allocID, h.Name)
	}
	record, err := os.ReadFile(records[0])
	if err != nil {
		return "", err
	}
	return h.Path(gjson.GetBytes(record, `result.interfaces.#(name=="eth0").sandbox`).String()), nil
}

// Call makes one call through the job's sidecar to one of its upstreams, and returns the answer.
func (j *Job) Call(upstream string) (string, error) {
	for _, group := range j.spec.TaskGroups {
		for _, service := range group.Services {
			if service.Connect == nil || service.Connect.SidecarService == nil || service.Connect.SidecarService.Proxy == nil {
				continue
			}
			for _, u := range service.Connect.SidecarService.Proxy.Upstreams {
				if u.DestinationName == upstream {
					return j.Get(fmt.Sprintf("http://127.0.0.1:%d/", u.LocalBindPort))
				}
			}
		}
	}
	return "", GiveUp(fmt.Errorf("job %s has no upstream %s", j.ID, upstream))
}

// WaitCall waits until a Call is answered with the upstream's Greeting.
func (j *Job) WaitCall(t T, upstream string) {
	t.Helper()
	Eventually(t, Patience, fmt.Sprintf("a call from %s to %s", j.ID, upstream), func() error {
		answer, err := j.Call(upstream)
		if err == nil && answer != Greeting(upstream) {
			return fmt.Errorf("the answer is %q", answer)
		}
		return err
	})
}

// envoyAdmin is where Nomad puts the admin listener of a JobSpec's sidecar.
const envoyAdmin = "http://127.0.0.2:19001"

// EnvoyVersion asks the running sidecar of a JobSpec for its version, such as "1.35.3".
func (j *Job) EnvoyVersion(t T) (version string) {
	t.Helper()
	Eventually(t, Patience, "the Envoy version of "+j.ID, func() error {
		info, err := j.Get(envoyAdmin + "/server_info")
		if err != nil {
			return err
		}
		parts := strings.Split(gjson.Get(info, "version").String(), "/")
		if len(parts) < 2 {
			return fmt.Errorf("no version in %s", info)
		}
		version = parts[1]
		return nil
	})
	return version
}

// XDSConnected returns nil if the sidecar of a JobSpec has reached Consul's gRPC port.
func (j *Job) XDSConnected() error {
	stats, err := j.Get(envoyAdmin + "/stats")
	if err == nil && !strings.Contains(stats, "control_plane.connected_state: 1") {
		return fmt.Errorf("the sidecar of %s is not connected to Consul's gRPC port", j.ID)
	}
	return err
}

// WaitSidecar waits until the catalog has a passing sidecar for the service, and returns its entry.
func (c *Cluster) WaitSidecar(t T, service string) (entry *consul.ServiceEntry) {
	t.Helper()
	Eventually(t, Patience, "a passing sidecar of "+service, func() error {
		entries, _, err := c.Host1.Consul.API.Health().Connect(service, "", false, nil)
		if err != nil {
			return err
		}
		var outputs []string
		for _, entry = range entries {
			if len(entry.Checks) > 1 && entry.Checks.AggregatedStatus() == consul.HealthPassing { // one is the node's
				return nil
			}
			for _, check := range entry.Checks {
				outputs = append(outputs, check.Name+" is "+check.Status+": "+check.Output)
			}
		}
		return fmt.Errorf("%d entries, with the checks %q", len(entries), outputs)
	})
	return entry
}
