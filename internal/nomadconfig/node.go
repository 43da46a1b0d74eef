package nomadconfig

import (
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/hcl/ast"
	"github.com/hashicorp/hcl/hcl/token"
	jsonscanner "github.com/hashicorp/hcl/json/scanner"
	jsontoken "github.com/hashicorp/hcl/json/token"
)

// Node is a block or a setting, and the bytes of its file that hold it. HCL and
// JSON give the same tree: a label is a level of its own, and a list of objects
// is its key repeated.
type Node struct {
	File *File
	Key  string
	// KeyStart is the offset of the key. Start and End bound the value, a block's braces included.
	KeyStart, Start, End int
	// Value is a string's, number's or boolean's text.
	Value string
	// Block is set for a node with braces of its own, and InList if it is an element of a list.
	Block, InList bool
	Children      []*Node
}

// All returns the nodes at a path below n, in the file's order. Like Nomad, it ignores case.
func (n *Node) All(path ...string) []*Node {
	if n == nil {
		return nil
	}
	if len(path) == 0 {
		return []*Node{n}
	}
	var found []*Node
	for _, child := range n.Children {
		if strings.EqualFold(child.Key, path[0]) {
			found = append(found, child.All(path[1:]...)...)
		}
	}
	return found
}

// Last returns the last node at a path, which is the one that counts, or nil.
func (n *Node) Last(path ...string) *Node {
	if all := n.All(path...); len(all) > 0 {
		return all[len(all)-1]
	}
	return nil
}

// Line is the line of the node's key.
func (n *Node) Line() int { return 1 + strings.Count(n.File.Text[:n.KeyStart], "\n") }

func (n *Node) String() string { return fmt.Sprintf("%s:%d", n.File.Path, n.Line()) }

// pathTo returns the keys that lead from n to the innermost node at an offset.
func (n *Node) pathTo(offset int) []string {
	for _, child := range n.Children {
		if child.KeyStart <= offset && offset < child.End {
			return append([]string{child.Key}, child.pathTo(offset)...)
		}
	}
	return nil
}

// nearest follows as much of a path as exists.
func (n *Node) nearest(path []string) *Node {
	for ; len(path) > 0; path = path[:len(path)-1] {
		if found := n.Last(path...); found != nil {
			return found
		}
	}
	return n
}

// hclTree turns HCL's syntax tree into Nodes.
type hclTree struct {
	file *File
	// dropped holds the offsets at which HCL's parser took the CR out of a CRLF before it counted.
	dropped []int
}

func hclRoot(file *File, list *ast.ObjectList) *Node {
	tree := hclTree{file: file}
	for i := 1; i < len(file.Text); i++ {
		if file.Text[i-1:i+1] == "\r\n" {
			tree.dropped = append(tree.dropped, i-1-len(tree.dropped))
		}
	}
	return &Node{File: file, End: len(file.Text), Children: tree.children(list)}
}

func (t hclTree) offset(parsed int) int {
	before, _ := slices.BinarySearch(t.dropped, parsed)
	return parsed + before
}

func (t hclTree) children(list *ast.ObjectList) []*Node {
	var children []*Node
	for _, item := range list.Items {
		for _, node := range t.values(item.Val) {
			for i, key := range slices.Backward(item.Keys) {
				node.Key, node.KeyStart = fmt.Sprint(key.Token.Value()), t.offset(item.Pos().Offset)
				if i > 0 {
					node = &Node{File: t.file, Start: node.Start, End: node.End, Children: []*Node{node}}
				}
			}
			children = append(children, node)
		}
	}
	return children
}

func (t hclTree) values(value ast.Node) []*Node {
	node := &Node{File: t.file, Start: t.offset(value.Pos().Offset)}
	switch value := value.(type) {
	case *ast.LiteralType:
		node.Value = value.Token.Text // Nomad takes a number of any size where it wants text
		if value.Token.Type == token.STRING || value.Token.Type == token.HEREDOC {
			node.Value = fmt.Sprint(value.Token.Value())
		}
		node.End = t.offset(value.Pos().Offset + len(strings.TrimSuffix(value.Token.Text, "\n")))
	case *ast.ObjectType:
		node.Block, node.Children, node.End = true, t.children(value.List), t.offset(value.Rbrace.Offset)+1
	case *ast.ListType:
		node.End = t.offset(value.Rbrack.Offset) + 1
		var elements []*Node
		for _, element := range value.List {
			elements = append(elements, t.values(element)...)
		}
		return blocksOr(node, elements)
	}
	return []*Node{node}
}

// blocksOr returns a list's elements if they are blocks, and else the list itself.
func blocksOr(list *Node, elements []*Node) []*Node {
	if len(elements) == 0 || slices.ContainsFunc(elements, func(n *Node) bool { return !n.Block }) {
		return []*Node{list}
	}
	for _, element := range elements {
		element.InList = true
	}
	return elements
}

// jsonTree reads JSON that HCL's parser has accepted, since that parser keeps
// no positions. It is just as lenient: a comma may trail, and any other token
// after a member ends the object.
type jsonTree struct {
	file    *File
	scanner *jsonscanner.Scanner
}

func jsonRoot(file *File) *Node {
	tree := jsonTree{file, jsonscanner.New([]byte(file.Text))}
	tree.scanner.Error = func(jsontoken.Pos, string) {}
	return tree.values(tree.scanner.Scan())[0]
}

func (t jsonTree) values(first jsontoken.Token) []*Node {
	node := &Node{File: t.file, Start: first.Pos.Offset}
	var elements []*Node
	last := first
	switch first.Type {
	case jsontoken.LBRACE:
		node.Block = true
		for last = t.scanner.Scan(); last.Type == jsontoken.STRING; last = t.scanner.Scan() {
			t.scanner.Scan() // the colon
			for _, child := range t.values(t.scanner.Scan()) {
				child.Key, child.KeyStart = fmt.Sprint(last.HCLToken().Value()), last.Pos.Offset
				node.Children = append(node.Children, child)
			}
			if last = t.scanner.Scan(); last.Type != jsontoken.COMMA {
				break
			}
		}
	case jsontoken.LBRACK:
		for last = t.scanner.Scan(); last.Type != jsontoken.RBRACK && last.Type != jsontoken.EOF; last = t.scanner.Scan() {
			if last.Type != jsontoken.COMMA {
				elements = append(elements, t.values(last)...)
			}
		}
	case jsontoken.STRING:
		node.Value = fmt.Sprint(first.HCLToken().Value())
	case jsontoken.NUMBER, jsontoken.FLOAT, jsontoken.BOOL:
		node.Value = first.Text
	}
	node.End = min(last.Pos.Offset+len(last.Text), len(t.file.Text))
	return blocksOr(node, elements)
}
