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
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      PIP_NO_CACHE_DIR: "1"  # It would hold a second copy of each large wheel.
    steps:
      - name: Make room for four environments, each with torch and CUDA's libraries
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /usr/share/swift \
            /opt/hostedtoolcache/CodeQL
          df -h .
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # One check installs from a clone of this checkout.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          # Both are put on the path, and the last becomes python3.
          python-version: |
            3.13
            3.11
      - run: .ci/run
