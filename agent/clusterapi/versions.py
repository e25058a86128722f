"""Which k0s a version in Cluster API means. There it may be a plain Kubernetes version."""

from agent.releases.version import Version


def k0s_version(machine: str, bootstrap: str = "") -> Version | None:
    """A plain version takes its build from the bootstrap config of the same release, or else is build 0."""
    if exact := _exact(machine):
        return exact
    configured = _exact(bootstrap)
    return configured if configured and allows(machine, configured) else Version.of(f"{machine}+k0s.0")


def allows(text: str, version: Version) -> bool:
    """Whether the text names that version, or its Kubernetes release with no build."""
    return version in (_exact(text), Version.of(f"{text}+k0s.{version.build}"))


def agree(one: str, other: str) -> bool:
    version = _exact(one) or _exact(other) or k0s_version(one)
    return version is not None and allows(one, version) and allows(other, version)


def _exact(text: str) -> Version | None:
    # k0smotron takes both spellings, since a ClusterClass puts the version where a plus sign is not allowed.
    return Version.of(text.replace("-k0s.", "+k0s."))
