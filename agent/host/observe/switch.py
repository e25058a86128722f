"""Gathers the facts that a leg of the switch decides on."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path

from agent.api.errors import AgentError
from agent.files import sha256_of
from agent.host.act import dropins
from agent.host.init import service_for
from agent.host.k0s.commands import Components
from agent.host.k0s.etcd import cluster_version, etcd_view
from agent.host.k0s.etcddata import stored_version
from agent.host.k0s.install import find_install
from agent.host.k0s.process import find_process, supervised
from agent.host.observe.clock import this_boot, uptime
from agent.host.observe.health import Examiner, routine_problem
from agent.host.observe.shutdown import shutting_down
from agent.host.state.journal import Attempt, Before, Leg
from agent.host.state.switch import Facts
from agent.kube.apiserver import silence
from agent.kube.client import Client


class Observer:
    def __init__(self, client: Client) -> None:
        self._client = client
        # An examiner remembers what it has seen of a process, so each version keeps its own.
        self._examiners: dict[Components, Examiner] = {}

    def facts(self, attempt: Attempt, released: bool) -> Facts:
        facts = self._look(attempt, released)
        expected = attempt.incoming if attempt.before else facts.process
        if facts.process is None or facts.process != expected or facts.problem:
            # Asked last: a shutdown that has stopped k0s had begun before that was seen.
            return replace(facts, shutting_down=shutting_down(attempt.install.init))
        return facts

    def facts_for_going_back(self, attempt: Attempt) -> Facts:
        """In any leg, what a rollback would have to know."""
        facts, before = self._look(attempt, released=False), attempt.before
        return _with_datastore(_with_files(facts, attempt, before), attempt, before) if before else facts

    def _look(self, attempt: Attempt, released: bool) -> Facts:
        install, before = attempt.install, attempt.before
        service = service_for(install.init, install.service).state()
        facts = Facts(uptime(), this_boot(), service, find_process(install, service.pid), released=released)
        if before is None:
            return facts
        if facts.process is None:
            facts = replace(facts, leftovers=supervised(install))
        if attempt.leg in (Leg.STOP, Leg.STRANDED) or attempt.boot != facts.boot or attempt.incoming is None:
            facts = _with_files(facts, attempt, before)
        if attempt.leg is Leg.STOP and attempt.failure and not attempt.restoring:
            facts = _with_datastore(facts, attempt, before)
        if attempt.leg in (Leg.VERIFY, Leg.PROBATION, Leg.STRANDED):
            facts = self._with_health(facts, attempt, before)
        return facts

    def _with_health(self, facts: Facts, attempt: Attempt, before: Before) -> Facts:
        install, process = attempt.install, facts.process
        if process is None or process != attempt.incoming:
            return replace(facts, api_answers=install.role.controls or not silence(self._client))
        if attempt.leg is Leg.STRANDED and facts.released:
            # A person has taken over, and may have installed any version.
            return replace(facts, problem=routine_problem(install, process))
        old = facts.old_files if attempt.leg is Leg.STRANDED else bool(attempt.failure)
        wanted = before.components if old or attempt.staged is None else attempt.staged.components
        if wanted not in self._examiners:
            self._examiners[wanted] = Examiner(
                install, self._client, before.baseline, wanted.k0s, wanted.kubernetes
            )
        evidence = self._examiners[wanted].examine(process)
        return replace(facts, now=uptime(), **asdict(evidence))


def _with_datastore(facts: Facts, attempt: Attempt, before: Before) -> Facts:
    if not before.migrates or facts.old_files:
        return facts
    members = len(etcd_view(attempt.install).members) if attempt.may_restore else 0
    datastore = cluster_version(attempt.install, before.etcd_peers)
    if datastore is None and before.etcd_data and "etcd" not in supervised(attempt.install).values():
        datastore = stored_version(Path(before.etcd_data))
    return replace(facts, datastore=datastore, members=members or None)


def _with_files(facts: Facts, attempt: Attempt, before: Before) -> Facts:
    install, kept, swaps = attempt.install, before.kept, before.drop_ins
    # For each file: its hash now, before the switch, and after it.
    hashes = {
        install.binary: (
            _hash(install.binary),
            kept.sha256,
            attempt.staged.sha256 if attempt.staged else kept.sha256,
        )
    }
    if before.config_text is not None and install.config_file:
        new = hashlib.sha256(before.config_text.encode()).hexdigest()
        hashes[install.config_file] = (_hash(install.config_file), kept.config_sha256, new)
    changed = [path for path, (now, old, new) in hashes.items() if now not in ("", old, new)]
    return replace(
        facts,
        old_files=all(now == old for now, old, _ in hashes.values()) and all(map(dropins.is_old, swaps)),
        new_files=all(now == new for now, _, new in hashes.values()) and all(map(dropins.is_new, swaps)),
        tampered=f"someone else has changed {changed[0]}" if changed else _service_changed(attempt),
    )


def _hash(path: str) -> str:
    try:
        return sha256_of(Path(path))
    except OSError:
        return ""


def _service_changed(attempt: Attempt) -> str:
    was = attempt.install
    try:
        now = find_install()
    except AgentError as error:
        return f"someone else has changed the service {was.service}: {error.cause}"
    # Other flags are no reason to withhold a rollback: they may be someone's attempt to help.
    same = (now.service, now.binary) == (was.service, was.binary) and (
        attempt.failure or now.args == was.args
    )
    return "" if same else f"someone else has changed the service {was.service}"
