package cli

import (
	"context"
	"strings"
	"testing"

	"github.com/urfave/cli/v3"
)

func TestTargetList(t *testing.T) {
	for _, c := range []struct {
		args          []string
		want, wantErr string
	}{
		{},
		{args: []string{"-target-consul", "1.22.1"}, want: "1.35, 1.34, 1.33"},
		{args: []string{"-target-envoy", "1.33.9, v1.35.3,1.34"}, want: "1.35.3, 1.34, 1.33.9"},
		{args: []string{"-target-envoy", `["1.35.3", "1.34.7"]`}, want: "1.35.3, 1.34.7"},
		{args: []string{"-target-envoy", "1.35.3,newest"}, wantErr: `"newest" is not an Envoy version`},
		{args: []string{"-target-envoy", "1.32-1.35"}, wantErr: "list each one"},
		{args: []string{"-target-envoy", ""}, wantErr: "at least one"},
		{args: []string{"-target-consul", ""}, wantErr: "not a Consul version"},
		{args: []string{"-target-consul", "9.9"}, wantErr: "with -target-envoy"},
		{args: []string{"-target-consul", "1.22", "-target-envoy", "1.35"}, wantErr: "not both"},
	} {
		got := ""
		command := &cli.Command{Flags: targetFlags(), Action: func(_ context.Context, command *cli.Command) error {
			list, err := targetList(command)
			got = list.String()
			return err
		}}
		err := command.Run(t.Context(), append([]string{"test"}, c.args...))
		if got != c.want || (err == nil) != (c.wantErr == "") || (err != nil && !strings.Contains(err.Error(), c.wantErr)) {
			t.Errorf("%q: got %q, %v; want %q, %q", c.args, got, err, c.want, c.wantErr)
		}
	}
}
