// Package daemon is the detached process that serves the gates, and the ways
// to start, keep, replace and stop it.
//
// Nomad takes a broken Docker wait stream for the task's exit, and a stopping
// Nomad kills its plugins before it syncs Consul once more. So the gates cannot
// live in the plugin. For the same reason the daemon's own end must break nothing:
//
//   - The plugin (a [Keeper]) holds copies of the listeners and of every stream.
//     When the daemon dies or hangs, it starts the same binary with the same
//     config, and hands them over. Callers wait in the listeners' queues meanwhile.
//   - When the binary or the config changes, the new daemon takes the listeners and
//     the streams from the old one, which then has nothing left to stay for.
//
// It fails when the daemon dies while no plugin runs: nobody then holds the streams.
package daemon
