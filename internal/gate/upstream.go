package gate

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"sync"
)

const (
	bufferBytes = 32 << 10
	// answerBytes takes a container inspect in one read.
	answerBytes = 12 << 10
	// maxPipelined makes a caller that sends without reading wait.
	maxPipelined = 64
)

var (
	buffers       = sync.Pool{New: func() any { return new([bufferBytes]byte) }}
	answerReaders = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, answerBytes) }}
)

// upstream is the answer direction of a connection. Bytes go to the caller as
// they are read; the parser follows behind, only to count the answers.
type upstream struct {
	net.Conn
	done chan struct{}

	mu      sync.Mutex
	changed sync.Cond
	// methods are those of the unanswered requests: an answer to HEAD has no body.
	methods []string
	ended   bool
	closed  bool
}

func startUpstream(socket, caller net.Conn, answered func()) *upstream {
	u := &upstream{Conn: socket, done: make(chan struct{})}
	u.changed.L = &u.mu
	go func() {
		defer close(u.done)
		answers, _ := answerReaders.Get().(*bufio.Reader)
		answers.Reset(io.TeeReader(socket, caller))
		for u.passAnswer(answers) {
			answered()
		}
		_, _ = io.Copy(io.Discard, answers) // after an upgrade, or something that is not HTTP
		answers.Reset(nil)
		answerReaders.Put(answers)

		u.mu.Lock()
		u.ended = true
		hungUp := !u.closed
		u.changed.Broadcast()
		u.mu.Unlock()
		if hungUp {
			_, _ = caller.Close(), socket.Close()
		}
	}()
	return u
}

// request sends the start of a request. Write sends the rest.
func (u *upstream) request(method string, start []byte) error {
	u.mu.Lock()
	for len(u.methods) >= maxPipelined && !u.ended {
		u.changed.Wait()
	}
	u.methods = append(u.methods, method)
	u.mu.Unlock()
	_, err := u.Write(start)
	return err
}

// passAnswer reports whether one whole answer went by.
func (u *upstream) passAnswer(answers *bufio.Reader) bool {
	if _, err := answers.Peek(1); err != nil {
		return false
	}
	u.mu.Lock()
	asked := u.methods
	u.mu.Unlock()
	if len(asked) == 0 {
		return false
	}

	for {
		response, err := http.ReadResponse(answers, &http.Request{Method: asked[0]})
		if err != nil || response.StatusCode == http.StatusSwitchingProtocols {
			return false
		}
		if _, err := io.Copy(io.Discard, response.Body); err != nil || response.Body.Close() != nil {
			return false
		}
		if response.StatusCode >= http.StatusOK {
			break
		}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.methods = u.methods[1:]
	u.changed.Broadcast()
	return true
}

// awaitAnswers blocks until every request sent so far is answered in full.
func (u *upstream) awaitAnswers() {
	u.mu.Lock()
	defer u.mu.Unlock()
	for len(u.methods) > 0 && !u.ended {
		u.changed.Wait()
	}
}

// finish tells the upstream that no more comes, and waits for it to hang up.
func (u *upstream) finish() {
	closeWrite(u.Conn)
	<-u.done
}

// close ends this side only, and leaves the caller's connection open.
func (u *upstream) close() {
	u.mu.Lock()
	u.closed = true
	u.mu.Unlock()
	_ = u.Close()
}
