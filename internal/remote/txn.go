package remote

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"connectguard/internal/text"
)

// maxOperations is the most that every Consul takes in one transaction.
const maxOperations = 64

// EntryRef names one service entry of the catalog.
type EntryRef struct {
	Node, ID             string
	Namespace, Partition string
}

// ErrChanged is why Delete left an entry alone.
var ErrChanged = errors.New("the entry changed after it was read")

// Absent returns the entries that the leader says do not exist. A list cannot
// prove that, since ACLs cut it silently. A transaction's get can: it fails for
// an entry that is missing, and gives an empty result for one that is hidden.
// It changes nothing and needs no permission.
func (c *Consul) Absent(ctx context.Context, refs []EntryRef) (map[EntryRef]bool, error) {
	absent := map[EntryRef]bool{}
	for batch := range slices.Chunk(refs, maxOperations) {
		var operations api.TxnOps
		for _, ref := range batch {
			operations = append(operations, ref.operation(api.ServiceGet))
		}
		var failures api.TxnErrors
		err := withRetries(ctx, func(ctx context.Context) (err error) {
			failures, err = c.transact(ctx, operations)
			return err
		})
		if err != nil {
			return nil, err
		}
		for _, failure := range failures {
			if failure.OpIndex < 0 || failure.OpIndex >= len(batch) || !strings.Contains(failure.What, "doesn't exist") {
				return nil, fmt.Errorf("ask Consul whether entries exist: %s", text.Clip(failure.What, 200))
			}
			absent[batch[failure.OpIndex]] = true
		}
	}
	return absent, nil
}

// Delete removes one entry from the catalog if it is still at index. Unlike
// catalog/deregister, it cannot take a whole node with it.
func (c *Consul) Delete(ctx context.Context, ref EntryRef, service string, index uint64) error {
	if ref.Node == "" || ref.ID == "" || service == "" || index == 0 {
		return fmt.Errorf("entry %q on node %q is not named in full", ref.ID, ref.Node)
	}
	operation := ref.operation(api.ServiceDeleteCAS)
	operation.Service.Service.Service, operation.Service.Service.ModifyIndex = service, index
	failures, err := c.transact(ctx, api.TxnOps{operation})
	switch {
	case err != nil || len(failures) == 0:
		return err
	case strings.Contains(failures[0].What, "index is stale"):
		return ErrChanged
	case strings.Contains(failures[0].What, "Permission denied"):
		return &Error{Status: http.StatusForbidden, what: "Consul denied the removal", try: fmt.Sprintf("the token needs service:write on %q", service)}
	}
	return fmt.Errorf("the removal failed in Consul: %s", text.Clip(failures[0].What, 200))
}

func (r EntryRef) operation(verb api.ServiceOp) *api.TxnOp {
	service := api.AgentService{ID: r.ID, Namespace: r.Namespace, Partition: r.Partition}
	return &api.TxnOp{Service: &api.ServiceTxnOp{Verb: verb, Node: r.Node, Service: service}}
}

// transact returns the operations that failed, which rolls back all.
func (c *Consul) transact(ctx context.Context, operations api.TxnOps) (api.TxnErrors, error) {
	var response struct{ Errors api.TxnErrors }
	err := c.Put(ctx, "/v1/txn", api.WriteOptions{}, operations, &response)
	if answer, ok := errors.AsType[api.StatusError](err); ok && answer.Code == http.StatusConflict {
		if json.Unmarshal([]byte(answer.Body), &response) == nil && len(response.Errors) > 0 && !slices.Contains(response.Errors, nil) {
			return response.Errors, nil
		}
	}
	return nil, err
}
