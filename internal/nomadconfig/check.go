package nomadconfig

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2/hcldec"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/report"
)

// BadConfig is the id of the faults in an agent's config that no rule names.
var BadConfig = rules.Rule{
	ID:      "bad-config",
	Summary: "A node's Nomad config would stop the agent, cut it off from Consul or its container engine, or lose settings.",
	AtStart: "`validate` and `doctor -config` only",
	Cause: "Nomad checks a plugin's block only when the agent starts, and then exits if it is wrong. " +
		"It does not check at all that the addresses in its own config lead to a gate that is on, or that their TLS settings fit it.",
	Confirm: "`nomad agent -config <path>` exits with the cause, or its log shows that Consul or Docker cannot be reached.",
	Fix:     "Change the line that the finding names. The `config` block takes " + settingNames(config.Schema()) + ".",
}

func settingNames(spec hcldec.ObjectSpec) string {
	var settings, blocks []string
	for _, name := range slices.Sorted(maps.Keys(spec)) {
		var nested hcldec.Spec
		switch block := spec[name].(type) {
		case *hcldec.BlockSpec:
			nested = block.Nested
		case *hcldec.BlockListSpec:
			nested = block.Nested
		}
		if inner, ok := nested.(hcldec.ObjectSpec); ok {
			blocks = append(blocks, "`"+name+" { "+strings.ReplaceAll(settingNames(inner), "`", "")+" }`")
		} else {
			settings = append(settings, "`"+name+"`")
		}
	}
	return strings.Join(append(settings, blocks...), ", ")
}

// Check returns the faults in our block and in how Nomad is wired to the gates.
// A config that has nothing to do with connectguard has none. CheckHost adds
// those that need the node's own files.
func (a *Agent) Check() report.Report {
	c := checker{Agent: a}
	c.checkFiles()
	if a.ServerOnly() {
		c.checkServerOnly()
		return c.report
	}
	c.checkPluginBlocks()
	c.add(a.guardFaults...)
	switch {
	case a.GuardBlock == nil:
		c.checkGatesOff(config.Config{StateDir: config.DefaultStateDir}, "there is no connectguard plugin block")
	case a.Guard == nil:
		c.skip(rules.GateBypassed.ID, a.GuardBlock.Node, "the wiring can be checked once the block is right")
	default:
		c.checkWiring()
	}
	return c.report
}

// checker gathers one report about an agent.
type checker struct {
	*Agent
	report report.Report
}

func (c *checker) add(findings ...report.Finding) {
	c.report.Findings = append(c.report.Findings, findings...)
}

func (c *checker) skip(rule rules.ID, at *Node, reason string) {
	place := placed(rules.Finding{}, at)
	c.report.Skipped = append(c.report.Skipped, report.Skipped{Rule: rule, Reason: reason, File: place.File, Line: place.Line})
}

func (c *checker) checkFiles() {
	for _, file := range c.Files {
		if file.Raw != file.Text {
			c.add(fault(rules.Error, &Node{File: file}, "the file starts with a byte order mark, which Nomad cannot read, so the agent would not start",
				"save it as UTF-8 without one"))
		}
		if line, problem := file.strictJSONFault(); problem != "" {
			finding := fault(rules.Warning, file.Root, "this is not valid JSON ("+problem+"); Nomad reads it all the same, and may drop what follows",
				"correct the syntax")
			finding.Line = line
			c.add(finding)
		}
	}
}

func (c *checker) checkPluginBlocks() {
	if c.GuardBlock == nil {
		return
	}
	if len(c.GuardBlock.args) > 0 {
		c.add(stopsAgent(c.GuardBlock.Node.nearest([]string{"args"}), "with args the binary runs as a command and not as a plugin", "remove args"))
	}
	if filter := c.DriverFilter(GuardPlugin); filter.Node != nil {
		c.add(fault(rules.Error, filter.Node, filter.Node.Key+" keeps the connectguard driver from running, so nothing would restart its daemon, send events or watch the node",
			"let the option allow connectguard"))
	}
	for _, plugin := range []*Plugin{c.GuardBlock, c.Docker.Plugin, c.Podman.Plugin} {
		if plugin == nil {
			continue
		}
		lost := rules.Warning // a driver that runs without a setting may be working well
		if plugin == c.GuardBlock {
			lost = rules.Error
		}
		for _, replaced := range plugin.Replaced {
			c.add(fault(rules.Warning, replaced, fmt.Sprintf("this plugin %q block has no effect: the one at %s replaces it whole", plugin.Name, plugin.Node),
				"move its settings into that block"))
		}
		for _, child := range plugin.Node.Children {
			if !strings.EqualFold(child.Key, "config") && !strings.EqualFold(child.Key, "args") {
				c.add(fault(lost, child, fmt.Sprintf("%q is outside the config block of plugin %q, so the plugin never sees it", child.Key, plugin.Name),
					"move it into config { ... }"))
			}
		}
		if plugin.Misread() {
			c.add(fault(lost, plugin.Node.Last("config"), fmt.Sprintf("Nomad misreads a JSON config that holds nothing but objects, so plugin %q gets none of it", plugin.Name),
				"add a setting to it that is a string, a number or a boolean"))
		}
	}
}

// Finding returns the error as a finding: the agent would not start.
func (e *SyntaxError) Finding() report.Finding {
	finding := stopsAgent(nil, "the file does not parse: "+e.Problem, "correct the syntax")
	finding.File, finding.Line = e.File, e.Line
	return finding
}

func stopsAgent(at *Node, problem, fix string) report.Finding {
	return fault(rules.Error, at, "the agent would not start: "+problem, fix)
}

func fault(severity rules.Severity, at *Node, message, fix string) report.Finding {
	return placed(rules.Finding{Rule: BadConfig.ID, Severity: severity, Subject: "Nomad's config", Message: message, Fix: fix}, at)
}

func placed(finding rules.Finding, at *Node) report.Finding {
	if at == nil {
		return report.Finding{Finding: finding}
	}
	return report.Finding{Finding: finding, File: at.File.Path, Line: at.Line()}
}
