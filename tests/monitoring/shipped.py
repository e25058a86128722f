"""The files of packaging/monitoring, as data. Run as a module, it rewrites the Operator's copy of the rules."""

import json
import textwrap
from pathlib import Path
from typing import Any

from agent.runtime.documents import load_documents
from tests.lab.base import CHECKOUT

FOLDER = CHECKOUT / "packaging/monitoring"
MANUAL = CHECKOUT / "docs/monitoring.md"

_RULE_HEAD = """\
# Made from ../alerts.yaml by `python -m tests.monitoring.shipped`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: k0s-agent
spec:
"""


def load(path: Path) -> Any:
    return load_documents(path.read_text(), str(path))[0]


def rules() -> list[dict[str, Any]]:
    return [rule for group in load(FOLDER / "alerts.yaml")["groups"] for rule in group["rules"]]


def prometheus_rule() -> str:
    return _RULE_HEAD + textwrap.indent((FOLDER / "alerts.yaml").read_text(), "  ")


def dashboard() -> dict[str, Any]:
    return json.loads((FOLDER / "dashboard.json").read_text())


def dashboard_queries(cluster: str = "") -> list[str]:
    """Every panel's queries, as Grafana sends them with all Upgrades chosen."""
    board = dashboard()
    (every,) = (each["allValue"] for each in board["templating"]["list"] if each["name"] == "upgrade")
    queries = (each["expr"] for panel in board["panels"] for each in panel["targets"])
    return [each.replace("$upgrade", every).replace("$cluster", cluster) for each in queries]


if __name__ == "__main__":
    (FOLDER / "operator/prometheusrule.yaml").write_text(prometheus_rule())
