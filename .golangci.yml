version: "2"

run:
  build-tags: [e2e]
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocritic
    - gocyclo
    - intrange
    - makezero
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      rules:
        licences:
          list-mode: lax
          allow: [github.com/hashicorp/nomad/api]
          deny:
            - pkg: github.com/hashicorp/nomad
              desc: only nomad/api is open source
            - pkg: github.com/hashicorp/consul/envoyextensions
              desc: not open source
            - pkg: github.com/hashicorp/consul/troubleshoot
              desc: not open source
    gocyclo:
      min-complexity: 25
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    generated: strict
    presets: [comments, common-false-positives, std-error-handling]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [connectguard]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
