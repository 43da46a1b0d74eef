// Package survey reads what doctor, prune and refresh need to know about a
// cluster from Consul's and Nomad's APIs, and joins it. It changes nothing.
//
// Any part may be missing, and then has an error in its place. A list may also
// be cut by ACLs without a sign, so nothing here treats absence from one as proof.
package survey

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"connectguard/internal/remote"
)

// Progress is told what long work is doing.
type Progress func(format string, args ...any)

// Cluster is the way to a cluster.
type Cluster struct {
	Consul   *remote.Consul
	Nomad    *remote.Nomad
	Progress Progress
}

// Options say how much to read.
type Options struct {
	// Stale lets any server answer, which spares the leader.
	Stale bool
	// Jobs reads the job of each running allocation.
	Jobs bool
	// Filter leaves out the jobs of other allocations.
	Filter Filter
}

// Survey is one reading of a cluster.
type Survey struct {
	Cluster
	options Options

	Self    Agent // the agent that was addressed
	Members map[string]Member
	// Entries are sorted by node and id.
	Entries    []*Entry
	CatalogErr error
	// Hidden says why Entries may not be the whole catalog. It is empty if it is.
	Hidden string

	// Nodes are the Nomad clients that are not down, by id.
	Nodes     map[string]*Node
	NodesErr  error
	Allocs    map[string]*Alloc
	AllocsErr error
	// Proxies are the running sidecars and gateways, by namespace, job and age.
	Proxies []*Proxy
	// JobsErr is why some allocations' jobs, and so their proxies, are missing.
	JobsErr error

	entries map[remote.EntryRef]*Entry
	byAlloc map[string][]*Entry

	mu     sync.Mutex
	agents map[string]Agent
	jobs   map[jobKey]*Job
	denied map[denial]error
}

// Take reads the cluster. It fails only when ctx ends.
func Take(ctx context.Context, cluster Cluster, options Options) (*Survey, error) {
	s := &Survey{Cluster: cluster, options: options, agents: map[string]Agent{}, jobs: map[jobKey]*Job{}, denied: map[denial]error{}}
	var group sync.WaitGroup
	group.Go(func() {
		s.readGossip(ctx)
		s.CatalogErr = s.readCatalog(ctx)
	})
	group.Go(func() { s.NodesErr = s.readNodes(ctx) })
	group.Go(func() {
		s.AllocsErr = s.readAllocs(ctx)
		if options.Jobs && s.AllocsErr == nil {
			s.JobsErr = s.readJobs(ctx)
		}
	})
	group.Wait()
	s.findProxies()
	return s, ctx.Err()
}

// each calls read for every item, a few at a time, until one fails.
func each[T any](ctx context.Context, s *Survey, what string, items []T, read func(context.Context, T) error) error {
	group, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for range min(remote.Connections, len(items)) {
		group.Go(func() error {
			for i := int(next.Add(1)); i <= len(items); i = int(next.Add(1)) {
				s.Progress("reading %s: %d of %d", what, i, len(items))
				if err := cmp.Or(ctx.Err(), read(ctx, items[i-1])); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}
