//go:build e2e

package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"connectguard/e2e/internal/cluster"
)

// documentedPolicy is the smallest policy, as the docs give it.
func documentedPolicy(t *testing.T, node string) string {
	page, err := os.ReadFile(filepath.Join(cluster.ModuleDir(), "docs", "security.md"))
	block := regexp.MustCompile("(?s)```hcl\n(.*?)```").FindSubmatch(page)
	if block == nil {
		t.Fatalf("the docs have no policy (%v)", err)
	}
	return strings.ReplaceAll(string(block[1]), "NODE", node)
}

func TestSecureCluster(t *testing.T) {
	t.Parallel()
	options := guardedLoopback("")
	options.NoNomadClient = true
	c := cluster.Start(t, cluster.Options{Secure: true, Host2: options})
	host, guard := c.Host2, c.Host2.Nomad.Config.Guard
	const tokenFile, gateURL = "/etc/connectguard/token", "https://" + cluster.ConsulGateAddress
	useToken := func(policy string) string {
		token := c.ConsulToken(t, policy).SecretID
		host.WriteFile(t, tokenFile, token+"\n", 0o600)
		return token
	}
	token := useToken(documentedPolicy(t, host.Name))
	guard.ConsulHCL = fmt.Sprintf("token_file = %q", tokenFile)
	host.Nomad.Start(t)

	t.Run("the main job, with the documented policy", func(t *testing.T) {
		runMainJob(t, c)
		host.Nomad.WaitAttribute(t, "findings", "")
		host.Nomad.WaitAttribute(t, "mesh_ready", "true")
	})

	t.Run("a template's blocking query", func(t *testing.T) {
		// A template gets a token only from a JWT auth method, which old Consul lacks.
		anonymous := &consul.ACLToken{AccessorID: "00000000-0000-0000-0000-000000000002", Policies: c.ConsulToken(t, `key "colour" { policy = "read" }`).Policies}
		if _, _, err := host.Consul.API.ACL().TokenUpdate(anonymous, nil); err != nil {
			t.Fatal(err)
		}
		testTemplate(t, c, host)
	})

	t.Run("the gate is no easier than Consul", func(t *testing.T) {
		send(t, &http.Client{Transport: host.Transport()}, http.MethodGet, gateURL+"/v1/agent/self", nil, http.StatusForbidden)
		for name, certificates := range map[string][]tls.Certificate{
			"no certificate": nil, "another CA's": cluster.NewSecrets(t, t.TempDir()).TLSConfig().Certificates,
		} {
			transport := host.Transport()
			transport.TLSClientConfig = &tls.Config{RootCAs: transport.TLSClientConfig.RootCAs, Certificates: certificates}
			if status, _, err := cluster.Send(&http.Client{Transport: transport}, http.MethodGet, gateURL+"/v1/status/leader", nil); err == nil {
				t.Errorf("a caller with %s gets %d", name, status)
			}
		}
		_ = filepath.WalkDir(host.Path("/run/connectguard"), func(path string, entry fs.DirEntry, _ error) error {
			if info, err := entry.Info(); err == nil && info.Mode().Perm()&0o077 != 0 {
				t.Errorf("%s has the mode %s", path, info.Mode())
			}
			return nil
		})
	})

	t.Run("a new certificate applies at once", func(t *testing.T) {
		served := func() string {
			conn, err := host.DialContext(context.Background(), "tcp", cluster.ConsulGateAddress)
			if err != nil {
				t.Fatal(err)
			}
			config := c.Secrets.TLSConfig()
			config.ServerName = "127.0.0.1"
			secure := tls.Client(conn, config)
			defer secure.Close()
			if err := secure.HandshakeContext(t.Context()); err != nil {
				t.Fatal(err)
			}
			return string(secure.ConnectionState().PeerCertificates[0].Raw)
		}
		before := served()
		c.Secrets.Issue(t, c.Secrets.CertFile, c.Secrets.KeyFile)
		if served() == before {
			t.Error("the gate still serves the old one")
		}
	})

	t.Run("a filtered read, from a new token in the same file", func(t *testing.T) {
		useToken(fmt.Sprintf(`agent %q { policy = "read" }`, host.Name))
		job := c.Run(t, cluster.JobSpec{Name: "filtered", Node: host.Name})
		job.WaitRunning(t)
		wantText(t, job.WaitEvent(t, cluster.SidecarTask("filtered"), "could-not-check"), "ACLs may hide", "service:read")
		host.Nomad.WaitAttribute(t, "findings", "could-not-check")
	})

	t.Run("a denied read, from a token in the config", func(t *testing.T) {
		denied := c.ConsulToken(t, `key "unrelated" { policy = "read" }`).SecretID
		guard.ConsulHCL = fmt.Sprintf("token = %q", denied)
		host.Nomad.Restart(t)
		cluster.Eventually(t, cluster.Patience, "the node to show it", func() error {
			if health := host.Nomad.Node(t).Drivers["connectguard"]; !strings.Contains(health.HealthDescription, "/v1/agent/self with 403") || !health.Healthy {
				return fmt.Errorf("the driver is %+v", health)
			}
			return nil
		})
		wantSecretKept(t, host, denied)
		wantSecretKept(t, host, token)
		wantSecretKept(t, host, c.Secrets.ConsulToken)
	})
}

func testTemplate(t *testing.T, c *cluster.Cluster, host *cluster.Host) {
	put := func(value string) {
		if _, err := host.Consul.API.KV().Put(&consul.KVPair{Key: "colour", Value: []byte(value)}, nil); err != nil {
			t.Fatal(err)
		}
	}
	put("red")
	job := c.Run(t, cluster.JobSpec{Name: "templated", Node: host.Name, Plain: true, TaskHCL: `template {
		data        = "{{ key \"colour\" }}"
		destination = "local/colour"
		change_mode = "noop"
		wait {
			min = "1s"
			max = "1s"
		}
	}`})
	job.WaitRunning(t)
	put("green")
	cluster.Eventually(t, cluster.Patience, "the template to follow the key", func() error {
		if content, err := os.ReadFile(filepath.Join(job.AllocDir(t), cluster.AppTask, "local", "colour")); string(content) != "green" {
			return fmt.Errorf("it holds %q (%w)", content, err)
		}
		return nil
	})
}

// wantSecretKept looks in Nomad's log, in state_dir and on every command line.
func wantSecretKept(t *testing.T, host *cluster.Host, secret string) {
	t.Helper()
	places := map[string]string{"Nomad's log": host.Nomad.Log(), "a command line": fmt.Sprint(host.Processes(t))}
	err := filepath.WalkDir(host.Path("/run/connectguard"), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			content, _ := os.ReadFile(path)
			places[path] = string(content)
		}
		return err
	})
	if err != nil || len(places) < 3 {
		t.Errorf("state_dir has no files to look at (%v)", err)
	}
	for place, content := range places {
		if strings.Contains(content, secret) {
			t.Errorf("%s holds a secret", place)
		}
	}
}

func TestUnixConsulGate(t *testing.T) {
	t.Parallel()
	options := guardedLoopback("")
	options.Nomad.Guard.ConsulListen = "unix:///run/connectguard/consul.sock"
	c := cluster.Start(t, cluster.Options{Host2: options})
	runMainJob(t, c)
	testTemplate(t, c, c.Host2)
}
