"""Preflight: what the next start of k0s needs, of the new version and of the old. It changes nothing.

To add a check, write a function from a Context to a Verdict, and name it in CHECKS.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from operator import attrgetter

from agent.api.errors import AgentError
from agent.api.host import Finding, Result, Role
from agent.host.checks import arguments, cluster, config, credentials, hazards, machine, service
from agent.host.checks.context import Context
from agent.host.checks.verdict import NotChecked, Verdict, warning
from agent.host.k0s.install import Install
from agent.host.k0s.settings import uses_etcd
from agent.host.state.preflight import Preflight, Subject

__all__ = ["CHECKS", "Preflight", "Subject", "preflight"]

_MOST_CHARACTERS = 4000


@dataclass(frozen=True)
class Check:
    run: Callable[[Context], Verdict]
    applies: Callable[[Install], bool] = lambda _: True
    # What it means if the check itself breaks.
    on_error: Result = Result.FAIL


_controls = attrgetter("role.controls")
_runs_kubelet = attrgetter("role.runs_kubelet")

CHECKS = {
    "service": Check(service.service),
    "flags": Check(service.flags),
    "placement": Check(service.placement),
    "disk": Check(machine.disk),
    "config": Check(config.config, _controls),
    "arguments": Check(arguments.arguments, on_error=Result.WARN),
    "sysinfo": Check(machine.sysinfo),
    "api": Check(cluster.api),
    "node-name": Check(credentials.node_name, _runs_kubelet),
    "kubelet-certificate": Check(credentials.kubelet_certificate, _runs_kubelet),
    # A controller reads its token only until it has joined, and makes its own kubelet's.
    "join-token": Check(credentials.join_token, lambda install: install.role is Role.WORKER),
    "worker-config": Check(cluster.worker_config, _runs_kubelet),
    "skew": Check(cluster.skew),
    "etcd": Check(cluster.etcd, lambda install: _controls(install) and uses_etcd(install)),
    "controllers": Check(cluster.controllers, _controls),
    "hazards": Check(hazards.hazards),
    "host-paths": Check(machine.host_paths, _runs_kubelet, on_error=Result.WARN),
}


def preflight(subject: Subject) -> Preflight:
    running = None
    with closing(Context(subject)) as context, ThreadPoolExecutor(len(CHECKS)) as pool:
        findings = tuple(filter(None, pool.map(lambda name: _finding(name, context), CHECKS)))
        # Where these cannot be read, a finding says why.
        with suppress(Exception):
            running = context.running_components()
    return Preflight(findings, running)


def _finding(name: str, context: Context) -> Finding | None:
    check = CHECKS[name]
    try:
        if not check.applies(context.install):
            return None
        verdict = check.run(context)
    except NotChecked as reason:
        verdict = warning(f"not checked: {reason}")
    except AgentError as error:
        verdict = Verdict(check.on_error, error.cause, error.remedy)
    except Exception as error:
        finding = f"the check broke: {type(error).__name__}: {error}"
        verdict = Verdict(check.on_error, finding, "If the cause is not on this host, report it as a bug.")
    return Finding(name, verdict.result, verdict.finding[:_MOST_CHARACTERS], verdict.remedy)
