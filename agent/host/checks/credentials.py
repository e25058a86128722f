"""Checks that the kubelet will come back as the same Node, with credentials that work."""

from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from agent.api.errors import AgentError
from agent.api.kinds import NODE
from agent.host.checks.context import TIMEOUT, Context
from agent.host.checks.verdict import NotChecked, Verdict, failed, passed, warning
from agent.k0s.hazards import always_reads_token
from agent.k0s.install import Install
from agent.k0s.token import JoinToken, read_token
from agent.kube.client import ApiError, Client
from agent.kube.kubeconfig import load_kubeconfig, parse_kubeconfig
from agent.runtime.documents import read_text

_NEW_TOKEN = "a fresh token from `k0s token create --role=worker`"


def read_certificate(install: Install) -> x509.Certificate:
    path = install.kubelet_kubeconfig
    try:
        return x509.load_pem_x509_certificate(load_kubeconfig(path).client_certificate)
    except AgentError as error:
        raise AgentError(error.cause, _rejoin(install)) from error
    except ValueError as error:
        raise AgentError(f"{path} leads to no client certificate", _rejoin(install)) from error


def _rejoin(install: Install) -> str:
    # A controller makes its own kubelet's token.
    token = "" if install.role.controls else f", give k0s {_NEW_TOKEN}"
    return f"Join the kubelet again: remove {install.kubelet_kubeconfig}{token}, and restart k0s."


def node_name(context: Context) -> Verdict:
    name = context.install.name
    try:
        subject = read_certificate(context.install).subject
    except AgentError as error:
        raise NotChecked("the kubelet's certificate cannot be read") from error
    common_names = subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    joined_as = str(common_names[0].value).removeprefix("system:node:") if common_names else name
    if joined_as != name:
        return failed(
            f"a restart would register the Node {name}, but the kubelet's certificate is for {joined_as}",
            f"Restore the host's name, or add --hostname-override={joined_as} to --kubelet-extra-args.",
        )
    if context.client().get(NODE, name) is None:
        return failed(
            f"there is no Node {name}",
            "Compare the host's name and the kubelet's --hostname-override with `kubectl get nodes`. "
            "If the Node was deleted, restart k0s to register it again.",
        )
    return passed(f"this host is the Node {name}")


def kubelet_certificate(context: Context) -> Verdict:
    certificate = read_certificate(context.install)
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    until, now = f"{end:%Y-%m-%d %H:%M} UTC", datetime.now(UTC)
    if end <= now:
        return failed(f"the kubelet's certificate expired on {until}", _rejoin(context.install))
    if _is_refused(context.kubelet_client()):
        return failed(
            "the API server refuses the kubelet's certificate",
            f"Check the clocks of this host and the controllers. {_rejoin(context.install)}",
        )
    # The kubelet renews its certificate when between 30 % and 10 % of the lifetime is left.
    if end - now < (end - start) / 10:
        return warning(
            f"the kubelet's certificate expires on {until}, and should have been renewed by now",
            "Look for a pending request in `kubectl get csr`, and in the kubelet's log.",
        )
    return passed(f"the API accepts the kubelet's certificate, which lasts until {until}")


def _is_refused(client: Client) -> bool:
    try:
        client.request("GET", "/version")
    except ApiError as error:
        if error.status not in (401, 403):
            raise
        return True
    return False


def join_token(context: Context) -> Verdict:
    install = context.install
    if not (install.kubelet_kubeconfig.exists() or Path(install.data_dir, "kubelet-bootstrap.conf").exists()):
        return _token_can_join(install)
    # The running version counts too, since a rollback starts it.
    readers = [each for each in (context.target(), context.running()) if always_reads_token(each)]
    if not readers or not install.token_file:
        return passed("the next start needs no join token")
    try:
        _worker_token(install.token_file)
    except AgentError as error:
        return failed(
            f"{readers[0]} decodes its join token at every start, and {error.cause}",
            f"Write any well-formed worker token, even an expired one, to {install.token_file}.",
        )
    return passed(f"{install.token_file} holds a well-formed token, which {readers[0]} needs at every start")


def _token_can_join(install: Install) -> Verdict:
    need = f"{install.kubelet_kubeconfig} is missing, so the next start joins anew"
    if not install.token_file:
        return warning(f"{need}, and there is no --token-file to check", f"See that k0s has {_NEW_TOKEN}.")
    path = install.token_file
    remedy = f"Write {_NEW_TOKEN} to {path}."
    try:
        token = _worker_token(path)
        with Client(parse_kubeconfig(token.kubeconfig, str(path), path.parent), timeout=TIMEOUT) as client:
            if _is_refused(client):
                return failed(f"{need}, but the token in {path} has expired or was revoked", remedy)
    except AgentError as error:
        return failed(f"{need}, but {error.cause}", remedy)
    return passed(f"{need}, and the API accepts the token in {path}")


def _worker_token(path: Path) -> JoinToken:
    text = read_text(path)
    try:
        token = read_token(text)
    except AgentError as error:
        raise AgentError(f"{path} holds no usable token ({error.cause})") from error
    if token.user != "kubelet-bootstrap":
        raise AgentError(f"the token in {path} is not a worker's")
    return token
