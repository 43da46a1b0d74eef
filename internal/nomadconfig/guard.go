package nomadconfig

import (
	"encoding/json"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hcldec"
	hcljson "github.com/hashicorp/hcl/v2/json"
	"github.com/zclconf/go-cty/cty/function"
	"github.com/zclconf/go-cty/cty/function/stdlib"

	"connectguard/internal/config"
	"connectguard/internal/report"
)

// pluginFunctions are those that Nomad offers in the strings of a plugin's config.
var pluginFunctions = map[string]function.Function{
	"abs": stdlib.AbsoluteFunc, "int": stdlib.IntFunc, "max": stdlib.MaxFunc, "min": stdlib.MinFunc,
	"lower": stdlib.LowerFunc, "upper": stdlib.UpperFunc, "reverse": stdlib.ReverseFunc, "strlen": stdlib.StrlenFunc, "substr": stdlib.SubstrFunc,
	"coalesce": stdlib.CoalesceFunc, "concat": stdlib.ConcatFunc, "hasindex": stdlib.HasIndexFunc, "length": stdlib.LengthFunc,
	"jsondecode": stdlib.JSONDecodeFunc, "jsonencode": stdlib.JSONEncodeFunc,
}

// readGuard takes our block the way that it reaches the plugin: from HCL 1 to
// JSON, through HCL 2 with our schema, and then through the plugin's own checks.
func (a *Agent) readGuard() {
	a.GuardBlock = a.external(GuardPlugin, GuardPlugin)
	if a.GuardBlock == nil {
		return
	}
	encoded := []byte("{}")
	if a.GuardBlock.config != nil {
		encoded, _ = json.Marshal(a.GuardBlock.config) // it holds only what HCL decoded
	}
	parsed, diagnostics := hcljson.Parse(encoded, "")
	value, more := hcldec.Decode(parsed.Body, config.Schema(), &hcl.EvalContext{Functions: pluginFunctions})
	if diagnostics = diagnostics.Extend(more); diagnostics.HasErrors() {
		tree := jsonRoot(&File{Text: string(encoded)})
		for _, diagnostic := range diagnostics {
			a.guardFaults = append(a.guardFaults, a.schemaFault(diagnostic, tree))
		}
		slices.SortStableFunc(a.guardFaults, func(x, y report.Finding) int { return x.Line - y.Line })
		a.guardFaults = slices.Compact(a.guardFaults)
		return
	}

	resolved, err := config.FromValue(value)
	if err == nil {
		resolved, err = config.Resolve(resolved, a.getenv)
	}
	if err != nil {
		a.guardFaults = append(a.guardFaults, a.settingFault(err))
		return
	}
	a.Guard = &resolved
}

var suggestion = regexp.MustCompile(`Did you mean "\w+"\?`)

func (a *Agent) schemaFault(diagnostic *hcl.Diagnostic, encoded *Node) report.Finding {
	var path []string
	if diagnostic.Subject != nil {
		path = encoded.pathTo(diagnostic.Subject.Start.Byte)
	}
	key := strings.Join(path, ".")
	problem := key + ": " + strings.TrimSuffix(diagnostic.Detail, ".")
	fix := "correct it; `connectguard explain bad-config` lists the settings"
	switch diagnostic.Summary {
	case "Extraneous JSON object property":
		problem = "there is no setting " + strconv.Quote(key)
		if hint := suggestion.FindString(diagnostic.Detail); hint != "" {
			problem += " (" + strings.ToLower(hint) + ")"
		}
	case "Incorrect JSON value type":
		problem = key + " must be a block"
	case "Variables not allowed":
		problem, fix = key+" uses a variable, and an agent's config has none", "write the value out"
	}
	return stopsAgent(a.guardNode(path...), problem, fix)
}

var indexedKey = regexp.MustCompile(`^(\w+)\[(\d+)\]\.(\w+)$`)

// settingFault places an error of the plugin's own checks.
func (a *Agent) settingFault(err error) report.Finding {
	node := a.guardNode()
	if wrong, ok := errors.AsType[*config.Error](err); ok {
		node = a.guardNode(strings.Split(wrong.Key, ".")...)
		if m := indexedKey.FindStringSubmatch(wrong.Key); m != nil {
			blocks := a.GuardBlock.Node.All("config", m[1])
			if i, _ := strconv.Atoi(m[2]); i < len(blocks) {
				node = blocks[i].nearest(m[3:])
			}
		}
	}
	return stopsAgent(node, err.Error(), "change the setting as the message says")
}

// guardNode returns a setting of our block, or what is closest to where it would be.
func (a *Agent) guardNode(path ...string) *Node {
	return a.GuardBlock.Node.nearest(append([]string{"config"}, path...))
}
