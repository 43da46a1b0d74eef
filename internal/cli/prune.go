package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"connectguard/internal/config"
	"connectguard/internal/prune"
	"connectguard/internal/text"
)

func pruneCommand() *cli.Command {
	return &cli.Command{
		Name:  "prune",
		Usage: "list dead entries in Consul; with -apply, remove them",
		Description: `An entry goes only with proof that it is dead: its allocation has finished, its
node's agent has failed, or it is a sidecar whose parent is gone. One that is only
suspect goes when you name it. Every entry is saved to a backup first.

Examples:
  connectguard prune
  connectguard prune -apply
  connectguard prune -apply -node worker-3-virtual -service-id web-6d4f9-web
  connectguard prune -restore connectguard-prune-20260101T120000Z.json -apply`,
		Flags: append([]cli.Flag{
			&cli.BoolFlag{Name: "apply", Usage: "make the changes, and not only list them"},
			&cli.StringFlag{Name: "node", Usage: "only entries on this Consul `NODE`"},
			&cli.StringSliceFlag{Name: "service-id", Usage: "with -node, only the entry with this `ID`, even if it is only suspect; repeatable"},
			&cli.UintFlag{Name: "max", Value: 50, Usage: "remove nothing if more than `N` entries would go"},
			&cli.StringFlag{Name: "backup", TakesFile: true, Usage: "add the entries to `FILE` before removing them", DefaultText: "connectguard-prune-TIME.json"},
			&cli.StringFlag{Name: "restore", TakesFile: true, Usage: "list the entries in a backup `FILE`; with -apply, put them back"},
			durationFlag("watch", "check for this `DURATION` that removed entries stay gone; Nomad syncs every 30s", 35*time.Second),
			formatFlag(),
		}, clusterFlags()...),
		Action: runPrune,
	}
}

func pruneOptions(command *cli.Command) (prune.Options, error) {
	options := prune.Options{
		Apply: command.Bool("apply"), Node: command.String("node"), ServiceIDs: command.StringSlice("service-id"),
		Max: int(min(command.Uint("max"), 1<<30)), Backup: command.String("backup"), Watch: command.Duration("watch"),
	}
	if err := refuseEmpty(command, "node", "backup", "restore"); err != nil {
		return options, err
	}
	switch {
	case command.IsSet("service-id") && (len(options.ServiceIDs) == 0 || slices.Contains(options.ServiceIDs, "")):
		return options, errors.New("-service-id is empty; give it a value, or leave it out")
	case len(options.ServiceIDs) > 0 && options.Node == "":
		return options, errors.New("-service-id needs -node too, as an id is unique only on its node")
	case command.IsSet("restore") && command.IsSet("backup"):
		return options, errors.New("give -restore or -backup, not both")
	case options.Backup == "":
		options.Backup = "connectguard-prune-" + time.Now().UTC().Format("20060102T150405Z") + ".json"
	}
	return options, nil
}

// refuseEmpty keeps an unset shell variable from widening a filter to everything.
func refuseEmpty(command *cli.Command, flags ...string) error {
	for _, flag := range flags {
		if command.IsSet(flag) && command.String(flag) == "" {
			return fmt.Errorf("-%s is empty; give it a value, or leave it out", flag)
		}
	}
	return nil
}

func runPrune(ctx context.Context, command *cli.Command) error {
	options, err := pruneOptions(command)
	if err != nil {
		return err
	}
	cluster, err := connect(command, config.Consul{})
	if err != nil {
		return err
	}
	progress := startProgress(command)
	cluster.Progress = progress.Set
	var result prune.Result
	if command.IsSet("restore") {
		result, err = prune.Restore(ctx, cluster, command.String("restore"), options)
	} else {
		result, err = prune.Run(ctx, cluster, options)
	}
	progress.Done()
	if err != nil && len(result.Entries) == 0 {
		return interrupted(err)
	}
	result.Entries = append([]prune.Item{}, result.Entries...)
	return printActions(command, &result, &result.Report, err, func() error {
		return writePruned(command.Root().Writer, result, command.IsSet("restore"))
	})
}

func writePruned(w io.Writer, result prune.Result, restoring bool) error {
	var out strings.Builder
	style := styleFor(w)
	counts := map[prune.Outcome]int{}
	for _, item := range result.Entries {
		counts[item.Outcome]++
		if slices.Contains([]prune.Outcome{prune.Dead, prune.Suspect, prune.Failed, prune.Returned}, item.Outcome) {
			continue // the report has it
		}
		line := fmt.Sprintf("node %s, entry %s", item.Node, item.ServiceID)
		if item.Detail != "" {
			line += " (" + item.Detail + ")"
		}
		fmt.Fprintf(&out, "%s %s\n", style.Green(string(item.Outcome)+":"), text.Line(line))
	}
	if out.Len() > 0 {
		out.WriteString("\n")
	}
	if len(result.Findings)+len(result.Skipped) > 0 {
		if err := result.WriteText(&out, style); err != nil {
			return err
		}
	}

	switch {
	case counts[prune.Saved] > 0:
		fmt.Fprintf(&out, "Nothing was changed. Add -apply to put back %d of them.\n", counts[prune.Saved])
	case restoring:
		fmt.Fprintf(&out, "Restored %d of %d.\n", counts[prune.Restored], len(result.Entries))
	case result.Backup != "":
		fmt.Fprintf(&out, "Removed %d. The backup is %s; `connectguard prune -restore FILE -apply` undoes this.\n", counts[prune.Removed], text.Line(result.Backup))
	case len(result.Findings) > 0:
		fmt.Fprintf(&out, "Nothing was changed: %d dead, %d suspect.\n", counts[prune.Dead]+counts[prune.Failed], counts[prune.Suspect])
	case len(result.Skipped) == 0:
		out.WriteString("Nothing to prune.\n")
	}
	_, err := io.WriteString(w, out.String())
	return err
}
