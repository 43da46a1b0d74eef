package lint

import (
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/tidwall/gjson"
	"github.com/zclconf/go-cty/cty"
)

// step is one level of the way from a job to one of its parts, in both syntaxes.
type step struct {
	hcl, json string
	// index and name pick one of several blocks.
	index int
	name  string
}

type path []step

func (p path) to(hcl, json string) path { return p.at(hcl, json, 0, "") }

func (p path) at(hcl, json string, index int, name string) path {
	return append(slices.Clip(p), step{hcl, json, index, name})
}

// locator returns the line of a part, or of the closest part around it that was written.
type locator func(path) int

func lineAt(content string, offset int) int {
	return 1 + strings.Count(content[:max(0, min(offset, len(content)))], "\n")
}

func jsonLocator(content string) locator {
	return func(p path) int {
		node := gjson.Parse(content)
		if _, job := member(node, "Job"); job.IsObject() {
			node = job
		}
		offset := node.Index
		for _, step := range p {
			key, value := member(node, step.json)
			if value.Type == gjson.Null {
				break
			}
			node, offset = value, key.Index
			if value.IsArray() {
				i := 0
				value.ForEach(func(_, element gjson.Result) bool {
					node, offset = element, element.Index
					i++
					return i <= step.index
				})
			}
		}
		return lineAt(content, offset)
	}
}

// member finds a key as encoding/json does: in any case, and the last one.
func member(object gjson.Result, name string) (key, value gjson.Result) {
	object.ForEach(func(k, v gjson.Result) bool {
		if strings.EqualFold(k.Str, name) {
			key, value = k, v
		}
		return true
	})
	return key, value
}

func hclLocator(file *hclsyntax.Body) locator {
	return func(p path) int {
		line, body := 1, file
		for _, step := range append(path{{hcl: "job"}}, p...) {
			if body == nil {
				break
			}
			if attribute, found := body.Attributes[step.hcl]; found {
				return attribute.SrcRange.Start.Line
			}
			block := pick(body, step)
			if block == nil {
				break
			}
			line, body = block.TypeRange.Start.Line, contentOf(block)
		}
		return line
	}
}

// pick finds the block that gave a step. Names may be expressions and blocks
// may be dynamic, so this goes by what is written out and then by elimination.
func pick(body *hclsyntax.Body, s step) *hclsyntax.Block {
	var blocks []*hclsyntax.Block
	dynamic := false
	for _, block := range body.Blocks {
		if generates := block.Type == "dynamic" && slices.Contains(block.Labels, s.hcl); generates || block.Type == s.hcl {
			blocks, dynamic = append(blocks, block), dynamic || generates
		}
	}
	if !dynamic && s.index < len(blocks) && (s.name == "" || slices.Contains([]string{"", s.name}, literalName(blocks[s.index]))) {
		return blocks[s.index]
	}
	for _, name := range []string{s.name, ""} {
		if i := slices.IndexFunc(blocks, func(b *hclsyntax.Block) bool { return literalName(b) == name }); i >= 0 {
			return blocks[i]
		}
	}
	return nil
}

func contentOf(block *hclsyntax.Block) *hclsyntax.Body {
	if block.Type != "dynamic" {
		return block.Body
	}
	if content := pick(block.Body, step{hcl: "content"}); content != nil {
		return content.Body
	}
	return block.Body
}

// literalName is a block's label or name, if that needs no evaluation.
func literalName(block *hclsyntax.Block) string {
	if attribute, found := contentOf(block).Attributes["name"]; found {
		if value, diagnostics := attribute.Expr.Value(nil); !diagnostics.HasErrors() && value.Type() == cty.String && !value.IsNull() {
			return value.AsString()
		}
	} else if block.Type != "dynamic" && len(block.Labels) > 0 {
		return block.Labels[0]
	}
	return ""
}
