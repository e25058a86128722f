"""k0sctl files as people write them, and what ssh makes of the commands that come from them."""

import io
import shlex
import subprocess
from pathlib import Path

import pytest

from agent.api.errors import AgentError, BadInput
from agent.cli.install.k0sctl import read_inventory, substitute
from agent.cli.install.ssh import NoAnswer, SshTarget, parse_login, run

HEAD = "apiVersion: k0sctl.k0sproject.io/v1beta1\nkind: Cluster\nspec:\n  hosts:\n"
REAL = """\
# Made by `k0sctl init`, and then edited.
---
apiVersion: cluster.x-k8s.io/v1beta1
kind: Cluster
---
apiVersion: k0sctl.k0sproject.io/v1beta1
kind: cluster
metadata: {name: prod, user: admin}
spec:
  hosts:
  - role: controller+worker
    installFlags: [--debug]
    hooks: {apply: {before: ['echo $(date) $HOME >> log']}}
    ssh: &login
      address: 10.0.0.1
      user: ${SSH_USER:-ubuntu}
      port: 22
      keyPath: ~/.ssh/prod
      bastion: {address: $BASTION, port: 2200, keyPath: null}
  - role: worker
    localhost: {enabled: false}
    ssh:
      <<: *login
      address: fd00::2
      port: 2222
  - role: worker
    openSSH: {address: core@edge, configPath: ssh/config, disableMultiplexing: yes, options: {Compression: true}}
  - {role: worker, localhost: {enabled: true}}
  - {role: worker, reset: true, ssh: {address: 10.0.0.9}}
  - {role: worker, winRM: {address: win1, password: secret}}
  - {role: worker, os: windows, ssh: {address: win2}}
  k0s: {version: "${K0S_VERSION}", config: null}
---
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.setenv("BASTION", "gate.example")
    for name in ("SSH_USER", "SSH_KNOWN_HOSTS", "NODE"):
        monkeypatch.delenv(name, raising=False)


def read(text, encoding="utf-8"):
    Path("k0sctl.yaml").write_bytes(text.encode(encoding))
    return read_inventory("k0sctl.yaml")


def one(host):
    (target,) = read(f"{HEAD}  - {host}\n").targets
    return target


def settings(command):
    """What the real ssh would use. With -G it connects to nothing."""
    printed = subprocess.run(["ssh", "-G", *command[1:]], capture_output=True, text=True, check=True).stdout
    return dict(line.split(" ", 1) for line in reversed(printed.splitlines()))


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_a_file_with_every_kind_of_host(tmp_path, ending, encoding):
    inventory = read(REAL.replace("\n", ending), encoding)

    login = {"key": Path("/home/ann/.ssh/prod"), "bastion": SshTarget("gate.example", "root", 2200)}
    assert inventory.targets == [
        SshTarget("10.0.0.1", "ubuntu", **login),
        SshTarget("fd00::2", "ubuntu", 2222, **login),
        SshTarget("edge", "core", config=tmp_path / "ssh/config", options=(("Compression", "yes"),)),
        SshTarget(None),
    ]
    assert [name for name, _ in inventory.left_out] == ["10.0.0.9", "win1", "win2"]


def test_json_on_standard_input(monkeypatch):
    text = '{"apiVersion": "k0sctl.k0sproject.io/v1beta1", "kind": "Cluster", "spec": {"hosts": [{"localhost": true}]}}'
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))

    assert read_inventory("-").targets == [SshTarget(None)]


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("$SET ${SET}x $SETx.", "a ax ."),
        ("$$SET $ $(id) 5$", "$SET $ $(id) 5$"),
        ("${UNSET:-b} ${EMPTY:-b} ${SET:-b} ${EMPTY:=b}", "b b a b"),
        ("${UNSET-b} ${EMPTY-b} ${UNSET=b}", "b  b"),
        ("${UNSET+b}|${EMPTY+b}|${SET:+b}", "|b|b"),
        ("${UNSET:-$SET} ${UNSET:-~/.ssh/id-1}", "a ~/.ssh/id-1"),
        ("$DOLLAR", "$SET"),
    ],
)
def test_variables(text, filled):
    assert substitute(text, {"SET": "a", "EMPTY": "", "DOLLAR": "$SET"}) == filled


@pytest.mark.parametrize(
    ("host", "refusal"),
    [
        ("{role: worker}", "host 1 must have exactly one of"),
        ("{ssh: {address: a}, localhost: true}", "exactly one of"),
        ("10.0.0.1", "must be a mapping"),
        ("{ssh: {address: a, bastian: {address: b}}}", r"bastian \(line 5\).*did you mean bastion"),
        ("ssh:\n      address: $NODE", "address.* is missing.*not set: NODE"),
        ("{ssh: {address: a}, reset: 'true'}", "reset.*true or false"),
        ("{ssh: {address: a, port: 70000}}", "from 1 to 65535"),
        ("{ssh: {address: -oProxyCommand=id}}", "host 1: .* is not a host name"),
        ("{ssh: {address: 'a;id'}}", "is not a host name"),
        ("{ssh: {address: a, bastion: {address: '`id`'}}}", "is not a host name"),
        ("{ssh: {address: a, user: 'b $(id)'}}", "is not a user name"),
        ("{ssh: {address: a, keyPath: 'a\" b'}}", "cannot be given the path"),
        ('{ssh: {address: a, keyPath: "a\\0"}}', "is not a path"),
        ("{ssh: {address: a, hostKey: 'SHA256:abc'}}", "must be a public key"),
        ("{openSSH: {address: a, options: {'A b': c}}}", "is not an option"),
        ('{openSSH: {address: a, options: {User: "b\\nc"}}}', "is not an option"),
    ],
)
def test_a_bad_host_is_refused_with_its_cause(host, refusal):
    with pytest.raises(BadInput, match=refusal):
        one(host)


@pytest.mark.parametrize(
    ("text", "refusal"),
    [("kind: ClusterConfig", "but has 0"), (f"{HEAD}---\n{HEAD}", "but has 2"), (HEAD, "lists no hosts")],
)
def test_a_file_needs_one_cluster_with_hosts(text, refusal):
    with pytest.raises(BadInput, match=refusal):
        read(text)


@pytest.mark.parametrize("known_hosts", ["", "/dev/null"])
def test_nothing_turns_the_check_of_host_keys_off(monkeypatch, known_hosts):
    monkeypatch.setenv("SSH_KNOWN_HOSTS", known_hosts)
    Path("config").write_text("StrictHostKeyChecking no\nNoHostAuthenticationForLocalhost yes\nPort 7\n")
    options = "{StrictHostkeyChecking: false, UserKnownHostsFile: /dev/null, ConnectTimeout: 3}"

    used = settings(one(f"openSSH: {{address: a, configPath: config, options: {options}}}").command("true"))

    assert (used["stricthostkeychecking"], used["nohostauthenticationforlocalhost"]) == ("true", "no")
    assert "known_hosts" in used["userknownhostsfile"]
    assert (used["port"], used["connecttimeout"]) == ("7", "3")


def test_each_bastion_gets_its_own_login_and_the_check_of_host_keys(monkeypatch):
    monkeypatch.setenv("SSH_KNOWN_HOSTS", "/my hosts")
    outer = "{address: outer, user: o, port: 2, keyPath: '/a b;%h'}"
    command = one(f"ssh: {{address: a, bastion: {{address: inner, user: i, bastion: {outer}}}}}").command(
        "true"
    )

    logins = []
    for _ in range(2):
        command = shlex.split(
            settings(command)["proxycommand"].replace("[%h]:%p", "next:22").replace("%%", "%")
        )
        used = settings(command)
        logins.append(
            (used["hostname"], used["user"], used["stricthostkeychecking"], used["userknownhostsfile"])
        )

    assert logins == [("inner", "i", "true", "/my hosts"), ("outer", "o", "true", "/my hosts")]
    assert (used["port"], used["identityfile"]) == ("2", "/a b;%%h")


@pytest.mark.parametrize(
    ("text", "target", "name"),
    [
        ("c1", SshTarget("c1"), "c1"),
        ("ann@corp.example@c1:2222", SshTarget("c1", "ann@corp.example", 2222), "c1:2222"),
        ("root@fd00::22", SshTarget("fd00::22", "root"), "fd00::22"),
        ("[fd00::1]:23", SshTarget("fd00::1", port=23), "[fd00::1]:23"),
    ],
)
def test_a_login_on_the_command_line(text, target, name):
    assert (parse_login(text), target.name) == (target, name)


@pytest.mark.parametrize("text", ["root@", "@c1", "c1:0", "c1:ssh", "-v", "ssh://c1"])
def test_a_bad_login_is_refused(text):
    with pytest.raises(BadInput):
        parse_login(text)


@pytest.mark.parametrize(
    ("stderr", "worth_waiting", "cause"),
    [
        ("ssh: connect to host a port 22: No route to host", True, "No route to host"),
        ("", True, "gave no reason"),
        ("root@a: Permission denied (publickey).", False, "ssh-agent"),
        ("No ED25519 host key is known for a and you have requested strict checking.", False, "=ask a`"),
        ("Host key for a has changed and you have requested strict checking.", False, "is not the one"),
    ],
)
def test_a_refused_login_is_not_taken_for_a_reboot(tmp_path, monkeypatch, stderr, worth_waiting, cause):
    (tmp_path / "ssh").write_text(f"#!/bin/sh\necho '{stderr}' >&2\nexit 255\n")
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(AgentError, match=cause) as raised:
        run(SshTarget("a"), ["true"], 60)
    assert isinstance(raised.value, NoAnswer) == worth_waiting
