"""`agentctl report`: collects what a bug report needs into one file, skipping whatever cannot be read."""

import argparse
import os
import platform
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from agent import __version__
from agent.api.errors import AgentError, BadInput
from agent.api.kinds import EVENT, HISTORY, HOST, LEASE, NODE, Kind
from agent.api.masking import mask
from agent.api.meta import API_VERSION, GROUP, NAMESPACE, Json, Object
from agent.api.records import HISTORY_KEY, HISTORY_NAME
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.cli.cluster.access import Connection, find_kubeconfigs
from agent.cli.host import status
from agent.cli.host.saved import saved_endpoints
from agent.cli.output import answer, json_text, note, now, say_json
from agent.cli.service.installer import is_installed, running_init_name
from agent.host.state.tasks import Subject
from agent.k0s.discovery import find_install
from agent.k0s.flags import masked
from agent.k0s.init.manager import service_for
from agent.k0s.install import Install
from agent.kube.client import Client, Unreachable
from agent.runtime import paths
from agent.runtime.documents import load_documents, read_text

FORMAT = 1
LOG_LINES = 500
MOST_EVENTS = 500


class _Report:
    """The parts of the report that were collected, and the reason why each missing part could not be read."""

    def __init__(self) -> None:
        self.parts: Json = {}
        self.missing: dict[str, str] = {}

    def add(self, name: str, read: Callable[[], object]) -> Exception | None:
        """Store what `read` returns as a part of the report. If it raises, record why, and return the exception."""
        try:
            self.parts[name] = msgspec.json.decode(msgspec.json.encode(read()))
        # Even a bug must not end the report, since it may be the very bug that is being reported.
        except Exception as error:
            expected = isinstance(error, AgentError)
            self.missing[name] = str(error) if expected else f"{type(error).__name__}: {error}"
            return error
        return None


def report(args: argparse.Namespace) -> int:
    at = now()
    path = args.file or f"k0s-agent-report-{at:%Y%m%d-%H%M%S}.json"
    if path != "-" and os.path.lexists(path):
        raise BadInput(f"{path} exists", "Give another --file.")
    found = _Report()
    found.add("versions", _versions)
    _add_host(found)
    _add_cluster(found, args.kubeconfig, getattr(args, "context", ""))
    whole = mask({"format": FORMAT, "at": f"{at:%FT%TZ}", "missing": found.missing, **found.parts})
    note(*(f"warning: left out {name}: {why}" for name, why in whole["missing"].items()))
    if path == "-":
        say_json(whole)
        return 0
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
        print(json_text(whole), file=file)
    said = f"Wrote {path}. Secrets are masked; names and addresses are not. Read it before you share it."
    answer(args.json, {"file": path, "parts": list(found.parts), "missing": whole["missing"]}, said)
    return 0


def _versions() -> Json:
    try:
        system = platform.freedesktop_os_release().get("PRETTY_NAME", "")
    except OSError:
        system = ""
    return {
        "agentctl": __version__,
        "python": platform.python_version(),
        "kernel": f"{platform.system()} {platform.release()} {platform.machine()}",
        "system": system,
        "hostname": socket.gethostname(),
    }


def _add_host(found: _Report) -> None:
    """Add this machine's agent and k0s to the report, unless it is a workstation that has neither."""
    install = None
    try:
        install = find_install()
    except (AgentError, OSError) as error:
        if not (is_installed() or os.path.exists(paths.JOURNAL_FILE) or os.path.exists(paths.SOCKET)):
            found.missing["host"] = f"this machine has neither k0s nor k0s-agent: {error}"
            return
        found.missing["install"] = str(error)
    found.add("status", lambda: status.as_json(status.look()))
    found.add("agentConfig", partial(_yaml, paths.CONFIG_FILE))
    found.add("hooks", lambda: sorted(str(each) for each in paths.HOOKS_DIR.rglob("*")))
    found.add("journal", _journal)
    found.add("agentLog", partial(_log, install.init if install else running_init_name(), "k0s-agent"))
    if install:
        _add_k0s(found, install)


def _add_k0s(found: _Report, install: Install) -> None:
    # Imported late, since the checks need libraries that a workstation lacks.
    from agent.cli.host.check import install_json
    from agent.host.checks import preflight

    found.add("install", partial(install_json, install))
    if install.config_file:
        found.add("k0sConfig", partial(_yaml, Path(install.config_file)))
    found.add("checks", lambda: preflight(Subject(install, endpoints=saved_endpoints())).findings)
    found.add("k0sLog", partial(_log, install.init, install.service))


def _yaml(path: Path) -> list[Any]:
    """Return a YAML file's documents as data, because secrets are recognised by their keys.

    Parsing also drops the comments, which may hold old secrets.
    """
    if not os.path.lexists(path):
        return []
    text = read_text(path)
    try:
        return load_documents(text, str(path))
    except BadInput:
        # The parser's message is dropped, because it may quote a line that holds a secret.
        raise AgentError(f"{path} is not valid YAML, so its secrets could not be found") from None


def _journal() -> object:
    """Read the journal as plain JSON, so that a journal in a newer format can be reported too."""
    try:
        return _without_arguments(msgspec.json.decode(paths.JOURNAL_FILE.read_bytes()))
    except FileNotFoundError:
        return None


def _without_arguments(data: Any) -> Any:
    """Mask the secrets in k0s's arguments, which the journal stores verbatim with any join token."""
    if not isinstance(data, dict):
        return data
    return {key: masked(tuple(it)) if key == "args" else _without_arguments(it) for key, it in data.items()}


def _log(init: str | None, service: str) -> tuple[str, ...]:
    if not init:
        raise AgentError("neither systemd nor OpenRC runs here")
    if lines := service_for(init, service).last_log(LOG_LINES):
        return lines
    raise AgentError(f"the log of {service} is empty, or closed to this user")


def _add_cluster(found: _Report, kubeconfig: Path | None, context: str) -> None:
    try:
        client = Connection(*find_kubeconfigs(kubeconfig), context=context).client
    except AgentError as error:
        found.missing["cluster"] = str(error)
        return
    reads: dict[str, Callable[[], object]] = {
        "apiServer": lambda: msgspec.json.decode(client.request("GET", "/version")),
        "upgrades": lambda: _objects(client, UPGRADE),
        "freezes": lambda: _objects(client, FREEZE),
        "history": lambda: _history(client),
        "hosts": lambda: _objects(client, HOST, NAMESPACE),
        "leases": lambda: _objects(client, LEASE, NAMESPACE),
        "nodes": lambda: [_node_summary(node) for node in _objects(client, NODE)],
        "events": lambda: _events(client),
    }
    with client:
        for name, read in reads.items():
            # If the API is unreachable, stop: each remaining read would wait just as long and then fail too.
            if isinstance(found.add(name, read), Unreachable):
                found.missing["cluster"] = found.missing.pop(name)
                return


def _objects(client: Client, kind: Kind[Object], namespace: str = "", fields: str = "") -> list[Json]:
    """List objects as plain JSON, with the values of other tools' annotations blanked.

    kubectl's last-applied annotation holds the whole manifest as text. `managedFields` is reduced to the
    managers' names.
    """
    pages = client.pages(kind, namespace, fields=fields)
    objects: list[Json] = [msgspec.json.decode(item) for page in pages for item in page.items or ()]
    for each in objects:
        metadata = each["metadata"]
        metadata["managers"] = [entry.get("manager") for entry in metadata.pop("managedFields", ())]
        annotations = metadata.get("annotations", {})
        metadata["annotations"] = {key: text if GROUP in key else "" for key, text in annotations.items()}
    return objects


def _history(client: Client) -> object:
    """Read the history as plain JSON, so that a history in a newer format can be reported too."""
    stored = client.get(HISTORY, HISTORY_NAME, NAMESPACE)
    return msgspec.json.decode(stored.data.get(HISTORY_KEY, "{}")) if stored else None


def _node_summary(node: Json) -> Json:
    """Return only the fields of a Node that the report includes."""
    metadata, spec, seen = node["metadata"], node.get("spec", {}), node.get("status", {})
    return {
        **{key: metadata.get(key) for key in ("name", "labels", "annotations")},
        **{key: spec.get(key) for key in ("unschedulable", "taints")},
        **{key: seen.get(key) for key in ("conditions", "nodeInfo")},
    }


def _events(client: Client) -> list[Json]:
    events = _objects(client, EVENT, fields=f"involvedObject.apiVersion={API_VERSION}")
    events.sort(key=lambda event: event.get("lastTimestamp") or "")
    kept = ("lastTimestamp", "type", "reason", "message", "involvedObject", "source")
    return [{key: event.get(key) for key in kept} for event in events[-MOST_EVENTS:]]
