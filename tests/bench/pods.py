"""A patch of a cluster that has pods, by each tool in turn: how long it takes, and what the cluster's users notice."""

import contextlib
import functools
import traceback

from agent.k0s.version import Minor
from tests.bench import bare, shop, tools
from tests.bench.records import Measurement
from tests.e2e import kit
from tests.faults.outside import Outside
from tests.lab import admin
from tests.lab.base import say, together
from tests.lab.cluster import LOGS

CONTROLLERS, WORKERS, MINOR = 3, 12, Minor(1, 36)
# The two sides of each ratio are close together, in case the machine's speed drifts.
_ORDER = (
    "k0sctl_no_drain",
    "k0sctl",
    "agent",
    "floor",
    "autopilot",
    "agent_defaults",
    "floor_defaults",
    "released",
)
_OURS = ("agent", "agent_defaults")
# k0sctl rewrites k0s's config and its unit.
_SAVE_FILES = "tar -cPf /root/before.tar --exclude='containerd*' /etc/k0s /etc/systemd/system/k0s*"


def plan(options):
    old, new = options.releases[-2:]
    if old.minor != new.minor:
        say(f"the part `pods` is left out, since {old} to {new} is not a patch")
        return
    setup = setup_of(options, old, new)
    setup["standard"] = bool(options.k0s) and (options.controllers, options.workers, new.minor) == (
        CONTROLLERS,
        WORKERS,
        MINOR,
    )
    with contextlib.closing(SharedLab(options, str(old), str(new))) as shared:
        for number in range(1, options.samples + 1):
            for tool in tools.chosen(options, *_ORDER):
                yield Measurement(tool, setup, functools.partial(_upgrade, shared, tool, options), number)


def setup_of(options, old, new):
    return {
        "k0s": "real" if options.k0s else "stand-in",
        "from": str(old),
        "to": str(new),
        "controllers": options.controllers,
        "workers": options.workers,
    }


def _upgrade(shared, tool, options):
    with shared.borrowed(tool) as lab:
        tools.install(lab, tool)
        with shop.Shop(lab) as users:
            # Going back does not wait for the old system pods, so that they start while the users' pods do.
            tools.until_on(lab, shared.old, patience=600)
            _remove_images(lab, shared.old, shared.new)
            with users.requests() as answers:
                seconds = tools.timed(lab, tool, shared.new, options)
                users.until_ready()
    yield f"{tool}_pods_s", seconds
    yield f"pods_moved_{tool}", users.moved
    yield "failed_requests" if tool in _OURS else f"failed_requests_{tool}", answers.total() - answers["ok"]
    yield f"requests_{tool}", answers.total()


class SharedLab:
    """One lab for all tools, since going back down a patch is quicker than forming a cluster."""

    def __init__(self, options, old, new):
        self._options, self.old, self.new = options, old, new
        self._lab, self._cleanup = None, contextlib.ExitStack()

    def close(self):
        self._lab = None
        self._cleanup.close()

    @contextlib.contextmanager
    def borrowed(self, tool):
        """The lab on the old version, with no agent and no users' pods. After a failure the next lab is a new one."""
        if self._lab:
            self._go_back()
        try:
            self._lab = self._lab or self._form()
            yield self._lab
            self._lab.save_logs(LOGS / f"bench-pods-{tool}")
        except BaseException:
            self.close()
            raise

    def _form(self):
        options = self._options
        size = (options.controllers, options.workers)
        new_lab = tools.new_lab("pods", options, *size, self.old, no_agent=["all"], system_pods=True)
        lab = self._cleanup.enter_context(new_lab)
        tools.until_autopilot_is_up(lab)
        for host in lab.hosts:
            lab.on(host, "sh", "-ec", _SAVE_FILES)
        return lab

    def _go_back(self):
        say(f"taking the lab back to {self.old}")
        try:
            together(functools.partial(remove, self._lab) for remove in (_remove_tools, shop.remove))
            _downgrade(self._lab, self.old)
            _replace_system_pods(self._lab, self.old)
        except Exception:
            # The measurement that comes next is not at fault.
            traceback.print_exc()
            self.close()


def _remove_tools(lab):
    """All that any tool has left behind, such as a staged binary that would spare the next one its download."""
    script = """
        if [ -e /usr/local/bin/k0s-agent ]; then k0s-agent uninstall --purge; fi
        rm -rf /usr/local/bin/k0s-agent /usr/local/bin/agentctl /etc/systemd/system/k0s*.d
        tar -xPf /root/before.tar
        systemctl daemon-reload
        systemctl stop ssh
    """
    together(functools.partial(lab.on, host, "sh", "-ec", script) for host in lab.hosts)
    lab.agentctl("purge", "--yes")
    Outside(lab).ask(f"{tools.PLANS}/autopilot", "DELETE")


def _downgrade(lab, version):
    url = lab.release(version)["url"]
    together(functools.partial(bare.stage, lab, host, url) for host in lab.hosts)
    together(functools.partial(bare.swap, lab, host) for host in lab.workers)
    # One controller at a time, so that etcd keeps its quorum. c1 goes last, since the workers need it to start.
    for host in reversed(lab.controllers):
        bare.swap(lab, host)
        kit.eventually(
            functools.partial(admin.is_ready, lab.layout.host(host)), f"the API server on {host}", 300
        )


def _replace_system_pods(lab, version):
    """Replace all pods of kube-proxy and CoreDNS at once, since their rolling updates would take minutes."""
    images = lab.images(version)

    def has_template(kind, name):
        template = kit.get(lab, "-n", "kube-system", kind, name)["spec"]["template"]
        return template["spec"]["containers"][0]["image"] == images[name]

    kit.eventually(
        lambda: has_template("daemonset", "kube-proxy") and has_template("deployment", "coredns"),
        f"k0s to ask for the system pods of {version}",
        300,
    )
    for kind, app in (("replicasets", "kube-dns"), ("pods", "kube-proxy")):
        lab.kubectl("delete", "-n", "kube-system", kind, "-l", f"k8s-app={app}", "--wait=false")


def _remove_images(lab, old, new):
    """So that each tool's Nodes have to pull the new system images, as the first tool's did."""
    unwanted = set(lab.images(new).values()) - set(lab.images(old).values())

    def remove(host):
        rows = [line.split() for line in lab.on(host, "k0s", "ctr", "images", "list").stdout.splitlines()]
        # containerd holds an image under its digest and its id too.
        digests = {digest for name, _, digest, *_ in rows if name in unwanted}
        if names := [name for name, _, digest, *_ in rows if digest in digests]:
            lab.on(host, "k0s", "ctr", "images", "remove", "--sync", *names)

    together(functools.partial(remove, host) for host in lab.workers)
