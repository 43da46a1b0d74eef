# Nomad refuses a plugin whose version is not a semantic one, such as a bare commit id.
VERSION ?= $(patsubst v%,%,$(shell git describe --tags --match "v[0-9]*" --dirty 2>/dev/null || echo 0.1.0-dev))
LDFLAGS := -s -w -X connectguard/internal/version.Version=$(VERSION)
TAGS    := e2e
RUN     ?= .

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help build generate lint unit e2e test demo bench clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-9s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build the static binary bin/connectguard
	CGO_ENABLED=0 go build -trimpath -ldflags '$(LDFLAGS)' -o bin/connectguard .

generate: ## Remake the code of Nomad's plugin protocol from plugin/proto
	scripts/generate

lint: ## Run go vet and golangci-lint
	go vet -tags $(TAGS) ./...
	linter=$$(scripts/tool golangci-lint) && "$$linter" run ./...

unit: ## Run the unit tests with the race detector
	@scripts/packages gcc libc6-dev
	go test -race ./...

e2e: ## Run the end-to-end tests, or those that match RUN=pattern
	@scripts/packages
	go test -C e2e -tags $(TAGS) -count=1 -timeout 18m -run '$(value RUN)' $(TESTFLAGS)

test: lint unit e2e ## Run lint, unit and e2e

demo: ## Show a broken mesh on stock Nomad, then the same jobs guarded
	go run ./e2e/demo

bench: ## Measure time and memory beside direct calls
	go run ./e2e/bench

clean: ## Remove what was built
	rm -rf bin dist
