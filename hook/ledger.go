package hook

import (
	"cmp"
	"path/filepath"
	"slices"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"

	"connectguard/hook/rules"
	"connectguard/internal/store"
)

// registration is what the Consul gate made of a sidecar with a bad address. The
// ledger keeps it by the sidecar's service id, for the doors that come later and
// for Nomad's next registration of the same service.
type registration struct {
	Task    TaskRef       `json:"task"`
	Service string        `json:"service"`
	Finding rules.Finding `json:"finding"`
	// Target is the address that works, whether or not the policy let us use it.
	// Without one, Obstacle says why.
	Target    string `json:"target,omitempty"`
	Obstacle  string `json:"obstacle,omitempty"`
	Rewritten bool   `json:"rewritten,omitempty"`
	Exempt    bool   `json:"exempt,omitempty"`
}

func openLedger(stateDir string, log hclog.Logger) *store.Store[registration] {
	return store.New[registration](filepath.Join(stateDir, "sidecars"), maxRegistrations, log)
}

// recallRewrite restores a record that a reboot took. Consul keeps the rewritten
// entry on disk, so Nomad has no cause to register it again.
func (g *Guard) recallRewrite(task Task, entry *api.AgentService) {
	kind, service, _ := describeEntry(entry)
	if _, known := g.ledger.Get(entry.ID); known || kind != rules.Sidecar || g.config.Consul.Listen == "" {
		return
	}
	facts := rules.AddressFacts{Kind: kind, Service: service, Address: entry.Address, Port: entry.Port}
	if _, bad := rules.CheckAddress(facts); bad || entry.Address == "" {
		return
	}
	for _, own := range task.hostPorts {
		facts.Address = own.Addr().String()
		if finding, bad := rules.CheckAddress(facts); bad && int(own.Port()) == entry.Port {
			g.ledger.Put(entry.ID, registration{Task: task.TaskRef, Service: service, Finding: finding, Target: entry.Address, Rewritten: true})
		}
	}
}

// Rewrite is a sidecar whose address in Consul is the gate's doing.
type Rewrite struct {
	Allocation string `json:"allocation"`
	Namespace  string `json:"namespace"`
	Job        string `json:"job"`
	Service    string `json:"service"`
	From       string `json:"from"`
	To         string `json:"to"`
}

// Rewrites lists the sidecars that depend on the gate whose state is in stateDir.
func Rewrites(stateDir string) []Rewrite {
	rewrites := []Rewrite{}
	for _, r := range openLedger(stateDir, hclog.NewNullLogger()).All() {
		if r.Rewritten {
			rewrites = append(rewrites, Rewrite{r.Task.AllocID, r.Task.Namespace, r.Task.JobID, r.Service, r.Finding.Value, r.Target})
		}
	}
	slices.SortFunc(rewrites, func(a, b Rewrite) int {
		return cmp.Or(cmp.Compare(a.Allocation, b.Allocation), cmp.Compare(a.Service, b.Service))
	})
	return rewrites
}

func (r registration) rewriteDecision() Decision {
	return Decision{Finding: r.Finding, Action: Rewritten, Outcome: "Rewritten to " + r.Target, Replacement: r.Target}
}
