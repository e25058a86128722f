"""Asks k0s binaries which images they would run on this cluster."""

from functools import reduce
from pathlib import Path

import msgspec

from agent.api.configpatch import merged
from agent.api.errors import AgentError
from agent.api.host import Role
from agent.api.kinds import CLUSTER_CONFIG
from agent.api.meta import Json
from agent.api.upgrade import SystemImages
from agent.host.init.programs import run
from agent.host.k0s.install import Install
from agent.host.k0s.settings import startup_config
from agent.kube.client import Client
from agent.kube.kubeconfig import load_kubeconfig
from agent.releases import images, system

_TIMEOUT = 60
# k0s lists images whether or not their components run, and does not say which is whose. So those that will not run
# are given this version in the config that it is shown.
_UNUSED = "k0s-agent-unused"


def list_images(install: Install, binaries: dict[str, str], target: str, change: Json | None) -> SystemImages:
    """`binaries`: an executable for each version. The `change` to the config comes with the `target` version."""
    now = _ruling_config(install)
    then = merged(now, change or {})
    # A dynamic config changes only after the restarts, so the target runs with both.
    of_target = [now, then] if change and install.dynamic_config else [then]
    by_version = {}
    for version, path in binaries.items():
        lists = (_named_by(Path(path), spec, install) for spec in (of_target if version == target else [now]))
        by_version[version] = tuple(sorted(set[str]().union(*lists)))
    return SystemImages(by_version, images.may_pull(then))


def _ruling_config(install: Install) -> Json:
    if install.dynamic_config:
        with Client(load_kubeconfig(install.kubeconfig)) as client:
            if found := client.get(CLUSTER_CONFIG, "k0s", system.NAMESPACE):
                return found.spec
    return startup_config(install)


def _named_by(binary: Path, spec: Json, install: Install) -> set[str]:
    disabled = install.disabled_components
    disabled |= {"konnectivity-server"} if install.role is Role.SINGLE else set()
    names = _ask(binary, _without(spec, list(images.unused(spec, disabled))))
    if install.flag("enable-metrics-scraper") == "true":
        # Only `--all` names the scraper's image, among others that do not run.
        others = _ask(binary, _without(spec, [images.PUSHGATEWAY]), "--all")
        names |= _ask(binary, spec, "--all") - others
    return names


def _without(spec: Json, fields: list[str]) -> Json:
    for field in fields:
        marked: Json = {"image": _UNUSED, "version": _UNUSED}
        spec = merged(spec, reduce(lambda inner, key: {key: inner}, reversed(field.split(".")), marked))
    return spec


def _ask(binary: Path, spec: Json, *options: str) -> set[str]:
    config = {"apiVersion": CLUSTER_CONFIG.api_version, "kind": CLUSTER_CONFIG.name, "spec": spec}
    text = msgspec.json.encode(config).decode()
    # If it finds a running k0s, it ignores --config and reads that one's file. Only root looks in /run/k0s.
    words = ("airgap", "list-images", "--config", "-", "--data-dir", "/nonexistent", *options)
    finished = run(str(binary), *words, stdin=text, timeout=_TIMEOUT, nobody=True)
    if finished.status:
        raise AgentError(f"`k0s airgap list-images` failed: {finished.complaint}")
    return {name for name in finished.out.split() if not name.endswith(f":{_UNUSED}")}
