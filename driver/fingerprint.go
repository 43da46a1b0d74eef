package driver

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/daemon"
	"connectguard/internal/metrics"
	"connectguard/internal/version"
)

// AttributePrefix starts the name of each of our node attributes.
const AttributePrefix = "driver." + Name + "."

const (
	fingerprintInterval = time.Second
	// firstLookPatience is how long Nomad's start may wait for Consul's answer.
	firstLookPatience = time.Second
)

// The values of the attributes consul_gate, docker_gate and podman_gate.
const (
	gateOff      = "off"
	gateActive   = "active"
	gateBypassed = "bypassed"
	gateDown     = "down"
)

// Fingerprint is the node as Nomad should show it.
type Fingerprint struct {
	// Attributes has every attribute, each time. Nomad removes one that is empty.
	Attributes map[string]string
	// Healthy bears only on tasks with driver = "connectguard".
	Healthy     bool
	Description string
}

// Fingerprints sends the fingerprint at once and at each change, until ctx ends
// or send fails.
func (d *Driver) Fingerprints(ctx context.Context, send func(Fingerprint) error) error {
	n, err := d.running()
	if err != nil {
		return err
	}
	select {
	case <-n.health.looked:
	case <-time.After(firstLookPatience):
	}

	ticker := time.NewTicker(fingerprintInterval)
	defer ticker.Stop()
	for last := (Fingerprint{}); ; {
		now := n.fingerprint()
		if now.Healthy != last.Healthy || now.Description != last.Description || !maps.Equal(now.Attributes, last.Attributes) {
			if err := send(now); err != nil {
				return err
			}
			last = now
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
}

func (n *node) fingerprint() Fingerprint {
	gates, supported := n.gates(), n.health.envoyList()
	findings := n.health.faults()
	// A warning, such as for an election of Consul's, must not keep jobs off the node.
	ready := !slices.ContainsFunc(findings, func(f rules.Finding) bool { return f.Severity == rules.Error })
	// Not knowing is no fault of the mesh, unless it makes this node refuse tasks.
	if finding, found, lasting := n.health.unchecked(); found {
		findings = append(findings, finding)
		ready = ready && (!lasting || gates.Config.OnError != config.Refuse)
	}
	var ids, lines []string
	for _, finding := range findings {
		ids, lines = append(ids, string(finding.Rule)), append(lines, nodeLine(finding))
	}

	attributes := map[string]string{
		"version":         version.Version,
		"envoy_supported": strings.Join(supported.Strings(), ","),
		"findings":        strings.Join(slices.Compact(ids), ","),
		"on_bad_address":  string(gates.Config.OnBadAddress),
		"on_old_envoy":    string(gates.Config.OnOldEnvoy),
		"exempt":          "",
	}
	if exempt, err := json.Marshal(gates.Config.Exempt); err == nil && len(gates.Config.Exempt) > 0 {
		attributes["exempt"] = string(exempt)
	}
	for _, gate := range gates.Config.AllGates() {
		state := gateState(gate, gates.Up, findings)
		attributes[string(gate.Name)+"_gate"] = state
		if state == gateDown {
			ready = false
			lines = append(lines, "connectguard: the "+string(gate.Name)+" gate is down, as its daemon does not start. Fix: see Nomad's log for the cause")
		}
	}
	attributes["mesh_ready"] = strconv.FormatBool(ready)

	own := n.tasks.fingerprint(supported)
	maps.Copy(attributes, own.Attributes)
	if own.Description != "" {
		lines = append(lines, own.Description)
	}
	fingerprint := Fingerprint{Attributes: map[string]string{}, Healthy: own.Healthy, Description: "Healthy"}
	for name, value := range attributes {
		fingerprint.Attributes[AttributePrefix+name] = value
	}
	if len(lines) > 0 {
		fingerprint.Description = strings.Join(lines, "; ")
	}
	return fingerprint
}

// gates returns the daemon as last seen. Its config is the one in force at the
// gates, which after a Nomad crash may be newer than this process's.
func (n *node) gates() daemon.Sighting {
	if n.keeper == nil {
		return daemon.Sighting{Config: n.config}
	}
	return n.keeper.Last()
}

func gateState(gate config.Gate, up bool, findings []rules.Finding) string {
	switch {
	case gate.Listen == "":
		return gateOff
	case !up:
		return gateDown
	case slices.ContainsFunc(findings, func(f rules.Finding) bool { return f.Rule == rules.GateBypassed.ID && f.Value == string(gate.Name) }):
		return gateBypassed
	}
	return gateActive
}

func (n *node) gauges() metrics.Gauges {
	attributes := n.fingerprint().Attributes
	gauges := metrics.Gauges{
		Daemon:    n.gates(),
		MeshReady: attributes[AttributePrefix+"mesh_ready"] == "true",
		Findings:  strings.Split(attributes[AttributePrefix+"findings"], ","),
	}
	n.health.update(func(h *health) { gauges.Upstreams, gauges.Envoys = maps.Clone(h.upstreams), h.envoys })
	return gauges
}
