name: Official releases

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  lab:
    strategy:
      fail-fast: false
      matrix:
        releases: ["1.35 1.36", "1.36 1.37"]
    runs-on: ubuntu-24.04
    # The lab needs root on Debian, with its own namespaces and cgroups.
    container:
      image: debian:12
      options: --privileged --cgroupns=host --init --volume /var/lib/k0s-agent-lab
    timeout-minutes: 350
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make python3-venv
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make official RELEASES="${{ matrix.releases }}"
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs ${{ matrix.releases }}
          path: build/logs
