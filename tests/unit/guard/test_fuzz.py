"""Every parser of ours, fed with damaged forms of good input. It must answer, or refuse with an AgentError.

By default the cases are few and always the same. FUZZ_EXAMPLES=N tries N fresh ones for each parser.
"""

import base64
import gzip
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.errors import AgentError
from agent.api.masking import last_lines
from agent.api.units import seconds, spoken
from agent.cli.autopilot import upgrade_for_plan
from agent.cli.manifests import load_manifests, load_objects
from agent.host.downloads.transfer import listed_sha256
from agent.host.downloads.urls import check_allowed
from agent.host.files.journal import load_journal
from agent.host.files.k0sconfig import patched_text
from agent.k0s.discovery import find_install
from agent.k0s.flags import differences, masked
from agent.k0s.init.openrc import log_files
from agent.k0s.init.tree import Tree
from agent.k0s.settings import describe, read_token
from agent.k0s.version import Minor, Version
from agent.kube.kubeconfig import parse_kubeconfig
from agent.runtime.configloader import load_config
from agent.runtime.documents import dump_yaml, load_documents
from tests.samples import EVERYTHING, SHA

STORED = Path(__file__).parents[2] / "stored"
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))

UNIT = """\
[Service]
Environment="A=--debug -v" B=\\x41
EnvironmentFile=-/etc/default/*.env
WorkingDirectory=/var/lib
ExecStart=/usr/bin/env C=1 /bin/sh -c "exec /bin/k0s worker $$C" $A --labels=a=${B},h=%H \\
  --token-file=%E/token
"""
ENVIRONMENT = '# a comment\nA=\'--debug\' -v\nB="a\\"b\\\nc"\n'
SCRIPT = """\
#!/sbin/openrc-run
supervisor=supervise-daemon
[ -f /etc/hostname ] && export A="${A:-x y}" || unset B
if [ ! -z "$A" ]; then B=$(id); else . /etc/rc.conf; fi
command=/bin/k0s
command_args="'worker' --data-dir=${D:=/var/lib/k0s} '--labels=a=$A'"
supervise_daemon_args="--stdout /var/log/$B.log --env E=1"
depend() { for each in a b; do need $each; done; }
cat <<END
text
END
"""
WRAPPER = '#!/bin/sh\nset -eu\ncd /var/lib\nexport PATH=/bin\nA="$1"\nexec /bin/k0s "$@" ${A:+--debug}\n'
K0S_YAML = """\
apiVersion: k0s.k0sproject.io/v1beta1
kind: ClusterConfig
spec:
  api: &api {address: 10.0.0.1, port: 6443, sans: [a, "b"]}  # ours
  storage:
    <<: {type: etcd}
    etcd: {peerAddress: '10.0.0.1', extraArgs: *api}
  extensions:
    helm:
      charts:
      - name: a
        values: |
          b: 1
"""
CHANGE = {
    "api": {"sans": ["c"], "port": 1},
    "storage": {"type": "kine"},
    "extensions": {"helm": {"charts": [{"name": "a", "values": "b: 2\n"}, {"name": "b"}]}},
}
# No `exec`: a damaged command must not be run.
KUBECONFIG = """\
current-context: a
contexts: [{name: a, context: {cluster: a, user: kubelet-bootstrap}}]
clusters: [{name: a, cluster: {server: "https://[::1]:6443", insecure-skip-tls-verify: true}}]
users: [{name: kubelet-bootstrap, user: {token: abcdef.0123456789abcdef, client-key-data: "", tokenFile: ""}}]
"""
PLAN = f"""\
apiVersion: autopilot.k0sproject.io/v1beta2
kind: Plan
metadata: {{name: autopilot}}
spec:
  commands:
  - k0supdate:
      version: v1.34.2+k0s.0
      platforms:
        linux-amd64: {{url: "https://mirror.example/k0s", sha256: {SHA}}}
      targets:
        controllers: {{discovery: {{static: {{nodes: [c1]}}}}}}
        workers: {{limits: {{concurrent: 2}}, discovery: {{selector: {{labels: "a in (b,c),!d"}}}}}}
"""
PIECES = [
    *" \t\n\r\\'\"`$%#&*!|<>=:;,.-+?@/~(){}[]\0\x1b\x85\xa0\ufeff\u2028²٣İ😀",
    *(
        "",
        "${",
        "$(",
        "$$",
        "$@",
        "&&",
        "<<",
        ": ",
        "- ",
        "\n  ",
        "---\n",
        "%YAML 9.9\n",
        "!!str ",
        "&a ",
        "*a",
    ),
    *(
        "null",
        "true",
        "[]",
        "{}",
        "-1",
        "0",
        "1e999",
        "0x",
        "9" * 400,
        "9" * 5000,
        "a" * 300,
        "/a" * 3000,
        "..",
    ),
    *("\\x00", "\\U7fffffff", "\\Uffffffff", "\\ud800", "if ", "fi", "unset ", "exec ", "read ", "cd ", "--"),
]


@st.composite
def damaged(draw, good):
    """With a few of its words and signs replaced by others, removed, or given a neighbour."""
    parts = re.findall(r"[0-9]+|\w+|.", good, re.DOTALL)
    pieces = st.sampled_from(PIECES) | st.sampled_from(sorted(set(parts))) | st.text(max_size=3)
    places = st.integers(0, len(parts))
    for at, length, piece in draw(
        st.lists(st.tuples(places, st.sampled_from([0, 1, 1, 2, 7]), pieces), max_size=4)
    ):
        parts[at : at + length] = [piece]
    return "".join(parts)


def written(folder, text, name="file"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def unit(text, folder):
    written(folder, "w1", "etc/hostname")
    written(folder, text, "etc/systemd/system/k0sworker.service")
    return find_install(folder).shown_args


def environment_file(text, folder):
    written(folder, text, "etc/default/k0s.env")
    return unit(UNIT, folder)


def script(text, folder):
    written(folder, "w1", "etc/hostname")
    written(folder, text, "etc/init.d/k0sworker")
    return log_files(Tree(folder), "k0sworker"), find_install(folder).shown_args


def wrapper(text, folder):
    written(folder, text, "opt/start.sh")
    return unit("[Service]\nExecStart=/opt/start.sh worker\n", folder)


def k0s_yaml(text, folder):
    unit(f"[Service]\nExecStart=/bin/k0s controller -c {written(folder, text)}\n", folder)
    return describe(find_install(folder), None)


def config_edit(text, folder):
    path = written(folder, text)
    if (edited := patched_text(path, CHANGE)) is not None:
        assert patched_text(written(folder, edited), CHANGE) is None


def packed(text):
    return base64.b64encode(gzip.compress(text.encode(), mtime=0)).decode()


def version(text, _):
    found = Minor.of(text), Version.parse(text)
    assert Version.parse(str(found[1])) == found[1]


PARSERS = {
    "unit": (UNIT, unit),
    "environment-file": (ENVIRONMENT, environment_file),
    "openrc-script": (SCRIPT, script),
    "wrapper": (WRAPPER, wrapper),
    "flags": (
        "controller -dc /k0s.yaml --single=true --labels a=b --kubelet-extra-args=--v=1 -- token",
        lambda text, _: (masked(text.split(" ")), differences(text.split(" "), ["k0s", "worker"])),
    ),
    "token": (packed(KUBECONFIG), lambda text, _: read_token(text)),
    "token-contents": (KUBECONFIG, lambda text, _: read_token(packed(text))),
    "checksums": (
        f"{SHA} *k0s\nSHA256 (dist/k0s) = {SHA} # ours\n",
        lambda text, _: listed_sha256(text.encode(), "k0s", "sums"),
    ),
    "url": (
        "https://me:pw@[::1]:8443/k0s/%2e/a?sig=b#c",
        lambda text, _: check_allowed(text, ["https://[::1]:8443/k0s"]),
    ),
    "duration": ("1h30m1.5s", lambda text, _: spoken(seconds(text))),
    "version": ("v1.34.3-rc.1+k0s.0", version),
    "yaml": (K0S_YAML, lambda text, _: dump_yaml(load_documents(text, "text"))),
    "k0s-yaml": (K0S_YAML, k0s_yaml),
    "config-edit": (K0S_YAML, config_edit),
    "kubeconfig": (KUBECONFIG, lambda text, folder: parse_kubeconfig(text, "text", folder)),
    "plan": (PLAN, lambda text, folder: upgrade_for_plan(*load_objects(str(written(folder, text))))),
    "upgrade": (dump_yaml(EVERYTHING), lambda text, folder: load_manifests(str(written(folder, text)))),
    "agent-config": (
        (STORED / "config-1.yaml").read_text(),
        lambda text, folder: load_config(written(folder, text)),
    ),
    "journal": (
        (STORED / "journal-1-rolling-back.json").read_text(),
        lambda text, folder: load_journal(written(folder, text)),
    ),
    "log": ("\x1b[1mtoken=a https://me:pw@b/?sig=c\nH4sIAAAAAAAAAAAA\n", lambda text, _: last_lines(text, 2)),
}


@pytest.mark.parametrize("name", PARSERS)
def test_damaged_input_is_read_or_refused(name, tmp_path):
    good, parse = PARSERS[name]
    # Or every damaged form might be refused for a fault that they all share.
    parse(good, tmp_path)

    @settings(max_examples=EXAMPLES or 30, derandomize=not EXAMPLES, print_blob=True)
    @given(damaged(good))
    def read_or_refused(text):
        with suppress(AgentError):
            parse(text, tmp_path)

    read_or_refused()


def test_an_unknown_yaml_version_in_the_middle_of_a_document_is_refused(tmp_path):
    with pytest.raises(AgentError, match="not valid YAML"):
        PARSERS["plan"][1]("spec:\n  commands:\n%YAML 9.9\n  - k0supdate:\n", tmp_path)


def test_a_duration_of_any_length_is_a_finite_number():
    assert seconds("9" * 400 + "h") < float("inf")
