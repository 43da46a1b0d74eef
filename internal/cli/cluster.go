package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/urfave/cli/v3"

	"connectguard/internal/config"
	"connectguard/internal/remote"
	"connectguard/internal/report"
	"connectguard/internal/survey"
)

// clusterCommands are those that call Nomad's and Consul's APIs.
func clusterCommands() []*cli.Command {
	return []*cli.Command{doctorCommand(), pruneCommand(), refreshCommand()}
}

// clusterFlags say how to reach the cluster. None takes a token, which would
// show in the list of processes.
func clusterFlags() []cli.Flag {
	const nomad, consul = "Nomad (token: $NOMAD_TOKEN)", "Consul (token: $CONSUL_HTTP_TOKEN)"
	flag := func(category, name, usage string, aliases ...string) cli.Flag {
		return &cli.StringFlag{Category: category, Name: name, Usage: usage, Aliases: aliases}
	}
	return []cli.Flag{
		flag(nomad, "address", "the `URL` of a Nomad agent [$NOMAD_ADDR]"),
		flag(nomad, "region", "the `REGION` to read [$NOMAD_REGION]"),
		flag(nomad, "token-file", "read the token from `FILE`"),
		flag(nomad, "ca-cert", "the CA's certificate `FILE` [$NOMAD_CACERT]"),
		flag(nomad, "ca-path", "a `DIRECTORY` of CA certificates [$NOMAD_CAPATH]"),
		flag(nomad, "client-cert", "the client certificate `FILE` [$NOMAD_CLIENT_CERT]"),
		flag(nomad, "client-key", "its key `FILE` [$NOMAD_CLIENT_KEY]"),
		flag(nomad, "tls-server-name", "the `NAME` in the agent's certificate [$NOMAD_TLS_SERVER_NAME]"),
		&cli.BoolFlag{Category: nomad, Name: "tls-skip-verify", Usage: "trust any certificate [$NOMAD_SKIP_VERIFY]"},
		flag(consul, "consul-address", "the `ADDRESS` of a Consul agent [$CONSUL_HTTP_ADDR]", "http-addr"),
		flag(consul, "consul-token-file", "read the token from `FILE` [$CONSUL_HTTP_TOKEN_FILE]"),
		flag(consul, "consul-ca-file", "the CA's certificate `FILE` [$CONSUL_CACERT]"),
		flag(consul, "consul-ca-path", "a `DIRECTORY` of CA certificates [$CONSUL_CAPATH]"),
		flag(consul, "consul-client-cert", "the client certificate `FILE` [$CONSUL_CLIENT_CERT]"),
		flag(consul, "consul-client-key", "its key `FILE` [$CONSUL_CLIENT_KEY]"),
		flag(consul, "consul-tls-server-name", "the `NAME` in the agents' certificates [$CONSUL_TLS_SERVER_NAME]"),
		&cli.Uint16Flag{Category: consul, Name: "agent-port", Usage: "the API's `PORT` on the other agents", DefaultText: "that of -consul-address"},
		&cli.BoolFlag{Category: consul, Name: "plaintext-token", Usage: "send the token to the other agents even without TLS"},
	}
}

// connect reads clusterFlags. Where neither they nor the environment name a
// Consul agent, it takes fallback's.
func connect(command *cli.Command, fallback config.Consul) (cluster survey.Cluster, err error) {
	if command.Args().Present() {
		return cluster, fmt.Errorf("%s takes flags only, not %q; run `%s -help` for them", command.Name, command.Args().First(), command.FullName())
	}
	if command.IsSet("consul-address") || os.Getenv("CONSUL_HTTP_ADDR") != "" {
		fallback = config.Consul{}
	}
	cluster.Consul, err = remote.NewConsul(remote.ConsulSettings{
		Address: cmp.Or(command.String("consul-address"), string(fallback.Address)), TokenFile: command.String("consul-token-file"),
		CAFile: cmp.Or(command.String("consul-ca-file"), fallback.CAFile), CAPath: command.String("consul-ca-path"),
		CertFile: cmp.Or(command.String("consul-client-cert"), fallback.CertFile), KeyFile: cmp.Or(command.String("consul-client-key"), fallback.KeyFile),
		ServerName: cmp.Or(command.String("consul-tls-server-name"), fallback.TLSServerName),
		AgentPort:  int(command.Uint16("agent-port")), PlaintextToken: command.Bool("plaintext-token"),
	})
	if err != nil {
		return cluster, err
	}
	cluster.Nomad, err = remote.NewNomad(remote.NomadSettings{
		Address: command.String("address"), Region: command.String("region"), TokenFile: command.String("token-file"),
		CAFile: command.String("ca-cert"), CAPath: command.String("ca-path"), CertFile: command.String("client-cert"), KeyFile: command.String("client-key"),
		ServerName: command.String("tls-server-name"), SkipVerify: command.Bool("tls-skip-verify"),
	})
	return cluster, err
}

func noExecFlag() cli.Flag {
	return &cli.BoolFlag{Name: "no-exec", Usage: "never run \"envoy --version\" in a sidecar, even if its version is then unknown"}
}

func durationFlag(name, usage string, value time.Duration) cli.Flag {
	return &cli.DurationFlag{Name: name, Usage: usage, Value: value, Validator: func(value time.Duration) error {
		if value < 0 {
			return errors.New("must not be negative")
		}
		return nil
	}}
}

// interrupted words the error of a command that a signal ended before it changed anything.
func interrupted(err error) error {
	if errors.Is(err, context.Canceled) {
		return errors.New("interrupted; nothing was changed")
	}
	return err
}

// printActions prints the result of a command that changes things: in JSON all
// of it, which embeds left, and otherwise through asText. The run's own error
// comes before the findings in the exit status, as they are then incomplete.
func printActions(command *cli.Command, result any, left *report.Report, runErr error, asText func() error) error {
	var err error
	if command.String("format") == formatJSON {
		left.Findings, left.Skipped = append([]report.Finding{}, left.Findings...), append([]report.Skipped{}, left.Skipped...)
		encoder := json.NewEncoder(command.Root().Writer)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		err = encoder.Encode(result)
	} else {
		err = asText()
	}
	switch {
	case err != nil:
		return fmt.Errorf("print the result: %w", err)
	case runErr == nil && left.HasErrors():
		return errFindings
	}
	return runErr
}
