"""The paths of the agent's own files, and of those k0s files that no flag can move."""

from pathlib import Path

CONFIG_FILE = Path("/etc/k0s-agent/config.yaml")
HOOKS_DIR = Path("/etc/k0s-agent/hooks.d")
# When a host moves to containerd 2, each file here replaces the containerd drop-in of the same name.
REPLACEMENTS_DIR = Path("/etc/k0s-agent/containerd-v3.d")
CONTAINERD_CONFIG = Path("/etc/k0s/containerd.toml")
DROP_INS_DIR = Path("/etc/k0s/containerd.d")
STATE_DIR = Path("/var/lib/k0s-agent")
JOURNAL_FILE = STATE_DIR / "journal.json"
# The last `Report`, for `agentctl status` while the daemon is down.
REPORT_FILE = STATE_DIR / "report.json"
# The API servers that the agent last knew of, as a JSON list of URLs.
ENDPOINTS_FILE = STATE_DIR / "endpoints.json"
# What each hook printed when it last ran, in a folder for each hook point. Only root can read it.
HOOK_OUTPUT_DIR = STATE_DIR / "hook-output"
# For each Upgrade, the values that its last change replaced in k0s.yaml. Only root can read it.
OLD_CONFIG_DIR = STATE_DIR / "old-config"
# What the running k0s loaded from its worker ConfigMap.
LOADED_CONFIG_FILE = STATE_DIR / "worker-config.json"
BACKUPS_DIR = STATE_DIR / "backups"
RUN_DIR = Path("/run/k0s-agent")
# The daemon answers each connection with a `Report` as JSON, and accepts a request to roll back. See
# `agent.host.local`.
SOCKET = RUN_DIR / "agent.sock"
# The file to which the OpenRC service script sends the daemon's output.
LOG_FILE = Path("/var/log/k0s-agent/agent.log")
