"""One worker on its way from 1.33 to 1.34, and shorthand for what can be seen of it."""

from msgspec.structs import replace

from agent.api.host import Role, Source, Step
from agent.host.state.journal import Attempt, AttemptState, Before
from agent.host.state.observation import Facts
from agent.host.state.values import Baseline, Kept, Staged
from agent.k0s.init.service import ServiceState
from agent.k0s.install import Components, Install, Process

BOOT = "first boot"
BEGAN = 1000.0
OLD, NEW, THIRD = (Process(pid, BOOT, started) for pid, started in ((10, 5.0), (20, 999.0), (30, 999.5)))

UP = ServiceState(active=True, pid=10)
DOWN = ServiceState(active=False)
STOPPING = ServiceState(active=False, changing=True)
STARTING = ServiceState(active=True, changing=True)
RESPAWNING = ServiceState(active=True, exit="exit status 1")

# No path exists, so that no test can touch a real k0s.
INSTALL = Install(
    init="systemd",
    service="k0sworker",
    role=Role.WORKER,
    binary="/nonexistent/k0s",
    args=("worker",),
    data_dir="/nonexistent/data",
    config_file=None,
    hostname="w1",
    node_name="w1",
    run_directory="/nonexistent/run",
)
STEP = Step("step-1", "k0s", 1, "v1.34.3+k0s.0", Source("https://mirror.example/k0s", "b" * 64))
STAGED = Staged("/nonexistent/staged", "b" * 64, 100, Components("v1.34.3+k0s.0", "v1.34.3", "3.6.5"))
BEFORE = Before(
    Components("v1.33.8+k0s.1", "v1.33.8", "3.5.27"), OLD, Kept("a" * 64, "/nonexistent/previous"), Baseline()
)
MIGRATING = replace(BEFORE, migrates=True)


def at(state, **changes):
    """An attempt that entered this state at BEGAN, and got there without trouble."""
    attempt = Attempt(STEP, 300, 90, INSTALL, STAGED, BOOT, BEGAN, state)
    if state is not AttemptState.CHECK:
        attempt = replace(attempt, before=BEFORE, outgoing=OLD)
    if state in (AttemptState.VERIFY, AttemptState.VERIFY_OLD, AttemptState.PROBATION):
        attempt = replace(attempt, incoming=NEW, starts=1)
    attempt = replace(attempt, **changes)
    assert attempt.going_back or not attempt.failure, "only a rollback has a failure"
    return attempt


def seen(after=0, service=UP, process=None, files="old", boot=BOOT, **more):
    """The facts, some seconds after BEGAN. `files` is old, new, mixed or both."""
    old, new = files in ("old", "both"), files in ("new", "both")
    return Facts(BEGAN + after, boot, service, process, old_files=old, new_files=new, **more)


def gist(move):
    """Where a move leads, and what it does or waits for: `Stop STOP`, `StartOld`, `RolledBack`."""
    act = move.effect.name if move.effect else move.wait and f"waits:{move.wait.code}"
    return " ".join(filter(None, [move.outcome or move.attempt.state, act]))


def table(cases):
    """Arguments for `parametrize`, from a dict whose keys are the ids."""
    return {"argvalues": list(cases.values()), "ids": list(cases)}
