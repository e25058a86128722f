"""The handlers of Cluster API's three in-place update hooks.

Anyone who reaches the port can send a request, so a request only tells the extension which stored objects to
look at.
"""

import logging
import re

from agent.api.errors import AgentError
from agent.api.meta import Json
from agent.clusterapi import claims, protocol
from agent.clusterapi.claims import Change, MachineTemplateState
from agent.clusterapi.management import Management
from agent.clusterapi.objects import Config, Group
from agent.clusterapi.protocol import answer, progress, version_patch
from agent.clusterapi.updater import Updater
from agent.clusterapi.workload import NoAgent

log = logging.getLogger(__name__)


class Hooks:
    def __init__(self, management: Management, updater: Updater) -> None:
        self._management = management
        self._updater = updater

    def can_update_machine(self, request: protocol.CanUpdateMachine) -> Json:
        machine = request.current.machine
        current, desired = (
            MachineTemplateState(each.machine.spec, each.bootstrap_config or Config())
            for each in (request.current, request.desired)
        )
        change = Change(machine.metadata.namespace, Group("Machine", machine.name), current, desired)
        return self._claim(change, "machinePatch", "bootstrapConfigPatch", ("spec",))

    def can_update_machine_set(self, request: protocol.CanUpdateMachineSet) -> Json:
        old = request.current.machine_set
        current, desired = (
            MachineTemplateState(
                each.machine_set.spec.template.spec,
                (each.bootstrap_config_template or protocol.ConfigTemplate()).spec.template,
            )
            for each in (request.current, request.desired)
        )
        change = Change(old.metadata.namespace, Group("MachineSet", old.name), current, desired)
        path = ("spec", "template", "spec")
        return self._claim(change, "machineSetPatch", "bootstrapConfigTemplatePatch", path)

    def update_machine(self, request: protocol.UpdateMachine) -> Json:
        asked = request.desired.machine
        if not _are_names(asked.name, asked.metadata.namespace):
            return answer("Failure", "the request names no Machine")
        try:
            machine = self._management.machine(asked.metadata.namespace, asked.name)
        except AgentError as error:
            return progress(f"the extension cannot read the Machine in the management cluster: {error}")
        if machine is None or not machine.asked:
            return answer("Failure", f"Cluster API is not updating a Machine {asked.key}")
        if (machine.spec.version, machine.spec.cluster_name) != (asked.spec.version, asked.spec.cluster_name):
            return answer(
                "Failure", f"the request's version or cluster is not that of the Machine {asked.key}"
            )
        decision = self._updater.update(machine)
        if decision.done:
            log.info("Machine %s: %s", machine.key, decision.message)
        return progress(decision.message, decision.done)

    def _claim(self, change: Change, machine_patch: str, config_patch: str, path: tuple[str, ...]) -> Json:
        """Answer a CanUpdate hook with patches for the version fields only.

        If anything else differs too, Cluster API replaces the Machine.
        """
        if reason := claims.refusal(change) or self._refusal_by_hosts(change):
            log.info("%.300r is left to replacement: %s", f"{change.namespace}/{change.subject}", reason)
            return answer("Success", f"left to replacement: {reason}")
        patches = {}
        if change.current.spec.version != change.desired.spec.version:
            patches[machine_patch] = version_patch(change.desired.spec.version, *path)
        if change.covers_config:
            patches[config_patch] = version_patch(change.desired.config.spec.version, *path)
        return answer("Success") | patches

    def _refusal_by_hosts(self, change: Change) -> str:
        cluster = change.current.spec.cluster_name
        if not _are_names(change.namespace, cluster):
            return "the request names no Cluster"
        try:
            view = self._updater.look(change.namespace, cluster)
        except NoAgent as error:
            return error.cause
        except AgentError:
            # An outage must not get a Machine replaced. Accept an upgrade, for which UpdateMachine will wait
            # and say why. For a downgrade, fail the call.
            if change.goes_back:
                raise
            return ""
        return claims.refusal_by_hosts(change, view)


def _are_names(*texts: str) -> bool:
    """Whether all texts are valid object names.

    They will go into a URL path, a label selector and the log.
    """
    return all(re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", text) for text in texts)
