package gate

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
)

const patience = 20 * time.Second

// testHook acts on the words in a body sent to /hooked.
func testHook(request *http.Request) Hook {
	if request.URL.Path != "/hooked" {
		return nil
	}
	return func(_ context.Context, body []byte) Verdict {
		switch strings.TrimSpace(string(body)) {
		case "edit":
			return Verdict{Body: []byte("edited")}
		case "refuse":
			return Verdict{Status: http.StatusForbidden, Message: `no "way"`}
		case "panic":
			panic("in a hook")
		}
		return Verdict{}
	}
}

func start(t testing.TB, upstream string, room int) (*Gate, string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	g := New(Options{
		Name: "test", Intercept: testHook, Room: func() int { return room }, Log: hclog.NewNullLogger(),
		Dial: func(context.Context) (net.Conn, error) { return net.Dial("tcp", upstream) },
	})
	go g.Serve(context.Background(), listener)
	return g, listener.Addr().String()
}

func before(t *testing.T, handler http.HandlerFunc, room int) (*Gate, string) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return start(t, server.Listener.Addr().String(), room)
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	fmt.Fprintf(w, "%d:%.10s", len(body), body)
}

type caller struct {
	net.Conn
	t       testing.TB
	answers *bufio.Reader
}

func dial(t testing.TB, address string) *caller {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	return &caller{conn, t, bufio.NewReader(conn)}
}

func (c *caller) want(request, answer string) {
	c.t.Helper()
	go func() { _, _ = io.WriteString(c, request) }()
	method, _, _ := strings.Cut(request, " ")
	response, err := http.ReadResponse(c.answers, &http.Request{Method: method})
	if err != nil {
		c.t.Fatalf("%.60q: %v", request, err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	if got := fmt.Sprintf("%d %s", response.StatusCode, body); !strings.HasPrefix(got, answer) {
		c.t.Fatalf("%.60q gives %q, want %q", request, got, answer)
	}
}

func post(path, body string) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s", path, len(body), body)
}

func chunked(path, body string) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: x\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", path, len(body), body)
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

func TestEveryRequestOnAConnectionIsSeen(t *testing.T) {
	_, address := before(t, echo, 10)
	c, large := dial(t, address), strings.Repeat("x", MaxBodyBytes+1)
	c.want(post("/other", "edit"), "200 4:edit")
	c.want("HEAD / HTTP/1.1\r\nHost: x\r\n\r\n", "200")
	c.want(post("/hooked", "edit"), "200 6:edited")
	c.want(chunked("/other", large), fmt.Sprintf("200 %d:", len(large)))
	c.want(chunked("/hooked", "edit"), "200 6:edited")
	c.want(post("/hooked", "edit"+strings.Repeat(" ", smallBytes)), "200 6:edited")
	c.want(post("/hooked", "panic"), "200 5:panic")
	c.want(post("/hooked", large), fmt.Sprintf("200 %d:", len(large)))
	c.want(chunked("/hooked", large), fmt.Sprintf("200 %d:", len(large)))
	c.want("POST /hooked HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n", "100")
	c.want("edit", "200 6:edited")
	c.want(post("/other", "first")+post("/hooked", "refuse"), "200 5:first")
	c.want("", `403 {"message":"no \"way\""}`)
}

// passRaw sends input through a gate, and returns what the upstream got.
func passRaw(t testing.TB, upstream net.Listener, gate, input string) string {
	c := dial(t, gate)
	go func() {
		_, _ = io.WriteString(c, input)
		closeWrite(c.Conn)
	}()
	conn, err := upstream.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	defer c.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	got, err := io.ReadAll(conn)
	if err != nil {
		t.Fatal(err)
	}
	return string(got)
}

func FuzzBytesPassUnchanged(f *testing.F) {
	for _, seed := range []string{
		"GET /a%2fb//c?x=%zz HTTP/1.1\r\nhOsT: x\r\nX-Odd:   spaced  \r\nConnection: keep-alive, X-Odd\r\n\r\n",
		post("/hooked", `{"n": 12345678901234567890}`) + chunked("/hooked", "same") + chunked("/other", "same"),
		"GET / HTTP/1.0\n\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "\x16\x03\x01 not HTTP\n", "GET / HTT",
		"POST /hooked HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\nshort",
		"POST /other HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nnot a size\r\nmore",
	} {
		f.Add(seed)
	}
	upstream, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		f.Fatal(err)
	}
	defer upstream.Close()
	_, address := start(f, upstream.Addr().String(), 1000)
	f.Fuzz(func(t *testing.T, input string) {
		for _, special := range []string{"upgrade", "expect", "edit", "refuse"} {
			if input == "" || len(input) > smallBytes || strings.Contains(strings.ToLower(input), special) || strings.Count(input, "HTTP/") > maxPipelined {
				return
			}
		}
		if got := passRaw(t, upstream, address, input); got != input {
			t.Errorf("the upstream got %q, want %q", got, input)
		}
	})
}

func TestAnAnswerIsNotBufferedAndALeavingCallerCancels(t *testing.T) {
	cancelled := make(chan struct{})
	g, address := before(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "first line")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
		close(cancelled)
	}, 10)
	response, err := http.Get("http://" + address)
	if err != nil {
		t.Fatal(err)
	}
	if line, err := bufio.NewReader(response.Body).ReadString('\n'); line != "first line\n" || g.Stats().Busy != 1 {
		t.Errorf("read %q (%v) with the stats %+v", line, err, g.Stats())
	}
	_ = response.Body.Close()
	select {
	case <-cancelled:
	case <-time.After(patience):
		t.Error("the upstream still holds the request")
	}
	eventually(t, "the connection to go", func() bool { return g.Stats().Connections == 0 })
}

func TestLimits(t *testing.T) {
	_, address := before(t, echo, 1)
	first := dial(t, address)
	first.want(post("/", "a"), "200")
	dial(t, address).want(post("/", "b"), `503 {"message":"connectguard: the test gate is at its limit`)
	first.want(post("/", "c"), "200 1:c")
	first.want("POST /hooked HTTP/1.1\r\nHost: x\r\nContent-Length: 4\r\nX: "+strings.Repeat("x", 2*smallBytes)+"\r\n\r\nedit", "200 4:edit")
	if _, err := first.answers.ReadByte(); !errors.Is(err, io.EOF) {
		t.Errorf("after a head that passed unparsed the connection gives %v, want its end", err)
	}
}

func TestLargeBodiesAreBoundedAndSmallOnesStillJudged(t *testing.T) {
	g, address := before(t, echo, 100)
	for range maxLargeBodies {
		fmt.Fprintf(dial(t, address), "POST /hooked HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n", MaxBodyBytes)
	}
	eventually(t, "the large bodies to begin", func() bool { return g.largeBodies.Load() == maxLargeBodies })
	c := dial(t, address)
	c.want(chunked("/hooked", "edit"), "200 6:edited")
	c.want(post("/hooked", "edit"+strings.Repeat(" ", smallBytes)), fmt.Sprintf("200 %d:edit", smallBytes+4))
}

func TestAnUpstreamThatIsDownIsAnError(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(echo))
	_, address := start(t, server.Listener.Addr().String(), 10)
	c := dial(t, address)
	c.want(post("/", "a"), "200")
	server.Close()
	if _, err := c.answers.ReadByte(); !errors.Is(err, io.EOF) {
		t.Errorf("the caller's connection gives %v, want it to end with the upstream's", err)
	}
	dial(t, address).want(post("/hooked", "a"), `502 {"message":"connectguard: cannot reach test: `)
}

func TestDrainFinishesWhatHasBegun(t *testing.T) {
	release := make(chan struct{})
	g, address := before(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			<-release
		}
		echo(w, r)
	}, 10)
	idle, slow := dial(t, address), dial(t, address)
	idle.want(post("/", "a"), "200")
	var answered sync.WaitGroup
	answered.Go(func() { slow.want(post("/slow", "b"), "200 1:b") })
	eventually(t, "the slow request", func() bool { return g.Stats().Busy == 1 })

	g.Drain()
	if rest, err := io.ReadAll(idle.answers); err != nil || !bytes.Equal(rest, []byte{}) {
		t.Errorf("the idle connection gives %q (%v), want its end", rest, err)
	}
	close(release)
	answered.Wait()
	eventually(t, "the last connection to go", func() bool { return g.Stats().Connections == 0 })
}
