package hook

import (
	"slices"
	"sync"
	"time"

	"connectguard/internal/envoy"
)

const (
	maxAskedNames = 256
	// askedLifetime covers the longest pull that Nomad waits for by default.
	askedLifetime = 5 * time.Minute
)

// askedNames recovers the name that a job gave its image. Nomad's Podman driver
// looks the name up and then creates the container from the image's id, which
// does not say whether the job pinned a digest.
type askedNames struct {
	mu    sync.Mutex
	names []askedName // oldest first
}

type askedName struct {
	image envoy.Image
	at    time.Time
}

func (a *askedNames) add(name string) {
	image, err := envoy.ParseImage(name)
	if err != nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.names = append(a.names[max(0, len(a.names)-maxAskedNames+1):], askedName{image, time.Now()})
}

// take returns the name under which an image with these names was asked for.
// While a digest and a tag are both waiting, both count as the digest: we cannot
// tell the two tasks apart, and a digest must never be rewritten.
func (a *askedNames) take(names []envoy.Image) (envoy.Image, bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.names = slices.DeleteFunc(a.names, func(n askedName) bool { return time.Since(n.at) > askedLifetime })

	var matches []int
	var chosen envoy.Image
	for i, asked := range a.names {
		if slices.ContainsFunc(names, asked.image.Same) {
			matches = append(matches, i)
			if !chosen.Pinned() {
				chosen = asked.image
			}
		}
	}
	if len(matches) == 0 {
		return envoy.Image{}, false
	}
	if chosen.Pinned() {
		for _, i := range matches {
			a.names[i].image = chosen
		}
	}
	last := matches[len(matches)-1]
	a.names = slices.Delete(a.names, last, last+1)
	return chosen, true
}
