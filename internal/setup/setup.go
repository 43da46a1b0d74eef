// Package setup works out the edit that puts a node's Nomad config behind the
// gates. It changes no file. It edits text in place, so comments and layout
// stay, and it offers no edit that nomadconfig would find an error in.
package setup

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/nomadconfig"
)

// Options are what the config itself cannot tell.
type Options struct {
	GRPCAddress, ConsulListen     string
	TokenFile                     string
	ListenCertFile, ListenKeyFile string
}

// Plan is the edit and what its reader must know.
type Plan struct {
	Changes []Change
	Notes   []string

	after *nomadconfig.Agent
}

// Change is one file before and after.
type Change struct{ Path, Old, New string }

// planner edits a copy of the config, which it reads anew after each edit.
type planner struct {
	*nomadconfig.Agent
	options Options
	notes   []string
	// err is the first edit's that failed; later ones then do nothing.
	err error
}

// Make plans the edit. A config with no gate gets every one that can work, in
// warn. One that has gates keeps them and its policy, and Nomad is wired to them.
func Make(agent *nomadconfig.Agent, options Options) (Plan, error) {
	if err := options.check(); err != nil {
		return Plan{}, err
	}
	if agent.ServerOnly() {
		return Plan{}, errors.New("this is a server-only agent, which loads no plugins and must not point at a gate; run setup on each client's config")
	}
	p := &planner{Agent: agent, options: options}
	for _, file := range agent.Files {
		if file.Raw != file.Text {
			p.replaceFile(file.Path, file.Text)
			p.note("%s starts with a byte order mark, which Nomad cannot read. The diff removes it.", file.Path)
		}
	}
	switch {
	case p.GuardBlock == nil, p.Guard != nil && len(p.Guard.Gates()) == 0:
		p.addGates()
	case p.Guard != nil:
		p.keepUpstreams()
	}
	if p.err == nil && p.Guard != nil {
		p.wireNomad()
	}
	if err := cmp.Or(p.err, p.verify()); err != nil {
		return Plan{}, err
	}

	plan := Plan{Notes: p.notes, after: p.Agent}
	for i, old := range agent.Files {
		change := Change{old.Path, old.Raw, p.Files[i].Raw}
		if change.Old != change.New && !slices.Contains(plan.Changes, change) { // a file may be loaded twice
			plan.Changes = append(plan.Changes, change)
		}
	}
	return plan, nil
}

// Steps says what to do with the diff, given the command that applies it.
func (p Plan) Steps(apply string) []string {
	binary := filepath.Join(cmp.Or(p.after.PluginDir.Value, "<plugin_dir>"), p.after.GuardBlock.Name)
	steps := []string{
		fmt.Sprintf("Install this binary as %s, with mode 0755. Without it nothing listens where the diff points Nomad.", binary),
		fmt.Sprintf("Apply the diff with `%s`. Server-only agents must not share the edited files.", apply),
		"Run `connectguard validate` on the same paths, and restart Nomad.",
	}
	if p.after.Guard.OnBadAddress == config.Warn && p.after.Guard.OnOldEnvoy == config.Warn {
		steps = append(steps, `Task events now say what enforcement would do. When you agree with them, set on_bad_address and on_old_envoy to "rewrite".`)
	}
	return steps
}

func (p *planner) note(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(p.notes, note) {
		p.notes = append(p.notes, note)
	}
}

func (p *planner) put(parent *nomadconfig.Node, members ...member) {
	if p.err != nil {
		return
	}
	text, err := put(parent, members...)
	if p.err = err; err == nil {
		p.replaceFile(parent.File.Path, text)
	}
}

func (p *planner) replaceFile(path, text string) {
	edited, err := p.With(path, text)
	if err != nil {
		p.err = fmt.Errorf("%s is laid out in a way that setup cannot edit; make the edit by hand and run `connectguard validate`", path)
		return
	}
	p.Agent = edited
}

// home is where new blocks go: the file that makes this a client, since others
// may be shared with servers. A new file might not be among the agent's -config paths.
func (p *planner) home() *nomadconfig.Node {
	if p.Client.Node != nil {
		return p.Client.Node.File.Root
	}
	return p.Files[len(p.Files)-1].Root
}

// putGuard writes settings into our config block, and makes one if there is none.
func (p *planner) putGuard(settings ...member) {
	if p.GuardBlock == nil {
		p.put(p.home(), pluginBlock(nomadconfig.GuardPlugin, settings...))
		return
	}
	p.put(p.GuardBlock.Node, block("config", settings...))
}

// wrote reports whether our block has a setting already.
func (p *planner) wrote(path ...string) bool {
	return p.GuardBlock != nil && p.GuardBlock.Node.Last(append([]string{"config"}, path...)...) != nil
}

// unwritten drops the settings that the operator has made.
func (p *planner) unwritten(members []member, path ...string) []member {
	var kept []member
	for _, m := range members {
		if at := append(slices.Clip(path), m.key); m.value == "" {
			kept = append(kept, block(m.key, p.unwritten(m.members, at...)...))
		} else if !p.wrote(at...) {
			kept = append(kept, m)
		}
	}
	return kept
}

func (p *planner) addGates() {
	stateDir := config.DefaultStateDir
	if p.Guard != nil {
		stateDir = p.Guard.StateDir
	}
	var settings []member
	if p.Guard == nil || len(p.Guard.EnvoyPaths) == 0 { // else the driver enforces a policy already
		settings = []member{setting("on_bad_address", string(config.Warn)), setting("on_old_envoy", string(config.Warn))}
	}
	settings = append(settings, p.consulBlock(stateDir), p.engineBlock(config.DockerGate, stateDir), p.engineBlock(config.PodmanGate, stateDir))
	p.putGuard(p.unwritten(settings)...)
	if p.Guard != nil {
		p.keepUpstreams()
	}
}

func (p *planner) engineBlock(gate config.GateName, stateDir string) member {
	engine, endpoint := p.Engine(gate), config.Endpoint(p.Engine(gate).Endpoint.Value)
	listen := config.Endpoint("unix://" + filepath.Join(stateDir, string(gate)+".sock"))
	switch {
	case !engine.Enabled:
		return member{}
	case engine.Plugin.Misread():
		p.note("The %s gate stays off: Nomad ignores the config at %s, as it is JSON that holds only objects, and an endpoint in it would bring all of it into force.", gate, engine.Plugin.Node)
		return member{}
	case engine.TLS.Value != "", endpoint.Scheme() != "unix" && endpoint.Scheme() != "tcp":
		p.note("The %s gate stays off: it can stand only before a unix:// or tcp:// endpoint without TLS. Without it, no task is refused and no image is rewritten.", gate)
		return member{}
	case endpoint.Socket() == listen.Socket(): // an earlier setup was half undone
		endpoint = ""
	}
	p.noteEnv(engine.Endpoint)
	authConfig := engine.AuthConfig.Value
	if _, err := os.Stat(authConfig); authConfig != "" && (errors.Is(err, fs.ErrNotExist) || !filepath.IsAbs(authConfig)) {
		p.note("%s is not at an absolute path on this host, so it is left out. Set %s.auth_config to it if replacement images need a login.", authConfig, gate)
		authConfig = ""
	}
	return block(string(gate), setting("listen", string(listen)), setting("endpoint", string(endpoint)),
		setting("auth_config", authConfig), setting("auth_helper", engine.AuthHelper.Value))
}

func (p *planner) noteEnv(settings ...nomadconfig.Setting) {
	for _, s := range settings {
		if s.Env != "" {
			p.note("%q comes from %s in this environment. If Nomad's differs, run setup again with -env-file.", s.Value, s.Env)
		}
	}
}

// keepUpstreams makes each gate lead to where Nomad goes now, unless our block says where.
func (p *planner) keepUpstreams() {
	p.putGuard(block("consul", setting("token_file", p.options.TokenFile)))
	if p.Guard == nil {
		return
	}
	for _, gate := range p.Guard.Gates() {
		key, current := "endpoint", config.Endpoint(p.Engine(gate.Name).Endpoint.Value)
		if gate.Name == config.ConsulGate {
			key = "address"
			current, _ = p.Consul.Endpoint()
		}
		switch {
		case current == "", current.Socket() == gate.Listen.Socket():
		case !p.wrote(string(gate.Name), key):
			p.putGuard(block(string(gate.Name), setting(key, string(current))))
		case current.Socket() != gate.Upstream.Socket():
			p.note("Nomad now uses %q, but the %s gate leads to %q. Check that this is meant.", current, gate.Name, gate.Upstream)
		}
	}
}

func (p *planner) wireNomad() {
	for _, gate := range p.Guard.Gates() {
		if gate.Name == config.ConsulGate {
			p.wireConsul(gate)
		} else {
			p.wireEngine(gate)
		}
	}
	if filter := p.DriverFilter(nomadconfig.GuardPlugin); filter.Node != nil && !strings.Contains(filter.Value, nomadconfig.GuardPlugin) {
		p.put(p.parentOf(filter.Node), setting(filter.Node.Key, filter.Value+","+nomadconfig.GuardPlugin))
	}
}

func (p *planner) parentOf(node *nomadconfig.Node) *nomadconfig.Node {
	for _, candidate := range descendants(node.File.Root) {
		if slices.Contains(candidate.Children, node) {
			return candidate
		}
	}
	return node.File.Root
}

// wireEngine edits the block that is in force, since a second would replace it whole.
func (p *planner) wireEngine(gate config.Gate) {
	engine, listen, key := p.Engine(gate.Name), string(gate.Listen), "endpoint"
	if gate.Name == config.PodmanGate {
		key = "socket_path"
	}
	switch {
	case !engine.Enabled, engine.Plugin.Misread(), config.Endpoint(engine.Endpoint.Value).Socket() == gate.Listen.Socket():
	case engine.Endpoint.Node != nil:
		p.put(p.parentOf(engine.Endpoint.Node), setting(engine.Endpoint.Node.Key, listen))
	case engine.Options != nil:
		p.put(engine.Options, setting("docker.endpoint", listen))
	case engine.Socket != nil:
		p.put(engine.Socket, setting(key, listen))
	case engine.Plugin != nil:
		p.put(engine.Plugin.Node, block("config", setting(key, listen)))
	default:
		p.put(p.home(), pluginBlock(nomadconfig.DockerPlugin, setting(key, listen)))
	}
}

// verify turns what `validate` would say of the result into an error or notes.
func (p *planner) verify() error {
	for _, f := range p.Check().Findings {
		if f.Severity == rules.Error {
			return fmt.Errorf("setup has no safe edit for %s: %s. Fix: %s", f.File, f.Message, f.Fix)
		}
		p.note("After the edit, in %s: %s. Fix: %s.", f.File, f.Message, f.Fix)
	}
	if p.Guard == nil {
		return errors.New("Nomad would not read the block that setup wrote; add it by hand and run `connectguard validate`") //nolint:staticcheck // Nomad is a name
	}
	return nil
}
