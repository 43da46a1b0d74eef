package prune

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"connectguard/hook/rules"
	"connectguard/internal/consul"
	"connectguard/internal/remote"
	"connectguard/internal/survey"
)

const (
	watchPause = time.Second
	// syncWithin is how long an agent may take to pass a removal on to the catalog.
	syncWithin = 30 * time.Second
)

// owners dials each node's agent once.
type owners struct {
	*survey.Survey
	dialed map[string]dialed
}

type dialed struct {
	agent *remote.Consul
	err   error
}

func newOwners(s *survey.Survey) owners { return owners{s, map[string]dialed{}} }

// agent returns a node's agent. It must prove its name, since an id such as
// "web" means another service on every other agent.
func (o owners) agent(ctx context.Context, node string) (*remote.Consul, error) {
	if _, known := o.dialed[node]; !known {
		client, self := o.Dial(ctx, node)
		if client != nil && self.Err != nil {
			client.Close()
		}
		o.dialed[node] = dialed{client, self.Err}
	}
	return o.dialed[node].agent, o.dialed[node].err
}

func (o owners) close() {
	for _, d := range o.dialed {
		if d.err == nil {
			d.agent.Close()
		}
	}
}

// held returns an agent's own copy of an entry, or nil if it has none.
func held(ctx context.Context, agent *remote.Consul, ref remote.EntryRef) (*api.AgentService, error) {
	service := new(api.AgentService)
	_, err := agent.Get(ctx, "/v1/agent/service/"+ref.ID, api.QueryOptions{Namespace: ref.Namespace, Partition: ref.Partition}, service)
	switch {
	case remote.Status(err) == http.StatusNotFound:
		return nil, nil
	case err != nil:
		return nil, err
	case service.ID != ref.ID:
		return nil, errors.New("its id cannot be put in a URL; remove it with `consul services deregister`")
	}
	return service, nil
}

// remove saves and removes the candidates, and returns the backup's path if it wrote one.
func remove(ctx context.Context, s *survey.Survey, going []*candidate, options Options) (string, error) {
	agents := newOwners(s)
	defer agents.close()
	for i, c := range going {
		s.Progress("asking the owning agents: %d of %d", i+1, len(going))
		if err := c.findOwner(ctx, agents); err != nil && ctx.Err() == nil {
			c.fail(err)
		}
	}
	saved, err := capture(ctx, s, going)
	if err == nil {
		spareSidecars(ctx, going)
	}
	switch going = slices.DeleteFunc(slices.Clone(going), func(c *candidate) bool { return c.outcome == Failed || c.outcome == Absent }); {
	case ctx.Err() != nil:
		return "", errInterrupted
	case err != nil:
		return "", fmt.Errorf("nothing was removed, as the entries could not be saved: %w", err)
	case len(going) == 0:
		return "", nil
	}
	entries := make([]savedEntry, len(going))
	for i, c := range going {
		entries[i] = saved[c]
	}
	if err := addToBackup(options.Backup, going[0].Datacenter, entries); err != nil {
		return "", fmt.Errorf("nothing was removed, as the backup could not be written: %w; name another file with -backup", err)
	}

	// Sidecars first: a run that is cut off then leaves none without its parent.
	slices.SortStableFunc(going, func(a, b *candidate) int { return cmp.Compare(b.Kind, a.Kind) })
	for i, c := range going {
		if ctx.Err() != nil {
			return options.Backup, errInterrupted
		}
		s.Progress("removing: %d of %d", i+1, len(going))
		c.remove(context.WithoutCancel(ctx), s) // so that the outcome of a call is always known
	}
	return options.Backup, watch(ctx, s, going, options.Watch)
}

// findOwner decides how the entry must go. A live agent would put back what it
// holds, so that must be removed there.
func (c *candidate) findOwner(ctx context.Context, agents owners) error {
	if c.NodeState != rules.NodeAlive && !agents.Members[c.Node].Alive {
		return nil
	}
	agent, err := agents.agent(ctx, c.Node)
	if err != nil {
		return fmt.Errorf("run prune on node %q, whose agent would put the entry back: %w", c.Node, err)
	}
	own, err := held(ctx, agent, c.EntryRef)
	if own == nil {
		return err
	}
	if own.Service != c.Service || own.Address != c.Address || own.Port != c.Port {
		return errChanged
	}
	if c.ParentGone { // the agent knows sooner than the catalog
		ref, _ := c.Parent()
		if parent, err := held(ctx, agent, ref); parent != nil || err != nil {
			return cmp.Or(err, errors.New("its agent has the parent, which has not reached the catalog; run `connectguard doctor` on that node"))
		}
	}
	c.owner = agent
	return nil
}

var errChanged = errors.New("it changed after it was judged, so it was left alone; run prune again")

// spareSidecars keeps an agent from taking, with a parent, a sidecar that was not chosen.
func spareSidecars(ctx context.Context, going []*candidate) {
	for _, c := range going {
		sidecar := c.EntryRef
		sidecar.ID += consul.SidecarSuffix
		if c.owner == nil || c.outcome == Failed || slices.ContainsFunc(going, func(other *candidate) bool { return other.EntryRef == sidecar && other.outcome != Failed }) {
			continue
		}
		if own, err := held(ctx, c.owner, sidecar); own != nil || err != nil {
			c.fail(cmp.Or(err, fmt.Errorf("its agent would remove %q with it; name that entry too", sidecar.ID)))
		}
	}
}

func (c *candidate) remove(ctx context.Context, s *survey.Survey) {
	var err error
	if c.owner != nil {
		c.detail = "through its agent"
		err = c.owner.Put(ctx, "/v1/agent/service/deregister/"+c.ID, api.WriteOptions{Namespace: c.Namespace, Partition: c.Partition}, nil, nil)
	} else {
		c.detail = "from the catalog"
		err = s.Consul.Delete(ctx, c.EntryRef, c.Service, c.ModifyIndex)
	}
	if err != nil {
		// Someone else may have been quicker, and Consul words that in many ways.
		if absent, _ := s.Consul.Absent(ctx, []remote.EntryRef{c.EntryRef}); absent[c.EntryRef] {
			c.outcome, c.detail = Absent, "it had already gone"
			return
		}
	}
	switch {
	case errors.Is(err, remote.ErrChanged):
		c.fail(errChanged)
	case err != nil:
		c.fail(err)
	default:
		c.outcome = Removed
	}
}

// watch checks that the removed entries leave the catalog and stay out of it.
func watch(ctx context.Context, s *survey.Survey, going []*candidate, period time.Duration) error {
	began := time.Now()
	left := map[*candidate]bool{}
	for {
		removed := slices.DeleteFunc(slices.Clone(going), func(c *candidate) bool { return c.outcome != Removed })
		refs := make([]remote.EntryRef, len(removed))
		for i, c := range removed {
			refs[i] = c.EntryRef
		}
		absent, err := s.Consul.Absent(ctx, refs)
		if ctx.Err() != nil {
			return errInterrupted
		} else if err != nil {
			return fmt.Errorf("the entries were removed, but whether they stay gone is unknown: %w", err)
		}
		elapsed, syncing := time.Since(began), false
		for _, c := range removed {
			switch {
			case absent[c.EntryRef]:
				left[c] = true
			case left[c] || c.owner == nil:
				c.outcome, c.detail = Returned, "it was removed and came back; stop what registers it"+registrar(c.ID)
			case elapsed > syncWithin:
				c.outcome, c.detail = Returned, "its agent dropped it but the catalog still has it; run `connectguard doctor` on that node"
			default:
				syncing = true
			}
		}
		if len(removed) == 0 || (!syncing && elapsed >= period) {
			return nil
		}
		s.Progress("checking that the entries stay gone: %s left", max(period-elapsed, 0).Round(time.Second))
		if remote.Pause(ctx, min(watchPause, max(period-elapsed, watchPause/10))) != nil {
			return errInterrupted
		}
	}
}

func registrar(id string) string {
	if strings.HasPrefix(id, "_nomad-") {
		return ", most likely a Nomad client that still runs the allocation"
	}
	return ""
}
