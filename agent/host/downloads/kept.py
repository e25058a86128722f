"""Keeps the previous k0s binary and the last good one, for a rollback, and removes all other staged files.

The `.previous` file of `placement` cannot serve this purpose. Every attempt replaces that file, even an
attempt that fails or that only changes the config.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.host import KeptStatus, Step
from agent.api.meta import Data, unknown_format
from agent.host.decide.preparation import binaries_ahead
from agent.host.downloads.names import (
    SavedProofs,
    bundle_file,
    images_folder,
    kept_file,
    obsolete,
    partial_file,
    placed_in,
    staged_file,
)
from agent.host.files import placement
from agent.host.state.journal import run_of
from agent.host.state.values import Kept, Staged
from agent.k0s.containerd import lost_containers
from agent.k0s.install import Components, Install
from agent.k0s.settings import uses_etcd
from agent.k0s.skew import controllers_fit
from agent.k0s.version import Minor, Version, is_older
from agent.runtime.files import read_bounded, sha256_of, write_durably

FORMAT = 1
_LARGEST = 1 << 20


class KeptBinary(Data, frozen=True):
    # The kept file in the staging folder or, if the binary was a symlink, the symlink's target.
    path: str
    sha256: str
    # The versions that this binary reported, and those reported by the binary that was to replace it.
    components: Components
    successor: Components


class _Header(Data, frozen=True):
    format: int = FORMAT


class Record(_Header, frozen=True):
    # Up to two entries, newest first. If the upgrade away from the newest fails, that binary is still the
    # running one, and the second entry is the one to roll back to.
    entries: tuple[KeptBinary, ...] = ()
    last_good: KeptBinary | None = None


def record_file(binary: Path) -> Path:
    return placement.staging_folder(binary) / "kept.json"


def remember(
    binary: Path, kept: Kept, running: Components, incoming: Components | None, last_good: str | None = None
) -> None:
    """Record the running k0s as a binary to roll back to. Call this after `placement.keep_binary`.

    `incoming` describes the binary that is about to replace it. If there is none, nothing is recorded.
    """
    if incoming is None:
        return
    if refusal := newer_record(binary):
        raise refusal
    previous, path = Path(kept.binary), kept_file(binary, kept.sha256)
    record, going_back = _load_record(binary), is_older(incoming.k0s, running.k0s)
    older = [each for each in record.entries if each.components.k0s != running.k0s]
    with placement.explained(f"keep {binary} for a rollback"):
        if previous.is_symlink():
            path = (binary.parent / previous.readlink()).resolve()
        else:
            placement.add_hard_link(previous, path)
        entries = (KeptBinary(str(path), kept.sha256, running, incoming), *older[:1])
        known = filter(None, (*entries, record.last_good))
        good = next((each for each in known if each.components.k0s == last_good), record.last_good)
        if record.last_good and is_older(record.last_good.components.k0s, incoming.k0s) and going_back:
            # Keep the last good binary. A controller rolls back one minor version at a time, so this
            # downgrade may be only the first step towards it.
            good = record.last_good
        write_durably(record_file(binary), msgspec.json.encode(Record(FORMAT, entries, good)), 0o644)


def newer_record(binary: Path) -> AgentError | None:
    """Return the reason not to replace the binary if a newer agent wrote `kept.json`, whose entries would be lost."""
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        stored = msgspec.json.decode(read_bounded(record_file(binary), _LARGEST), type=_Header).format
        if stored > FORMAT:
            return unknown_format(str(record_file(binary)), stored, FORMAT)
    return None


def _load_record(binary: Path) -> Record:
    """Read the list of the old k0s binaries that are kept for a rollback. It is empty if it cannot be read."""
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        record = msgspec.json.decode(read_bounded(record_file(binary), _LARGEST), type=Record)
        return record if record.format == FORMAT else Record()
    return Record()


def previous_binary(binary: Path, running: str) -> KeptBinary | None:
    """Return the binary that ran before version `running`. After a rollback, that is the newer version."""
    return _previous_entry(_load_record(binary), running)


def last_good_version(binary: Path) -> str | None:
    """Return the host's last good version, as the coordinator named it when the binary was last replaced."""
    entry = _load_record(binary).last_good
    return entry.components.k0s if entry else None


def _previous_entry(record: Record, running: str) -> KeptBinary | None:
    """The newest kept binary whose version is not `running`, or None if there is none or its file is gone."""
    entry = next((each for each in record.entries if each.components.k0s != running), None)
    return entry if entry and Path(entry.path).is_file() else None


def files_to_keep(binary: Path, running: str) -> set[Path]:
    """Return the files that a clean-up must keep for rollbacks.

    While k0s is down, `running` is empty and either entry could be the rollback target, so both are kept.
    """
    record = _load_record(binary)
    if not record.entries and record_file(binary).exists():
        # The record is unreadable, perhaps because a newer agent wrote it, so keep every kept binary.
        return {record_file(binary), *record_file(binary).parent.glob("kept-*")}
    entries = (_previous_entry(record, running),) if running else record.entries
    return {
        record_file(binary),
        *(kept_file(binary, each.sha256) for each in (*entries, record.last_good) if each),
    }


def older_binaries(binary: Path, running: str) -> list[KeptBinary]:
    """Return the kept binaries that are older than `running`: the previous one first, then the last good one."""
    return _older_entries(_load_record(binary), running)


def _older_entries(record: Record, running: str) -> list[KeptBinary]:
    """The kept binaries that are older than `running` and still on disk: the previous one, then the last good one."""
    entries = filter(None, (_previous_entry(record, running), record.last_good))
    usable = (
        each for each in entries if is_older(each.components.k0s, running) and Path(each.path).is_file()
    )
    return list({each.components.k0s: each for each in usable}.values())


def all_kept(install: Install, running: str) -> list[KeptStatus]:
    """Return the status of each binary that the host can roll back to.

    This runs no program, so the host's loop can call it on every pass.
    """
    with suppress(OSError):
        record = _load_record(Path(install.binary))
        return [_status(each, record, install, running) for each in _older_entries(record, running)]
    return []


def reported_kept(install: Install, running: str) -> list[KeptStatus]:
    """Like `all_kept`, but allows for reaching the last good version in two rollbacks.

    If a direct rollback to that version is dangerous and one to the previous version is safe, the danger
    reported is that of the second rollback, from the previous version to the last good one.
    """
    match all_kept(install, running):
        case [between, last] if last.danger and not between.danger:
            if second_step := kept_status(install, between.version, last.version):
                return [between, replace(last, danger=second_step.danger)]
            return [between, last]
        case found:
            return found


def kept_status(install: Install, running: str, version: str | None = None) -> KeptStatus | None:
    """Return the status of the kept `version`. The default is the version that a rollback of this host leads to."""
    return next((each for each in all_kept(install, running) if version in (None, each.version)), None)


def _status(entry: KeptBinary, record: Record, install: Install, running: str) -> KeptStatus:
    """Describe a kept binary for the Host's status, with any danger or side effect of rolling back to it."""
    now, then = Version.parse(running), Version.parse(entry.components.k0s)
    danger = _etcd_danger(entry, record, running)
    danger = danger if danger and _may_run_etcd(install) else None
    if not danger and install.role.controls and not controllers_fit(then.minor, now.minor):
        danger = f"a controller goes back one minor at a time, so take it to the one before {now.minor} first"
    caveat = lost_containers(now, then)
    return KeptStatus(
        entry.components.k0s, danger or "", caveat if caveat and install.runs_containerd else ""
    )


def _etcd_danger(entry: KeptBinary, record: Record, running: str) -> str | None:
    """Why the kept binary's etcd may be unable to open the data of the running k0s. None if it can."""
    old = Minor.of(entry.components.etcd)
    # Use only an entry whose successor is the running version: someone may have installed another k0s since.
    known = (each.successor for each in (entry, *record.entries) if each.successor.k0s == running)
    new = next((Minor.of(each.etcd) for each in known), None)
    if old is None or new is None:
        return f"it is not known whether the etcd of {entry.components.k0s} can open the data of {running}"
    return f"etcd has moved from {old} to {new}, and {old} may not open its data" if old != new else None


def _may_run_etcd(install: Install) -> bool:
    """Whether k0s runs etcd on this host. A controller whose k0s.yaml cannot be read is assumed to."""
    if not install.role.controls:
        return False
    changed = 0
    with suppress(OSError):
        changed = Path(install.config_file or "").stat().st_mtime_ns
    return _config_has_etcd(msgspec.json.encode(install), changed)


@lru_cache(maxsize=1)
def _config_has_etcd(install: bytes, changed: int) -> bool:
    """Whether k0s manages etcd on this host, given its `Install` as JSON, which can serve as a cache key.

    Parsing YAML is slow, so the answer is cached until k0s.yaml's mtime, `changed`, is different.
    """
    try:
        return uses_etcd(msgspec.json.decode(install, type=Install))
    except AgentError:
        return True


def stage_kept(binary: Path, running: str, version: str | None = None, sha256: str | None = None) -> Staged:
    """Stage a kept binary for installation. It must match `version` and `sha256`, if those are given.

    No signature is required, since this host has run the binary before.
    """
    kept = older_binaries(binary, running)
    entry = next((each for each in kept if version in (None, each.components.k0s)), None)
    if entry is None:
        has = f"only {' and '.join(each.components.k0s for each in kept)}" if kept else "no older binary"
        move = f"{running} to {version} is a downgrade, and " if version else ""
        raise BadInput(
            f"{move}this host has kept {has}", "A host goes back only to a binary that it has kept."
        )
    name = f"the kept {entry.components.k0s}"
    if sha256 and sha256.lower() != entry.sha256:
        raise BadInput(
            f"{name} has SHA-256 {entry.sha256}, but the Upgrade asks for {sha256}",
            "Correct the checksum, or leave the binary out: a host goes back only to the file that it ran.",
        )
    path = kept_file(binary, entry.sha256)
    with placement.explained(f"prepare {name}"):
        if Path(entry.path) != path:
            placement.add_copy(Path(entry.path), path)
        if (found := sha256_of(path, check_ctime=True)) != entry.sha256:
            raise BadInput(
                f"{name} was changed: {entry.path} has SHA-256 {found}, not {entry.sha256}",
                "Put the original file back there.",
            )
        return Staged(str(path), entry.sha256, path.stat().st_size, entry.components)


def tidy(install: Install, step: Step | None, running: str) -> None:
    """Remove all staged files except those that the host's current step names or that a rollback needs.

    `running` is the running k0s version, and is empty while k0s is down.
    """
    binary, images = Path(install.binary), images_folder(install.data_dir)
    wanted = _files_of_step(install, step, running) if step else {}
    if wanted is None:
        return
    with suppress(OSError):
        keep = files_to_keep(binary, running).union(*wanted.values())
        for beside in (binary, images):
            placement.prune(beside, {str(path) for path in keep})
        if running:
            _remove_obsolete_bundles(install, running, wanted)


def _files_of_step(install: Install, step: Step, running: str) -> dict[str, set[Path]] | None:
    """The files that staging writes for each of the step's downloads, by the download's SHA-256.

    Returns None until every checksum is known, since any staged file could turn out to be a wanted one.
    """
    binary, images = Path(install.binary), images_folder(install.data_dir)
    downloads = [(source, binary) for _, source in binaries_ahead(step, running)]
    downloads += [(source, images) for source in step.bundles]
    files: dict[str, set[Path]] = {}
    for source, beside in downloads:
        proof = SavedProofs(source, run_of(step), placement.staging_folder(beside))
        if (sha256 := proof.known_sha256()) is None:
            return None
        bundles = [bundle_file(install, sha256, unsigned) for unsigned in (False, True)]
        paths = [staged_file(binary, sha256)] if beside == binary else bundles
        proofs = (proof.sum_file, proof.signature_file(sha256))
        files.setdefault(sha256, set()).update(paths, map(partial_file, paths), proofs)
    return files


def _remove_obsolete_bundles(install: Install, running: str, wanted: Collection[str]) -> None:
    """Delete the image bundles of k0s versions that the host neither runs nor can roll back to.

    `wanted` has the SHA-256 of each download that the current upgrade needs. Those bundles stay.
    """
    binary, images = Path(install.binary), images_folder(install.data_dir)
    kept = filter(None, (previous_binary(binary, running), *older_binaries(binary, running)))
    for each in obsolete(placed_in(images), (running, *(each.components.k0s for each in kept))):
        if each.sha256 not in wanted:
            (images / each.name).unlink()
