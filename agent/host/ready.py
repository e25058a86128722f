"""Making sure that the host can switch, and can switch back. It runs in a child."""

from pathlib import Path

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Finding, Result
from agent.files import sha256_of
from agent.host import placement
from agent.host.checks import preflight
from agent.host.configfile import file_change, patched_text
from agent.host.health import take_baseline
from agent.host.init import service_for
from agent.host.journal import Attempt, Before
from agent.host.k0s.etcd import etcd_view
from agent.host.k0s.identity import known_api_servers
from agent.host.k0s.install import Install, find_install
from agent.host.k0s.process import find_process
from agent.host.k0s.settings import uses_etcd
from agent.host.subject import Preflight, Subject
from agent.kube.client import Client
from agent.releases.hazards import point_of_no_return


def check(subject: Subject, reserve: bool) -> Preflight:
    found = preflight(subject)
    if reserve and all(finding.result is not Result.FAIL for finding in found.findings):
        try:
            _reserve(subject.install)
        except AgentError as error:
            failed = Finding("disk", Result.FAIL, error.cause, error.remedy)
            return replace(
                found, findings=tuple(failed if each.name == "disk" else each for each in found.findings)
            )
    return found


def _reserve(install: Install) -> None:
    """The old k0s extracts its programs again when it comes back."""
    extracted = Path(install.data_dir, "bin").glob("*")
    placement.reserve(Path(install.data_dir), sum(path.lstat().st_size for path in extracted))


def last_check(attempt: Attempt, endpoints: tuple[str, ...]) -> Before:
    install, staged, step = attempt.install, attempt.staged, attempt.step
    if find_install() != install:
        raise AgentError(f"the service {install.service} has just been changed")
    if staged and sha256_of(Path(staged.path)) != staged.sha256:
        raise AgentError(f"{staged.path} was changed after it was staged")
    found = preflight(Subject(install, step.version if staged else "", staged, step.config, endpoints))
    for finding in found.findings:
        if finding.result in (Result.FAIL, Result.DEFERRED):
            raise AgentError(f"{finding.name}: {finding.finding}", finding.remedy)
    process = find_process(install, service_for(install.init, install.service).state().pid)
    if process is None or found.running is None:
        raise AgentError("k0s has just stopped")
    change = file_change(install, step.config or {})
    config = Path(install.config_file) if install.config_file and change else None
    text = patched_text(config, change) if config else None
    migrates = bool(
        staged and uses_etcd(install) and point_of_no_return(found.running.etcd, staged.components.etcd)
    )
    with Client(install.kubeconfig, lambda: (*endpoints, *known_api_servers(install))) as client:
        baseline = take_baseline(install, client)
    return Before(
        components=found.running,
        process=process,
        kept=placement.keep(Path(install.binary), process.exe, config if text is not None else None),
        baseline=baseline,
        config_text=text,
        migrates=migrates,
        etcd_peers=tuple(member.peer_url for member in etcd_view(install).members) if migrates else (),
    )
