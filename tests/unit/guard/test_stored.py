"""tests/stored holds what hosts and clusters have stored. Add to it, and never edit a file there.

The journal's, the config's and the slots' samples are read by the tests of their own code.
"""

import json
from pathlib import Path

import jsonschema
import msgspec
import pytest

from agent.api import kinds, notifications, records, slots
from agent.api.core import ConfigMap, Lease
from agent.api.meta import API_VERSION, to_json
from agent.api.run import Halt, Run
from agent.api.schema import crds
from agent.api.upgradekinds import UPGRADE
from agent.coordinator.loop import VERSION_ANNOTATION, is_newer
from agent.host.downloads import kept
from agent.host.state import journal
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.executor.rollout import Rollout
from agent.rollout.intent.goal import Goal
from agent.runtime import config

STORED = Path(__file__).parents[2] / "stored"
STARTED = "2027-01-01T12:00:00Z"
OBJECTS = [(kind, path) for kind in (UPGRADE, kinds.HOST) for path in STORED.glob(f"{kind.name.lower()}-*")]
each_object = pytest.mark.parametrize(("kind", "path"), OBJECTS, ids=[path.stem for _, path in OBJECTS])


def test_every_current_format_has_a_sample():
    version = API_VERSION.partition("/")[2]
    formats = {"journal": journal.FORMAT, "config": config.FORMAT, "ledger": slots.LEDGER_FORMAT}
    formats["decisions"] = records.DECISIONS_FORMAT
    formats["notifications"] = notifications.OUTBOX_FORMAT

    for name, number in (
        formats
        | {"kept": kept.FORMAT, "history": records.HISTORY_FORMAT, "upgrade": version, "host": version}
    ).items():
        assert list(STORED.glob(f"{name}-{number}[-.]*")), name


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@each_object
def test_no_field_of_a_stored_object_is_lost(kind, path):
    stored, read = json.loads(path.read_text()), to_json(kind.decode(path.read_bytes()))

    assert holds(read["spec"], stored["spec"])
    assert holds(read["status"], stored["status"])


@each_object
def test_the_crds_still_take_a_stored_object(kind, path):
    (crd,) = (each for each in crds() if each["spec"]["names"]["kind"] == kind.name)
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]

    assert list(jsonschema.Draft4Validator(schema).iter_errors(json.loads(path.read_text()))) == []


def test_a_stored_record_of_kept_binaries_opens_whole_and_names_the_way_back(tmp_path):
    """A record that cannot be read counts as empty, so the host would lose its way back in silence."""
    binary = tmp_path / "k0s"
    text = (STORED / "kept-1.json").read_text().replace("/usr/local/bin", str(tmp_path))
    newer, older = json.loads(text)["entries"]
    kept.record_file(binary).parent.mkdir(exist_ok=True)
    kept.record_file(binary).write_text(text)
    for entry in (newer, older):
        Path(entry["path"]).touch()

    for entry in (newer, older):
        running = entry["successor"]["k0s"]
        assert holds(to_json(kept.previous_binary(binary, running)), entry)
        assert Path(entry["path"]) in kept.files_to_keep(binary, running)


@pytest.mark.parametrize("path", sorted(STORED.glob("history-*")), ids=lambda path: path.stem)
def test_a_stored_history_opens_whole(path):
    text = path.read_text()
    history = records.read_history(ConfigMap(data={records.HISTORY_KEY: text}))

    assert holds(msgspec.to_builtins(history), json.loads(text))


def test_a_stored_outbox_of_notifications_opens_whole():
    text = (STORED / "notifications-1.json").read_text()
    outbox = notifications.read_outbox(ConfigMap(data={notifications.OUTBOX_KEY: text}))

    assert holds(to_json(outbox), json.loads(text))


def test_a_stored_record_of_decisions_opens_whole():
    text = (STORED / "decisions-1.json").read_text()

    assert holds(
        to_json(records.read_record(ConfigMap(data={records.DECISIONS_KEY: text}))), json.loads(text)
    )


@pytest.mark.parametrize(
    ("flags", "trigger", "phase", "lowers", "repairs"),
    [
        ({}, "Edit", "Preparing", True, False),
        ({"ready": STARTED, "retried": True}, "Retry", "Rolling", True, False),
        ({"ready": STARTED, "due": "a reboot is needed on w1"}, "Time", "Rolling", False, False),
        ({"due": "w2 joined", "settled": ["c1"]}, "Converge", "Preparing", False, False),
        ({"message": "w1 rolled back", "reason": "ReleaseFailed"}, "Edit", "Halting", True, False),
        ({"rollback": True, "result": "Complete", "ended": STARTED}, "Rollback", "Complete", True, True),
        ({"rollback": True, "cause": "kube-proxy crashes"}, "Undo", "Preparing", True, True),
    ],
)
def test_a_run_that_was_stored_with_flags_opens_as_a_plan(flags, trigger, phase, lowers, repairs):
    run = msgspec.convert({"id": 1, "inputs": "", "started": STARTED} | flags, Run)

    assert (run.trigger, run.phase, run.rules.may_lower, run.rules.repair) == (
        trigger,
        phase,
        lowers,
        repairs,
    )
    assert run.halt == (Halt("ReleaseFailed", "w1 rolled back") if phase == "Halting" else None)


def test_a_later_agent_carries_a_stored_run_on():
    """With other hashes it would start a new run, and take no host's step or directories for its own."""
    upgrade = UPGRADE.decode((STORED / "upgrade-v1alpha1.json").read_bytes())
    host = kinds.HOST.decode((STORED / "host-v1alpha1.json").read_bytes())
    snapshot = Cluster(upgrade.status.run.started, Lease(), {"k0s": upgrade}, {host.name: host})

    goal = Goal.of(upgrade, snapshot)

    assert goal.run == upgrade.status.run
    assert Rollout(goal, goal.run, snapshot).steps[host.name].hash == host.spec.step.hash
    assert (goal.directories,) == host.spec.directories


def test_a_released_agent_leaves_todays_crds_alone():
    """It would put its own back whenever it starts, and the API server would then refuse today's fields."""
    assert all(is_newer(crd["metadata"]["annotations"][VERSION_ANNOTATION], "0.1.0") for crd in crds())
