name: Weekly

# The wide sweeps, which `make test` only samples.
on:
  schedule:
    - cron: "17 2 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  all:
    name: Every test, on CPU ranks
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # a sweep runs the released lessons from the history
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - name: Allow the network namespaces of the two-node test
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make install axe
      - run: make test-all STRICT=1
