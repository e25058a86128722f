"""Reconciles one Cluster: reads the management and workload clusters, decides, and writes.

No state is kept between passes.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.units import some
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.clusterapi import workload
from agent.clusterapi.decide import Decision, decide
from agent.clusterapi.leave import exempt, may_restart
from agent.clusterapi.management import Management
from agent.clusterapi.objects import Group, Machine
from agent.clusterapi.settings import upgrade_spec
from agent.clusterapi.view import UPGRADE_NAME, View
from agent.kube.client import Client, ignoring

log = logging.getLogger(__name__)


class Updater:
    def __init__(self, management: Management) -> None:
        self._management = management

    def look(self, namespace: str, cluster: str) -> View:
        with self._opened(namespace, cluster) as (view, _):
            return view

    def update(self, machine: Machine) -> Decision:
        """Advance the update of a Machine that Cluster API is waiting for.

        An error becomes the decision's message.
        """
        try:
            with self._opened(machine.metadata.namespace, machine.spec.cluster_name) as (view, client):
                fresh = next((each for each in view.machines if each.name == machine.name), None)
                if not (fresh and fresh.asked and fresh.spec == machine.spec):
                    return Decision("the Machine has just changed, or lacks the label of its Cluster")
                return self._update(view, client, fresh)
        except AgentError as error:
            return Decision(str(error))

    def tend(self, namespace: str, cluster: str) -> None:
        """Withdraw the permissions to restart, and the exemptions from remediation, that no longer apply."""
        with self._opened(namespace, cluster) as (view, client):
            self._tend(view, client)

    def _update(self, view: View, client: Client, machine: Machine) -> Decision:
        decision = decide(view, machine, self._management.version(machine))
        if decision.machine_version:
            log.info("Machine %s: %s", machine.key, decision.message)
            self._management.set_version(machine, decision.machine_version)
        if decision.aim is None or decision.done:
            self._tend(view, client)
            return decision
        settings = self._management.settings(machine.metadata.namespace, machine.spec.cluster_name)
        present = view.upgrade.spec if view.upgrade else UpgradeSpec()
        self._write(view, client, upgrade_spec(settings, decision.aim, present), machine.group)
        return decision

    def _tend(self, view: View, client: Client) -> None:
        if not (view.upgrade and view.holder):
            self._exempt(view, exempt(view))
            return
        # Permission to restart is granted only together with the current settings, so here the list can only
        # shrink.
        still = may_restart(view, view.holder, view.target)
        kept = tuple(name for name in view.allowed if name in still)
        self._write(view, client, replace(view.upgrade.spec, restart_only=kept), view.holder)

    def _write(self, view: View, client: Client, spec: UpgradeSpec, group: Group) -> None:
        if view.upgrade and (view.upgrade.spec, view.holder) == (spec, group):
            self._exempt(view, exempt(view))
            return
        # Exempt a Machine from remediation before writing anything that can restart its host.
        self._exempt(view, exempt(view) | exempt(dataclasses.replace(view, upgrade=Upgrade(spec=spec))))
        with ignoring(409):
            workload.write(client, view.upgrade, spec, group)
            said = (
                f"asks {spec.version} of {group}, and lets {some(spec.restart_only or ()) or 'none'} restart"
            )
            log.info("%s: Upgrade %s %s", view.cluster.key, UPGRADE_NAME, said)

    def _exempt(self, view: View, names: set[str]) -> None:
        for machine in view.machines:
            self._management.set_exempt(machine, machine.name in names)

    @contextlib.contextmanager
    def _opened(self, namespace: str, cluster: str) -> Iterator[tuple[View, Client]]:
        management = self._management
        with workload.connect(management.kubeconfig(namespace, cluster)) as client:
            # Read the Upgrade before the Machines. If another pass then writes it from newer Machines, this
            # pass's compare-and-swap fails.
            members, upgrade = workload.read(client)
            machines = management.machines(namespace, cluster)
            owners = management.owners(namespace, machines)
            yield (
                View(_now(), management.cluster(namespace, cluster), machines, owners, members, upgrade),
                client,
            )


def _now() -> datetime:
    return datetime.now(UTC)
