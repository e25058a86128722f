"""Checks that the service would start the k0s that runs now, from a file that can be replaced."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from agent.api.errors import AgentError
from agent.host.checks.context import Context, NotChecked, Verdict, combined, failed, passed, warning
from agent.host.downloads.kept import newer_record
from agent.host.files.placement import cannot_replace
from agent.k0s.commands import components
from agent.k0s.discovery import remember_command
from agent.k0s.flags import differences, parse_flags
from agent.k0s.install import Install, absolute
from agent.k0s.process import command_line, start_time
from agent.k0s.settings import first_document, setting
from agent.runtime.files import sha256_of

_AGENT_UNIT = "k0s-agent.service"


def service(context: Context) -> Verdict:
    """Check that the init system controls the running k0s, and would start the same binary again.

    A host that is rolling back from a failed release (`repair`) need not have a running k0s.
    """
    install = context.install
    of_the_process = () if context.subject.repair else (_stale_pid, _not_running, _other_binary)
    found = [check(context) for check in (*of_the_process, _tied_agent)]
    verdicts = [*filter(None, found), *map(warning, install.warnings)]
    return combined(verdicts) if verdicts else passed(f"{install.service} runs {install.binary}")


def _not_running(context: Context) -> Verdict | None:
    """Fail unless k0s runs as the service's own process, and that process answers on the status socket."""
    name, state, process = context.install.service, context.service_state(), context.found_process()
    if process is None:
        exited = f" (last: {state.exit})" if state.exit else ""
        return failed(
            f"the service {name} is not running k0s{exited}",
            f"Start {name}. If it does not stay up, see its log.",
        )
    if state.changing:
        return failed(f"{name} is being started or stopped", "Wait until that has finished.")
    if state.pid != process.pid:
        return failed(
            f"k0s runs as process {process.pid}, which {name} does not control",
            f"Stop that process, and start {name}.",
        )
    try:
        answers_as = context.status().pid
    except AgentError as error:
        if context.install.role.runs_kubelet:
            try:
                context.answering()
            except NotChecked as reason:
                # k0s calls the API, with no timeout, before it answers on its status socket.
                return warning(f"the status socket was not checked: {reason}")
        return failed(error.cause, error.remedy)
    if answers_as != process.pid:
        return failed(
            f"process {answers_as} answers on the status socket, but {name} runs process {process.pid}",
            "Stop the other k0s.",
        )
    return None


def _tied_agent(context: Context) -> Verdict | None:
    """Fail if systemd would stop the agent together with k0s."""
    if _AGENT_UNIT not in context.dependents():
        return None
    return failed(
        f"stopping {context.install.service} would stop the agent too, and nothing would start k0s again",
        f"Remove the Requires=, BindsTo= or PartOf= that ties {_AGENT_UNIT} to it.",
    )


def _other_binary(context: Context) -> Verdict | None:
    """Check that the file which the service would start is the running binary, or the staged one."""
    install, process, staged = context.install, context.found_process(), context.subject.staged
    binary = Path(install.binary)
    if not binary.is_file():
        remedy = "Put the k0s binary there."
        if process:
            remedy = f"Put the running binary back, for example with `cp {process.exe} {binary}`."
        return failed(f"{install.service} runs {binary}, which does not exist", remedy)
    if process is None or binary.samefile(process.exe):
        return None
    if context.service_state().needs_reload and command_line(process)[:1] != [install.binary]:
        return failed(
            f"{install.service} now names {binary}, but systemd would still start another file",
            "Run `systemctl daemon-reload`.",
        )
    if sha256_of(binary, check_ctime=True) in (sha256_of(process.exe), staged and staged.sha256):
        return None
    if staged is None and context.subject.version and components(binary).k0s == context.subject.version:
        return warning(
            f"{binary} is {context.subject.version} already, but k0s has not been restarted with it"
        )
    return failed(
        f"{binary} is not the binary that runs, so something else has changed it or the service",
        f"Put the running binary back there. If you meant the change, restart {install.service} yourself.",
    )


def _stale_pid(context: Context) -> Verdict | None:
    """Check for a stale pid in k0s's runtime config.

    Up to 1.31, k0s will not start while any process has that pid.
    """
    path = context.install.run_dir / "k0s.yaml"
    process = context.found_process()
    # If the file, the pid or its process is missing, nothing blocks the start.
    with suppress(AgentError, psutil.Error):
        pid = setting(first_document(path), "spec", "pid")
        if isinstance(pid, int) and pid > 0 and not (process and process.pid == pid):
            return failed(
                f"{path} records process {pid}, which is now {psutil.Process(pid).name()}, "
                "so k0s may claim to be running already",
                f"Delete {path}. Leave that process alone.",
            )
    return None


def flags(context: Context) -> Verdict:
    """Check that a restart would start k0s with the flags that it runs with now.

    A change of the role, the data directory or the Node's name fails. Any other difference is a warning.
    """
    install = context.install
    if not (args := command_line(context.process())):
        raise NotChecked("k0s is not running")
    changes = "; ".join(differences(install.args, args))
    verdicts = _computed(context) if install.computed_by else []
    unit, running = _identity(install, install.args), _identity(install, args[1:])
    if moved := [what for what in unit if unit[what] != running[what]]:
        finding = f"a restart would change this host's {' and '.join(moved)}: {changes}"
        remedy = f"Undo that edit of {install.service}, or restart it yourself first."
        verdicts.append(failed(finding, remedy))
    elif changes:
        finding = f"a restart would apply other flags: {changes}"
        verdicts.append(warning(finding, f"If you did not mean that, undo the edit of {install.service}."))
    if context.service_state().needs_reload:
        finding = (
            f"systemd has not loaded the latest edit of {install.service}, and would start the older unit"
        )
        verdicts.append(warning(finding, "Run `systemctl daemon-reload`."))
    return combined(verdicts) if verdicts else passed("k0s runs with the flags that the service has")


def _computed(context: Context) -> list[Verdict]:
    """For a service that computes its command, check that the files involved are unchanged since k0s started.

    The known flags come from the running k0s, so only the files' age can show that a restart would differ.
    """
    install, started = context.install, start_time(context.process())
    if edited := [path for path in install.computed_by if _changed_since(path, started)]:
        finding = (
            f"{edited[0]} was changed after k0s started, "
            "so the agent cannot tell which flags a restart would use"
        )
        return [failed(finding, f"Restart {install.service} yourself first.")]
    try:
        remember_command(install)
    except AgentError as error:
        return [failed(error.cause, error.remedy)]
    return [
        passed(f"the files that compute the flags of {install.service} have not changed since k0s started")
    ]


def _changed_since(path: str, moment: float) -> bool:
    try:
        # Use the ctime, since a copy or a package can preserve an old mtime.
        return os.stat(path).st_ctime > moment
    except OSError:
        return True


def _identity(install: Install, args: Sequence[str]) -> dict[str, object]:
    """The role, data directory and Node name that `args` give this host. A restart must change none of them."""
    parsed = parse_flags(args)
    single = parsed.values.get("single") == "true"
    kubelet = parsed.command == "worker" or single or parsed.values.get("enable-worker") == "true"
    data_dir = absolute(install.directory, parsed.data_dir)
    override = parsed.kubelet_args.get("--hostname-override")
    return {
        "role": (parsed.command, single, kubelet),
        "data directory": os.path.realpath(data_dir),
        "Node name": (override or install.hostname).lower() if install.role.runs_kubelet else "",
    }


def placement(context: Context) -> Verdict:
    """Check that the k0s binary can be replaced where it is installed."""
    binary = Path(context.install.binary)
    if obstacle := cannot_replace(binary) or newer_record(binary):
        # A restart with no version change does not replace the binary, so it gets only a warning.
        return (failed if context.subject.version else warning)(obstacle.cause, obstacle.remedy)
    return passed(f"{binary} can be replaced")
