package gate

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
)

var errHeadTooLarge = errors.New("request head too large")

// requestReader parses requests while keeping the bytes that they came as.
type requestReader struct {
	source io.Reader
	parser *bufio.Reader
	// raw is all that was read from source and not yet taken.
	raw    []byte
	inHead bool
}

func newRequestReader(source io.Reader) *requestReader {
	r := &requestReader{source: source}
	r.parser = bufio.NewReaderSize(r, 2<<10)
	return r
}

// Read feeds the parser.
func (r *requestReader) Read(p []byte) (int, error) {
	if r.inHead && len(r.raw) > smallBytes {
		return 0, errHeadTooLarge
	}
	n, err := r.source.Read(p)
	r.raw = append(r.raw, p[:n]...)
	return n, err
}

// await blocks until a request begins.
func (r *requestReader) await() error {
	_, err := r.parser.Peek(1)
	return err
}

// next parses a request's head.
func (r *requestReader) next() (*http.Request, error) {
	r.inHead = true
	defer func() { r.inHead = false }()
	request, err := http.ReadRequest(r.parser)
	if err != nil && len(r.raw) > smallBytes {
		return nil, errHeadTooLarge
	}
	return request, err
}

// parsed takes the bytes that the parser has consumed.
func (r *requestReader) parsed() []byte {
	n := len(r.raw) - r.parser.Buffered()
	taken := r.raw[:n:n]
	if r.raw = r.raw[n:]; len(r.raw) == 0 {
		r.raw = nil // an idle connection must not pin a large body
	}
	return taken
}

// rest takes all that was read. The parser is of no use afterwards.
func (r *requestReader) rest() []byte {
	taken := r.raw
	r.raw = nil
	return taken
}

// withHeader returns the head with one more header at its end.
func withHeader(head []byte, header string) []byte {
	open := bytes.TrimSuffix(bytes.TrimSuffix(head, []byte("\n")), []byte("\r"))
	return slices.Concat(open, []byte(header+"\r\n\r\n"))
}

// withHeaderFirst is withHeader for a head whose end has not been read.
func withHeaderFirst(start []byte, header string) []byte {
	line, rest, found := bytes.Cut(start, []byte("\n"))
	if !found {
		return start
	}
	return slices.Concat(line, []byte("\n"+header+"\r\n"), rest)
}

// withLength returns the head, framed for a new body of n bytes.
func withLength(head []byte, n int) []byte {
	var kept []byte
	for line := range bytes.Lines(head) {
		name, _, _ := bytes.Cut(line, []byte(":"))
		switch http.CanonicalHeaderKey(string(name)) {
		case "Content-Length", "Transfer-Encoding", "Trailer", "Expect":
		default:
			kept = append(kept, line...)
		}
	}
	return withHeader(kept, "Content-Length: "+strconv.Itoa(n))
}
