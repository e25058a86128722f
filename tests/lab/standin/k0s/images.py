"""A release's default images, what the config makes of them, and `k0s airgap list-images`."""

from .common import merged
from .flags import Flags
from .release import FAULT, VERSION, numbers, since


def _image(name: str, version: str, owner: str = "k0sproject") -> dict:
    return {"image": f"quay.io/{owner}/{name}", "version": version}


def defaults() -> dict:
    """kube-proxy's and CoreDNS's change with every release, and the sandbox's with 1.36."""
    _, minor, patch = numbers(VERSION)
    upstream, _, build = VERSION.partition("+k0s.")
    suffix = "" if build == "0" else f"-{build}"
    proxy_owner = "k0s-broken" if FAULT == "bad-kube-proxy" else "k0sproject"
    calico = {"cni": "calico-cni", "kubecontrollers": "calico-kube-controllers", "node": "calico-node"}
    return {
        "default_pull_policy": "IfNotPresent",
        "calico": {key: _image(name, "v3.31.4-2") for key, name in calico.items()},
        "coredns": _image("coredns", f"1.{minor - 21}.{patch}{suffix}"),
        "konnectivity": _image("apiserver-network-proxy-agent", f"v0.{minor}.0"),
        "kubeproxy": _image("kube-proxy", f"{upstream}{suffix}", proxy_owner),
        "kuberouter": {"cni": _image("kube-router", "v2.7.1"), "cniInstaller": _image("cni-node", "1.8.0")},
        "metricsserver": _image("metrics-server", "v0.8.1-0"),
        "pause": _image("pause", "3.10.2-0" if since("1.36") else "3.10.1"),
        "pushgateway": _image("pushgateway-ttl", "1.4.0-k0s.0"),
    }


def in_repository(images: dict, repository: str) -> dict:
    """`spec.images`, with the registry of every image replaced. That includes the pinned ones."""
    if not isinstance(name := images.get("image"), str):
        return {k: in_repository(v, repository) if isinstance(v, dict) else v for k, v in images.items()}
    if name.startswith(repository):
        return images
    first, slash, rest = name.partition("/")
    has_registry = slash and (first == "localhost" or "." in first or ":" in first)
    return images | {"image": f"{repository}/{rest if has_registry else name}"}


def without_defaults(images: dict) -> dict:
    usual = in_repository(defaults(), repository) if (repository := images.get("repository")) else defaults()
    return {
        key: value for key, value in images.items() if not isinstance(value, dict) or value != usual.get(key)
    }


def uri(image: dict) -> str:
    return f"{image['image']}:{image['version']}"


def _listed(spec: dict, everything: bool) -> list[dict]:
    """Disabled components are listed too. So are both network providers, before 1.36."""
    images, network = spec["images"], spec["network"]
    calico = [images["calico"][key] for key in ("cni", "kubecontrollers", "node")]
    router = [images["kuberouter"][key] for key in ("cni", "cniInstaller")]
    gateway = [images["pushgateway"]] if everything else []
    balancing = network["nodeLocalLoadBalancing"]
    envoy = merged(
        _image("envoy-distroless", "v1.37.2"), (balancing.get("envoyProxy") or {}).get("image") or {}
    )
    balancer = [envoy] if everything or (balancing["enabled"] and balancing["type"] == "EnvoyProxy") else []

    def of(*keys: str) -> list[dict]:
        return [images[key] for key in keys]

    if not since("1.36"):
        first, last = of("coredns", "konnectivity", "kubeproxy"), of("metricsserver", "pause")
        return calico + first + router + last + gateway + balancer
    listed = of("pause", "konnectivity", "kubeproxy", "coredns", "metricsserver") + gateway
    for provider, own in (("kuberouter", router[::-1]), ("calico", calico)):
        if everything or network["provider"] == provider:
            listed += own
    return listed + balancer + ([_image("traefik", "v3.7.7-k0s.0")] if everything else [])


def list_command(flags: Flags) -> None:
    # Imported here, as the config takes its defaults from this module.
    from . import config
    from .layout import Layout

    layout = Layout(flags)
    # A running controller's own file wins over --config.
    running = layout.runtime_config.exists() and config.runtime(layout)["k0sVars"]["StartupConfigPath"]
    spec = config.load(running or layout.config)["spec"]
    print(*map(uri, _listed(spec, flags["all"])), sep="\n")
