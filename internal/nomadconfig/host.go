package nomadconfig

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"connectguard/hook/rules"
	"connectguard/internal/config"
	"connectguard/internal/report"
)

// CheckHost checks the files that our block needs: the plugin's binary, the
// state directory, tokens and certificates. It makes sense only on the node.
func (a *Agent) CheckHost() report.Report {
	c := checker{Agent: a}
	if a.GuardBlock == nil || a.ServerOnly() {
		return c.report
	}
	c.checkBinary()
	if a.Guard == nil {
		return c.report
	}
	c.checkStateDir()
	c.checkSockets()

	err := a.Guard.CheckFiles()
	wrong, _ := errors.AsType[*config.Error](err)
	switch {
	case err == nil:
		c.checkCertificates()
	case wrong != nil && errors.Is(unix.Access(wrong.Value, unix.R_OK), fs.ErrPermission):
		c.skip(BadConfig.ID, a.guardNode(), fmt.Sprintf("this user may not read %s; run the check as Nomad's user", wrong.Value))
	default:
		c.add(a.settingFault(err))
	}
	return c.report
}

func (c *checker) checkBinary() {
	at := c.GuardBlock.Node
	if c.PluginDir.Value == "" {
		c.skip(BadConfig.ID, at, "the files set neither plugin_dir nor data_dir, so the plugin's binary was not looked for")
		return
	}
	path := filepath.Join(c.PluginDir.Value, c.GuardBlock.Name)
	const effect = ", so Nomad would start without the plugin and no gate would listen"
	info, err := os.Stat(path)
	switch {
	case err == nil && (info.IsDir() || info.Mode()&0o111 == 0):
		c.add(fault(rules.Error, at, path+" is not an executable file"+effect, "install the binary there with mode 0755"))
	case err == nil:
	case !errors.Is(err, fs.ErrNotExist):
		c.skip(BadConfig.ID, at, fmt.Sprintf("the plugin's binary: %v", err))
	case !exists(c.PluginDir.Value) && (c.DataDir.Value == "" || !exists(filepath.Join(c.DataDir.Value, "client"))):
		c.skip(BadConfig.ID, at, fmt.Sprintf("this host has no %s and no client data, so it may not be the node; the binary must be at %s", c.PluginDir.Value, path))
	default:
		c.add(fault(rules.Error, at, "there is no "+path+effect, "install the binary under exactly that name, which is the block's label"))
	}
}

// checkStateDir: the plugin closes the directory to other users, unless it is not its own.
func (c *checker) checkStateDir() {
	dir, problem := c.Guard.StateDir, "is not a directory"
	info, err := os.Stat(dir)
	switch {
	case errors.Is(err, unix.ENOTDIR), err == nil && !info.IsDir():
	case config.SharedStateDir(dir):
		problem = "is open to other users and in use by other programs"
	default:
		return
	}
	const fix = "name a directory for connectguard alone"
	at, message := c.guardNode("state_dir"), fmt.Sprintf("state_dir %q %s", dir, problem)
	if len(c.Guard.Gates()) == 0 { // only the daemon insists on it
		c.add(fault(rules.Warning, at, message+", so task events may repeat after a restart", fix))
		return
	}
	c.add(stopsAgent(at, message, fix))
}

func (c *checker) checkSockets() {
	for _, gate := range c.Guard.Gates() {
		if gate.Listen.Network() != "unix" {
			continue
		}
		if info, err := os.Lstat(gate.Listen.Addr()); errors.Is(err, unix.ENOTDIR) || (err == nil && info.Mode()&os.ModeSocket == 0) {
			c.add(stopsAgent(c.guardNode(string(gate.Name), "listen"), fmt.Sprintf("a file is in the way of the %s gate's socket, %s", gate.Name, gate.Listen.Addr()), "choose another path"))
		}
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// checkCertificates does the checks of a TLS handshake between Nomad and the gate.
func (c *checker) checkCertificates() {
	gate := c.Guard.Consul
	dialed, err := c.Consul.Endpoint()
	if err != nil || !gate.Listen.TLS() || !dialed.TLS() || dialed.Socket() != gate.Listen.Socket() {
		return
	}
	host, _, _ := net.SplitHostPort(dialed.Addr())
	nomad := config.Consul{CAFile: c.Consul.CAFile.Value, CertFile: c.Consul.CertFile.Value, KeyFile: c.Consul.KeyFile.Value}
	nomadCA, caErr := nomad.ReadCA()
	nomadCert, certErr := nomad.ReadClientCert()
	if err := errors.Join(caErr, certErr); err != nil {
		c.skip(BadConfig.ID, c.Consul.Address.Node, fmt.Sprintf("Nomad's own TLS files could not be read: %v", err))
		return
	}
	// CheckFiles has read these.
	gateCA, _ := gate.ReadCA()
	gateCert, _ := gate.ReadListenCert()

	if err := VerifyCert(gateCert, nomadCA, host, x509.ExtKeyUsageServerAuth); err != nil && c.Consul.VerifySSL.True() {
		c.add(fault(rules.Error, c.guardNode("consul", "listen_cert_file"), fmt.Sprintf("Nomad would not trust the Consul gate: %v", err),
			fmt.Sprintf("use a server certificate for %s from the CA in Nomad's consul.ca_file", host)))
	}
	if err := VerifyCert(nomadCert, gateCA, "", x509.ExtKeyUsageClientAuth); err != nil && gate.CertFile != "" && len(nomadCert) > 0 {
		c.add(fault(rules.Error, c.Consul.CertFile.Node, fmt.Sprintf("the Consul gate would not trust Nomad's certificate: %v", err),
			"use a client certificate from the CA in connectguard's consul.ca_file"))
	}
}

// VerifyCert checks a certificate as its peer would. A nil pool is the system's,
// and an empty host is not compared.
func VerifyCert(pairs []tls.Certificate, roots *x509.CertPool, host string, usage x509.ExtKeyUsage) error {
	if len(pairs) == 0 {
		return errors.New("there is no certificate")
	}
	intermediates := x509.NewCertPool()
	for _, der := range pairs[0].Certificate[1:] {
		if cert, err := x509.ParseCertificate(der); err == nil {
			intermediates.AddCert(cert)
		}
	}
	_, err := pairs[0].Leaf.Verify(x509.VerifyOptions{Roots: roots, Intermediates: intermediates, DNSName: host, KeyUsages: []x509.ExtKeyUsage{usage}})
	return err
}
