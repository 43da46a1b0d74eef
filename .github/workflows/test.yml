name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - run: make test

  # The main job with no shim and no stand-in: a current Consul, and Envoy's own images.
  real-envoy:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        nomad: [1.6.3, 1.7.7, 1.9.7, 1.11.3]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - name: Put a current Consul on PATH
        run: dirname "$(scripts/tool consul 1.22.0)" >>"$GITHUB_PATH"
      - name: Save the Envoy images that it needs
        run: scripts/envoy-images "$RUNNER_TEMP/envoy.tar"
      - run: make matrix NOMADS=${{ matrix.nomad }}
        env:
          CONNECTGUARD_ENVOY_IMAGES: ${{ runner.temp }}/envoy.tar
