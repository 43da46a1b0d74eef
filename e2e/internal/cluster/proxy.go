package cluster

import (
	"bytes"
	"crypto/tls"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// A Request is one that a Tap saw.
type Request struct {
	Method string
	Path   string
	Query  url.Values
	Header http.Header
	Body   []byte // nil if it is over 4 MiB, or of unknown length and not JSON
}

// A Fault disturbs the requests that it matches.
type Fault struct {
	Method     string // "" matches all
	PathPrefix string // "" matches all
	Times      int    // how many requests to disturb; 0 is all

	Delay  time.Duration // wait first
	Hang   bool          // wait first, until the fault is removed or the caller leaves
	Status int           // answer with this and Body; 0 passes the request on
	Body   string
	Drop   bool // close the connection with no answer
}

type activeFault struct {
	Fault
	hits    int
	removed chan struct{}
}

// A Tap records and disturbs the requests to a server.
type Tap struct {
	mu        sync.Mutex
	recording bool
	requests  []Request
	faults    []*activeFault
}

// Record forgets the requests so far, and records those from now on.
func (tap *Tap) Record() {
	tap.mu.Lock()
	defer tap.mu.Unlock()
	tap.recording, tap.requests = true, nil
}

// Requests returns the recorded requests whose path contains part.
func (tap *Tap) Requests(part string) []Request {
	tap.mu.Lock()
	defer tap.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(tap.requests), func(r Request) bool { return !strings.Contains(r.Path, part) })
}

// Inject adds a fault, and returns the function that removes it.
func (tap *Tap) Inject(fault Fault) (remove func()) {
	active := &activeFault{Fault: fault, removed: make(chan struct{})}
	tap.mu.Lock()
	defer tap.mu.Unlock()
	tap.faults = append(tap.faults, active)
	return sync.OnceFunc(func() {
		tap.mu.Lock()
		defer tap.mu.Unlock()
		tap.faults = slices.DeleteFunc(tap.faults, func(f *activeFault) bool { return f == active })
		close(active.removed)
	})
}

// intercept reports whether the request is dealt with.
func (tap *Tap) intercept(w http.ResponseWriter, r *http.Request) bool {
	recording, fault := tap.match(r)
	if !recording && fault == nil {
		return false
	}
	body := peekBody(r) // also lets the server notice a caller that leaves during a hang
	if recording {
		tap.mu.Lock()
		tap.requests = append(tap.requests, Request{r.Method, r.URL.Path, r.URL.Query(), r.Header.Clone(), body})
		tap.mu.Unlock()
	}
	return fault != nil && fault.apply(w, r)
}

func (tap *Tap) match(r *http.Request) (recording bool, fault *activeFault) {
	tap.mu.Lock()
	defer tap.mu.Unlock()
	for _, f := range tap.faults {
		if (f.Method == "" || f.Method == r.Method) && strings.HasPrefix(r.URL.Path, f.PathPrefix) && (f.Times == 0 || f.hits < f.Times) {
			f.hits++
			return tap.recording, f
		}
	}
	return tap.recording, nil
}

func (f *activeFault) apply(w http.ResponseWriter, r *http.Request) bool {
	elapsed := time.After(f.Delay)
	if f.Hang {
		elapsed = nil
	}
	select {
	case <-elapsed:
	case <-f.removed:
		return false
	case <-r.Context().Done():
		return true
	}
	if f.Drop {
		panic(http.ErrAbortHandler)
	}
	if f.Status != 0 {
		w.WriteHeader(f.Status)
		_, _ = io.WriteString(w, f.Body)
	}
	return f.Status != 0
}

func peekBody(r *http.Request) []byte {
	const limit = 4 << 20
	if r.ContentLength > limit || r.ContentLength < 0 && !strings.Contains(r.Header.Get("Content-Type"), "json") {
		return nil
	}
	body, _ := io.ReadAll(io.LimitReader(r.Body, limit+1)) // the proxy meets the same error
	r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(body), r.Body))
	if len(body) > limit {
		return nil
	}
	return body
}

// A Proxy is a Tap in front of a real server. Streams and upgrades pass through it.
type Proxy struct {
	Tap
	forward *httputil.ReverseProxy
	edits   map[string]func(body []byte) ([]byte, error) // of answers, by path
}

var discardLog = log.New(io.Discard, "", 0)

func newProxy(upstream *url.URL, transport http.RoundTripper) *Proxy {
	p := &Proxy{}
	p.forward = &httputil.ReverseProxy{
		Transport: transport,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = upstream.Scheme, upstream.Host
			if p.edits[r.In.URL.Path] != nil {
				r.Out.Header.Del("Accept-Encoding")
			}
		},
		ModifyResponse: p.edit,
		// To the caller, a dead upstream should look dead and not like a 502.
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
		ErrorLog:     discardLog,
		BufferPool:   &copyBuffers,
	}
	return p
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !p.intercept(w, r) {
		// Else an early answer closes the request's body while it is being sent on.
		_ = http.NewResponseController(w).EnableFullDuplex()
		p.forward.ServeHTTP(w, r)
	}
}

func (p *Proxy) edit(response *http.Response) error {
	edit := p.edits[response.Request.URL.Path]
	if edit == nil || response.StatusCode != http.StatusOK {
		return nil
	}
	original := response.Body
	defer original.Close()
	body, err := io.ReadAll(original)
	if err != nil {
		return err
	}
	if body, err = edit(body); err != nil {
		return err
	}
	response.Body, response.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	response.Header.Set("Content-Length", strconv.Itoa(len(body)))
	return nil
}

type bufferPool struct{ pool sync.Pool }

const bufferSize = 32 << 10

var copyBuffers = bufferPool{sync.Pool{New: func() any { return new([bufferSize]byte) }}}

func (b *bufferPool) Get() []byte       { return b.pool.Get().(*[bufferSize]byte)[:] }
func (b *bufferPool) Put(buffer []byte) { b.pool.Put((*[bufferSize]byte)(buffer)) }

// serve serves HTTP on the host, until the server is closed or the host ends.
func (h *Host) serve(network, address string, handler http.Handler, serverTLS *tls.Config) (*http.Server, error) {
	listener, err := h.Listen(network, address)
	if err != nil {
		return nil, err
	}
	if serverTLS != nil {
		listener = tls.NewListener(listener, serverTLS)
	}
	server := &http.Server{Handler: handler, ErrorLog: discardLog, ReadHeaderTimeout: Patience}
	h.onDestroy(func() { _ = server.Close() })
	go func() { _ = server.Serve(listener) }()
	return server, nil
}

// StartProxy puts a Proxy before a plain HTTP server on the host. Both addresses
// are host:port, or both are paths of Unix sockets.
func (h *Host) StartProxy(t T, listen, target string) *Proxy {
	t.Helper()
	network, proxy := "tcp", newProxy(&url.URL{Scheme: "http", Host: target}, h.Transport())
	if strings.HasPrefix(listen, "/") {
		network, proxy = "unix", newProxy(&url.URL{Scheme: "http", Host: "socket"}, h.UnixTransport(target))
	}
	_, err := h.serve(network, listen, proxy, nil)
	must(t, err)
	return proxy
}
