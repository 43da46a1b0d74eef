package hook

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"connectguard/hook/rules"
	"connectguard/internal/docker"
	"connectguard/internal/envoy"
)

// imageCheck judges the Envoy of one container.
type imageCheck struct {
	door *EngineDoor
	task TaskRef
	spec containerSpec
	// imageID is set for a container that runs: its tag may have moved since.
	imageID string
	// name is the image as the job named it. identify sets it, unless it has none.
	name envoy.Image
}

// identify fills in Source and Version, or Unknown. It runs beside the reads from Consul.
func (c *imageCheck) identify(ctx context.Context) (rules.EnvoyFacts, error) {
	facts := rules.EnvoyFacts{Source: c.spec.image}
	if program := c.spec.program(); fromTaskDir(program) {
		facts.Source, facts.Unknown = program, "it is not part of the image"
		return facts, nil
	}
	var nameErr error
	if c.name, nameErr = envoy.ParseImage(c.spec.image); nameErr == nil {
		if version, proven := c.name.TagVersion(); proven {
			facts.Version = version
			return facts, nil
		}
	}

	ctx, cancel := context.WithTimeout(ctx, c.door.guard.patience.probe)
	defer cancel()
	image, err := c.door.engine.Inspect(ctx, cmp.Or(c.imageID, c.spec.image))
	if errors.Is(err, docker.ErrNoImage) {
		facts.Unknown = "the engine does not have the image"
		return facts, nil
	}
	if err != nil {
		return facts, err
	}

	var names []envoy.Image
	if nameErr != nil || strings.HasPrefix(strings.TrimPrefix(image.ID, "sha256:"), c.spec.image) { // created by id
		names = parseImages(image.Names)
		var asked bool
		if c.name, asked = c.door.asked.take(names); asked {
			facts.Source, names = c.name.String(), nil
			if version, proven := c.name.TagVersion(); proven {
				facts.Version = version
				return facts, nil
			}
		}
	}
	facts.Version, facts.Unknown, err = c.door.probe(ctx, image, c.spec.program())
	if i := slices.IndexFunc(names, func(name envoy.Image) bool { return name.Retaggable(facts.Version) }); i >= 0 && c.door.namesByID() {
		c.name, facts.Source = names[i], names[i].String()
	}
	return facts, err
}

// program is the Envoy that the job runs in place of the image's entrypoint, if
// it does. Any other override is taken for a wrapper around the image's own.
func (s containerSpec) program() string {
	for _, command := range [][]string{s.entrypoint, s.cmd} {
		if len(command) > 0 && isEnvoyProgram(command[0]) {
			return command[0]
		}
	}
	return ""
}

func isEnvoyProgram(word string) bool {
	return !strings.HasPrefix(word, "-") && !strings.ContainsAny(word, " \t\n") && strings.Contains(strings.ToLower(path.Base(word)), "envoy")
}

func fromTaskDir(program string) bool {
	top, _, nested := strings.Cut(strings.TrimPrefix(path.Clean(program), "/"), "/")
	return nested && (top == "local" || top == "alloc" || top == "secrets")
}

func parseImages(names []string) []envoy.Image {
	var images []envoy.Image
	for _, name := range names {
		if image, err := envoy.ParseImage(name); err == nil {
			images = append(images, image)
		}
	}
	return images
}

// obstacle says why no other image can take this one's place, if none can.
func (c *imageCheck) obstacle(version envoy.Version) error {
	switch {
	case c.name == envoy.Image{}:
		return errors.New("the image is named by its id")
	case c.name.Pinned():
		return errors.New("a digest is never rewritten")
	case !c.name.Retaggable(version):
		return fmt.Errorf("its tag does not hold the version %s", version)
	}
	return nil
}
