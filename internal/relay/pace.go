package relay

import "time"

const (
	// A burst is this many small moves in a row, each within burstPause of the last.
	burstMoves = 16
	smallMove  = 16 << 10
	burstPause = time.Millisecond
)

// pacer batches a flood of log lines. The engine writes each line by itself, and
// waking for each would cost as much as the engine spends on it. A stream that is
// slower than a thousand writes a second is never delayed.
type pacer struct {
	last  time.Time
	burst int
}

func (p *pacer) moved(bytes int) {
	now := time.Now()
	if p.burst++; bytes >= smallMove || now.Sub(p.last) > burstPause {
		p.burst = 0
	}
	p.last = now
}

// waitOutBurst lets more arrive if the stream is in a burst, and reports whether it did.
func (p *pacer) waitOutBurst() bool {
	if p.burst < burstMoves || time.Since(p.last) > burstPause {
		return false
	}
	time.Sleep(burstPause)
	p.last = time.Now()
	return true
}
