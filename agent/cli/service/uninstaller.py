"""`k0s-agent uninstall`: removes the agent from this host.

It refuses while the host holds a slot (permission to be down), since k0s may then be in mid-restart.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

from agent.api.errors import AgentError
from agent.api.kinds import HOST, LEASE, NODE
from agent.api.meta import NAMESPACE
from agent.api.slots import LEASE_NAME, node_mark, read_ledger
from agent.cli.host.saved import saved_endpoints
from agent.cli.output import note
from agent.cli.service import installer
from agent.host.act.placement import release_reserve, staging_folder
from agent.host.state.journal import load_journal
from agent.k0s.install import Install, find_install
from agent.kube.client import Client, ignoring
from agent.runtime import paths

# Only the OpenRC service logs to this directory.
_LOG_DIR = "var/log/k0s-agent"


def uninstall(purge: bool, force: bool) -> str:
    """Remove the service and the staged files, and return a message that says what was done."""
    k0s = _k0s()
    if not force:
        _refuse_if_in_slot(k0s)
    init = installer.running_init()
    if init and installer.has_service(init):
        installer.run(init.stop, init)
        try:
            # Check again: the daemon may have accepted an order to restart k0s just before it was stopped.
            if not force:
                _refuse_if_in_slot(k0s)
        except BaseException:
            installer.run(init.restart, init)
            raise
    for each in installer.INITS.values():
        for path in (each.enabled, each.installed):
            (installer.ROOT / path).unlink(missing_ok=True)
    if init and init.reload:
        installer.run(init.reload, init)

    if k0s and (purge or not _unfinished_switch()):
        _remove_staged(k0s)
    if not purge:
        _remove(paths.RUN_DIR)
        return f"k0s-agent's service is removed. {paths.STATE_DIR} and {paths.CONFIG_FILE.parent} are kept."
    _remove(paths.RUN_DIR, paths.STATE_DIR, paths.CONFIG_FILE.parent, installer.ROOT / _LOG_DIR)
    return "k0s-agent's service, state and config are removed."


def _k0s() -> Install | None:
    try:
        return find_install()
    except AgentError:
        return None


def _refuse_if_in_slot(k0s: Install | None) -> None:
    if reason := _unfinished_switch() or (k0s and _slot_in_cluster(k0s)):
        raise AgentError(
            f"not removing the agent, since nothing could then finish or undo a restart of k0s: {reason}",
            "See `agentctl status`, and wait for this host's turn to end. --force overrides this.",
        )


def _unfinished_switch() -> str:
    """Describe the unfinished restart in the journal, or why the journal is unreadable. Otherwise return ""."""
    try:
        journal = load_journal(paths.JOURNAL_FILE)
    except AgentError as error:
        return error.cause
    return f"this host holds a slot, and is in {journal.state}" if journal.attempt else ""


def _slot_in_cluster(k0s: Install) -> str:
    """Return the cluster's evidence that this host holds a slot, or "" if there is none.

    If the cluster cannot be read, only warn. A cluster that is gone must not block uninstalling from a host
    whose journal shows no work in progress.
    """
    with Client(k0s.kubeconfig, saved_endpoints, timeout=3) as client:
        try:
            return next(_signs_of_slot(client, k0s), "")
        except AgentError as error:
            note(f"warning: going by the journal alone, since the cluster cannot be asked: {error.cause}")
            return ""


def _signs_of_slot(client: Client, k0s: Install) -> Iterator[str]:
    with ignoring(403):
        if (host := client.get(HOST, k0s.name, NAMESPACE)) and not host.spec.order.closed:
            yield f"this host holds a slot, and order {host.spec.order.id} is open"
    # A worker may not read the coordinator's Lease, but an annotation on its Node also shows an open slot.
    with ignoring(403):
        if (node := client.get(NODE, k0s.name)) and not node_mark(node).closed:
            yield "this host holds a slot, as its Node's mark shows"
    with ignoring(403):
        lease = client.get(LEASE, LEASE_NAME, NAMESPACE)
        if lease and any(slot.host == k0s.name for slot in read_ledger(lease).slots):
            yield "this host holds a slot in the Lease"


def _remove_staged(k0s: Install) -> None:
    """Remove the staging folders, including the old binary and config that were kept for a rollback.

    Bundles in k0s's images folder stay, since k0s needs them.
    """
    config = [Path(k0s.config_file).resolve()] if k0s.config_file else []
    _remove(*map(staging_folder, [Path(k0s.binary), Path(k0s.data_dir, "images"), *config]))
    release_reserve(Path(k0s.data_dir))


def _remove(*folders: Path) -> None:
    for folder in folders:
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            shutil.rmtree(folder)
