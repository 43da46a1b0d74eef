package cluster

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const registryHost = "registry.test"

// RegistryAddress names a host's own registry: registry.test is loopback on every host.
const RegistryAddress = registryHost + ":5000"

// A Login is what a registry demands. The zero value demands none.
type Login struct{ Username, Password string }

// DockerConfig returns a Docker config.json that holds the login for RegistryAddress.
func (l Login) DockerConfig() string {
	auth := base64.StdEncoding.EncodeToString([]byte(l.Username + ":" + l.Password))
	return fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, RegistryAddress, auth)
}

// A Registry serves images at RegistryAddress. Its Tap sees pulls, and no pushes.
type Registry struct {
	Tap
	login Login
	store http.Handler
}

// StartRegistry starts an empty registry on the host's loopback.
func (h *Host) StartRegistry(t T, login Login) *Registry {
	t.Helper()
	r := &Registry{login: login, store: registry.New(registry.Logger(discardLog))}
	_, err := h.serve("tcp", "127.0.0.1:5000", r, nil)
	must(t, err)
	return r
}

func (r *Registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	if r.intercept(w, request) {
		return
	}
	if username, password, _ := request.BasicAuth(); r.login != (Login{}) && r.login != (Login{username, password}) {
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusUnauthorized)
		fmt.Fprint(w, `{"errors": [{"code": "UNAUTHORIZED", "message": "authentication required"}]}`)
		return
	}
	r.store.ServeHTTP(w, request)
}

// Push stores an image under its Name, which starts with RegistryAddress, and returns its digest.
func (r *Registry) Push(t T, image Image) string {
	t.Helper()
	built, err := image.build()
	must(t, err)
	return r.push(t, image.Name, built)
}

// PushIndex stores a multi-arch index of images that differ in Arch, and returns its digest.
func (r *Registry) PushIndex(t T, reference string, images ...Image) string {
	t.Helper()
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	for _, image := range images {
		built, err := image.build()
		must(t, err)
		platform := &v1.Platform{OS: "linux", Architecture: cmp.Or(image.Arch, runtime.GOARCH)}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: built, Descriptor: v1.Descriptor{Platform: platform}})
	}
	return r.push(t, reference, index)
}

type artifact interface {
	remote.Taggable
	Digest() (v1.Hash, error)
}

func (r *Registry) push(t T, reference string, content artifact) string {
	t.Helper()
	tag, err := name.NewTag(reference)
	must(t, err)
	must(t, remote.Push(tag, content, remote.WithTransport(handlerTransport{r.store})))
	digest, err := content.Digest()
	must(t, err)
	return digest.String()
}

// handlerTransport calls a handler in place of the network.
type handlerTransport struct{ handler http.Handler }

func (h handlerTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	served := request.Clone(request.Context())
	if served.Body == nil {
		served.Body = http.NoBody
	}
	defer served.Body.Close()
	recorder := httptest.NewRecorder()
	h.handler.ServeHTTP(recorder, served)
	response := recorder.Result()
	response.Request = request
	return response, nil
}
