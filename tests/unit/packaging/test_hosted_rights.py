"""packaging/hosted grants what the coordinator's code asks for, and little else."""

import ast
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from agent import __version__
from agent.api import kinds, upgradekinds
from agent.api.notifications import OUTBOX_NAME, SECRET_NAME
from agent.api.schema import crds
from agent.coordinator import sources
from agent.k0s.version import Minor
from tests.sim.cluster import NEW, SimCluster
from tests.unit.rollout.run.test_bridge import FROM, UNFIXED, lead

CHECKOUT = Path(__file__).parents[3]
HOSTED = CHECKOUT / "packaging/hosted"
MAIN = [HOSTED / "coordinator.yaml"]
EVERY = [*MAIN, *sorted(HOSTED.glob("optional/*"))]
ACCOUNT = {"kind": "ServiceAccount", "name": "coordinator", "namespace": "k0s-agent"}
# The rest of these two packages runs in the coordinator.
ONLY_IN_AGENTCTL = ("purge.py", "preview.py")


def rules(files):
    """Each rule that is bound to the account, with its namespace, which is empty for the whole cluster."""
    objects = [each for file in files for each in YAML(typ="safe", pure=True).load_all(file)]
    roles = {
        (each["kind"], each["metadata"].get("namespace", ""), each["metadata"]["name"]): each
        for each in objects
    }
    for binding in objects:
        if ACCOUNT in binding.get("subjects", ()):
            namespace, role = binding["metadata"].get("namespace", ""), binding["roleRef"]
            yield from ((namespace, rule) for rule in roles[role["kind"], namespace, role["name"]]["rules"])


MAIN_RULES, EVERY_RULE = list(rules(MAIN)), list(rules(EVERY))


def resource_of(kind, subresource=""):
    return kind.api_version.rpartition("/")[0], "/".join(filter(None, (kind.plural, subresource)))


def allows(granted, verb, resource, namespace="", name=""):
    return any(
        scope in ("", namespace)
        and verb in rule["verbs"]
        and resource[0] in rule["apiGroups"]
        and resource[1] in rule["resources"]
        and name in rule.get("resourceNames", [name])
        for scope, rule in granted
    )


def refused(granted, writes):
    def allowed(write):
        verb = "create" if write.verb == "evict" else write.verb
        name = "" if write.verb == "create" else write.name
        # RBAC lets nobody make a Role that holds more than they do.
        return allows(
            granted, verb, resource_of(write.kind, write.subresource), write.namespace, name
        ) and all(
            allows(granted, each, (rule["apiGroups"][0], rule["resources"][0]), write.namespace)
            for rule in (write.body.get("rules", ()) if write.kind is kinds.ROLE else ())
            for each in rule["verbs"]
        )

    return {(write.verb, write.kind.name, write.namespace) for write in writes if not allowed(write)}


def test_it_has_rights_on_the_kinds_that_the_code_names_and_on_no_other():
    files = [*CHECKOUT.glob("agent/coordinator/*.py"), *CHECKOUT.glob("agent/rollout/cluster/writes.py")]
    trees = (ast.parse(file.read_text()) for file in files if file.name not in ONLY_IN_AGENTCTL)
    words = {
        getattr(node, "id", None) or getattr(node, "attr", "") for tree in trees for node in ast.walk(tree)
    }
    known = vars(kinds) | vars(upgradekinds)
    named = {resource_of(kind) for word in words if isinstance(kind := known.get(word), kinds.Kind)}

    # A hosted coordinator does not watch k0s's system pods.
    named.remove(resource_of(kinds.STACK_DEPLOYMENT))
    granted = {
        (group, resource.partition("/")[0])
        for _, rule in MAIN_RULES
        for group in rule["apiGroups"]
        for resource in rule["resources"]
    }
    assert granted == named


def test_it_may_keep_every_watch_where_the_view_keeps_it():
    assert [
        (verb, source.kind.name)
        for source in (*sources.ALWAYS, *sources.IF_ALLOWED, *sources.DURING_A_RUN)
        for verb in ("list", "watch")
        if not allows(MAIN_RULES, verb, resource_of(source.kind), source.namespace, source.name)
    ] == []


def test_it_may_install_its_own_crds_and_change_no_other():
    crd = resource_of(kinds.CRD)

    for name in (each["metadata"]["name"] for each in crds()):
        assert all(allows(MAIN_RULES, verb, crd, name=name) for verb in ("get", "create", "patch"))
    assert not allows(EVERY_RULE, "patch", crd, name="charts.helm.k0sproject.io")


def test_no_rule_has_a_wildcard_or_lifts_the_escalation_check():
    words = {word for _, rule in EVERY_RULE for values in rule.values() for word in values}

    assert not words & {"*", "escalate", "bind", "impersonate"}


def test_it_may_read_the_secret_for_notifications_and_no_other():
    on_secrets = [
        (namespace, rule.get("resourceNames"), rule["verbs"])
        for namespace, rule in EVERY_RULE
        if "secrets" in rule.get("resources", ())
    ]

    assert on_secrets == [("k0s-agent", [SECRET_NAME], ["list", "watch"])]


def test_it_may_keep_the_outbox_of_notifications():
    for verb, name in (("create", ""), ("get", OUTBOX_NAME), ("patch", OUTBOX_NAME)):
        assert allows(MAIN_RULES, verb, resource_of(kinds.CONFIG_MAP), "k0s-agent", name)


@pytest.mark.parametrize("path", [HOSTED / "Containerfile", CHECKOUT / "docs/guides/hosted.md"], ids=str)
def test_the_image_is_of_this_version(path):
    assert f"VERSION={__version__}\n" in path.read_text() or f"k0s-agent:{__version__} " in path.read_text()


def hosted_run(**spec):
    cluster = SimCluster("w1 w2 w3")
    cluster.hosted = Minor(1, 34)
    cluster.apps.deploy("web", ["w1", "w2"])
    cluster.apply(version=NEW, **spec).settle()
    assert cluster.status.phase == "Complete"
    return cluster


def test_it_may_make_every_write_of_a_run_and_of_a_node_that_leaves():
    cluster = hosted_run()
    cluster.leave("w3")
    cluster.settle()

    assert {write.verb for write in cluster.landed} == {"create", "patch", "evict", "delete"}
    assert refused(MAIN_RULES, cluster.landed) == set()


def test_deleting_pods_needs_its_optional_file():
    writes = hosted_run(drain={"disableEviction": True}).landed

    assert refused(MAIN_RULES, writes) == {("delete", "Pod", "shop")}
    assert refused(list(rules([*MAIN, HOSTED / "optional/delete-pods.yaml"])), writes) == set()


def test_the_bridge_needs_its_optional_file():
    cluster = lead(SimCluster("w1 w2", FROM), "1.29")
    cluster.hosted = Minor(1, 30)
    cluster.apply(version=UNFIXED).settle()
    lead(cluster, "1.30").settle()

    assert ("delete", "Role", "kube-system") in refused(MAIN_RULES, cluster.landed)
    assert refused(list(rules([*MAIN, HOSTED / "optional/bridge.yaml"])), cluster.landed) == set()
