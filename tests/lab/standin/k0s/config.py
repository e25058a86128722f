"""k0s.yaml: reading, defaults and validation, and the runtime copy of a running controller."""

import contextlib
import copy
import fcntl
import ipaddress
import os
import re
import socket
import sys
from pathlib import Path

import yaml

from . import images, schema
from .common import Failure, merged, write
from .flags import Flags
from .layout import DEFAULT_CONFIG, Layout
from .release import since

API_VERSION = "k0s.k0sproject.io/v1beta1"
_PULL_POLICIES = ("Always", "IfNotPresent", "Never")
_LOCKED_IN_PROFILES = {"apiVersion", "kind", "clusterDNS", "clusterDomain", "staticPodURL"}


def host_addresses() -> list[str]:
    """The host's IPv4 addresses other than loopback."""
    found = re.findall(r"([\d.]+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
    return [address for address in dict.fromkeys(found) if not address.startswith("127.")]


def with_defaults(document: dict, single: bool = False) -> dict:
    address = next(iter(host_addresses()), "127.0.0.1")
    spec = {
        "api": {"address": address, "port": 6443, "k0sApiPort": 9443},
        "controllerManager": {},
        "extensions": {"helm": {"concurrencyLevel": 5}},
        "images": images.defaults(),
        "konnectivity": {"adminPort": 8133, "agentPort": 8132},
        "network": {
            "clusterDomain": "cluster.local",
            "dualStack": {"enabled": False},
            "kubeProxy": {"mode": "iptables"},
            "nodeLocalLoadBalancing": {"enabled": False, "type": "EnvoyProxy"},
            "podCIDR": "10.244.0.0/16",
            "provider": "kuberouter",
            "serviceCIDR": "10.96.0.0/12",
        },
        "scheduler": {},
        "storage": {"type": "kine"} if single else {"type": "etcd", "etcd": {"peerAddress": address}},
        "telemetry": {"enabled": True},
    }
    base = {"apiVersion": API_VERSION, "kind": "ClusterConfig", "metadata": {"name": "k0s"}, "spec": spec}
    config = merged(base, document)
    if repository := config["spec"]["images"].get("repository"):
        config["spec"]["images"] = images.in_repository(config["spec"]["images"], repository)
    return config


def parse(text: str, single: bool = False) -> dict:
    try:
        document = yaml.load(text, yaml.CSafeLoader)
    except yaml.YAMLError as error:
        raise Failure(f"failed to parse configuration: {error}") from None
    for problem in schema.problems(document, schema.CLUSTER_CONFIG):
        raise Failure(f"failed to parse configuration: error unmarshaling JSON: json: {problem}")
    config = with_defaults(document or {}, single)
    check(config["spec"])
    return config


def check(spec: dict) -> None:
    if errors := list(_invalid_values(spec)):
        raise Failure("\n".join(f"spec: {error}" for error in errors))


def _invalid_values(spec: dict):
    network = spec["network"]
    for field, value, parser in (
        ("api: address", spec["api"]["address"], ipaddress.ip_address),
        ("network: podCIDR", network["podCIDR"], ipaddress.ip_interface),
        ("network: serviceCIDR", network["serviceCIDR"], ipaddress.ip_interface),
    ):
        try:
            parser(value)
        except ValueError:
            yield f'{field}: Invalid value: "{value}"'
    for field, value, allowed in (
        ("network: provider", network["provider"], ("kuberouter", "calico", "custom")),
        ("storage: type", spec["storage"]["type"], ("etcd", "kine")),
        ("images: default_pull_policy", spec["images"]["default_pull_policy"], _PULL_POLICIES),
    ):
        if value not in allowed:
            yield f'{field}: Unsupported value: "{value}": supported values: {", ".join(allowed)}'
    for port in ("port", "k0sApiPort"):
        if not 0 < spec["api"][port] < 65536:
            yield f"api: {port}: Invalid value: {spec['api'][port]}: must be between 1 and 65535"
    for chart in spec["extensions"]["helm"].get("charts", []):
        for field in ("name", "chartname", "namespace"):
            if not (chart or {}).get(field):
                yield f"extensions: chart must have {field} field not empty"
    for profile in spec.get("workerProfiles", []):
        if not (profile or {}).get("name"):
            yield "workerProfiles: name: Required value"
            continue
        for field in _LOCKED_IN_PROFILES & set(profile.get("values") or {}):
            yield f"workerProfiles: field `{field}` is prohibited to override in worker profile"


def load(path: str, single: bool = False) -> dict:
    if path == "-":
        return parse(sys.stdin.read(), single)
    if path == DEFAULT_CONFIG and not os.path.exists(path):
        return parse("", single)
    return parse(Path(path).read_text(), single)


def cluster_wide(config: dict) -> dict:
    """The spec without what stays local to each controller under dynamic config."""
    spec = copy.deepcopy(config["spec"])
    for field in ("api", "storage", "installConfig"):
        spec.pop(field, None)
    for field in ("serviceCIDR", "clusterDomain", "controlPlaneLoadBalancing", "primaryAddressFamily"):
        spec["network"].pop(field, None)
    return spec


def api_url(spec: dict, port: str = "port") -> str:
    api = spec["api"]
    return f"https://{api.get('externalAddress') or api['address']}:{api[port]}"


def feature_gates(spec: dict, component: str) -> dict[str, bool]:
    """A gate that names no component is for all of them."""
    listed = spec.get("featureGates") or []
    own = (gate for gate in listed if component in (gate.get("components") or [component]))
    return {gate["name"]: bool(gate.get("enabled")) for gate in own}


def etcd_name(spec: dict) -> str:
    return spec["storage"].get("etcd", {}).get("extraArgs", {}).get("name") or socket.gethostname()


def dump(document) -> str:
    return yaml.dump(document, Dumper=yaml.CSafeDumper)


@contextlib.contextmanager
def published(layout: Layout, config: dict | None):
    """Keep RUN/k0s.yaml while k0s runs. A worker has no `config`. An unclean exit leaves it behind."""
    path = layout.runtime_config
    spec = {"nodeConfig": config, "k0sVars": layout.k0s_vars()}
    with contextlib.ExitStack() as stack:
        if since("1.32"):
            lock = stack.enter_context(open(f"{path}.lock", "w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Failure("an instance of k0s is already running") from None
            stack.callback(os.unlink, lock.name)
        else:
            # The file of a later release names no pid, which these releases take for a live one.
            pid = runtime(layout).get("pid", "self") if path.exists() else None
            if pid and os.path.exists(f"/proc/{pid}") and pid != os.getpid():
                raise Failure("failed to initialize runtime config: an instance of k0s is already running")
            spec["pid"] = os.getpid()
        write(path, dump({"apiVersion": API_VERSION, "kind": "RuntimeConfig", "spec": spec}), 0o600)
        stack.callback(path.unlink, missing_ok=True)
        yield


def runtime(layout: Layout) -> dict:
    try:
        return yaml.load(layout.runtime_config.read_text(), yaml.CSafeLoader)["spec"]
    except FileNotFoundError:
        raise Failure("k0s is not running as a controller") from None


def running(flags: Flags) -> tuple[Layout, dict]:
    """The files and the spec of the controller that runs on this host."""
    current = runtime(Layout(flags))
    if not current["nodeConfig"]:
        raise Failure("k0s is not running as a controller")
    flags.given.setdefault("data-dir", current["k0sVars"]["DataDir"])
    flags.given.setdefault("config", current["k0sVars"]["StartupConfigPath"])
    flags.given["single"] = current["k0sVars"]["DefaultStorageType"] == "kine"
    return Layout(flags), current["nodeConfig"]["spec"]


def validate_command(flags: Flags) -> None:
    if not flags["config"]:
        raise Failure('required flag(s) "config" not set')
    parse(sys.stdin.read() if flags["config"] == "-" else Path(flags["config"]).read_text())


def create(_: Flags) -> None:
    print(dump(with_defaults({})), end="")
