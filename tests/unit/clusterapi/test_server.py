"""The real process on loopback, with a management cluster that does not answer."""

import contextlib
import json
import socket
import ssl
import subprocess
import sys

import pytest

from agent.cli.service import main
from agent.clusterapi.objects import HOOKS_API_VERSION
from agent.clusterapi.server import LARGEST_REQUEST
from tests.clusterapi import requests
from tests.clusterapi.extension import Caller, command, issue_certificate
from tests.e2e.kit import NEW, OLD, eventually

DISCOVERY = f"/{HOOKS_API_VERSION}/discovery"
UPDATE = requests.path("UpdateMachine")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    issue_certificate(folder)
    # Bound and not listening, so that every connection is refused.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = {
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [
                {"name": "a", "cluster": {"server": f"https://127.0.0.1:{closed.getsockname()[1]}"}}
            ],
            "users": [{"name": "a", "user": {"token": "a"}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        yield folder


@pytest.fixture(scope="module")
def caller(folder, pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen(command(port, folder, folder / "kubeconfig"), cwd=pytestconfig.rootpath) as process:
        caller = Caller(lambda: socket.create_connection(("127.0.0.1", port), 30), folder)
        try:
            eventually(lambda: caller.send("/healthz", None, "GET")[0] == 200, "the extension", 60)
            yield caller
        finally:
            process.terminate()


def test_discovery_names_three_hooks_that_are_served_and_may_not_be_ignored(caller):
    handlers = json.loads(caller.send(DISCOVERY)[1])["handlers"]

    hooks = {each["requestHook"]["hook"]: each for each in handlers}
    assert list(hooks) == ["CanUpdateMachine", "CanUpdateMachineSet", "UpdateMachine"]
    for hook, handler in hooks.items():
        assert (handler["failurePolicy"], handler["timeoutSeconds"]) == ("Fail", 30)
        assert caller.send(f"/{HOOKS_API_VERSION}/{hook.lower()}/{handler['name']}")[0] == 400


def test_an_outage_replaces_no_machine(caller):
    of_one = caller.call(requests.can_update_machine(OLD, NEW))
    of_set = caller.call(requests.can_update_machine_set(OLD, NEW))

    assert requests.patches(of_one) == {"machinePatch": {"spec": {"version": NEW}}}
    assert requests.patches(of_set) == {"machineSetPatch": {"spec": {"template": {"spec": {"version": NEW}}}}}
    assert caller.call(requests.can_update_machine_set(NEW, OLD))["status"] == "Failure", "it is asked again"


def test_a_machine_that_cannot_be_checked_is_not_done(caller):
    answer = caller.call(requests.update_machine())

    assert answer["retryAfterSeconds"] > 0
    assert "cannot read the Machine in the management cluster" in answer["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"desired": {"machine": 1}}', b'{"x":' + b"[" * 100_000]
)
def test_what_is_no_request_is_a_failure(caller, body):
    status, answer = caller.send(UPDATE, body)

    assert (status, json.loads(answer)["status"]) == (400, "Failure")


@pytest.mark.parametrize("name", ["", "..", "a/b"])
def test_a_name_that_no_machine_can_have_is_not_looked_up(caller, name):
    request = requests.update_machine()
    request["desired"]["machine"]["metadata"]["name"] = name

    assert caller.call(request)["status"] == "Failure"


def test_a_request_is_bounded_whether_or_not_it_states_its_length(caller):
    assert caller.send(UPDATE, None, headers={"Content-Length": str(LARGEST_REQUEST + 1)})[0] == 413
    assert caller.send(UPDATE, iter([b" " * LARGEST_REQUEST, b" "]))[0] == 413


def test_an_unfinished_string_of_the_largest_size_is_refused(caller):
    assert caller.send(UPDATE, b'{"x":' + b"[" * 20_000 + b'"' + b'\\"' * 2_000_000)[0] == 400


def test_unfinished_bodies_are_not_all_read_and_hold_up_no_ordinary_request(caller):
    headers = (
        f"POST {UPDATE} HTTP/1.1\r\nHost: a\r\nContent-Length: {LARGEST_REQUEST}\r\nExpect: 100-continue"
    )
    with contextlib.ExitStack() as opened:
        senders = [opened.enter_context(caller.connect()) for _ in range(40)]
        for each in senders:
            each.sendall(f"{headers}\r\n\r\n".encode())

        assert caller.call(requests.update_machine())["retryAfterSeconds"] > 0
        # The server answers "100 Continue" when it begins to read a body.
        assert sum(map(is_invited, senders)) == 2

    padded = json.dumps(requests.update_machine()).encode().ljust(LARGEST_REQUEST)
    assert b"cannot read the Machine" in caller.send(UPDATE, padded)[1]


def is_invited(sender):
    sender.setblocking(False)
    try:
        return b"100 Continue" in sender.recv(100)
    except ssl.SSLWantReadError:
        return False


def test_a_new_certificate_is_served_at_once_and_a_broken_one_never(caller, folder):
    old_authority = (folder / "ca.pem").read_bytes()
    (folder / "tls.key").write_text("half written")
    assert caller.send(DISCOVERY)[0] == 200

    issue_certificate(folder)
    assert caller.send(DISCOVERY)[0] == 200

    (folder / "ca.pem").write_bytes(old_authority)
    with pytest.raises(ssl.SSLCertVerificationError):
        caller.send(DISCOVERY)
    issue_certificate(folder)


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--listen=9443", "is not HOST:PORT"),
        ("--listen=127.0.0.1:70000", "is not HOST:PORT"),
        ("--cert-dir=/nowhere", "cannot load tls.crt and tls.key from /nowhere"),
        ("--kubeconfig=/nowhere", "/nowhere"),
    ],
)
def test_a_bad_flag_ends_it_with_the_cause(folder, capsys, monkeypatch, flag, said):
    monkeypatch.setattr("agent.runtime.supervision.start_logging", lambda: None)

    assert main([*command(1, folder, folder / "kubeconfig")[3:], flag]) == 2
    assert said in capsys.readouterr().err


def test_the_host_daemon_loads_none_of_it(pytestconfig):
    script = "import sys, agent.cli.service, agent.runtime.daemon; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True)

    assert {"agent.runtime.daemon", "agent.clusterapi", "uvicorn", "starlette"} & set(loaded.split()) == {
        "agent.runtime.daemon"
    }
