package hook

import (
	"context"
	"fmt"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/consul"
	"connectguard/internal/host"
)

// judgeEntries applies the address rules to a task's entries as Consul has them,
// so it judges what peers will really dial, whatever the Consul gate did. It
// calls agent only for an entry that has no address of its own.
func (g *Guard) judgeEntries(ctx context.Context, task Task, entries []*api.AgentService,
	agent func() (consul.Agent, error), network func() (host.Network, error),
) ([]Decision, error) {
	var decisions []Decision
	for _, entry := range entries {
		kind, name, _ := describeEntry(entry)
		record, _ := g.ledger.Get(entry.ID)
		if record.Rewritten && record.Target == entry.Address {
			echo := record.rewriteDecision()
			echo.Echo = true
			decisions = append(decisions, echo)
			continue
		}

		facts := rules.AddressFacts{Kind: kind, Service: name, Address: entry.Address, Port: entry.Port, HostMode: task.hostMode}
		if entry.Address == "" && kind != rules.IngressGateway {
			self, err := agent()
			if err != nil {
				return nil, err
			}
			facts.NodeAddress = self.Address
		}
		finding, bad := g.checkAddress(ctx, facts, network)
		if !bad || record.Exempt || g.exempt(task.TaskRef, finding.Rule) {
			continue
		}
		if record.Finding.Value == finding.Value {
			finding = record.Finding // the registration knew the parent's address too
		}
		decisions = append(decisions, g.decideAddress(finding, kind, record))
	}
	return decisions, nil
}

// decideAddress applies on_bad_address to an address that was not rewritten.
func (g *Guard) decideAddress(finding rules.Finding, kind rules.Kind, record registration) Decision {
	d := Decision{Finding: finding, Action: Warned}
	switch policy := g.config.OnBadAddress; {
	case finding.Severity == rules.Warning:
		d.Outcome = "Left as it is"
	case policy == config.Warn && record.Target != "":
		d.Outcome = `Left as it is, as on_bad_address is "warn"; "rewrite" would move it to ` + record.Target
	case policy == config.Warn:
		d.Outcome = `Left as it is, as on_bad_address is "warn"; "rewrite" would refuse it, since ` + g.addressObstacle(kind, record)
	case policy == config.Refuse:
		d.Action, d.Outcome = Refused, `Refused, as on_bad_address is "refuse"`
	default:
		d.Action, d.Outcome = Refused, "Refused, as it cannot be rewritten: "+g.addressObstacle(kind, record)
	}
	return d
}

func (g *Guard) addressObstacle(kind rules.Kind, record registration) string {
	switch {
	case kind != rules.Sidecar:
		return fmt.Sprintf("Nomad restores the address of a %s at every sync", kind)
	case g.config.Consul.Listen == "":
		return "this node has no Consul gate (consul.listen is not set)"
	case record.Obstacle != "":
		return record.Obstacle
	}
	return fmt.Sprintf("it was registered before the Consul gate was rewriting, or past it (Nomad's consul.address must be %s)", g.config.Consul.Listen)
}
