"""A periodic loop for the work for which Cluster API calls no hook.

It withdraws a paused Machine's permission to restart, lifts exemptions from remediation, and updates
controllers that have no Node.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

from agent.api.errors import AgentError
from agent.clusterapi.management import Management
from agent.clusterapi.objects import Machine
from agent.clusterapi.protocol import RETRY_AFTER
from agent.clusterapi.updater import Updater

log = logging.getLogger(__name__)

_CLUSTERS_AT_ONCE = 8


class Rounds:
    def __init__(self, management: Management, updater: Updater) -> None:
        self._management = management
        self._updater = updater

    def run(self) -> None:
        said: set[str] = set()
        while True:
            try:
                problems = self.once()
            except Exception:
                log.exception("a round failed, and is tried again")
            else:
                for problem in sorted(problems - said):
                    log.warning("%s", problem)
                said = problems
            time.sleep(RETRY_AFTER)

    def once(self) -> set[str]:
        """Reconcile each cluster that needs it, and return the error messages."""
        clusters: dict[tuple[str, str], dict[str, Machine]] = {}
        try:
            for each in self._management.needing_rounds():
                clusters.setdefault((each.metadata.namespace, each.spec.cluster_name), {})[each.name] = each
        except AgentError as error:
            return {f"cannot list the Machines of the management cluster: {error}"}
        with ThreadPoolExecutor(_CLUSTERS_AT_ONCE) as pool:
            return set(filter(None, pool.map(self._visit, clusters, clusters.values())))

    def _visit(self, cluster: tuple[str, str], machines: dict[str, Machine]) -> str:
        try:
            for machine in machines.values():
                if machine.nodeless and machine.asked:
                    self._update(machine)
            self._updater.tend(*cluster)
        except AgentError as error:
            return f"{'/'.join(cluster)}: {error}"
        return ""

    def _update(self, machine: Machine) -> None:
        decision = self._updater.update(machine)
        if decision.done:
            log.info("Machine %s: %s", machine.key, decision.message)
            self._management.end_update(machine)
        else:
            self._management.set_progress(machine, decision.message)
