"""Checks of what the next start needs from the rest of the cluster, and of the kubelet's credentials."""

from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from agent.api.core import ConfigMap
from agent.api.errors import AgentError
from agent.api.host import Role
from agent.api.kinds import CONFIG_MAP, NODE
from agent.api.units import some
from agent.host.checks.context import TIMEOUT, Context, NotChecked, Verdict, deferred, failed, passed, warning
from agent.host.downloads.kept import kept_status
from agent.k0s.etcd import etcd_view, silent_peers
from agent.k0s.hazards import always_reads_token
from agent.k0s.install import Install
from agent.k0s.settings import JoinToken, read_token
from agent.k0s.skew import refused_move
from agent.k0s.system import NAMESPACE, worker_config_name, writes_config_without_leading
from agent.k0s.version import Minor
from agent.kube.client import ApiError, Client
from agent.kube.kubeconfig import load_kubeconfig, parse_kubeconfig
from agent.kube.liveness import unready
from agent.runtime.documents import read_text

_BUILT_IN_PROFILES = ("default", "default-windows")
_COORDINATOR_CREATES = "The coordinator is about to create that ConfigMap. If this lasts, see `agentctl why`."
_NEW_TOKEN = "a fresh token from `k0s token create --role=worker`"


def api(context: Context) -> Verdict:
    """Check that an API server can be used.

    If none can, only this check fails, and the checks that need the API report "not checked".
    """
    servers = context.servers()
    try:
        context.client()
    except NotChecked as reason:
        causes = "; ".join(_error_with_url(url, answer) for url, answer in servers.items())
        return failed(
            f"{reason}: {causes}",
            f"Check the controllers, the network to them, and {context.install.kubeconfig}.",
        )
    return passed("an API server answers")


def _error_with_url(url: str, answer: object) -> str:
    """The error from an API server, as text that names the server's URL."""
    cause = answer.cause if isinstance(answer, AgentError) else str(answer)
    # The client's message for an unreachable server already contains its URL.
    cause = cause.removeprefix("no API server answers (").removesuffix(")") if url in cause else cause
    return cause if url in cause else f"{url}: {cause}"


def fetch_worker_config(context: Context, minor: Minor) -> ConfigMap | None:
    """Fetch this host's worker ConfigMap with the kubelet's credentials, as k0s does at each start.

    Returns None if the ConfigMap does not exist or the kubelet may not read it.
    """
    name = worker_config_name(context.install.profile, minor)
    try:
        return context.kubelet_client().get(CONFIG_MAP, name, NAMESPACE)
    except ApiError as error:
        # The kubelet's Role names only the ConfigMaps that exist, so a missing one gives 403.
        if error.status == 403:
            return None
        if error.status == 401:
            raise NotChecked("the API refuses the kubelet's certificate") from error
        raise


def worker_config(context: Context) -> Verdict:
    """Check that the kubelet can fetch its worker ConfigMap for both the running and the target version."""
    profile, running, target = context.install.profile, context.running().minor, context.target()
    old, new = (f"{NAMESPACE}/{worker_config_name(profile, minor)}" for minor in (running, target.minor))
    remedy = (
        f"Check that the profile {profile} is `default` or is in the controllers' spec.workerProfiles, "
        f"and that a Role in {NAMESPACE} lets system:nodes get that ConfigMap."
    )
    if fetch_worker_config(context, running) is None:
        return failed(f"the kubelet cannot fetch {old}, without which {running} cannot start again", remedy)
    if target.minor == running or fetch_worker_config(context, target.minor):
        return passed(f"the kubelet can fetch {' and '.join(dict.fromkeys((old, new)))}")
    missing = f"the kubelet cannot fetch {new}"
    if context.install.role is Role.WORKER:
        if target.minor < running:
            return deferred(f"{missing} yet", _COORDINATOR_CREATES)
        if context.older_servers():
            return deferred(f"{missing} until a controller runs {target.minor}")
        return failed(f"{missing}, though the controllers run {target.minor} or later", remedy)
    if profile not in _BUILT_IN_PROFILES and context.next_profile() is None:
        return failed(f"nothing will write {new}: the config has no profile {profile}", remedy)
    if writes_config_without_leading(target):
        return passed(f"the kubelet can fetch {old}, and {target} writes {new} as it starts")
    missing += f", which {target} writes only while this controller is the leader"
    if context.subject.staged is None:
        return warning(missing, "In a run, the coordinator creates that ConfigMap before the restart.")
    return failed(missing, _COORDINATOR_CREATES)


def skew(context: Context) -> Verdict:
    """Check that the version skew policy allows this change, or that a downgrade to a kept binary is safe."""
    running, target = context.running(), context.target()
    if target == running:
        return passed(f"the version stays {running}")
    kept = kept_status(context.install, str(running), str(target))
    if kept:
        if kept.danger:
            return failed(
                f"{running} cannot go back to {target}: {kept.danger}",
                f"Stay on {running}, or restore a backup from before the upgrade.",
            )
        return passed(f"{running} may go back to the kept {target}")
    if refusal := refused_move(running, target, context.install.role.controls):
        finding, _, remedy = refusal.partition(". ")
        return failed(finding, remedy)
    if context.install.role is Role.WORKER and (older := context.older_servers()):
        return deferred(f"a {target.minor} kubelet would be ahead of the API server at {some(older)}")
    return passed(f"{running} may go to {target}")


def etcd(context: Context) -> Verdict:
    """Check that etcd's members are up, so that restarting this controller cannot cost the quorum.

    A host that is rolling back from a failed release (`repair`) may itself be down or unhealthy.
    """
    repair = context.subject.repair
    if not repair:
        context.process()
    view = etcd_view(context.install)
    if repair and not view.members:
        return passed("this host's etcd member is down already, so a restart cannot cost the quorum")
    if view.problem and not repair:
        return failed(view.problem, "See etcd's lines in k0s's log.")
    if silent := silent_peers(context.install, view.members):
        return failed(
            f"etcd members do not answer: {some(sorted(silent))}",
            "A restart could cost the quorum. Start them, or remove any that are gone: `k0s etcd leave`.",
        )
    return passed("this host's etcd member is healthy, and no peer is silent")


def controllers(context: Context) -> Verdict:
    """Check that every controller's API server is ready, since only one controller may be down at a time."""
    context.client()
    answers = context.ask_each([context.kubeconfig().server, *context.subject.endpoints], unready)
    if causes := [_error_with_url(url, cause) for url, cause in answers.items() if cause]:
        return failed(
            f"not every controller's API server is ready: {'; '.join(causes)}",
            "Fix that controller first. A controller restarts only while all the others are healthy.",
        )
    return passed("every controller's API server is ready")


def _read_certificate(install: Install) -> x509.Certificate:
    path = install.kubelet_kubeconfig
    try:
        return x509.load_pem_x509_certificate(load_kubeconfig(path).client_certificate)
    except AgentError as error:
        raise AgentError(error.cause, _how_to_rejoin(install)) from error
    except ValueError as error:
        raise AgentError(f"{path} leads to no client certificate", _how_to_rejoin(install)) from error


def _how_to_rejoin(install: Install) -> str:
    """The remedy for a kubelet whose client certificate cannot be used."""
    # A controller makes its own kubelet's token.
    token = "" if install.role.controls else f", give k0s {_NEW_TOKEN}"
    return f"Join the kubelet again: remove {install.kubelet_kubeconfig}{token}, and restart k0s."


def node_name(context: Context) -> Verdict:
    """Check that after a restart the kubelet would use the Node that its certificate is for, and that it exists."""
    name = context.install.name
    try:
        subject = _read_certificate(context.install).subject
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
    """Check that the kubelet's client certificate has not expired, and that the API server accepts it."""
    certificate = _read_certificate(context.install)
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    until, now = f"{end:%Y-%m-%d %H:%M} UTC", datetime.now(UTC)
    if end <= now:
        return failed(f"the kubelet's certificate expired on {until}", _how_to_rejoin(context.install))
    if _is_refused(context.kubelet_client()):
        return failed(
            "the API server refuses the kubelet's certificate",
            f"Check the clocks of this host and the controllers. {_how_to_rejoin(context.install)}",
        )
    # The kubelet renews its certificate when between 30 % and 10 % of the lifetime is left.
    if end - now < (end - start) / 10:
        return warning(
            f"the kubelet's certificate expires on {until}, and should have been renewed by now",
            "Look for a pending request in `kubectl get csr`, and in the kubelet's log.",
        )
    return passed(f"the API accepts the kubelet's certificate, which lasts until {until}")


def _is_refused(client: Client) -> bool:
    """Whether the API server rejects the client's credentials. A 403 means missing rights, and raises ApiError."""
    try:
        client.request("GET", "/version")
    except ApiError as error:
        if error.status != 401:
            raise
        return True
    return False


def join_token(context: Context) -> Verdict:
    """Check the worker's join token, if the next start of k0s will read it."""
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
    """Check that the API server accepts the join token of a worker that has no kubelet credentials."""
    need = f"{install.kubelet_kubeconfig} is missing, so k0s must join the cluster again at its next start"
    if not install.token_file:
        return warning(
            f"{need}, and there is no --token-file to check", f"Make sure that k0s has {_NEW_TOKEN}."
        )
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
