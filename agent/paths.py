"""Where the agent keeps its own files."""

from pathlib import Path

CONFIG_FILE = Path("/etc/k0s-agent/config.yaml")
HOOKS_DIR = Path("/etc/k0s-agent/hooks.d")
STATE_DIR = Path("/var/lib/k0s-agent")
JOURNAL_FILE = STATE_DIR / "journal.json"
# The last `Report`, for `agentctl status` while the daemon is down.
REPORT_FILE = STATE_DIR / "report.json"
# The API servers last heard of, as a JSON list of URLs.
ENDPOINTS_FILE = STATE_DIR / "endpoints.json"
BACKUPS_DIR = STATE_DIR / "backups"
RUN_DIR = Path("/run/k0s-agent")
# It answers each connection with one `Report` as JSON, and takes one command: see `host.localcommand`.
SOCKET = RUN_DIR / "agent.sock"
