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
  everything:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm # .ci/run is written for Debian.
    timeout-minutes: 120
    env:
      CCACHE_DIR: /tmp/ccache
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - uses: actions/cache@v5
        with:
          path: /tmp/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      # The commit seeds the tests' sample, and git distrusts a checkout of another user.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: make lint-workflows
      - run: .ci/run

  arm:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test JAX=jax==0.10.2 ARGS="tests/ops tests/released tests/native/test_handlers.py"
