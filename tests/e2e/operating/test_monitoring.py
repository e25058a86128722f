"""A real Prometheus, with the shipped configuration, watches a run fail. c1 has no Node, and w2 no agent."""

import re
import shlex

from tests.e2e import kit
from tests.monitoring.programs import program, promtool
from tests.monitoring.prometheus import Prometheus, dashboard_queries
from tests.monitoring.shipped import MANUAL


def test_prometheus_finds_every_host_and_alerts_on_a_failing_run(start_lab):
    program("prometheus")
    lab = start_lab(controllers=1, workers=2, no_agent=["w2"], version=kit.OLD)
    c1, w1, w2 = (f"{lab.address(host)}:9853" for host in ("c1", "w1", "w2"))
    targets = sorted([(c1, "up"), (w1, "up"), (w2, "down")])
    # A worker cannot be ahead of its controller's minor.
    release = kit.release_spec(lab, kit.next_build(lab), "exit", on=["w1"])

    with Prometheus(lab) as prometheus:
        kit.eventually(lambda: prometheus.targets() == targets, "the targets")
        before = {
            "K0sAgentHostHasNoAgent": [{"host": "w2", "severity": "warning"}],
            "K0sAgentDown": [{"instance": w2, "severity": "warning"}],
        }
        _until_firing(prometheus, before)

        # Held for a moment, since a rollout in the lab can be over between two scrapes.
        lab.on("w1", "touch", "/run/reboot-required")
        lab.agentctl("pause", "--for", "1h")
        kit.start(lab, release | {"paused": True})
        kit.until_phase(lab, "Paused")
        answered = set()

        def unanswered():
            answered.update(query for query in dashboard_queries() if prometheus.query(query))
            return [query for query in dashboard_queries() if query not in answered]

        kit.eventually(lambda: prometheus.query('k0s_agent_wait{reason="Turn"}'), "w1 to be seen prepared")
        unanswered()
        lab.agentctl("resume")
        kit.run(lab, release, expect=1)

        failed = {"version": release["version"], "severity": "warning"}
        after = {
            "K0sAgentRunHalted": [
                {"upgrade": "k0s", "reason": "ReleaseFailed", **failed, "severity": "critical"}
            ],
            "K0sAgentHostRolledBack": [{"host": "w1", **failed}],
            "K0sAgentHostLeftBehind": [
                {"upgrade": "k0s", "host": "w1", "reason": "behind", "severity": "warning"}
            ],
        }
        _until_firing(prometheus, before | after)
        assert unanswered() == []

    for host in ("c1", "w1"):
        checked = promtool(
            "check", "metrics", input=lab.on(host, "curl", "-sS", "127.0.0.1:9853/metrics").stdout
        )
        assert checked.returncode == 0, checked.stdout

    # The manual's way to list the controllers that have no Node.
    command = re.search(r"kubectl ([^`]*)> k0s-agent-controllers", MANUAL.read_text())
    listed = lab.kubectl(*shlex.split(command[1].replace("\\\n", ""))).stdout
    assert listed == f'- targets: ["https://{lab.address("c1")}:6443"]\n'


def _until_firing(prometheus, alerts):
    """These and no others. A timeout shows the difference."""

    def same():
        assert prometheus.firing() == alerts
        return True

    kit.eventually(same, "the alerts", 60)
