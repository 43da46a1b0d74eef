package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/urfave/cli/v3"

	"connectguard/internal/config"
	"connectguard/internal/refresh"
	"connectguard/internal/survey"
	"connectguard/internal/text"
)

func refreshCommand() *cli.Command {
	return &cli.Command{
		Name:  "refresh",
		Usage: "list sidecars whose Envoy is too old; with -apply, restart them one at a time",
		Description: `Each must come back healthy and with a supported Envoy before the next one's turn,
and the first failure ends the run. One that would come back too old, or be
refused, is left alone. Nomad keeps an allocation's image across restarts, so on a
node with no gate to rewrite it only -replace helps.

Examples:
  connectguard refresh
  connectguard refresh -apply -namespace prod -job api
  connectguard refresh -apply -replace -node worker-3`,
		Flags: append([]cli.Flag{
			&cli.BoolFlag{Name: "apply", Usage: "make the changes, and not only list them"},
			&cli.BoolFlag{Name: "replace", Usage: "where a restart would not help, stop the whole allocation so that Nomad places a new one"},
			&cli.StringFlag{Name: "namespace", Usage: "only this `NAMESPACE`, or * for all [$NOMAD_NAMESPACE]", DefaultText: "*"},
			&cli.StringFlag{Name: "job", Usage: "only the job with this `ID`"},
			&cli.StringFlag{Name: "node", Usage: "only the Nomad node with this name or `ID`"},
			durationFlag("min-healthy", "a sidecar must stay healthy for this `DURATION`; Consul checks it every 10s", 15*time.Second),
			durationFlag("timeout", "give up on a sidecar that is not healthy after this `DURATION`", 5*time.Minute),
			noExecFlag(),
			formatFlag(),
		}, clusterFlags()...),
		Action: runRefresh,
	}
}

func runRefresh(ctx context.Context, command *cli.Command) error {
	options := refresh.Options{
		Apply: command.Bool("apply"), Replace: command.Bool("replace"), Exec: !command.Bool("no-exec"),
		Filter:     survey.Filter{Namespace: os.Getenv("NOMAD_NAMESPACE"), Job: command.String("job"), Node: command.String("node")},
		MinHealthy: command.Duration("min-healthy"), Timeout: command.Duration("timeout"),
	}
	if command.IsSet("namespace") {
		options.Filter.Namespace = command.String("namespace")
	}
	if options.Filter.Namespace == "*" {
		options.Filter.Namespace = ""
	}
	if options.Timeout <= options.MinHealthy {
		return errors.New("-timeout must be longer than -min-healthy")
	}
	if err := refuseEmpty(command, "namespace", "job", "node"); err != nil {
		return err
	}
	cluster, err := connect(command, config.Consul{})
	if err != nil {
		return err
	}

	// A run may take hours, so each sidecar's line is printed when it is done.
	out := command.Root().Writer
	var display atomic.Pointer[progress]
	display.Store(startProgress(command))
	cluster.Progress = func(format string, args ...any) { display.Load().Set(format, args...) }
	options.Done = func(item refresh.Item) {
		if command.String("format") == formatText {
			display.Load().Done()
			fmt.Fprintln(out, sidecarLine(item))
			display.Store(startProgress(command))
		}
	}
	result, err := refresh.Run(ctx, cluster, options)
	display.Load().Done()
	if err != nil && len(result.Sidecars) == 0 {
		return interrupted(err)
	}
	result.Sidecars = append([]refresh.Item{}, result.Sidecars...)
	return printActions(command, &result, &result.Report, err, func() error { return writeRefreshed(out, result, options.Apply) })
}

func sidecarLine(item refresh.Item) string {
	line := fmt.Sprintf("%s: node %s, job %s/%s, alloc %.8s: %s %s", item.Outcome, item.Node, item.Namespace, item.Job, item.Allocation, item.Action, item.Task)
	if item.Outcome == refresh.Planned || item.Outcome == refresh.Refreshed {
		line += fmt.Sprintf(", Envoy %s to %s", item.From, item.To)
	}
	if item.Detail != "" && item.Outcome != refresh.Failed { // the report has that
		line += " (" + item.Detail + ")"
	}
	return text.Line(line)
}

func writeRefreshed(w io.Writer, result refresh.Result, applied bool) error {
	var out strings.Builder
	counts := map[refresh.Outcome]int{}
	for _, item := range result.Sidecars {
		if counts[item.Outcome]++; item.Outcome == refresh.Planned {
			out.WriteString(sidecarLine(item) + "\n")
		}
	}
	if counts[refresh.Blocked] < len(result.Sidecars) {
		out.WriteString("\n")
	}
	if len(result.Findings)+len(result.Skipped) > 0 {
		if err := result.WriteText(&out, styleFor(w)); err != nil {
			return err
		}
	}
	switch {
	case counts[refresh.Failed] > 0:
		fmt.Fprintf(&out, "Refreshed %d of %d, and stopped at the first failure.\n", counts[refresh.Refreshed], len(result.Sidecars))
	case applied && len(result.Sidecars) > 0:
		fmt.Fprintf(&out, "Refreshed %d of %d.\n", counts[refresh.Refreshed], len(result.Sidecars))
	case len(result.Sidecars) > 0:
		fmt.Fprintf(&out, "Nothing was changed: %d planned, %d blocked.\n", counts[refresh.Planned], counts[refresh.Blocked])
	case len(result.Skipped) == 0:
		out.WriteString("No sidecar is too old.\n")
	}
	_, err := io.WriteString(w, out.String())
	return err
}
