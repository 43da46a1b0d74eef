package survey

import (
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/envoy"
	"connectguard/internal/remote"
)

// GuardDriver is the name of connectguard's own task driver.
const GuardDriver = "connectguard"

// The states of a gate that matter here, as node attributes give them.
const (
	GateActive   = "active"
	GateBypassed = "bypassed"
	GateDown     = "down"
)

// Node is a Nomad client.
type Node struct {
	ID, Name, HTTPAddr           string
	Datacenter, Pool, Class      string
	Ready, Eligible              bool
	ConsulName, ConsulDatacenter string
	Attributes, Meta             map[string]string
	Guard                        Guard
}

// Guard is what connectguard says about itself on a node. It is zero where none runs.
type Guard struct {
	Running                  bool
	Gates                    map[config.GateName]string
	MeshReady                bool
	OnOldEnvoy, OnBadAddress config.Policy
	Exempt                   config.Exemptions
	Supported, Installed     envoy.List
	// Findings are the standing node-wide ones, and Health holds their lines.
	Findings []rules.ID
	Health   string
}

type nodeRecord struct {
	ID, Name, HTTPAddr, Datacenter, NodePool, NodeClass string
	Status, SchedulingEligibility                       string
	Attributes, Meta                                    map[string]string
	Drivers                                             struct {
		Guard *struct {
			Detected          bool
			HealthDescription string
		} `json:"connectguard"`
	}
}

func (r nodeRecord) node() *Node {
	node := &Node{
		ID: r.ID, Name: r.Name, HTTPAddr: r.HTTPAddr, Datacenter: r.Datacenter, Pool: r.NodePool, Class: r.NodeClass,
		Ready: r.Status == api.NodeStatusReady, Eligible: r.SchedulingEligibility != api.NodeSchedulingIneligible,
		ConsulName: r.Attributes["unique.consul.name"], ConsulDatacenter: r.Attributes["consul.datacenter"],
		Attributes: r.Attributes, Meta: r.Meta,
	}
	if r.Drivers.Guard == nil || !r.Drivers.Guard.Detected {
		return node
	}
	attribute := func(name string) string { return r.Attributes["driver."+GuardDriver+"."+name] }
	list := func(name string) []string {
		return strings.FieldsFunc(attribute(name), func(r rune) bool { return r == ',' || r == ' ' })
	}
	node.Guard = Guard{
		Running: true, Gates: map[config.GateName]string{}, MeshReady: attribute("mesh_ready") != "false",
		OnOldEnvoy: config.Policy(attribute("on_old_envoy")), OnBadAddress: config.Policy(attribute("on_bad_address")),
		Supported: envoy.NewList(list("envoy_supported")), Installed: envoy.NewList(list("envoy_installed")),
		Health: r.Drivers.Guard.HealthDescription,
	}
	for _, gate := range (config.Config{}).AllGates() {
		node.Guard.Gates[gate.Name] = attribute(string(gate.Name) + "_gate")
	}
	for _, id := range list("findings") {
		node.Guard.Findings = append(node.Guard.Findings, rules.ID(id))
	}
	_ = json.Unmarshal([]byte(attribute("exempt")), &node.Guard.Exempt) // absent when there are none
	return node
}

// Rewrites reports whether a too-old image of this driver is rewritten at the start.
func (g Guard) Rewrites(driver string) bool {
	return g.Gates[config.GateName(driver)] == GateActive && g.OnOldEnvoy == config.Rewrite
}

// ReadNode returns a node as it is now.
func (s *Survey) ReadNode(ctx context.Context, id string) (*Node, error) {
	var record nodeRecord
	if _, err := s.Nomad.Get(ctx, "/v1/node/"+url.PathEscape(id), "node:read", s.query(""), &record); err != nil {
		return nil, err
	}
	return record.node(), nil
}

func (s *Survey) query(namespace string) url.Values {
	query := url.Values{}
	if namespace != "" {
		query.Set("namespace", namespace)
	}
	if s.options.Stale {
		query.Set("stale", "")
	}
	return query
}

func (s *Survey) readNodes(ctx context.Context) error {
	type stub struct{ ID, Status string }
	var stubs []stub
	if _, err := s.Nomad.Get(ctx, "/v1/nodes", "node:read", s.query(""), &stubs); err != nil {
		return err
	}
	stubs = slices.DeleteFunc(stubs, func(n stub) bool { return n.Status == api.NodeStatusDown })
	nodes := map[string]*Node{}
	err := each(ctx, s, "Nomad's nodes", stubs, func(ctx context.Context, listed stub) error {
		node, err := s.ReadNode(ctx, listed.ID)
		if err != nil {
			return unlessGone(err)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		nodes[node.ID] = node
		return nil
	})
	if err == nil {
		s.Nodes = nodes
	}
	return err
}

// unlessGone forgives what was collected between a list and the read.
func unlessGone(err error) error {
	if remote.Status(err) == http.StatusNotFound {
		return nil
	}
	return err
}

// ReadyNodes returns the nodes that run tasks, sorted by name.
func (s *Survey) ReadyNodes() []*Node {
	nodes := slices.SortedFunc(maps.Values(s.Nodes), func(a, b *Node) int { return strings.Compare(a.Name+a.ID, b.Name+b.ID) })
	return slices.DeleteFunc(nodes, func(n *Node) bool { return !n.Ready })
}

var variable = regexp.MustCompile(`\$\{([^{}]*)\}`)

// Interpolate fills in the node's variables, and leaves all others as they are.
func (n *Node) Interpolate(s string) string {
	if n == nil {
		return s
	}
	return variable.ReplaceAllStringFunc(s, func(written string) string {
		if value, known := n.lookup(written[2 : len(written)-1]); known {
			return value
		}
		return written
	})
}

func (n *Node) lookup(name string) (value string, known bool) {
	switch space, key, _ := strings.Cut(name, "."); space {
	case "meta":
		value, known = n.Meta[key]
	case "attr":
		value, known = n.Attributes[key]
	case "node":
		value, known = map[string]string{"unique.id": n.ID, "unique.name": n.Name, "datacenter": n.Datacenter, "class": n.Class, "pool": n.Pool}[key]
	}
	return value, known
}
