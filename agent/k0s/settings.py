"""Reads k0s.yaml, the config that a controller starts with."""

import os
from pathlib import Path
from typing import Any

from agent.api.errors import AgentError
from agent.api.host import Role
from agent.api.meta import Json
from agent.k0s.flags import DEFAULT_CONFIG
from agent.k0s.install import Install, absolute
from agent.runtime.documents import load_documents, read_text


def first_document(path: Path) -> Any:
    """Return the first document of a YAML file. k0s ignores any others."""
    return next(iter(load_documents(read_text(path), str(path))), {})


def startup_config(install: Install) -> Json:
    """Return the `spec` of k0s.yaml without k0s's defaults applied, or {} if the host has no config file."""
    path = install.config_file
    if path is None or (path == DEFAULT_CONFIG and not os.path.exists(path)):
        return {}
    try:
        document = first_document(Path(path))
    except AgentError as error:
        # Raise a plain AgentError, not BadInput: the fault lies with this host, and clears once the file is
        # fixed.
        raise AgentError(error.cause, error.remedy) from None
    if not isinstance(document, dict) or not isinstance(document.get("spec"), dict | None):
        raise AgentError(f"{path} is not a ClusterConfig", "Check it with `k0s config validate`.")
    return document.get("spec") or {}


def setting(config: Any, *path: str) -> Any:
    """Return the nested value at `path`, or None if any key on the way is missing."""
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def uses_etcd(install: Install) -> bool:
    """Whether this host runs a member of an etcd that k0s manages."""
    return runs_etcd(install.role, startup_config(install))


def runs_etcd(role: Role, spec: Json) -> bool:
    storage = spec.get("storage")
    if storage is None:
        return role.controls and role is not Role.SINGLE
    # Once there is a storage section, its type defaults to etcd even with --single.
    managed = setting(storage, "etcd", "externalCluster") is None
    return role.controls and setting(storage, "type") in (None, "etcd") and managed


def etcd_member_name(install: Install, spec: Json) -> str:
    return str(setting(spec, "storage", "etcd", "extraArgs", "name") or install.hostname)


def etcd_arguments(spec: Json) -> dict[str, str]:
    """Return the flags that the config passes to etcd, by name without the dashes."""
    extra, raw = (setting(spec, "storage", "etcd", key) for key in ("extraArgs", "rawArgs"))
    arguments = {str(name): str(value) for name, value in extra.items()} if isinstance(extra, dict) else {}
    words = [str(word) for word in raw] if isinstance(raw, list) else []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            arguments[name] = value if equals else following
    return arguments


def etcd_data_dir(install: Install) -> str:
    """Return etcd's data directory, or "" if --wal-dir keeps the write-ahead log somewhere else."""
    arguments = etcd_arguments(startup_config(install))
    return "" if "wal-dir" in arguments else absolute(install.data_dir, arguments.get("data-dir", "etcd"))
