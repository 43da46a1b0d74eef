package rules

import (
	"fmt"

	"connectguard/internal/text"
)

// CouldNotCheck is reported in place of a rule whose facts could not be had.
var CouldNotCheck = Rule{
	ID:      "could-not-check",
	Summary: "A needed fact timed out or was denied.",
	AtStart: "`on_error`",
	Cause: "Consul or the container engine did not answer in time, or ACLs hid the answer. " +
		"Consul filters lists without saying so, so an entry that is missing counts as unknown, never as fine.",
	Confirm: "The message names the call that failed. Repeat it on the node with connectguard's token.",
	Fix:     "Restore the peer, or give connectguard's Consul token `agent:read` and `node:read` on its node, and `service:read`.",
}

// Unchecked reports that one aspect of a subject, such as its "address", could
// not be checked.
func Unchecked(subject, aspect string, cause error, fix string) Finding {
	return Finding{
		Rule: CouldNotCheck.ID, Severity: Warning, Subject: subject, Value: aspect,
		Message: fmt.Sprintf("the %s of %s could not be checked: %s", aspect, subject, text.Clip(cause.Error(), maxPartBytes)),
		Fix:     fix,
	}
}
