package consul

import (
	"context"

	"github.com/hashicorp/consul/api"
)

// Query is Get for a caller that must know how fresh or complete the answer is.
func Query(ctx context.Context, client *api.Client, path string, options api.QueryOptions, out any) (*api.QueryMeta, error) {
	meta, err := client.Raw().Query(path, out, options.WithContext(ctx))
	if err != nil {
		return nil, &callError{path, err}
	}
	return meta, nil
}

// Failed words the error of a call that was made some other way. It passes nil on.
func Failed(path string, err error) error {
	if err == nil {
		return nil
	}
	return &callError{path, err}
}

// Put makes one write, for the operator's commands: the guard on a node makes none.
func Put(ctx context.Context, client *api.Client, path string, options api.WriteOptions, in, out any) error {
	_, err := client.Raw().Write(path, in, out, options.WithContext(ctx))
	return Failed(path, err)
}
