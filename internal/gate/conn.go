package gate

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	handshakeTimeout = 10 * time.Second
	// drainQuiet is how long a draining gate leaves an idle connection open. A
	// caller that has just connected, or just been answered, may be about to send.
	drainQuiet = time.Second
	// lingerTimeout is how long the gate reads on after an answer of its own.
	// Closing over unread input would reset the connection and lose the answer.
	lingerTimeout = 250 * time.Millisecond
)

// closeHeader makes the upstream end the connection after a request, so that no
// later one can slip past unparsed.
const closeHeader = "Connection: close"

// errDone ends a connection that has nothing more to pass.
var errDone = errors.New("connection is done")

// conn is one caller's connection, and the request direction of it.
type conn struct {
	gate     *Gate
	caller   net.Conn
	requests *requestReader
	upstream *upstream

	mu sync.Mutex
	// open counts the requests that have begun and are not yet answered in full.
	open int
}

func newConn(g *Gate, caller net.Conn) *conn {
	return &conn{gate: g, caller: caller, requests: newRequestReader(caller)}
}

func (c *conn) serve(ctx context.Context) {
	defer c.caller.Close()
	defer func() {
		if cause := recover(); cause != nil {
			c.gate.Log.Error("panic while passing a request", "panic", cause, "stack", string(debug.Stack()))
		}
		if c.upstream != nil {
			c.upstream.close()
		}
	}()
	if !c.handshake(ctx) {
		return
	}

	c.leaveIfIdle()
	var err error
	for err == nil {
		if err = c.requests.await(); err == nil {
			c.begin()
			err = c.passRequest(ctx)
		}
	}
	// A caller that only stopped sending still gets its answers, and so does one
	// whose upload the upstream cut short.
	if c.upstream != nil && c.busy() && !errors.Is(err, errDone) {
		c.upstream.finish()
	}
}

func (c *conn) handshake(ctx context.Context) bool {
	secure, ok := c.caller.(*tls.Conn)
	if !ok {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	err := secure.HandshakeContext(ctx)
	if err != nil && !errors.Is(err, io.EOF) {
		c.gate.Log.Warn("TLS handshake with a caller failed", "error", err)
	}
	return err == nil
}

func (c *conn) passRequest(ctx context.Context) error {
	request, err := c.requests.next()
	switch {
	case errors.Is(err, errHeadTooLarge):
		c.gate.Log.Warn("passing a request unchecked: its headers are too large", "limit_bytes", smallBytes)
		return c.tunnel(ctx, "", withHeaderFirst(c.requests.rest(), closeHeader))
	case err != nil, request.ProtoMajor != 1:
		return c.tunnel(ctx, "", c.requests.rest()) // the upstream has its own words for this
	}

	head := c.requests.parsed()
	hook := c.gate.Intercept(request)
	upgrade := request.Header.Get("Upgrade") != ""
	stream := hook == nil && c.gate.IsStream != nil && (upgrade || c.gate.IsStream(request))
	if stream || upgrade || c.gate.draining.Load() {
		head = withHeader(head, closeHeader)
	}
	switch {
	case hook != nil:
		return c.passJudged(ctx, request, head, hook)
	case stream:
		return c.handOff(ctx, slices.Concat(head, c.requests.rest()))
	case upgrade:
		return c.tunnel(ctx, request.Method, slices.Concat(head, c.requests.rest()))
	}
	return c.pass(ctx, request, head)
}

// pass sends what was read of a request, and then the rest of its body as it comes.
func (c *conn) pass(ctx context.Context, request *http.Request, read []byte) error {
	if err := c.send(ctx, request.Method, read); err != nil || request.Body == http.NoBody {
		return err
	}
	scratch, _ := buffers.Get().(*[bufferBytes]byte)
	defer buffers.Put(scratch)
	for {
		_, readErr := request.Body.Read(scratch[:])
		if readErr != nil && !errors.Is(readErr, io.EOF) {
			return c.copyRest(c.requests.rest())
		}
		if _, err := c.upstream.Write(c.requests.parsed()); err != nil {
			return err
		}
		if readErr != nil {
			return nil
		}
	}
}

func (c *conn) passJudged(ctx context.Context, request *http.Request, head []byte, hook Hook) error {
	limit := int64(smallBytes)
	if request.ContentLength < 0 || request.ContentLength > limit {
		defer c.gate.largeBodies.Add(-1)
		if c.gate.largeBodies.Add(1) <= maxLargeBodies {
			limit = MaxBodyBytes
		}
	}
	var body []byte
	if request.ContentLength <= limit {
		if strings.EqualFold(request.Header.Get("Expect"), "100-continue") {
			c.awaitEarlierAnswers()
			_, _ = io.WriteString(c.caller, "HTTP/1.1 100 Continue\r\n\r\n")
		}
		var err error
		if body, err = io.ReadAll(io.LimitReader(request.Body, limit+1)); err != nil {
			return c.tunnel(ctx, request.Method, slices.Concat(head, c.requests.rest()))
		}
	}
	if max(request.ContentLength, int64(len(body))) > limit {
		c.gate.Log.Warn("passing a request unchecked: its body is too large", "path", request.URL.Path, "limit_bytes", limit)
		return c.pass(ctx, request, slices.Concat(head, c.requests.parsed()))
	}

	asSent := c.requests.parsed()
	switch verdict := c.judge(ctx, hook, body); {
	case verdict.Status != 0:
		return c.refuse(verdict.Status, verdict.Message)
	case verdict.Body != nil:
		return c.send(ctx, request.Method, slices.Concat(withLength(head, len(verdict.Body)), verdict.Body))
	}
	return c.send(ctx, request.Method, slices.Concat(head, asSent))
}

// judge passes the request if the hook panics.
func (c *conn) judge(ctx context.Context, hook Hook, body []byte) Verdict {
	defer func() {
		if cause := recover(); cause != nil {
			c.gate.Log.Error("passing a request unchecked: panic in its hook", "panic", cause, "stack", string(debug.Stack()))
		}
	}()
	return hook(ctx, body)
}

// send writes the start of a request, connecting first if need be.
func (c *conn) send(ctx context.Context, method string, start []byte) error {
	if c.upstream == nil {
		socket, err := c.gate.Dial(ctx)
		if err != nil {
			return c.unreachable(err)
		}
		c.upstream = startUpstream(socket, c.caller, c.answered)
	}
	return c.upstream.request(method, start)
}

// tunnel passes the rest of the connection without looking at it.
func (c *conn) tunnel(ctx context.Context, method string, read []byte) error {
	if err := c.send(ctx, method, read); err != nil {
		return err
	}
	return c.copyRest(nil)
}

func (c *conn) copyRest(read []byte) error {
	_, err := io.Copy(c.upstream, io.MultiReader(bytes.NewReader(read), c.caller))
	return errors.Join(err, io.EOF)
}

// handOff gives the request a connection of its own, and both ends to Carry.
func (c *conn) handOff(ctx context.Context, read []byte) error {
	c.dropUpstream()
	socket, err := c.gate.Dial(ctx)
	if err != nil {
		return c.unreachable(err)
	}
	defer socket.Close()
	if _, err = socket.Write(read); err == nil {
		err = c.gate.Carry(c.caller, socket)
	}
	if err != nil {
		return c.unreachable(err)
	}
	return errDone
}

func (c *conn) unreachable(cause error) error {
	return c.refuse(http.StatusBadGateway, fmt.Sprintf("connectguard: cannot reach %s: %v", c.gate.Name, cause))
}

// refuse answers in place of the upstream, and ends the connection.
func (c *conn) refuse(status int, message string) error {
	c.dropUpstream()
	c.answer(status, message)
	return errDone
}

// answer has the form of an engine's error, which Consul's clients show as text.
func (c *conn) answer(status int, message string) {
	body, _ := json.Marshal(map[string]string{"message": message})
	_, _ = fmt.Fprintf(c.caller, "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s",
		status, http.StatusText(status), len(body), body)
	closeWrite(c.caller)
	_ = c.caller.SetReadDeadline(time.Now().Add(lingerTimeout))
	_, _ = io.Copy(io.Discard, c.caller)
}

func (c *conn) awaitEarlierAnswers() {
	if c.upstream != nil {
		c.upstream.awaitAnswers()
	}
}

func (c *conn) dropUpstream() {
	if c.upstream != nil {
		c.upstream.awaitAnswers()
		c.upstream.close()
		c.upstream = nil
	}
}

func (c *conn) begin() {
	c.gate.lastRequest.Store(time.Now().UnixNano())
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open++
	if c.gate.draining.Load() {
		_ = c.caller.SetReadDeadline(time.Time{})
	}
}

func (c *conn) answered() {
	c.mu.Lock()
	c.open--
	c.mu.Unlock()
	c.leaveIfIdle()
}

func (c *conn) busy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.open > 0
}

func (c *conn) leaveIfIdle() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open == 0 && c.gate.draining.Load() {
		_ = c.caller.SetReadDeadline(time.Now().Add(drainQuiet))
	}
}

func closeWrite(socket net.Conn) {
	if half, ok := socket.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	}
}
