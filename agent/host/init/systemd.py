"""Starts, stops and watches a service through systemctl."""

from agent.api.errors import AgentError
from agent.host.init.programs import describe_exit, run
from agent.host.init.redact import last_lines
from agent.host.init.service import ServiceState

_TIMEOUT = 10
_PROPERTIES = (
    "ActiveState,SubState,Job,MainPID,ExecMainCode,ExecMainStatus,NeedDaemonReload,"
    "ConditionResult,ConditionTimestampMonotonic"
)


class SystemdService:
    def __init__(self, name: str) -> None:
        self._unit = f"{name}.service"
        # systemd forgets how the process exited as soon as it respawns it.
        self._exit = ""

    def state(self) -> ServiceState:
        shown = self._show()
        phase = shown.get("ActiveState", "")
        has_job = shown.get("Job", "") not in ("", "0")
        self._exit = _exit_of(shown) or self._exit
        return ServiceState(
            # Deactivating with no job is the clean-up after a crash, on the way to a respawn.
            active=phase not in ("inactive", "failed") and not (phase == "deactivating" and has_job),
            changing=has_job or (phase in ("activating", "deactivating") and not _awaits_respawn(shown)),
            pid=int(shown.get("MainPID") or 0) or None,
            exit=self._exit,
            needs_reload=shown.get("NeedDaemonReload") == "yes",
        )

    def start(self) -> None:
        shown = self._show()
        if shown.get("ActiveState") == "failed":
            # Otherwise a start limit that was hit refuses this start too.
            self._systemctl("reset-failed")
        # `start` would sit out RestartSec, which is two minutes in the units of older k0s releases.
        self._systemctl("restart" if _awaits_respawn(shown) else "start", "--no-block")
        self._exit = ""

    def stop(self) -> None:
        self._systemctl("stop", "--no-block")

    def last_log(self, lines: int) -> tuple[str, ...]:
        options = (f"--unit={self._unit}", f"--lines={lines}", "--output=cat", "--no-pager", "--quiet")
        try:
            return last_lines(run("journalctl", *options, timeout=_TIMEOUT).out, lines)
        except AgentError:
            return ()

    def _show(self) -> dict[str, str]:
        lines = self._systemctl("show", f"--property={_PROPERTIES}").splitlines()
        return {key: value for key, _, value in (line.partition("=") for line in lines)}

    def _systemctl(self, verb: str, *options: str) -> str:
        finished = run("systemctl", verb, *options, self._unit, timeout=_TIMEOUT)
        if finished.status:
            raise AgentError(
                f"`systemctl {verb} {self._unit}` failed: {finished.complaint}",
                f"See `systemctl status {self._unit}`.",
            )
        return finished.out


def _awaits_respawn(shown: dict[str, str]) -> bool:
    return shown.get("SubState", "").startswith("auto-restart")


def _exit_of(shown: dict[str, str]) -> str:
    if shown.get("ConditionResult") == "no" and shown.get("ConditionTimestampMonotonic", "0") != "0":
        return "not started, because a condition of the unit is not met"
    status = int(shown.get("ExecMainStatus") or 0)
    # The codes are those of waitid(2): exited, killed, dumped core.
    match shown.get("ExecMainCode"):
        case "1":
            return describe_exit(status)
        case "2" | "3":
            return describe_exit(-status)
    return ""
