#cloud-config
# Installs k0s-agent at first boot. k0s may be installed before or after: the agent waits for it.
# Set `url` to a folder that holds the tarballs, and take each checksum from SHA256SUMS.
runcmd:
  - |
    (
      set -eu
      url=https://mirror.example/k0s-agent
      version=0.3.0
      case $(uname -m) in
        x86_64) arch=amd64 sha256=SHA256_OF_THE_AMD64_TARBALL ;;
        aarch64) arch=arm64 sha256=SHA256_OF_THE_ARM64_TARBALL ;;
      esac
      folder=$(mktemp -d)
      trap 'rm -rf "$folder"' EXIT
      cd "$folder"
      curl -fsSL --retry 5 -o agent.tar.gz "$url/k0s-agent-$version-linux-$arch.tar.gz"
      echo "$sha256  agent.tar.gz" | sha256sum -c -
      tar -xzf agent.tar.gz
      sh "k0s-agent-$version/install.sh"
    )
