package survey

import (
	"cmp"
	"slices"
	"strings"

	"github.com/hashicorp/go-version"

	"connectguard/hook/rules"
	"connectguard/internal/envoy"
	"connectguard/internal/remote"
	"connectguard/internal/report"
)

// VersionVariable is what Nomad replaces in an image with Consul's newest Envoy.
const VersionVariable = "${NOMAD_envoy_version}"

// Proxy is a sidecar or gateway task of one allocation.
type Proxy struct {
	Alloc   *Alloc
	Task    Task
	Kind    rules.Kind
	Service string
	// Node is nil when nodes cannot be read, and Entry when the catalog shows none.
	Node  *Node
	Entry *Entry
	// Envoy is set by FindVersions.
	Envoy Evidence
}

// ProxiesOf returns an allocation's proxies, running or not, if its job was read.
func (s *Survey) ProxiesOf(alloc *Alloc) []*Proxy {
	_, group := s.Group(alloc)
	if group == nil {
		return nil
	}
	var proxies []*Proxy
	for _, task := range group.Tasks {
		if kind, service, ok := task.Proxy(); ok {
			proxy := &Proxy{Alloc: alloc, Task: task, Kind: kind, Service: service, Node: s.Nodes[alloc.NodeID]}
			proxy.Entry = proxy.EntryAmong(s.byAlloc[alloc.ID])
			proxies = append(proxies, proxy)
		}
	}
	return proxies
}

func (s *Survey) findProxies() {
	for _, alloc := range s.Allocs {
		if alloc.runs() && s.options.Filter.Matches(alloc) {
			s.Proxies = append(s.Proxies, slices.DeleteFunc(s.ProxiesOf(alloc), func(p *Proxy) bool { return !p.State().Running() })...)
		}
	}
	slices.SortFunc(s.Proxies, func(a, b *Proxy) int {
		return cmp.Or(cmp.Compare(a.Alloc.Namespace, b.Alloc.Namespace), cmp.Compare(a.Alloc.JobID, b.Alloc.JobID),
			cmp.Compare(a.Alloc.CreateTime, b.Alloc.CreateTime), cmp.Compare(a.Alloc.ID, b.Alloc.ID), cmp.Compare(a.Task.Name, b.Task.Name))
	})
}

// EntryAmong returns the proxy's own entry, or nil.
func (p *Proxy) EntryAmong(entries []*Entry) *Entry {
	var ofKind []*Entry
	for _, entry := range entries {
		if entry.AllocID != p.Alloc.ID || entry.Kind != p.Kind {
			continue
		}
		if entry.Serves == p.Service {
			return entry
		}
		ofKind = append(ofKind, entry)
	}
	if len(ofKind) == 1 && strings.Contains(p.Service, "${") { // the client fills in a name's variables
		return ofKind[0]
	}
	return nil
}

// State is the task's state when the allocation was read.
func (p *Proxy) State() TaskState { return p.Alloc.TaskStates[p.Task.Name] }

// Ref names the task to Nomad.
func (p *Proxy) Ref() remote.TaskRef {
	return remote.TaskRef{Namespace: p.Alloc.Namespace, AllocID: p.Alloc.ID, NodeID: p.Alloc.NodeID, Task: p.Task.Name}
}

// Guard is the connectguard on the proxy's node.
func (p *Proxy) Guard() Guard {
	if p.Node == nil {
		return Guard{}
	}
	return p.Node.Guard
}

// Exempt reports whether the node's connectguard excuses the job from a rule.
func (p *Proxy) Exempt(rule rules.ID) bool {
	return p.Guard().Exempt.Covers(p.Alloc.Namespace, p.Alloc.JobID, rule)
}

// Image is the image with the node's variables, as they are now, filled in.
func (p *Proxy) Image() string { return p.Node.Interpolate(p.Task.Image()) }

// Place says where a finding about the proxy was made.
func (p *Proxy) Place(finding rules.Finding) report.Finding {
	return report.Finding{Finding: finding, Node: p.Alloc.NodeName, Namespace: p.Alloc.Namespace, Job: p.Alloc.JobID, Allocation: p.Alloc.ID}
}

// Fresh returns the Envoy that a new allocation of the task would ask for on a
// node, before any gate, if that can be told from here.
func (t Task) Fresh(node *Node, supported envoy.List) (envoy.Version, bool) {
	if t.Driver == GuardDriver {
		choices := t.installed(node)
		i := slices.IndexFunc(choices, supported.Supports)
		if i < 0 {
			return envoy.Version{}, false
		}
		return choices[i], true
	}
	image := node.Interpolate(t.Image())
	if strings.Contains(image, VersionVariable) && len(supported) > 0 {
		return supported[0], true
	}
	return TagVersion(image)
}

// installed returns the node's binaries that meet the task's constraint, newest first.
func (t Task) installed(node *Node) envoy.List {
	if node == nil {
		return nil
	}
	written := node.Interpolate(asText(t.Config.Version))
	if written == "" {
		return node.Guard.Installed
	}
	constraint, err := version.NewConstraint(written)
	return slices.DeleteFunc(slices.Clone(node.Guard.Installed), func(installed envoy.Version) bool {
		parsed, parseErr := version.NewVersion(installed.String())
		return err != nil || parseErr != nil || !constraint.Check(parsed)
	})
}

// TagVersion returns the Envoy version that an image's name proves.
func TagVersion(image string) (envoy.Version, bool) {
	parsed, err := envoy.ParseImage(image)
	if err != nil {
		return envoy.Version{}, false
	}
	return parsed.TagVersion()
}
