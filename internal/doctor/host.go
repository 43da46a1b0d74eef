package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"time"

	"connectguard/hook/rules"
	"connectguard/internal/agentcheck"
	"connectguard/internal/config"
	"connectguard/internal/nomadconfig"
	"connectguard/internal/report"
	"connectguard/internal/survey"
	"connectguard/internal/text"
)

const (
	systemctlTimeout = 5 * time.Second
	// systemd makes this directory when it is the init system.
	systemdMarker = "/run/systemd/system"
)

// Host is the node on which doctor runs.
type Host struct {
	Agent *nomadconfig.Agent
	// Getenv is the Nomad agent's environment.
	Getenv func(string) string
	// Unit is the systemd unit that runs Nomad.
	Unit string
}

// Consul returns the node's Consul agent, past any gate.
func (h *Host) Consul() config.Consul {
	if guard := h.Agent.Guard; guard != nil {
		return guard.Consul
	}
	written := h.Agent.Consul
	address, _ := written.Endpoint() // Check reports one that is wrong
	return config.Consul{Address: address, CAFile: written.CAFile.Value, CertFile: written.CertFile.Value, KeyFile: written.KeyFile.Value}
}

// onOwnAgent reports whether the addressed Consul agent is the one in the config.
func (d *doctor) onOwnAgent() bool {
	host := d.options.Host
	return host != nil && !host.Agent.ServerOnly() && (d.Consul.Address.Socket() == host.Consul().Address.Socket() ||
		(d.Consul.Address.Local() && host.Consul().Address.Local()))
}

func (d *doctor) nomadConsul() *agentcheck.NomadConsul {
	if !d.onOwnAgent() {
		return nil
	}
	return agentcheck.NomadConsulOf(d.options.Host.Agent, d.options.Host.Getenv)
}

// bridgeOf returns the subnet of Nomad's bridge on a Consul node.
func (d *doctor) bridgeOf(node string) netip.Prefix {
	bridge := survey.DefaultBridge
	if node == d.Self.NodeName && d.onOwnAgent() {
		for _, setting := range d.options.Host.Agent.All("client", "bridge_network_subnet") {
			if subnet, err := netip.ParsePrefix(setting.Value); err == nil {
				bridge = subnet
			}
		}
	}
	return bridge
}

// checkHost checks this node's wiring.
func (d *doctor) checkHost(ctx context.Context) {
	host := d.options.Host
	if host == nil {
		return
	}
	name, _ := os.Hostname() // only a label
	if d.onOwnAgent() && d.Self.NodeName != "" {
		name = d.Self.NodeName
	}
	reports := []report.Report{host.Agent.Check()}
	if !host.Agent.ServerOnly() && host.Agent.GuardBlock != nil {
		reports = append(reports, host.Agent.CheckHost())
	}
	for _, found := range reports {
		for _, finding := range found.Findings {
			finding.Node = name
			d.report.Findings = append(d.report.Findings, finding)
		}
		d.report.Skipped = append(d.report.Skipped, found.Skipped...)
	}
	if host.Agent.ServerOnly() {
		return
	}
	if !d.onOwnAgent() {
		d.skip(name, fmt.Errorf("Nomad's gRPC settings are for the Consul agent at %s, but another was addressed", host.Consul().Address), rules.XDSUnreachable.ID) //nolint:staticcheck // a name
	}
	if host.Agent.Guard == nil || len(host.Agent.Guard.Gates()) == 0 {
		return
	}
	switch mode, err := killMode(ctx, host.Unit); {
	case err != nil:
		d.skip(name, fmt.Errorf("whether systemd would kill the daemon: %w", err), nomadconfig.BadConfig.ID)
	case mode == "control-group", mode == "mixed":
		d.add(name, rules.Finding{
			Rule: nomadconfig.BadConfig.ID, Severity: rules.Error, Subject: "unit " + host.Unit, Value: "KillMode=" + mode,
			Message: fmt.Sprintf("the systemd unit %s has KillMode=%s, so stopping Nomad also kills connectguard's daemon, while Nomad still needs its gates", host.Unit, mode),
			Fix:     fmt.Sprintf("set KillMode=process with `systemctl edit %s`, as Nomad's own unit file does", host.Unit),
		})
	}
}

// killMode returns a unit's KillMode, or nothing on a host without systemd.
func killMode(ctx context.Context, unit string) (string, error) {
	if _, err := os.Stat(systemdMarker); errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	ctx, cancel := context.WithTimeout(ctx, systemctlTimeout)
	defer cancel()
	command := exec.CommandContext(ctx, "systemctl", "show", "--property=LoadState,KillMode", "--", unit)
	command.WaitDelay = time.Second
	output, err := command.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("`systemctl show` failed: %w %s", err, text.Clip(string(output), 200))
	}
	properties := map[string]string{}
	for line := range strings.Lines(string(output)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		properties[key] = value
	}
	if properties["LoadState"] != "loaded" { // a unit that does not exist shows the default mode
		return "", fmt.Errorf("systemd has no unit %s; name Nomad's with -unit", unit)
	}
	return properties["KillMode"], nil
}
