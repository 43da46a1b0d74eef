package docker

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	dockerconfig "github.com/docker/cli/cli/config"
	"github.com/docker/cli/cli/config/configfile"
	dockercredentials "github.com/docker/cli/cli/config/credentials"
	"github.com/moby/moby/api/pkg/authconfig"
	"github.com/moby/moby/api/types/registry"

	"connectguard/internal/config"
	"connectguard/internal/text"
)

const (
	helperTimeout  = 15 * time.Second
	maxHelperBytes = 1 << 20
	// Docker files Hub's login under this name.
	hubServer = "https://index.docker.io/v1/"
)

// credentials finds the node's login for a registry. It reads the files for
// every pull, and none of its errors quotes what it read.
type credentials struct {
	files  []string
	helper string
}

func newCredentials(engine config.GateName, c config.Engine) credentials {
	if c.AuthConfig != "" {
		return credentials{[]string{c.AuthConfig}, c.AuthHelper}
	}
	var files []string
	if engine == config.PodmanGate {
		files = append(files, cmp.Or(os.Getenv("REGISTRY_AUTH_FILE"), fmt.Sprintf("/run/containers/%d/auth.json", os.Getuid())))
	}
	return credentials{append(files, filepath.Join(dockerconfig.Dir(), dockerconfig.ConfigFileName)), c.AuthHelper}
}

// header returns the value for X-Registry-Auth, or nothing when the node has no login.
func (c credentials) header(ctx context.Context, host string) (string, error) {
	server := host
	if host == "docker.io" {
		server = hubServer
	}
	login, err := c.find(ctx, server)
	if err == nil && login == (registry.AuthConfig{}) && server != host { // as Podman files it
		login, err = c.find(ctx, host)
	}
	if err != nil || login == (registry.AuthConfig{}) {
		return "", err
	}
	login.ServerAddress = server
	return authconfig.Encode(login)
}

func (c credentials) find(ctx context.Context, server string) (registry.AuthConfig, error) {
	var none registry.AuthConfig
	for _, path := range c.files {
		login, err := fromFile(ctx, path, server)
		if err != nil || login != none {
			return login, err
		}
	}
	if c.helper == "" {
		return none, nil
	}
	return fromHelper(ctx, c.helper, server)
}

func fromFile(ctx context.Context, path, server string) (registry.AuthConfig, error) {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return registry.AuthConfig{}, nil
	}
	if err != nil {
		return registry.AuthConfig{}, fmt.Errorf("read registry credentials: %w", err)
	}
	file := configfile.New(path)
	if file.LoadFromReader(strings.NewReader(text.WithoutBOM(string(content)))) != nil {
		return registry.AuthConfig{}, fmt.Errorf("%s is not a valid Docker config file", path)
	}
	if helper := cmp.Or(file.CredentialHelpers[server], file.CredentialsStore); helper != "" {
		if login, err := fromHelper(ctx, helper, server); err != nil || login != (registry.AuthConfig{}) {
			return login, err
		}
	}
	stored, err := dockercredentials.NewFileStore(file).Get(server)
	return registry.AuthConfig{
		Username: stored.Username, Password: stored.Password, IdentityToken: stored.IdentityToken, RegistryToken: stored.RegistryToken,
	}, err
}

// fromHelper runs the helper itself: Docker's own client can neither stop one
// that hangs nor keep its output out of errors.
func fromHelper(ctx context.Context, helper, server string) (registry.AuthConfig, error) {
	ctx, cancel := context.WithTimeout(ctx, helperTimeout)
	defer cancel()
	program := "docker-credential-" + helper
	output := &boundedBuffer{limit: maxHelperBytes}
	command := exec.CommandContext(ctx, program, "get")
	command.Stdin, command.Stdout, command.WaitDelay = strings.NewReader(server), output, time.Second
	if err := command.Run(); err != nil {
		if bytes.Contains(output.bytes, []byte("credentials not found")) {
			return registry.AuthConfig{}, nil
		}
		return registry.AuthConfig{}, fmt.Errorf("%s failed (%w)", program, cmp.Or(ctx.Err(), err))
	}

	var answer struct{ Username, Secret string }
	if json.Unmarshal(output.bytes, &answer) != nil {
		return registry.AuthConfig{}, fmt.Errorf("%s did not answer in JSON", program)
	}
	if answer.Username == "<token>" {
		return registry.AuthConfig{IdentityToken: answer.Secret}, nil
	}
	return registry.AuthConfig{Username: answer.Username, Password: answer.Secret}, nil
}
