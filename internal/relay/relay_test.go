package relay

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func socketPair(t *testing.T) (ends [2]*net.UnixConn) {
	for i, fd := range must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)) {
		file := os.NewFile(uintptr(fd), "socket")
		ends[i], _ = must(net.FileConn(file)).(*net.UnixConn)
		_, _ = file.Close(), ends[i].SetDeadline(time.Now().Add(time.Minute))
		t.Cleanup(func() { _ = ends[i].Close() })
	}
	return ends
}

// An echo fills every buffer in both directions, while the stream changes hands.
func TestBothDirectionsSurviveHandovers(t *testing.T) {
	near, far := socketPair(t), socketPair(t)
	stream := must(New(near[1], far[0]))
	_, _ = near[1].Close(), far[0].Close()
	sent := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)

	var peers sync.WaitGroup
	var got []byte
	peers.Go(func() {
		_, _ = near[0].Write(sent)
		_ = near[0].CloseWrite()
	})
	peers.Go(func() {
		_, _ = io.Copy(far[1], io.MultiReader(far[1])) // ends only if the half-close gets through
		_ = far[1].Close()
	})
	peers.Go(func() { got, _ = io.ReadAll(near[0]) })

	carriers, ended := [2]*Carrier{must(NewCarrier()), must(NewCarrier())}, make(chan struct{}, 2)
	handovers := 0
	for ; len(ended) == 0; handovers++ {
		carrier := carriers[handovers%2]
		carrier.Start(stream, func() { ended <- struct{}{} })
		time.Sleep(100 * time.Microsecond)
		carrier.Pause(stream)
		var copies FDs
		if stream.Lend(func(fds FDs) error {
			for i, fd := range fds {
				copies[i] = must(unix.Dup(fd))
			}
			return nil
		}) == nil {
			stream.Close()
			stream = must(Adopt(copies))
		}
	}
	peers.Wait()
	if !bytes.Equal(got, sent) || handovers < 2 || carriers[0].Len()+carriers[1].Len() != 0 {
		t.Errorf("after %d handovers, %d of %d bytes came back, or not the same", handovers, len(got), len(sent))
	}
}

func TestACallerThatDoesNotReadHoldsUpNoOther(t *testing.T) {
	carrier := must(NewCarrier())
	start := func() (callerEnd, upstreamEnd *net.UnixConn) {
		near, far := socketPair(t), socketPair(t)
		carrier.Start(must(New(near[1], far[0])), func() {})
		return near[0], far[1]
	}
	_, flooder := start()
	_ = flooder.SetWriteDeadline(time.Now().Add(200 * time.Millisecond))
	if _, err := flooder.Write(make([]byte, 16<<20)); err == nil {
		t.Fatal("the stream took 16 MiB that nobody reads")
	}

	reader, writer := start()
	_, _ = writer.Write([]byte("through"))
	_ = writer.Close()
	if got, err := io.ReadAll(reader); string(got) != "through" || err != nil {
		t.Errorf("the other stream gives %q (%v)", got, err)
	}
}
