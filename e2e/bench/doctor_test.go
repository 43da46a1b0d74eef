//go:build e2e

package bench

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"connectguard/e2e/internal/cluster"
)

const (
	doctorNodes       = 1000 // with as many service names, and ten entries each
	doctorRuns        = 7
	doctorConnections = 8
	simulatedNomad    = "127.0.0.1:4646"
	allocsPerJob      = 10
	allocsPerPage     = 500
)

type doctorFigures struct {
	fetch, doctor        time.Duration
	peakMiB, connections int
}

// TestDoctor measures doctor against a real Consul catalog and a simulated Nomad.
func TestDoctor(t *testing.T) {
	var small, full doctorFigures
	t.Run("a tenth", func(t *testing.T) { small = measureDoctor(t, doctorNodes/10) })
	t.Run("in full", func(t *testing.T) { full = measureDoctor(t, doctorNodes) })
	if t.Failed() || small.doctor == 0 || full.doctor == 0 { // -run may have chosen one
		return
	}
	fmt.Printf("doctor, median of %d runs\n%6s %8s %9s %9s %6s %9s %12s\n", doctorRuns, "nodes", "entries", "fetch", "doctor", "ratio", "peak MiB", "connections")
	for i, f := range []doctorFigures{small, full} {
		nodes := []int{doctorNodes / 10, doctorNodes}[i]
		fmt.Printf("%6d %8d %9s %9s %6.2f %9d %12d\n", nodes, 10*nodes,
			f.fetch.Round(time.Millisecond), f.doctor.Round(time.Millisecond), f.doctor.Seconds()/f.fetch.Seconds(), f.peakMiB, f.connections)
	}
	if full.doctor > 2*full.fetch {
		t.Errorf("doctor took %s, more than twice the %s of fetching its data", full.doctor, full.fetch)
	}
	if full.peakMiB >= 200 || full.connections > doctorConnections {
		t.Errorf("doctor held %d MiB and %d Consul connections, want under 200 and at most %d", full.peakMiB, full.connections, doctorConnections)
	}
	if full.doctor > 12*small.doctor || full.peakMiB > 10*small.peakMiB { // a fifth is allowed for noise
		t.Errorf("ten times the size took %.1f times as long and %d MiB for %d", full.doctor.Seconds()/small.doctor.Seconds(), full.peakMiB, small.peakMiB)
	}
}

func measureDoctor(t *testing.T, nodes int) (figures doctorFigures) {
	host := cluster.Start(t, cluster.Options{SingleHost: true, ConsulOnly: true}).Host1
	fleet := newFleet(nodes)
	fleet.register(t, host.Consul.API)
	listener, err := host.Listen("tcp", simulatedNomad)
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = http.Serve(listener, fleet) }() // until the host ends

	command := cluster.Command{
		Args: []string{cluster.Binary(t), "doctor", "-format", "json"},
		Env:  []string{"NOMAD_ADDR=http://" + simulatedNomad, "CONSUL_HTTP_ADDR=" + host.Consul.DirectAddress},
	}
	var fetches, runs []time.Duration
	for range doctorRuns { // in turn, so that both meet the same noise
		began := time.Now()
		fleet.fetch(t, host)
		fetches, began = append(fetches, time.Since(began)), time.Now()
		result := host.Run(t, command)
		runs = append(runs, time.Since(began))
		fleet.wantFindings(t, result)
	}
	slices.Sort(fetches)
	slices.Sort(runs)
	figures.fetch, figures.doctor = fetches[doctorRuns/2], runs[doctorRuns/2]

	// Watching costs time, so it has a run of its own.
	for process := host.Start(t, command); !process.Exited(); time.Sleep(time.Millisecond) {
		figures.peakMiB = max(figures.peakMiB, peakMiBOf(process.PID))
		figures.connections = max(figures.connections, connectionsOf(process.PID, host.Consul.DirectAddress))
	}
	if figures.peakMiB == 0 || figures.connections == 0 {
		t.Fatalf("the process could not be watched: %+v", figures)
	}
	return figures
}

func peakMiBOf(pid int) int {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // it may have exited
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kib int
	_, _ = fmt.Sscan(rest, &kib)
	return (kib + 1023) / 1024
}

// connectionsOf counts a process's TCP connections to the port of an address.
func connectionsOf(pid int, address string) (count int) {
	port, _ := strconv.Atoi(address[strings.LastIndex(address, ":")+1:])
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	open := map[string]bool{}
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(descriptor)
		open[target] = true
	}
	table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/tcp", pid))
	for line := range strings.Lines(string(table)) {
		const remote, inode = 2, 9
		fields := strings.Fields(line)
		if socket := "socket:[" + fields[inode] + "]"; strings.HasSuffix(fields[remote], fmt.Sprintf(":%04X", port)) && open[socket] {
			count++
			delete(open, socket) // the table may repeat a line while it changes
		}
	}
	return count
}

// fleet is a cluster of guarded nodes in which each allocation has a service and
// a sidecar. A few are too old, on loopback or finished.
type fleet struct {
	entries     []jsonObject
	consulPaths []string
	nomad       map[string]any // by path, with next_token if there is one
	nextToken   map[string]string
	findings    map[string]int
}

type jsonObject = map[string]any

func uuidOf(kind, n int) string { return fmt.Sprintf("%08x-0000-4000-8000-%012x", n, kind) }

func addressOf(node int) string { return fmt.Sprintf("10.1.%d.%d", node/250, node%250+1) }

func newFleet(nodes int) *fleet {
	f := &fleet{consulPaths: []string{"/v1/catalog/services"}, nomad: map[string]any{}, nextToken: map[string]string{}, findings: map[string]int{}}
	var stubs []nomad.NodeListStub
	for n := range nodes {
		stubs = append(stubs, f.addNode(n))
	}
	f.serve("/v1/nodes", stubs)

	var allocs []*nomad.AllocationListStub
	for j := range nodes / 2 {
		allocs = append(allocs, f.addJob(j, nodes)...)
	}
	for first, path := 0, "/v1/allocations"; first < len(allocs); first += allocsPerPage {
		f.serve(path, allocs[first:min(first+allocsPerPage, len(allocs))])
		if next := first + allocsPerPage; next < len(allocs) {
			f.nextToken[path] = strconv.Itoa(next)
			path = "/v1/allocations?next_token=" + strconv.Itoa(next)
		}
	}
	return f
}

func (f *fleet) serve(path string, answer any) { f.nomad[path] = answer }

func (f *fleet) addNode(n int) nomad.NodeListStub {
	name := fmt.Sprint("node-", n)
	attributes := map[string]string{
		"unique.consul.name": name, "consul.datacenter": "dc1", "consul.grpc": "8502",
		"driver.connectguard.envoy_supported": strings.Join(cluster.DefaultEnvoyVersions, ","), "driver.connectguard.on_old_envoy": "warn",
	}
	for i := range 60 { // as many as a real node has
		attributes[fmt.Sprint("plugins.cni.version.", i)] = "1.0.0"
	}
	drivers := map[string]*nomad.DriverInfo{"docker": {Detected: true, Healthy: true}, "connectguard": {Detected: true, Healthy: true}}
	f.serve("/v1/node/"+uuidOf(1, n), nomad.Node{
		ID: uuidOf(1, n), Name: name, HTTPAddr: addressOf(n) + ":4646", Status: nomad.NodeStatusReady, Attributes: attributes, Drivers: drivers,
		Meta: map[string]string{"connect.sidecar_image": "docker.io/envoyproxy/envoy:v${NOMAD_envoy_version}"},
	})
	return nomad.NodeListStub{ID: uuidOf(1, n), Name: name, Status: nomad.NodeStatusReady, Drivers: drivers}
}

func (f *fleet) addJob(j, nodes int) (allocs []*nomad.AllocationListStub) {
	name, image := fmt.Sprint("service-", j), cluster.NewEnvoyImage
	if j%50 == 1 {
		image = cluster.OldEnvoyImage
	}
	task := cluster.SidecarTask(name)
	job := &nomad.Job{ID: &name, TaskGroups: []*nomad.TaskGroup{{Name: &name, Networks: []*nomad.NetworkResource{{Mode: "bridge"}}, Tasks: []*nomad.Task{
		{Name: cluster.AppTask, Driver: "docker", Config: jsonObject{"image": "app:1"}},
		{Name: task, Driver: "docker", Kind: "connect-proxy:" + name, Config: jsonObject{"image": image}},
	}}}}
	job.Canonicalize()
	state := &nomad.TaskState{State: "running", StartedAt: time.Now()}
	for _, event := range []string{nomad.TaskReceived, nomad.TaskSetup, nomad.TaskStarted} {
		state.Events = append(state.Events, &nomad.TaskEvent{Type: event, Time: time.Now().UnixNano(), DisplayMessage: event, Details: map[string]string{}})
	}
	f.consulPaths = append(f.consulPaths, "/v1/health/service/"+name, "/v1/health/service/"+name+"-sidecar-proxy")

	for a := j * allocsPerJob; a < (j+1)*allocsPerJob; a++ {
		node := a % nodes
		alloc := &nomad.AllocationListStub{
			ID: uuidOf(2, a), Namespace: "default", JobID: name, TaskGroup: name, NodeID: uuidOf(1, node), NodeName: fmt.Sprint("node-", node),
			DesiredStatus: nomad.AllocDesiredStatusRun, ClientStatus: nomad.AllocClientStatusRunning,
			TaskStates: map[string]*nomad.TaskState{cluster.AppTask: state, task: state},
		}
		address := addressOf(node)
		switch {
		case image == cluster.OldEnvoyImage:
			f.findings["envoy-too-old"]++
		case a%100 == 0:
			address = "127.0.0.1"
			f.findings["loopback-address"]++
		case a%100 == 50:
			alloc.DesiredStatus, alloc.ClientStatus = nomad.AllocDesiredStatusStop, nomad.AllocClientStatusComplete
			f.findings["stale-entry"] += 2
		}
		allocs = append(allocs, alloc)
		f.serve("/v1/allocation/"+alloc.ID, nomad.Allocation{ID: alloc.ID, Job: job, TaskStates: alloc.TaskStates})

		id := "_nomad-task-" + alloc.ID + "-group-" + name + "-" + name + "-8080"
		f.addEntry(node, jsonObject{"ID": id, "Service": name, "Port": 8080})
		f.addEntry(node, jsonObject{
			"ID": id + "-sidecar-proxy", "Service": name + "-sidecar-proxy", "Kind": "connect-proxy", "Address": address, "Port": 20000 + a,
			"Proxy": jsonObject{"DestinationServiceName": name, "DestinationServiceID": id, "LocalServicePort": 8080},
		})
	}
	return allocs
}

func (f *fleet) addEntry(node int, service jsonObject) {
	check := jsonObject{"CheckID": fmt.Sprint("service:", service["ID"]), "Name": "alive", "ServiceID": service["ID"], "Status": consul.HealthPassing}
	f.entries = append(f.entries, jsonObject{"Node": fmt.Sprint("node-", node), "Address": addressOf(node), "Service": service, "Check": check})
}

func (f *fleet) register(t *testing.T, client *consul.Client) {
	var group errgroup.Group
	group.SetLimit(16)
	for _, entry := range f.entries {
		group.Go(func() error {
			_, err := client.Raw().Write("/v1/catalog/register", entry, nil, nil)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		t.Fatal(err)
	}
}

func (f *fleet) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	path := r.URL.Path
	if token := r.URL.Query().Get("next_token"); token != "" {
		path += "?next_token=" + token
	}
	answer, known := f.nomad[path]
	if !known {
		http.NotFound(w, r)
		return
	}
	maps.Copy(w.Header(), http.Header{"X-Nomad-Index": {"1"}, "X-Nomad-Lastcontact": {"0"}, "X-Nomad-Nexttoken": {f.nextToken[path]}})
	_ = json.NewEncoder(w).Encode(answer) // for each request, as Nomad does
}

// fetch reads what doctor must, as many at a time, and throws it away undecoded.
func (f *fleet) fetch(t *testing.T, host *cluster.Host) {
	var consulURLs, nomadURLs []string
	for _, path := range f.consulPaths {
		consulURLs = append(consulURLs, "http://"+host.Consul.DirectAddress+path+"?stale")
	}
	for path := range f.nomad {
		// One allocation of each job tells the job.
		id, isAlloc := strings.CutPrefix(path, "/v1/allocation/")
		if n, _ := strconv.ParseInt(id[:min(len(id), 8)], 16, 0); !isAlloc || n%allocsPerJob == 1 {
			nomadURLs = append(nomadURLs, "http://"+simulatedNomad+path)
		}
	}
	transport := host.Transport()
	transport.DisableCompression = false
	defer transport.CloseIdleConnections()
	client := &http.Client{Transport: transport}

	var both errgroup.Group
	for _, urls := range [][]string{consulURLs, nomadURLs} {
		both.Go(func() error {
			var group errgroup.Group
			group.SetLimit(doctorConnections)
			for _, url := range urls {
				group.Go(func() error { return discard(client, url) })
			}
			return group.Wait()
		})
	}
	if err := both.Wait(); err != nil {
		t.Fatal(err)
	}
}

func discard(client *http.Client, url string) error {
	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", url, response.Status)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}

// wantFindings makes sure that the time was that of the whole work.
func (f *fleet) wantFindings(t *testing.T, result cluster.Result) {
	var report struct{ Findings []struct{ ID string } }
	if err := json.Unmarshal([]byte(result.Stdout), &report); err != nil {
		t.Fatalf("%v: %s", err, result.Stderr)
	}
	found := map[string]int{}
	for _, finding := range report.Findings {
		found[finding.ID]++
	}
	if !maps.Equal(found, f.findings) {
		t.Fatalf("doctor found %v, want %v", found, f.findings)
	}
}
