package config

import (
	"encoding/json"
	"fmt"

	"github.com/hashicorp/hcl/v2/hcldec"
	"github.com/zclconf/go-cty/cty"
	ctyjson "github.com/zclconf/go-cty/cty/json"
)

// Schema describes the plugin's config block, to Nomad and to `validate`. It
// has no defaults: Resolve applies them, so that they are written only once.
func Schema() hcldec.ObjectSpec {
	root := stringAttrs("on_bad_address", "on_old_envoy", "on_error", "advertise", "state_dir", "metrics_listen")
	root["envoy_paths"] = &hcldec.AttrSpec{Name: "envoy_paths", Type: cty.List(cty.String)}
	root["consul"] = &hcldec.BlockSpec{TypeName: "consul", Nested: stringAttrs(
		"listen", "address", "token", "token_file", "ca_file", "cert_file", "key_file", "tls_server_name",
		"listen_cert_file", "listen_key_file")}
	for _, engine := range []string{"docker", "podman"} {
		root[engine] = &hcldec.BlockSpec{TypeName: engine, Nested: stringAttrs("listen", "endpoint", "auth_config", "auth_helper")}
	}
	exempt := stringAttrs("namespace", "job")
	exempt["rules"] = &hcldec.AttrSpec{Name: "rules", Type: cty.List(cty.String)}
	root["exempt"] = &hcldec.BlockListSpec{TypeName: "exempt", Nested: exempt}
	return root
}

func stringAttrs(names ...string) hcldec.ObjectSpec {
	spec := hcldec.ObjectSpec{}
	for _, name := range names {
		spec[name] = &hcldec.AttrSpec{Name: name, Type: cty.String}
	}
	return spec
}

// FromValue reads a block that was decoded with Schema. The result holds only
// what was written; pass it to Resolve.
func FromValue(value cty.Value) (Config, error) {
	var written Config
	encoded, err := ctyjson.Marshal(value, value.Type())
	if err == nil {
		err = json.Unmarshal(encoded, &written)
	}
	if err != nil {
		return Config{}, fmt.Errorf("read the config block: %w", err)
	}
	return written, nil
}
