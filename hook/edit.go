package hook

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

// maxNesting bounds a body that we edit. Nomad's nest about ten deep.
const maxNesting = 200

// decode reads the fields that we need from a request's body.
func decode(body []byte, into any) error {
	if nesting(body) > maxNesting {
		return fmt.Errorf("it nests more than %d deep", maxNesting)
	}
	return json.Unmarshal(body, into)
}

func nesting(body []byte) int {
	deepest, depth, inString := 0, 0, false
	for i := 0; i < len(body); i++ {
		switch c := body[i]; {
		case inString && c == '\\':
			i++
		case c == '"':
			inString = !inString
		case inString:
		case c == '{' || c == '[':
			depth++
			deepest = max(deepest, depth)
		case c == '}' || c == ']':
			depth--
		}
	}
	return deepest
}

// setString changes or adds one string in a JSON body and leaves every other
// byte as it was. Docker and Consul take keys in any case, so we do too; a key
// that is there twice is an error, as we cannot know which one they will take.
func setString(body []byte, value string, path ...string) ([]byte, error) {
	spelled := make([]string, len(path))
	parent := gjson.ParseBytes(body)
	for i, key := range path {
		spelled[i] = key
		matches := 0
		if parent.IsObject() {
			parent.ForEach(func(name, _ gjson.Result) bool {
				if strings.EqualFold(name.Str, key) {
					spelled[i] = name.Str
					matches++
				}
				return true
			})
		}
		if matches > 1 {
			return nil, fmt.Errorf("the request has the key %s twice", key)
		}
		parent = parent.Get(spelled[i])
	}
	return sjson.SetBytes(body, strings.Join(spelled, "."), value)
}
