name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        stages: [lint, test package, sanitize, tsan, webgpu, web, cross, interop metal]
    runs-on: ubuntu-24.04
    container:
      image: debian:12 # the linters' release and `make cross` need it
      options: --init
    timeout-minutes: 45
    steps:
      - run: apt-get update -qq && apt-get install -y -qq --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v4
      - run: .ci/run ${{ matrix.stages }}
        env: # with a machine for each job, there is time for more
          INGLE_ALL_FAMILIES: 1

  macos:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: |
          scripts/setup build test
          scripts/build build -DINGLE_TESTS=ON
      # This needs no GPU, and a hosted runner's may be too old a family for ingle.
      - name: Compile the kernels with Apple's compiler
        run: |
          build/tests/metal_driver > build/kernels.metal
          xcrun -sdk macosx metal -std=macos-metal2.4 -fno-fast-math \
            build/kernels.metal -o build/kernels.metallib
      - run: build/ingle doctor
        if: ${{ !cancelled() }}
      - run: make test
        if: ${{ !cancelled() }}
