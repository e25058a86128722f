"""Checks of what the next start needs from the rest of the cluster."""

from agent.api.core import ConfigMap
from agent.api.errors import AgentError
from agent.api.host import Role
from agent.api.kinds import CONFIG_MAP
from agent.api.units import some
from agent.host.act.stage.kept import kept_status
from agent.host.checks.context import Context
from agent.host.checks.verdict import NotChecked, Verdict, deferred, failed, passed, warning
from agent.k0s.etcd import etcd_view, silent_peers
from agent.k0s.skew import refused_move
from agent.k0s.version import Minor
from agent.k0s.workerconfig import NAMESPACE, config_map_name, writes_config_without_leading
from agent.kube.client import ApiError
from agent.kube.liveness import unready

_BUILT_IN_PROFILES = ("default", "default-windows")
_COORDINATOR_CREATES = "The coordinator creates it. If this lasts, see `agentctl why`."


def api(context: Context) -> Verdict:
    """Check that an API server can be used.

    If none can, only this check fails, and the checks that need the API report "not checked".
    """
    servers = context.servers()
    try:
        context.client()
    except NotChecked as reason:
        causes = "; ".join(_located(url, answer) for url, answer in servers.items())
        return failed(
            f"{reason}: {causes}",
            f"Check the controllers, the network to them, and {context.install.kubeconfig}.",
        )
    return passed("an API server answers")


def _located(url: str, answer: object) -> str:
    cause = answer.cause if isinstance(answer, AgentError) else str(answer)
    # The client's message for an unreachable server already contains its URL.
    cause = cause.removeprefix("no API server answers (").removesuffix(")") if url in cause else cause
    return cause if url in cause else f"{url}: {cause}"


def fetch_worker_config(context: Context, minor: Minor) -> ConfigMap | None:
    """Fetch this host's worker ConfigMap with the kubelet's credentials, as k0s does at each start.

    Returns None if the ConfigMap does not exist or the kubelet may not read it.
    """
    name = config_map_name(context.install.profile, minor)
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
    old, new = (f"{NAMESPACE}/{config_map_name(profile, minor)}" for minor in (running, target.minor))
    remedy = (
        f"See that the profile {profile} is `default` or in the controllers' spec.workerProfiles, "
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
    missing += f", which {target} writes only while it leads"
    if context.subject.staged is None:
        return warning(missing, "In a run, the coordinator creates it before the restart.")
    return failed(missing, _COORDINATOR_CREATES)


def skew(context: Context) -> Verdict:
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
    repair = context.subject.repair
    if not repair:
        context.process()
    view = etcd_view(context.install)
    if repair and not view.members:
        return passed("this host's etcd member is down already, so a restart cannot cost the quorum")
    if not (view.healthy or repair):
        return failed(view.problem, "See etcd's lines in k0s's log.")
    if silent := silent_peers(context.install, view.members):
        return failed(
            f"etcd members do not answer: {some(sorted(silent))}",
            "A restart could cost the quorum. Start them, or remove any that are gone: `k0s etcd leave`.",
        )
    return passed("this host's etcd member is healthy, and no peer is silent")


def controllers(context: Context) -> Verdict:
    context.client()
    answers = context.ask_each([context.kubeconfig().server, *context.subject.endpoints], unready)
    if causes := [_located(url, cause) for url, cause in answers.items() if cause]:
        return failed(
            f"not every controller's API server is ready: {'; '.join(causes)}",
            "Fix that controller first: one restarts only while all the others are healthy.",
        )
    return passed("every controller's API server is ready")
