# To release: set the version in agent/__init__.py, and push the tag v<version>.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yaml

  build:
    # Each on its own architecture, so that the build can run what it has made.
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    container: debian:12
    timeout-minutes: 20
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make python3-venv
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: The tag is the agent's version
        run: test "v$(python3 -c 'import agent; print(agent.__version__)')" = "$GITHUB_REF_NAME"
      - run: make packages ARCH=${{ matrix.arch }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.arch }}
          path: dist/k0s*

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          path: artifacts
      - name: Gather the files, and sum them
        run: |
          mkdir dist
          for folder in artifacts/*; do cp "$folder"/* dist; done
          cp packaging/schema/upgrade.json dist/k0s-agent-upgrade.schema.json
          cd dist
          sha256sum k0s* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
