name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # The lab needs root on Debian, with its own namespaces and cgroups.
    container:
      image: debian:12
      options: --privileged --cgroupns=host --init --volume /var/lib/k0s-agent-lab
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make python3-venv
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # A lab test builds the released agent from its commit.
          fetch-depth: 0
      - run: .ci/run
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs
          path: build/logs
