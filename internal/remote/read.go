package remote

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/segmentio/encoding/json"

	"connectguard/internal/text"
)

const (
	maxAnswerBytes = 128 << 20
	maxErrorBytes  = 4 << 10
)

// refusal is an answer with another status than 200.
type refusal struct {
	status int
	body   string
}

func (r refusal) Error() string { return fmt.Sprintf("status %d: %s", r.status, r.body) }

var errNotJSON = errors.New("it is not the JSON of this API")

var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// read makes a GET and decodes its answer. Reads go past the API libraries, whose
// decoder would take longer over a large cluster than Consul and Nomad take to answer.
func read(do func(*http.Request) (*http.Response, error), request *http.Request, out any) (http.Header, error) {
	response, err := do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		body, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBytes)) // the status says enough
		return nil, refusal{response.StatusCode, strings.TrimSpace(string(body))}
	}

	buffer := buffers.Get().(*bytes.Buffer)
	defer buffers.Put(buffer)
	buffer.Reset()
	switch size, err := buffer.ReadFrom(io.LimitReader(response.Body, maxAnswerBytes+1)); {
	case err != nil:
		return nil, err
	case size > maxAnswerBytes:
		return nil, fmt.Errorf("it is larger than %d MiB", maxAnswerBytes>>20)
	}
	if _, err := json.Parse(buffer.Bytes(), out, json.DontMatchCaseInsensitiveStructFields); err != nil {
		return nil, fmt.Errorf("%w (%s)", errNotJSON, text.Clip(err.Error(), 100))
	}
	return response.Header, nil
}
