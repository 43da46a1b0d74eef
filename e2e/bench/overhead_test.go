//go:build e2e

package bench

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"connectguard/e2e/internal/cluster"
)

const registerPath = "/v1/agent/service/register"

// hostClients are kept connections to a host's Docker and Consul, and to their gates.
type hostClients struct{ tcp, docker, dockerGate *http.Client }

func clientsOf(host *cluster.Host) hostClients {
	return hostClients{
		&http.Client{Transport: host.Transport()},
		&http.Client{Transport: host.UnixTransport(cluster.DockerSocket)}, &http.Client{Transport: host.UnixTransport(cluster.DockerGateSocket)},
	}
}

func TestAdmission(t *testing.T) {
	c := cluster.Start(t, cluster.Options{Host1: cluster.HostOptions{NoNomadClient: true, NoDocker: true}})
	host, clients := c.Host2, clientsOf(c.Host2)
	stock, guarded, jobs := sidecarStarts(t, c)
	t.Logf("a sidecar starts in %s on stock Nomad, and in %s guarded", stock.Round(time.Millisecond), guarded.Round(time.Millisecond))
	atMost(t, "plugin and daemon with five Connect jobs, MiB", footprintOf(t, host).mib, 40, "")

	stopAll(t, c, jobs)
	host.Nomad.Stop(t)
	const private = cluster.RegistryAddress + "/team/proxy:1.0.3"
	host.Docker.Load(t, cluster.Image{Name: private, Envoy: "1.33.2"})
	for i, row := range []struct{ name, address, image string }{
		{"nothing to change", host.IP, cluster.NewEnvoyImage},
		{"address and image rewritten", "127.0.0.1", cluster.OldEnvoyImage},
		{"an image that was probed before", host.IP, private},
	} {
		r := cluster.Replica{AllocID: cluster.ReplicaAllocID(i), Service: "api", Address: row.address, Port: 21000 + i, Image: row.image}
		host.MapPort(t, r)
		directRegister, gatedRegister := sideBySide(20, 5,
			request(t, clients.tcp, http.MethodPut, "http://"+cluster.ConsulAddress+registerPath, r.Registration(), http.StatusOK),
			request(t, clients.tcp, http.MethodPut, "http://"+cluster.ConsulGateAddress+registerPath, r.Registration(), http.StatusOK))

		// Once the name is taken, dockerd answers a create at once, after a full
		// admission. A real create varies by more than the admission takes.
		path, body := r.DockerCreate()
		request(t, clients.docker, http.MethodPost, "http://docker"+path, body, http.StatusCreated)()
		gatedCreate := request(t, clients.dockerGate, http.MethodPost, "http://docker"+path, body, http.StatusConflict)
		began := time.Now()
		if gatedCreate(); row.image == private {
			t.Logf("the first start of an unknown image waits %s for its probe", time.Since(began).Round(time.Millisecond))
		}
		direct, gated := sideBySide(20, 5, request(t, clients.docker, http.MethodPost, "http://docker"+path, body, http.StatusConflict), gatedCreate)

		added := max(gatedRegister-directRegister, 0) + gated - direct
		atMost(t, "admission, % of a start: "+row.name, 100*added.Seconds()/stock.Seconds(), 1,
			fmt.Sprintf("register %s -> %s, create %s -> %s", directRegister, gatedRegister, direct, gated))
	}
}

// sidecarStarts is the median time from a client's receiving a sidecar task to its
// running, on one node that is stock and guarded in turns. It leaves it guarded, with the last jobs running.
func sidecarStarts(t *testing.T, c *cluster.Cluster) (stock, guarded time.Duration, jobs []*cluster.Job) {
	var starts [2][]time.Duration
	for turn, side := range []int{1, 0, 0, 1, 1, 0, 0, 1} { // so that a drift hits both alike
		stopAll(t, c, jobs) // so that each turn has the same load
		jobs = nil
		// A config of its own gets each turn a daemon that shares the plugin's file.
		c.Host2.Nomad.Config.Guard = []*cluster.Guard{nil, {HCL: fmt.Sprintf(`exempt { job = "turn-%d" }`, turn)}}[side]
		c.Host2.Nomad.Restart(t)
		for i := range 5 {
			job := c.Run(t, cluster.JobSpec{Name: fmt.Sprintf("job-%d-%d", turn, i), Idle: true})
			jobs = append(jobs, job)
			task := job.WaitRunning(t).TaskStates[cluster.SidecarTask(job.ID)]
			starts[side] = append(starts[side], task.StartedAt.Sub(time.Unix(0, task.Events[0].Time)))
		}
	}
	t.Logf("stock starts take %s to %s, and guarded ones %s to %s", slices.Min(starts[0]), slices.Max(starts[0]), slices.Min(starts[1]), slices.Max(starts[1]))
	return medianOf(starts[0]), medianOf(starts[1]), jobs
}

func stopAll(t *testing.T, c *cluster.Cluster, jobs []*cluster.Job) {
	for _, job := range jobs {
		if _, _, err := c.Nomad.Jobs().DeregisterOpts(job.ID, &nomad.DeregisterOptions{NoShutdownDelay: true}, nil); err != nil {
			t.Fatal(err)
		}
	}
	for _, job := range jobs {
		job.Stop(t)
	}
}

func TestPassThrough(t *testing.T) {
	c := cluster.Start(t, cluster.Options{SingleHost: true, Host1: cluster.HostOptions{NoNomadClient: true}})
	host, clients := c.Host1, clientsOf(c.Host1)
	agent := host.Consul.DirectAddress // past the shim, which would flatter the ratio
	host.Nomad.Config.Guard = &cluster.Guard{ConsulAddress: agent}
	host.Nomad.Start(t)
	host.Output(t, "docker", "-H", "unix://"+cluster.DockerSocket, "run", "--name", "logs", "--network", "none", cluster.BusyboxImage,
		"sh", "-c", "yes a line of about the length that a web server writes for each request that it has served | head -n 300000")
	get := func(client *http.Client, url string) func() {
		return request(t, client, http.MethodGet, url, nil, http.StatusOK)
	}
	ratio := func(what string, target float64, direct, gated func()) {
		directTime, gatedTime := sideBySide(40, 100, direct, gated)
		atMost(t, what+", times direct", gatedTime.Seconds()/directTime.Seconds(), target, fmt.Sprintf("%s -> %s", directTime, gatedTime))
	}
	ratio("a container inspect", 1.5, get(clients.docker, "http://docker/containers/logs/json"), get(clients.dockerGate, "http://docker/containers/logs/json"))
	ratio("a small Consul call", 2, get(clients.tcp, "http://"+agent+"/v1/status/leader"), get(clients.tcp, "http://"+cluster.ConsulGateAddress+"/v1/status/leader"))

	var size int64
	readLog := func(client *http.Client) func() {
		return func() {
			response, err := client.Get("http://docker/containers/logs/logs?stdout=1")
			if err != nil {
				t.Fatal(err)
			}
			defer response.Body.Close()
			n, err := io.Copy(io.Discard, response.Body)
			if err != nil || n == 0 || (size != 0 && n != size) {
				t.Fatalf("the log has %d bytes (%v), and had %d", n, err, size)
			}
			size = n
		}
	}
	direct, gated := sideBySide(7, 1, readLog(clients.docker), readLog(clients.dockerGate))
	share := direct.Seconds() / gated.Seconds()
	t.Logf("%-58s %7.2f (target: at least 0.9)  %d MiB in %s -> %s", "a log stream, share of direct throughput", share, size>>20, direct, gated)
	if share < 0.9 {
		t.Error("a log stream: the target is missed")
	}
}
