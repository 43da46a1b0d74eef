// Package sidecar runs one confined Envoy that outlives the process that started it.
//
// Start runs this binary twice more. The first copy is the holder: it is Envoy's
// parent, and does nothing but put off reaping it. The kernel then keeps Envoy's
// exit status and its PID for whichever plugin process asks next, and nothing has
// to be written to disk. The second copy confines itself and becomes Envoy.
//
// Envoy depends on neither the holder nor the plugin: it has its own session and
// writes to Nomad's log pipes itself. If the holder is killed, all that is lost
// is the exit status.
package sidecar
