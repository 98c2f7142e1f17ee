name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # a new torch can break the recipes without any commit

permissions:
  contents: read

jobs:
  cpu:
    name: CPU ranks, ${{ matrix.name }} torch
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        # Types are checked against the pinned torch only.
        include:
          - { name: oldest, install: "TORCH=torch==2.11.0", target: pytest }
          - { name: pinned, install: "", target: test }
          - { name: newest, install: "TORCH=torch", target: pytest }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - name: Allow the network namespaces of the two-node test
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make install axe ${{ matrix.install }}
      - run: make ${{ matrix.target }} STRICT=1
