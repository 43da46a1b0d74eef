package hook

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/docker"
	"connectguard/internal/envoy"
)

// maxCandidates bounds the pulls for one task. Consul lists about four lines.
const maxCandidates = 16

// candidate is an image that should hold a listed version.
type candidate struct {
	image   envoy.Image
	version envoy.Version
}

func (c *imageCheck) candidates(facts rules.EnvoyFacts) []candidate {
	var all []candidate
	for _, version := range facts.Supported {
		for _, image := range c.name.Retag(facts.Version, version) {
			all = append(all, candidate{image, version})
		}
	}
	return all[:min(len(all), maxCandidates)]
}

// enforce applies on_old_envoy to an Envoy that Consul rejects.
func (c *imageCheck) enforce(ctx context.Context, finding rules.Finding, facts rules.EnvoyFacts) Decision {
	d := Decision{Finding: finding, Action: Refused, Envoy: facts.Version.String()}
	policy, obstacle := c.door.guard.config.OnOldEnvoy, c.obstacle(facts.Version)
	switch candidates := c.candidates(facts); {
	case policy == config.Warn && len(candidates) > 0:
		d.Action, d.Outcome = Warned, fmt.Sprintf(`Left as it is, as on_old_envoy is "warn"; "rewrite" would try %s`, candidates[0].image)
	case policy == config.Warn:
		d.Action, d.Outcome = Warned, fmt.Sprintf(`Left as it is, as on_old_envoy is "warn"; "rewrite" would refuse it, since %v`, obstacle)
	case policy == config.Refuse:
		d.Outcome = `Refused, as on_old_envoy is "refuse"`
	case obstacle != nil:
		d.Outcome = fmt.Sprintf("Refused, as it cannot be rewritten: %v", obstacle)
	default:
		ctx, cancel := context.WithTimeout(ctx, c.door.guard.patience.replace)
		defer cancel()
		notice := time.AfterFunc(c.door.guard.patience.notice, func() { c.tellOfWait(finding, candidates[0].image) })
		defer notice.Stop()

		found, misses := c.firstOf(ctx, candidates, facts.Supported, c.pull)
		if misses == nil {
			d.Action, d.Outcome = Rewritten, "Rewritten to "+found.image.String()
			d.Envoy, d.Replacement = found.version.String(), found.image.String()
			break
		}
		d.Outcome, d.Passing = "Refused, as no listed version could be had: "+misses.Error(), misses.passing
		d.Finding.Fix = fmt.Sprintf("make %s available to this node (credentials: %s.auth_config), or %s", candidates[0].image, c.door.name, finding.Fix)
	}
	return d
}

func (c *imageCheck) tellOfWait(finding rules.Finding, first envoy.Image) {
	outcome := fmt.Sprintf("Pulling %s, or else an older listed version; the task waits for up to %s", first, c.door.guard.patience.replace)
	c.door.guard.publish(Admission{Door: Door(c.door.name), Task: c.task, Decisions: []Decision{{Finding: finding, Action: Waiting, Outcome: outcome}}})
}

// firstOf returns the first candidate that works. It calls fetch for one that is
// not here, which reports whether it now is.
func (c *imageCheck) firstOf(ctx context.Context, candidates []candidate, supported envoy.List, fetch func(context.Context, envoy.Image) (bool, error)) (candidate, *misses) {
	missed := &misses{}
	for _, next := range candidates {
		err := c.verify(ctx, &next, supported)
		if errors.Is(err, errAbsent) {
			var fetched bool
			if fetched, err = fetch(ctx, next.image); fetched {
				err = c.verify(ctx, &next, supported)
			}
		}
		if err == nil {
			return next, nil
		}
		missed.add(next.image, err)
	}
	return candidate{}, missed
}

var errAbsent = errors.New("not on this node")

// verify checks that a local image runs here and holds what its tag says. It
// works after the time for pulls is up, since an older version may be at hand.
func (c *imageCheck) verify(ctx context.Context, next *candidate, supported envoy.List) error {
	limit := c.door.guard.patience.probe
	if ctx.Err() != nil {
		limit = c.door.guard.patience.consul
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
	defer cancel()

	image, err := c.door.engine.Inspect(ctx, next.image.String())
	switch _, proven := next.image.TagVersion(); {
	case errors.Is(err, docker.ErrNoImage):
		return errAbsent
	case err != nil:
		return err
	case !image.Runnable():
		return fmt.Errorf("%w: it is for %s", docker.ErrNoImage, image.Architecture)
	case proven:
		return nil
	}
	version, _, err := c.door.probe(ctx, image, c.spec.program())
	if err == nil && !supported.Supports(version) {
		return fmt.Errorf("%w: its Envoy version is %s", docker.ErrNoImage, version)
	}
	next.version = version
	return err
}

func (c *imageCheck) pull(ctx context.Context, image envoy.Image) (bool, error) {
	if ctx.Err() != nil {
		return false, errors.New("no time left to pull it")
	}
	_, err := shared(ctx, c.door.guard.log, &c.door.pulls, image.String(), func(ctx context.Context) (struct{}, error) {
		// The pull outlasts the task's wait, so that on a slow link a later try finds it done.
		ctx, cancel := context.WithTimeout(ctx, 5*c.door.guard.patience.replace)
		defer cancel()
		return struct{}{}, c.door.engine.Pull(ctx, image)
	})
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("the pull is not done yet")
	}
	return err == nil, err
}

// misses is what was tried in vain.
type misses struct {
	tried []string
	// reason is the first that may pass, or else the first.
	reason  error
	passing bool
}

func (m *misses) add(image envoy.Image, err error) {
	m.tried = append(m.tried, image.String())
	if passing := !errors.Is(err, docker.ErrNoImage); m.reason == nil || (passing && !m.passing) {
		m.reason, m.passing = fmt.Errorf("%s: %w", image, err), passing
	}
}

func (m *misses) Error() string {
	return fmt.Sprintf("tried %s (%v)", strings.Join(m.tried, ", "), m.reason)
}
