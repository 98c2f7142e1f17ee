name: Pages

on:
  push:
    branches: [main]
  workflow_run:
    workflows: [GPU]
    branches: [main]
    types: [completed]
  workflow_dispatch:

permissions:
  actions: read
  contents: read
  id-token: write
  pages: write

concurrency:
  group: pages

jobs:
  publish:
    if: github.event_name != 'workflow_run' || github.event.workflow_run.conclusion == 'success'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Take the last GPU run's recordings, which pages show if the code matches
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          run=$(gh run list --workflow gpu.yml --branch main --status success --limit 1 --json databaseId --jq '.[].databaseId')
          if [ -n "$run" ] && gh run download "$run" --name gpu-run --dir "$RUNNER_TEMP/gpu"; then
            cp -r "$RUNNER_TEMP/gpu/." .
          fi
      - run: make html STRICT=1
      - uses: actions/upload-pages-artifact@v4
        with:
          path: build/html
      - id: deploy
        uses: actions/deploy-pages@v4
