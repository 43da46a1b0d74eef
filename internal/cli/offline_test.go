package cli

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

// The scripts run the command line in this process, as `exits STATUS ARG...`.
// `<FILE` as the last argument is its stdin.
func TestOfflineCommands(t *testing.T) {
	for _, name := range []string{"CONSUL_HTTP_ADDR", "CONSUL_HTTP_SSL", "CONSUL_HTTP_TOKEN", "CONSUL_HTTP_TOKEN_FILE", "DOCKER_HOST", "DOCKER_CERT_PATH", "PATH"} {
		t.Setenv(name, "")
	}
	scripts, err := filepath.Abs("testdata/offline")
	if err != nil {
		t.Fatal(err)
	}
	testscript.RunT(serial{t}, testscript.Params{
		Dir: scripts, UpdateScripts: *updateOffline,
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits": func(script *testscript.TestScript, _ bool, args []string) {
				t.Chdir(script.MkAbs("."))
				stdin := ""
				if file, found := strings.CutPrefix(args[len(args)-1], "<"); found {
					stdin, args = script.ReadFile(file), args[:len(args)-1]
				}
				if got := Run(t.Context(), args, strings.NewReader(stdin), script.Stdout(), script.Stderr()); strconv.Itoa(got) != args[0] {
					script.Fatalf("exit status %d, want %s", got, args[0])
				}
			},
			"windows": func(script *testscript.TestScript, _ bool, args []string) {
				content := "\ufeff" + strings.ReplaceAll(script.ReadFile(args[0]), "\n", "\r\n")
				script.Check(os.WriteFile(script.MkAbs(args[0]), []byte(content), 0o600))
			},
		},
	})
}

// serial keeps the scripts from running in parallel, since they change directory.
type serial struct{ *testing.T }

func (serial) Parallel()     {}
func (serial) Verbose() bool { return testing.Verbose() }

func (s serial) Run(name string, script func(testscript.T)) {
	s.T.Run(name, func(t *testing.T) { script(serial{t}) })
}
