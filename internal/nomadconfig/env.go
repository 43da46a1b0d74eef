package nomadconfig

import (
	"os"
	"strings"

	"connectguard/internal/text"
)

// ReadEnvFile reads an agent's environment from NAME=VALUE lines, as in
// systemd's EnvironmentFile. Like systemd, it passes over any other line.
func ReadEnvFile(path string) (getenv func(string) string, err error) {
	content := ""
	if path != os.DevNull {
		if content, err = readFile(path); err != nil {
			return nil, err
		}
	}
	env := map[string]string{}
	for line := range strings.Lines(text.WithoutBOM(content)) {
		name, value, _ := strings.Cut(strings.TrimPrefix(strings.TrimSpace(line), "export "), "=")
		env[strings.TrimSpace(name)] = strings.Trim(strings.TrimSpace(value), `"'`)
	}
	return func(name string) string { return env[name] }, nil
}
