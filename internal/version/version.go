// Package version holds the release that this binary was built as.
package version

// Version is set by the linker for a release. Nomad requires that it parse as
// a semantic version.
var Version = "0.1.0-dev"
