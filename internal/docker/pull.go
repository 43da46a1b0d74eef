package docker

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/client"

	"connectguard/internal/envoy"
	"connectguard/internal/text"
)

// pullStall is how long a pull may go without a word from the engine.
const pullStall = 40 * time.Second

var errPullStalled = fmt.Errorf("no progress for %s", pullStall)

// Engines report most registry answers as text with status 500, or in the
// progress stream, so the text is all there is to go by.
var finalAnswer = regexp.MustCompile(`(?i)not found|(manifest|name)[ _]unknown|does not exist|no matching manifest|no match for platform|` +
	`no image found in|unauthorized|denied|forbidden|authentication required|no basic auth|invalid username`)

// Pull fetches an image with the node's credentials. The error wraps ErrNoImage
// when the registry's answer is final; any other may pass.
func (e *Engine) Pull(ctx context.Context, image envoy.Image) error {
	return e.withLogin(ctx, image, func(auth string) error {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		stalled := time.AfterFunc(pullStall, func() { cancel(errPullStalled) })
		defer stalled.Stop()

		err := e.pull(ctx, image, auth, func() { stalled.Reset(pullStall) })
		if err != nil && ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return err
	})
}

func (e *Engine) pull(ctx context.Context, image envoy.Image, auth string, progressed func()) error {
	progress, err := e.api.ImagePull(ctx, image.String(), client.ImagePullOptions{RegistryAuth: auth})
	if err != nil {
		return err
	}
	defer progress.Close()
	for message, err := range progress.JSONMessages(ctx) {
		if err != nil {
			return err
		}
		if message.Error != nil {
			return message.Error
		}
		progressed()
	}
	return nil
}

// Pullable asks the registry whether Pull would work, without pulling.
func (e *Engine) Pullable(ctx context.Context, image envoy.Image) error {
	return e.withLogin(ctx, image, func(auth string) error {
		found, err := e.api.DistributionInspect(ctx, image.String(), client.DistributionInspectOptions{EncodedRegistryAuth: auth})
		if err != nil || len(found.Platforms) == 0 {
			return err
		}
		for _, platform := range found.Platforms {
			if (Image{Architecture: platform.Architecture}).Runnable() {
				return nil
			}
		}
		return errors.New("no matching manifest for this CPU")
	})
}

// withLogin sorts the error of a registry call. When the credentials cannot be
// had it still calls, since the image may be public; a refusal then is not final.
func (e *Engine) withLogin(ctx context.Context, image envoy.Image, call func(auth string) error) error {
	auth, loginErr := e.login.header(ctx, image.Registry())
	err := call(auth)
	if err == nil {
		return nil
	}
	reason := text.Clip(strings.TrimPrefix(err.Error(), "Error response from daemon: "), 160)
	switch {
	case loginErr != nil:
		return fmt.Errorf("%w, and without a login: %s", loginErr, reason)
	case client.IsErrConnectionFailed(err), strings.Contains(err.Error(), "dial tcp"):
		return errors.New(reason)
	case errdefs.IsNotFound(err), finalAnswer.MatchString(err.Error()):
		return fmt.Errorf("%w: %s", ErrNoImage, reason)
	}
	return errors.New(reason)
}
