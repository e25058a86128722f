"""Converts an Autopilot UpdateConfig to an Upgrade that follows the same release channel."""

import re
from typing import Any

from msgspec import field
from msgspec.structs import replace

from agent.api import constraints
from agent.api.errors import BadInput
from agent.api.meta import Data, Json, Metadata
from agent.api.units import seconds
from agent.api.upgrade import Follow, Upgrade, UpgradeSpec, Window, Workers
from agent.api.validation import checked
from agent.cli.files.autopilot import Targets, hosts_of
from agent.runtime.documents import convert

_OFFICIAL = "https://updates.k0sproject.io"
_DAY = 24 * 60


class _Periodic(Data):
    days: tuple[str, ...] = ()
    start_time: str = ""
    length: str = ""


class _Strategy(Data):
    type: str = ""
    cron: str = ""
    periodic: _Periodic = _Periodic()


class _Update(Data):
    targets: Targets = Targets()
    forceupdate: bool = False


class _Command(Data):
    update: _Update | None = field(default=None, name="k0supdate")
    airgapupdate: Json | None = None


class _PlanSpec(Data):
    commands: tuple[_Command, ...] = ()


class _Spec(Data):
    channel: str = "stable"
    update_server: str = _OFFICIAL
    upgrade_strategy: _Strategy = _Strategy()
    plan_spec: _PlanSpec = _PlanSpec()


class _UpdateConfig(Data):
    api_version: str
    kind: str
    spec: _Spec = _Spec()
    metadata: Json = {}
    status: Any = None


def upgrade_for_config(source: str, document: Json) -> tuple[Upgrade, list[str]]:
    """Return the Upgrade for an UpdateConfig, and warnings about how the two differ."""
    config, warnings = convert(document, _UpdateConfig, source), list[str]()
    try:
        spec = checked(_spec(config.spec, warnings))
    except BadInput as error:
        raise BadInput(f"{source}: {error.cause}", error.remedy) from None
    name = config.metadata.get("name")
    warnings.append("Delete the UpdateConfig before you apply this, or both will upgrade the cluster.")
    valid = isinstance(name, str) and constraints.NAME.fits(name)
    return Upgrade(Metadata(str(name) if valid else "autopilot"), spec), warnings


def _spec(config: _Spec, warnings: list[str]) -> UpgradeSpec:
    commands = config.plan_spec.commands
    updates, bundles = (
        [e.update for e in commands if e.update],
        any(e.airgapupdate is not None for e in commands),
    )
    if bundles and not updates:
        raise BadInput("it has only an airgapupdate, and spec.follow always changes k0s too")
    spec = UpgradeSpec(
        follow=_follow(config, bundles, warnings), windows=_windows(config.upgrade_strategy, warnings)
    )
    # An Upgrade without a window is paused, or it would restart hosts at hours when Autopilot never did.
    spec = replace(spec, paused=not spec.windows)
    if not updates:
        return spec
    if updates[1:]:
        warnings.append("Only the first k0supdate is carried over.")
    if updates[0].forceupdate:
        warnings.append("forceupdate is not carried over: the checks always run.")
    targets = updates[0].targets
    return replace(
        spec, hosts=hosts_of(targets, warnings), workers=Workers(targets.workers.limits.concurrent)
    )


def _follow(config: _Spec, bundles: bool, warnings: list[str]) -> Follow:
    server, channel = (config.update_server or _OFFICIAL).rstrip("/"), config.channel.strip("/") or "stable"
    server = server if "://" in server else f"https://{server}"
    minor = re.search(r"(?:^|/)v?([0-9]+\.[0-9]+)$", channel)
    if not minor:
        warnings.append(
            f"The channel {channel} names no minor, so the Upgrade stays on the one that the cluster runs. "
            "To go to another, set spec.follow.minor."
        )
    warnings.append("A release is taken after a soak of 72h, where Autopilot has none. See spec.follow.soak.")
    follow = Follow(minor[1] if minor else None)
    if server == _OFFICIAL:
        warnings.append(f"{_OFFICIAL} ends at k0s 1.29, so the Upgrade reads k0s's own list of releases.")
        if bundles:
            warnings.append("airgapupdate is not carried over, since that list names no bundles.")
        return follow
    warnings.append(
        "The Secret update-server-token is not read. If the server needs a token, give it in "
        "downloads.credentials on each controller."
    )
    return replace(follow, url=f"{server}/{channel}/index.yaml", bundles=bundles)


def _windows(strategy: _Strategy, warnings: list[str]) -> tuple[Window, ...]:
    if strategy.type != "periodic":
        warnings.append(
            "The cron schedule is not carried over, so the Upgrade is paused: add spec.windows, and set "
            "spec.paused to false. "
            "The server must have an index.yaml, which the cron strategy does not read."
        )
        return ()
    period = strategy.periodic
    if not (constraints.START.fits(period.start_time) and constraints.DURATION.fits(period.length)):
        raise BadInput("upgradeStrategy.periodic needs a startTime such as 13:00, and a length such as 2h")
    # k0s's own documentation writes days in the plural, such as `Tuesdays`.
    days = tuple(day.removesuffix("s") for day in period.days)
    if days != period.days:
        warnings.append("Autopilot passes over a day with an `s` at its end. The window opens on it too.")
    hours, minutes = map(int, period.start_time.split(":"))
    end = hours * 60 + minutes + -int(-seconds(period.length) // 60)
    if end > _DAY:
        warnings.append("The window ends at midnight, as Autopilot's does whatever its length.")
    warnings.append("Autopilot's window is by the controller's clock. This one is in UTC: set its timeZone.")
    end = min(end, _DAY)
    return (Window(period.start_time, f"{end // 60:02}:{end % 60:02}", days or None),)
