# Nomad refuses a plugin whose version is not a semantic one, such as a bare commit id.
VERSION ?= $(patsubst v%,%,$(shell git describe --tags --match "v[0-9]*" --dirty 2>/dev/null || echo 0.1.0-dev))
TAGS    := e2e
RUN     ?= .
NOMADS  ?= 1.6.3 1.7.7 1.9.7 1.11.3
FUZZTIME ?= 20s
E2E     := go test -C e2e -tags $(TAGS) -count=1 -timeout 18m

# With the release's flags throughout, lint, e2e and the release compile each package once.
export CGO_ENABLED := 0
export GOFLAGS := $(shell go env GOFLAGS) -trimpath

# The linter caches findings with their paths. Read from another checkout that is
# gone by now, they lose their exclusions and fail the run.
export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/lint-cache

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help build generate lint unit e2e test demo bench chaos matrix fuzz release packaged clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-9s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build the static binary bin/connectguard
	scripts/build $(VERSION) bin/connectguard

generate: ## Remake the code of Nomad's plugin protocol from plugin/proto
	scripts/generate

lint: ## Run go vet and golangci-lint
	go vet -tags $(TAGS) ./...
	linter=$$(scripts/tool golangci-lint) && "$$linter" run ./...

unit: ## Run the unit tests with the race detector
	@scripts/packages gcc libc6-dev
	CGO_ENABLED=1 go test -race ./...

e2e: packaged ## Run the end-to-end tests, or those that match RUN=pattern
	$(E2E) -run '$(value RUN)' $(TESTFLAGS)

test: lint unit e2e ## Run lint, unit and e2e

demo: ## Show a broken mesh on stock Nomad, then the same jobs guarded
	@echo "Building connectguard and the test cluster, which takes a few minutes the first time."
	go run ./e2e/demo

bench: ## Measure time and memory beside direct calls
	go test -C e2e/bench -tags $(TAGS) -count=1 -timeout 40m -v -run '$(value RUN)'

chaos: ## Do every fault to a guarded node and to stock Nomad
	CONNECTGUARD_CHAOS=full $(E2E) -v -run TestChaos -timeout 40m

matrix: ## Run the main job on every supported Nomad
	CONNECTGUARD_NOMAD_MATRIX='$(NOMADS)' $(E2E) -v -run TestMainJob

fuzz: ## Run each fuzz target for FUZZTIME
	scripts/fuzz $(FUZZTIME)

release: ## Build the zips, debs, rpms and checksums in dist/
	scripts/release $(VERSION) dist amd64 arm64

# The end-to-end tests cannot fetch anything, so what they install is built first.
packaged:
	scripts/release $(VERSION) bin/e2e/dist $$(go env GOARCH)

clean: ## Remove what was built
	rm -rf bin dist
