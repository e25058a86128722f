from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.errors import AgentError
from agent.api.host import Role
from agent.k0s.init.unit import parse_environment_file, service_settings, split_words
from agent.k0s.install import Install
from agent.k0s.settings import describe

WORKER = "etc/systemd/system/k0sworker.service"
CONTROLLER = "etc/systemd/system/k0scontroller.service"
WANTS = "etc/systemd/system/multi-user.target.wants"


def unit(*lines):
    return "[Service]\n" + "\n".join(lines) + "\n"


def starts(command):
    return unit("ExecStart=", f"ExecStart={command}")


BOTH = {WORKER: starts("/k0s worker"), CONTROLLER: starts("/k0s controller")}


def test_a_command_is_split_into_words_before_escapes_are_decoded(inspect):
    line = r"ExecStart=/opt/bin/k0s worker --kubelet-extra-args=--v=2\x20--hostname-override=edge-4"
    install = inspect({WORKER: unit(line)})
    assert (install.binary, install.role, install.node_name) == ("/opt/bin/k0s", Role.WORKER, "edge-4")
    assert install.args == ("worker", "--kubelet-extra-args=--v=2 --hostname-override=edge-4")
    assert (install.config_file, install.kubeconfig) == (None, Path("/var/lib/k0s/kubelet.conf"))


@pytest.mark.parametrize(
    ("value", "role", "node"), [("true", Role.CONTROLLER_WORKER, "ctl-1"), ("false", Role.CONTROLLER, None)]
)
def test_a_drop_in_replaces_the_command(inspect, value, role, node):
    command = f"/opt/bin/k0s controller -c /srv/k0s.yaml \\\n  --data-dir /srv/k0s --enable-worker={value}"
    install = inspect(
        {CONTROLLER: starts("/usr/local/bin/k0s controller"), f"{CONTROLLER}.d/20-site.conf": starts(command)}
    )
    assert (install.binary, install.role, install.node_name) == ("/opt/bin/k0s", role, node)
    assert (install.config_file, install.data_dir, install.name) == ("/srv/k0s.yaml", "/srv/k0s", "ctl-1")
    assert install.kubeconfig == Path("/srv/k0s/pki/admin.conf")


def test_of_two_services_the_active_one_is_used_with_a_warning(inspect):
    install = inspect(
        {
            **BOTH,
            "run/systemd/units/invocation:k0sworker.service": Path("0123"),
            f"{WANTS}/k0scontroller.service": Path("/" + CONTROLLER),
        }
    )
    assert install.service == "k0sworker"
    assert install.warnings == (
        f"/{CONTROLLER} and /{WORKER} are both installed; using /{WORKER}, which is active",
    )


def test_two_active_services_are_refused(inspect):
    active = {
        f"run/systemd/units/invocation:k0s{role}.service": Path("1") for role in ("worker", "controller")
    }
    with pytest.raises(AgentError, match="both active"):
        inspect({**BOTH, **active})


def test_a_copy_without_run_goes_by_the_enabled_service(inspect):
    install = inspect({**BOTH, f"{WANTS}/k0sworker.service": Path("/" + WORKER)})
    assert install.service == "k0sworker"
    assert install.warnings[0].endswith("which is enabled")


def test_the_hostname_override_names_the_node(inspect):
    command = '/k0s controller --single --kubelet-extra-args "--hostname-override=IP-10-0-0-7"'
    install = inspect({CONTROLLER: starts(command)})
    assert (install.role, install.hostname, install.name) == (Role.SINGLE, "Ctl-1", "ip-10-0-0-7")


def test_autopilot_hostname_is_an_alias_and_not_the_node(inspect):
    environment = 'Environment="AUTOPILOT_HOSTNAME=machine-a" HTTP_PROXY=http://u:p%40@proxy K0S_TOKEN=hush'
    install = inspect({CONTROLLER: unit("ExecStart=/k0s controller --enable-worker -c /absent", environment)})
    assert install.node_name == "ctl-1"
    assert install.env == {"AUTOPILOT_HOSTNAME": "machine-a", "K0S_TOKEN": "***"}
    assert describe(install, None).aliases == ("machine-a",)


@pytest.mark.parametrize(
    ("lines", "args"),
    [
        (["ExecStart=/k0s worker \\", "# --old \\", "; also", "  --new"], ["--new"]),
        (["# note \\", "ExecStart = /k0s worker -d"], ["-d"]),
        (["ExecStart=/k0s worker -d \\", ""], ["-d"]),
        (['ExecStart=/k0s worker --a="x y" \'--b=\\\'z\' ""'], ["--a=x y", "--b='z", ""]),
        ([r"ExecStart=/k0s worker --a=\101\s\xc3\xa9\u00e9\\\q"], ["--a=A éé\\\\q"]),
        (["ExecStart=-+/k0s worker"], []),
        (["ExecStart=@/k0s name worker -d"], ["-d"]),
        (["Environment=A=1", "ExecStart=:/k0s worker --a=${A}"], ["--a=${A}"]),
        (["ExecStart=/k0s worker --a=%H,%%H,%N,%t,5%"], ["--a=Ctl-1,%H,k0sworker,/run,5%"]),
        (
            ['Environment="A=-d -v"', "ExecStart=/k0s worker $A --a=${A} --b=$A"],
            ["-d", "-v", "--a=-d -v", "--b=$A"],
        ),
        (["Environment=\"A=--a='x y'\"", "ExecStart=/k0s worker $A $$A"], ["--a=x y", "$A"]),
        (["Environment=A=-d", "Environment=", "ExecStart=/k0s worker $A"], []),
        (["Environment=A=-d", "UnsetEnvironment=A", "ExecStart=/k0s worker $A"], []),
        (["EnvironmentFile=/etc/e*v", "Environment=A=-d", "ExecStart=/k0s worker $A"], ["-v"]),
        (["EnvironmentFile=-/absent", "ExecStart=/k0s worker", "[Install]", "ExecStart=/other"], []),
    ],
)
def test_exec_start_is_read_as_systemd_reads_it(inspect, lines, args):
    install = inspect({WORKER: unit(*lines), "etc/env": "A=-v\n"})
    assert (install.binary, install.args) == ("/k0s", ("worker", *args))


def test_a_byte_order_mark_crlf_and_latin_1_comments_change_nothing(inspect):
    text = b"\xef\xbb\xbf[Service]\r\n# caf\xe9\r\nExecStart=/k0s worker \\\r\n -d\r\n"
    assert inspect({WORKER: text}).args == ("worker", "-d")


@pytest.mark.parametrize(
    ("files", "binary"),
    [
        ({"usr/lib/systemd/system/k0sworker.service": starts("/b worker")}, "/a"),
        (
            {
                f"{WORKER}.d/10.conf": starts("/b worker"),
                "lib/systemd/system/k0sworker.service.d/9.conf": starts("/c worker"),
            },
            "/c",
        ),
        (
            {
                f"{WORKER}.d/1.conf": starts("/b worker"),
                "run/systemd/system/k0sworker.service.d/1.conf": starts("/c worker"),
            },
            "/b",
        ),
        (
            {
                f"{WORKER}.d/1.conf": Path("/dev/null"),
                "lib/systemd/system/k0sworker.service.d/1.conf": starts("/c worker"),
            },
            "/a",
        ),
        ({f"{WORKER}.d/1.conf.bak": starts("/b worker"), f"{WORKER}.d/.1.conf": starts("/b worker")}, "/a"),
        ({"etc/systemd/system/service.d/1.conf": starts("/b worker")}, "/b"),
        (
            {f"{WORKER}.d": Path("/srv/d"), "srv/d/1.conf": Path("../../../../x"), "x": starts("/b worker")},
            "/b",
        ),
        ({CONTROLLER: Path("/dev/null")}, "/a"),
    ],
)
def test_folders_and_drop_ins_have_systemd_s_precedence(inspect, files, binary):
    assert inspect({WORKER: starts("/a worker"), **files}).binary == binary


@pytest.mark.parametrize(
    "command",
    [
        "k0s worker -d",
        "/usr/bin/env A=b k0s worker -d",
        "/usr/bin/env -i -u A /usr/local/bin/k0s worker -d",
        "/bin/sh -c 'exec k0s worker -d'",
        "/bin/bash -ec '. /etc/env; exec /usr/local/bin/k0s worker $$FLAGS'",
        "/bin/sh -c 'A=b k0s worker -d'",
        "/opt/start worker",
        "/bin/sh /opt/start worker",
    ],
)
def test_wrappers_are_seen_through(inspect, command):
    wrapper = '#!/bin/sh\nset -eu\n[ -f /etc/env ] && . /etc/env\nexec /usr/local/bin/k0s "$@" $FLAGS 2>&1\n'
    files = {"usr/local/bin/k0s": b"\x7fELF", "etc/env": "FLAGS=-d", "opt/start": wrapper}
    install = inspect({WORKER: starts(command), **files})
    assert (install.binary, install.args) == ("/usr/local/bin/k0s", ("worker", "-d"))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "k0s is not installed under"),
        (BOTH, "neither is active or enabled"),
        ({WORKER: Path("/dev/null")}, "masked"),
        ({WORKER: Path("/gone")}, "does not lead to a file"),
        ({WORKER: Path("k0sworker.service")}, "loop of symbolic links"),
        ({WORKER: starts("/k0s worker").encode("utf-16")}, "not UTF-8"),
        ({WORKER: "#" * (2 << 20)}, "larger than 1 MiB"),
        ({WORKER: "[Unit]\nExecStart=/k0s worker\n"}, "no ExecStart="),
        ({WORKER: unit("ExecStart=/k0s worker", "ExecStart=/k0s worker hush")}, "service:2 and .*service:3"),
        ({WORKER: starts("/k0s worker 'hush")}, "service:3 has a quote"),
        ({WORKER: starts("/k0s worker hush \\ \n -d")}, "backslash with spaces"),
        ({WORKER: starts("/k0s worker hush ; /bin/true")}, "not one command"),
        ({WORKER: starts("/k0s worker hush --labels=%b")}, "specifier"),
        ({WORKER: starts("/k0s worker") + "EnvironmentFile=/absent"}, "needs /absent"),
        ({WORKER: starts("/k0s worker") + "RootDirectory=/jail"}, "another root"),
        ({WORKER: starts("k0s worker hush")}, "without a path"),
        ({WORKER: starts("/usr/bin/nice /k0s worker hush")}, "runs /usr/bin/nice, but not as"),
        ({WORKER: starts("/opt/start.sh worker hush")}, "/opt/start.sh starts k0s through a wrapper"),
        ({WORKER: starts("/bin/sh -c '/k0s worker hush | tee log'")}, "wrapper"),
        ({WORKER: starts("/bin/sh -c 'exec /k0s worker `cat hush`'")}, "wrapper"),
        ({WORKER: starts("/bin/bash -lc 'exec /k0s worker'")}, "wrapper"),
        ({WORKER: starts("/k0s worker hush --debug=yes")}, "service:3: --debug is neither"),
        ({WORKER: starts("/k0s controller -c -")}, "standard input"),
        ({WORKER: starts("/k0s worker"), "run/openrc/softlevel": "default"}, "runs openrc"),
    ],
)
def test_what_cannot_be_resolved_is_refused_without_quoting_arguments(inspect, files, cause):
    with pytest.raises(AgentError, match=cause) as refusal:
        inspect(files)
    assert "hush" not in str(refusal.value)


def test_relative_paths_start_at_the_working_directory(inspect):
    command = "/k0s server -ck0s.yaml --data-dir=../d/ --token-file t --status-socket s --kubelet-root-dir k"
    install = inspect({CONTROLLER: starts(command) + "WorkingDirectory=-/srv/a\nUser=k0s"})
    assert (install.config_file, install.data_dir) == ("/srv/a/k0s.yaml", "/srv/d")
    paths = (install.token_file, install.status_socket, install.run_dir)
    assert list(map(str, paths)) == ["/srv/a/t", "/srv/a/s", "/srv/d/run"]


def test_a_positional_token_survives_json_but_is_never_shown(inspect):
    install = inspect({WORKER: starts("/k0s worker --debug hush --profile edge")})
    assert install.shown_args == ("worker", "--debug", "***", "--profile", "edge")
    assert "hush" not in repr(install)
    assert msgspec.json.decode(msgspec.json.encode(install), type=Install) == install


def test_a_copy_without_a_hostname_never_borrows_this_machine_s(inspect):
    install = inspect({WORKER: starts("/k0s worker"), "etc/hostname": "# none\n"})
    assert (install.hostname, install.node_name) == ("", None)
    assert "name is not known" in install.warnings[0]


def test_environment_files_are_not_shell():
    text = '# A=0\nA=1 # 2\n B = \'x\ny\' \nC="a\\"$b\\n"\nexport D=1\nE=a\\\nb\nnoise\nF=\n'
    assert parse_environment_file(text) == {"A": "1 # 2", "B": "x\ny", "C": 'a"$b\\n', "E": "ab", "F": ""}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1), max_size=4))
def test_any_words_survive_escaping(words):
    escaped = " ".join("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words)
    assert split_words(escaped, "unit") == words


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("ax0u7U=\\\"' \n#[]"))
def test_no_text_crashes_the_parsers_or_gives_a_nul(text):
    with suppress(AgentError):
        parse_environment_file(text)
        assert "\0" not in "".join(split_words(text, "unit"))
        assert all("\n" not in each.value for each in service_settings("[Service]\n" + text, "unit"))
