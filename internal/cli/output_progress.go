package cli

import (
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/urfave/cli/v3"

	"connectguard/internal/text"
)

// maxProgressBytes keeps the line from wrapping, which would defeat redrawing it.
const maxProgressBytes = 75

// progress says on stderr what long work is doing. A terminal gets one line that
// is redrawn, a log gets a line every few seconds, and quick work prints nothing.
// It is safe for concurrent use.
type progress struct {
	out    io.Writer
	redraw bool
	stop   func()

	mu    sync.Mutex
	state string
}

// startProgress begins to show what Set is given. Call Done before printing anything else.
func startProgress(command *cli.Command) *progress {
	out := command.Root().ErrWriter
	if isTerminal(out) {
		return newProgress(out, true, 250*time.Millisecond)
	}
	return newProgress(out, false, 5*time.Second)
}

func newProgress(out io.Writer, redraw bool, every time.Duration) *progress {
	quit, ended := make(chan struct{}), make(chan struct{})
	p := &progress{out: out, redraw: redraw, stop: sync.OnceFunc(func() { close(quit); <-ended })}
	go func() {
		defer close(ended)
		p.show(every, quit)
	}()
	return p
}

// Set replaces the state, such as "reading services: 120 of 1000".
func (p *progress) Set(format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.state = fmt.Sprintf(format, args...)
}

// Done stops the display and clears its line. It may be called more than once.
func (p *progress) Done() { p.stop() }

func (p *progress) show(every time.Duration, quit <-chan struct{}) {
	const clearLine = "\r\x1b[K"
	ticker := time.NewTicker(every)
	defer ticker.Stop()
	for shown := ""; ; {
		select {
		case <-quit:
			if p.redraw && shown != "" {
				fmt.Fprint(p.out, clearLine)
			}
			return
		case <-ticker.C:
		}
		p.mu.Lock()
		state := p.state
		p.mu.Unlock()
		switch {
		case state == shown:
		case p.redraw:
			fmt.Fprint(p.out, clearLine+text.Clip(state, maxProgressBytes))
		default:
			fmt.Fprintln(p.out, text.Line(state))
		}
		shown = state
	}
}
