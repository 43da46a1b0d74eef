package doctor

import (
	"fmt"
	"strings"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/survey"
)

// checkGates relays what each node's guard says about its gates.
func (d *doctor) checkGates() {
	if d.NodesErr != nil {
		d.skip("", d.NodesErr, rules.GateBypassed.ID)
	}
	for _, node := range d.ReadyNodes() {
		for _, gate := range (config.Config{}).AllGates() {
			finding := rules.Finding{Rule: rules.GateBypassed.ID, Severity: rules.Error, Subject: string(gate.Name) + " gate", Value: string(gate.Name)}
			switch node.Guard.Gates[gate.Name] {
			case survey.GateBypassed:
				finding.Message = fmt.Sprintf("the %s listens but Nomad does not use it, so tasks start unchecked", finding.Subject)
				finding.Fix = fmt.Sprintf("point %s at the gate and restart Nomad; `connectguard setup PATH` on the node prints the edit", gate.NomadSetting)
			case survey.GateDown:
				finding.Message = fmt.Sprintf("the %s is configured but does not listen", finding.Subject)
				finding.Fix = "run `connectguard status` on the node, and look for connectguard in Nomad's log"
			default:
				continue
			}
			d.add(node.Name, finding)
		}
	}
}

// standingFinding reads a finding back from the guard's health text.
func standingFinding(node *survey.Node, id rules.ID) rules.Finding {
	rule, _ := rules.Lookup(id)
	finding := rules.Finding{
		Rule: id, Severity: rules.Error, Subject: rules.DescribeAgent(node.ConsulName),
		Message: "the node's guard reports: " + strings.TrimSuffix(rule.Summary, "."), Fix: strings.TrimSuffix(rule.Fix, "."),
	}
	if node.Guard.MeshReady {
		finding.Severity = rules.Warning
	}
	const start = "connectguard: "
	_, line, _ := strings.Cut(node.Guard.Health, start+string(id)+": ")
	line, _, _ = strings.Cut(line, start)
	if told, fix, complete := strings.Cut(line, ". Fix: "); complete {
		if action := strings.LastIndex(told, ". "); action > 0 {
			told = told[:action]
		}
		finding.Message, finding.Fix = told, strings.TrimRight(fix, " ;.|\n")
	}
	return finding
}
