"""Changing k0s's version: its binary, and the containerd drop-ins that must change with it."""

from pathlib import Path

from msgspec.structs import replace

from agent.api.host import Step
from agent.host.downloads.kept import remember
from agent.host.files import dropins, placement
from agent.host.state.journal import Attempt, Before
from agent.host.state.observation import Running
from agent.host.work import nothing
from agent.host.work.ondisk import OnDisk, compare
from agent.k0s.etcd import etcd_view
from agent.k0s.hazards import point_of_no_return
from agent.k0s.settings import etcd_data_dir, uses_etcd

shortfall = nothing.shortfall


def in_effect(step: Step, running: Running, switched: bool) -> bool:
    return step.version in ("", running.version)


def keep(attempt: Attempt, before: Before) -> Before:
    """Save the running binary for a rollback, and note whether the new version migrates etcd.

    The binary is saved even if the version stays the same, since the file at its path may be a different one.
    """
    install, old = attempt.install, before.components
    # A k0s that is being repaired may exit at any moment, so use its file rather than its process's executable.
    exe = before.process.exe if before.process and not attempt.step.repair else Path(install.binary)
    kept = placement.keep_binary(Path(install.binary), exe)
    before = replace(before, kept=replace(before.kept, sha256=kept.sha256, binary=kept.binary))
    if attempt.staged is None:
        return before
    new = attempt.staged.components
    remember(Path(install.binary), kept, old, new, attempt.last_good)
    migrates = bool(uses_etcd(install) and point_of_no_return(old.etcd, new.etcd))
    peers = tuple(member.peer_url for member in etcd_view(install).members) if migrates else ()
    return replace(
        before,
        migrates=migrates,
        etcd_peers=peers,
        etcd_data=etcd_data_dir(install) if len(peers) == 1 else "",
        drop_ins=dropins.swaps_for(install, old.k0s, new.k0s),
    )


def apply(attempt: Attempt, before: Before) -> None:
    # Power may fail between these steps. With the wrong drop-ins, the newer k0s refuses to start, but the
    # older k0s would run pods without them. So the order ensures that the older k0s never has the wrong ones.
    dropins.install(swap for swap in before.drop_ins if not swap.supplied)
    if attempt.staged:
        placement.install_binary(Path(attempt.install.binary), Path(attempt.staged.path))
    dropins.install(before.drop_ins)


def on_disk(attempt: Attempt, before: Before) -> OnDisk:
    old, swaps = before.kept.sha256, before.drop_ins
    file = compare(attempt.install.binary, old, attempt.staged.sha256 if attempt.staged else old)
    is_old, is_new = all(map(dropins.is_old, swaps)), all(map(dropins.is_new, swaps))
    return OnDisk(file.old and is_old, file.new and is_new, file.foreign)


def undo(attempt: Attempt, before: Before) -> None:
    dropins.restore(swap for swap in before.drop_ins if swap.supplied or attempt.local)
    placement.restore_binary(Path(attempt.install.binary), before.kept)
    dropins.restore(before.drop_ins)
