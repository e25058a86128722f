"""Maps a version in Cluster API, which may be a plain Kubernetes version, to a k0s version."""

from agent.k0s.version import Version


def k0s_version(machine: str, bootstrap: str = "") -> Version | None:
    """Return the k0s version for a Machine's version, or None if it is not valid.

    A plain Kubernetes version takes its k0s build number from the bootstrap config if that names the same
    release, and otherwise means build 0.
    """
    if exact := _exact(machine):
        return exact
    configured = _exact(bootstrap)
    return configured if configured and allows(machine, configured) else Version.of(f"{machine}+k0s.0")


def allows(text: str, version: Version) -> bool:
    """Whether the text names that k0s version, or names its Kubernetes release without a build number."""
    return version in (_exact(text), Version.of(f"{text}+k0s.{version.build}"))


def agree(one: str, other: str) -> bool:
    """Whether two version strings can both name the same k0s version."""
    version = _exact(one) or _exact(other) or k0s_version(one)
    return version is not None and allows(one, version) and allows(other, version)


def _exact(text: str) -> Version | None:
    # k0smotron accepts both spellings, since a ClusterClass puts the version where a plus sign is not allowed.
    return Version.of(text.replace("-k0s.", "+k0s."))
