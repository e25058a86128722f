# To release: set the version in agent/__init__.py, and push the tag v<version>.
# The secret RELEASE_KEY holds the armoured private RSA key that signs, with no passphrase.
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
    outputs:
      highest: ${{ steps.highest.outputs.tag }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # For the tags.
          fetch-depth: 0
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          path: artifacts
      - name: Gather the files
        run: |
          mkdir dist
          for folder in artifacts/*; do cp "$folder"/* dist; done
          cp packaging/schema/upgrade.json dist/k0s-agent-upgrade.schema.json
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends apt-utils createrepo-c rpm
      - name: Sign the files, and index them for apt and dnf
        env:
          GNUPGHOME: ${{ runner.temp }}/gnupg
          RELEASE_KEY: ${{ secrets.RELEASE_KEY }}
        run: |
          mkdir -m 700 "$GNUPGHOME"
          printenv RELEASE_KEY | gpg --batch --import
          key=$(gpg --list-secret-keys --with-colons | awk -F: '$1 == "fpr" {print $10; exit}')
          python3 packaging/release.py --key "$key" dist
          rm -r "$GNUPGHOME"
      - run: gh release create "$GITHUB_REF_NAME" dist/k0s* dist/SHA256SUMS* --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
      - name: Only the highest final release replaces the repository
        id: highest
        run: echo "tag=$(git tag | grep -xE 'v[0-9.]+' | sort -V | tail -n 1)" >>"$GITHUB_OUTPUT"
      - uses: actions/upload-pages-artifact@v3
        with:
          path: dist

  # A release's own files cannot be in folders, and dnf needs repodata/.
  repository:
    needs: publish
    if: needs.publish.outputs.highest == github.ref_name
    runs-on: ubuntu-24.04
    environment: github-pages
    permissions:
      id-token: write
      pages: write
    steps:
      - uses: actions/deploy-pages@v4
