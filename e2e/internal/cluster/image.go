package cluster

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/distribution/reference"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// The images that a host has unless HostOptions.Images says otherwise.
const (
	BusyboxImage  = "busybox:e2e" // also Nomad's pause image
	NewEnvoyImage = "envoyproxy/envoy:v1.35.3"
	OldEnvoyImage = "envoyproxy/envoy:v1.11.2"
)

// DefaultImages are the newest listed Envoy and one that is too old.
var DefaultImages = []Image{{Name: NewEnvoyImage, Envoy: "1.35.3"}, {Name: OldEnvoyImage, Envoy: "1.11.2"}}

// EnvoyHangs, in place of a version, makes the stand-in hang on --version.
const EnvoyHangs = "hang"

// EnvoyPath is where images hold the stand-in, as Envoy's own images do.
const EnvoyPath = "/usr/local/bin/envoy"

// An Image is busybox, with or without the Envoy stand-in. Two that differ
// only in Name have the same id.
type Image struct {
	Name       string
	Envoy      string            // the version that it reports, or EnvoyHangs; "" for no Envoy
	Arch       string            // the CPU that it claims to be for; default: this one
	Entrypoint []string          // default: the stand-in, if there is one
	Files      map[string]string // further files, executable, by absolute path
}

// OtherArch returns a CPU that is not this machine's.
func OtherArch() string {
	if runtime.GOARCH == "arm64" {
		return "amd64"
	}
	return "arm64"
}

// InstallEnvoy puts the stand-in at dir/envoy on the host, outside any image, and returns that path.
func (h *Host) InstallEnvoy(t T, dir, version string) string {
	t.Helper()
	path := filepath.Join(dir, "envoy")
	h.WriteFile(t, path+".version", version, 0o644)
	must(t, copyProgram(sandbox.StandIn, h.Path(path)))
	return path
}

func (i Image) build() (v1.Image, error) {
	base, err := busyboxLayer()
	if err != nil {
		return nil, err
	}
	layers := []v1.Layer{base}
	config := v1.Config{Env: []string{"PATH=/usr/local/bin:/bin"}, Entrypoint: i.Entrypoint, Cmd: []string{"sleep", "86400"}}
	var files []layerFile
	if i.Envoy != "" {
		standIn, err := standInLayer()
		if err != nil {
			return nil, err
		}
		layers = append(layers, standIn)
		files = append(files, regularFile(EnvoyPath+".version", []byte(i.Envoy)))
		if config.Entrypoint == nil {
			config.Entrypoint = []string{EnvoyPath}
		}
	}
	if config.Entrypoint != nil {
		config.Cmd = nil
	}
	for _, path := range slices.Sorted(maps.Keys(i.Files)) {
		files = append(files, regularFile(path, []byte(i.Files[path])))
	}
	if len(files) > 0 {
		top, err := newLayer(files)
		if err != nil {
			return nil, err
		}
		layers = append(layers, top)
	}
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: cmp.Or(i.Arch, runtime.GOARCH), Config: config, RootFS: v1.RootFS{Type: "layers"},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layers...)
}

func writeArchive(w io.Writer, images []Image) error {
	byName := map[name.Reference]v1.Image{}
	for _, image := range images {
		full, err := reference.ParseDockerRef(image.Name) // Podman would file a short name under localhost/
		if err != nil {
			return err
		}
		tag, err := name.NewTag(full.String())
		if err != nil {
			return err
		}
		if byName[tag], err = image.build(); err != nil {
			return err
		}
	}
	return tarball.MultiRefWrite(byName, w)
}

var busyboxLayer = sync.OnceValues(func() (v1.Layer, error) {
	path, err := exec.LookPath("busybox")
	if err != nil {
		return nil, err
	}
	program, readErr := os.ReadFile(path)
	applets, listErr := output(exec.Command(path, "--list"))
	if err := errors.Join(readErr, listErr); err != nil {
		return nil, err
	}
	files := []layerFile{
		{header: tar.Header{Name: "tmp/", Typeflag: tar.TypeDir, Mode: 0o1777}},
		regularFile("/etc/passwd", []byte("root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")),
		regularFile("/bin/busybox", program),
	}
	for _, applet := range strings.Fields(applets) {
		if applet != "busybox" {
			files = append(files, layerFile{header: tar.Header{Name: "bin/" + applet, Typeflag: tar.TypeSymlink, Linkname: "busybox"}})
		}
	}
	return newLayer(files)
})

var standInLayer = sync.OnceValues(func() (v1.Layer, error) {
	program, err := os.ReadFile(sandbox.StandIn)
	if err != nil {
		return nil, err
	}
	return newLayer([]layerFile{regularFile(EnvoyPath, program)})
})

type layerFile struct {
	header  tar.Header
	content []byte
}

func regularFile(path string, content []byte) layerFile {
	return layerFile{tar.Header{Name: strings.TrimPrefix(path, "/"), Mode: 0o755, Size: int64(len(content))}, content}
}

// newLayer does not compress, which would cost more than all the rest of a load.
func newLayer(files []layerFile) (v1.Layer, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, file := range files {
		if err := w.WriteHeader(&file.header); err != nil {
			return nil, err
		}
		if _, err := w.Write(file.content); err != nil {
			return nil, err
		}
	}
	if err := w.Close(); err != nil {
		return nil, err
	}
	return static.NewLayer(archive.Bytes(), types.DockerUncompressedLayer), nil
}
