"""Reads the status of the running k0s from its status socket."""

import time
from contextlib import suppress

import httpx
import msgspec

from agent.api.errors import AgentError
from agent.api.meta import Json
from agent.k0s.answers import ask
from agent.k0s.install import Install
from agent.k0s.process import Process
from agent.runtime.files import sha256_of

# A worker opens its socket 5 s after starting its kubelet, and takes another second to send the first
# response. If k0s has not responded this many seconds after it started, that is a fault.
SOCKET_WITHIN = 20
# The timeout for querying a k0s that may still be starting. Some releases accept connections long before they
# respond.
STARTUP_PROBE_TIMEOUT = 0.05


class K0sStatus(msgspec.Struct, frozen=True, rename="pascal"):
    """k0s's status response. `args` and `cluster_config` can hold tokens and passwords, so repr omits them."""

    version: str
    pid: int
    # The whole command line, with the binary first.
    args: tuple[str, ...] = ()
    # Always "controller" or "worker", even on a host that is both.
    role: str = ""
    workloads: bool = False
    single_node: bool = False
    # The config that k0s started with, including defaults. None on a worker.
    cluster_config: Json | None = None

    def __repr__(self) -> str:
        return f"K0sStatus(version={self.version!r}, pid={self.pid})"


def is_starting(k0s: Process, sha256: str) -> bool:
    """Whether k0s runs the binary with this SHA-256, and started too recently to be expected to report a status."""
    if time.clock_gettime(time.CLOCK_BOOTTIME) > k0s.started + SOCKET_WITHIN:
        return False
    with suppress(OSError):
        return sha256_of(k0s.exe) == sha256
    return False


def read_status(install: Install, timeout: float = 3) -> K0sStatus:
    # The socket has no TLS, and verify=False avoids loading the system's certificates.
    transport = httpx.HTTPTransport(uds=str(install.status_socket), verify=False, trust_env=False)
    try:
        with httpx.Client(transport=transport, timeout=timeout, trust_env=False) as client:
            return ask(client, "GET", "http://localhost/status", K0sStatus)
    except AgentError as error:
        raise AgentError(
            f"k0s gives no status on {install.status_socket}: {error.cause}",
            f"If it is not just starting, see the log of {install.service}.",
        ) from None
