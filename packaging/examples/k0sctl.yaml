# Installs k0s-agent with `k0sctl apply`, by a hook.
#
# Never ship it under `files:`. k0sctl upgrades, and so restarts, every host on which such a file has
# changed, and does so at every apply if the file comes from a URL. A hook marks no host for upgrade.
apiVersion: k0sctl.k0sproject.io/v1beta1
kind: Cluster
metadata:
  name: example
spec:
  k0s:
    # Keep this at the version that runs: set it after each of the agent's runs. If it is newer,
    # k0sctl upgrades the hosts itself, and if it is older, k0sctl refuses to apply.
    version: v1.34.3+k0s.0
  hosts:
    - role: controller
      ssh: {address: 192.0.2.10, user: root}
      hooks: &k0s-agent
        apply:
          after:
            # It runs at every apply, as the SSH user: put `sudo` before `sh` unless that is root.
            # k0sctl fills in variables from its own environment, so the shell gets none here.
            - |
              set -e
              /opt/k0s-agent/current/bin/k0s-agent --version 2>/dev/null | grep -qx 'k0s-agent 0.3.0' && exit
              rm -rf k0s-agent-download
              mkdir k0s-agent-download
              cd k0s-agent-download
              curl -fsSL --retry 5 -o agent.tar.gz https://mirror.example/k0s-agent/k0s-agent-0.3.0-linux-amd64.tar.gz
              echo 'SHA256_OF_THE_AMD64_TARBALL  agent.tar.gz' | sha256sum -c -
              tar -xzf agent.tar.gz
              sh k0s-agent-0.3.0/install.sh
              rm -rf ../k0s-agent-download
    - role: worker
      ssh: {address: 192.0.2.20, user: root}
      hooks: *k0s-agent
