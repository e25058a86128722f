import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.errors import AgentError
from agent.k0s.init.shell import Shell
from agent.k0s.init.tree import Tree

SCRIPT = "etc/init.d/k0sworker"
CONF = "etc/conf.d/k0sworker"
HEAD = "#!/sbin/openrc-run\nsupervisor=supervise-daemon\ncommand=/usr/local/bin/k0s\n"
PLAIN = HEAD + "command_args=worker\n"
NOWHERE = Tree(Path("/nonexistent"))


def test_an_openrc_script_is_read_without_running_it(inspect, tmp_path):
    install = inspect(
        {
            SCRIPT: HEAD
            + "command_args=\"'worker' '--data-dir=/srv/k0s' "
            + """'--kubelet-extra-args=--v=2 --node-ip=192.0.2.8' "\n"""
            + f"name=$(basename $(readlink -f $command); touch {tmp_path}/ran)\n"
            + "export AUTOPILOT_HOSTNAME=machine-a\n"
            + 'supervise_daemon_args="--stdout /var/log/${name}.log"\n'
            + ': "${rc_ulimit=-n 1048576 -u unlimited}"\ndepend() { \n\tneed cgroups \n\tuse dns\n}\n'
        }
    )
    assert (install.init, install.binary, install.data_dir) == ("openrc", "/usr/local/bin/k0s", "/srv/k0s")
    assert install.args == ("worker", "--data-dir=/srv/k0s", "--kubelet-extra-args=--v=2 --node-ip=192.0.2.8")
    assert (install.env, install.warnings) == ({"AUTOPILOT_HOSTNAME": "machine-a"}, ())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        'A="-d  -v"; command_args="worker $A ${B:-"--x=1"} ${A:+yes} ${C+no}"',
        'A=; command_args="worker ${A-unset} ${A:-empty} ${B:=set} $B"',
        ': ${A:="a b"}\ncommand_args="worker \'--x=${A}\' \\"\\$A\\" \\$A"',
        'command_args="worker\n  -d \\\n -v" # note\ncommand_args="$command_args \'a   b\'"',
        "command_args='worker a#b \"\" # c'",
        'A=1\nif [ -z "$A" ]; then B=x; elif [ "$A" = 1 ]; then B=y; else B=z; fi\ncommand_args=$B',
        'command_args=a\n[ -n "$A" ] && command_args=b\n[ -n "$A" ] ||\n command_args="$command_args c"',
        "command_args=a\n(command_args=b)\ncommand_args=c true\nstop() { command_args=d; }",
        "command_args=a\ncat >/dev/null <<-'E'\ncommand_args=it's\n\tE\n"
        "A=1; unset A; command_args=${A-b}$command_args",
        'case $A in a|b) X=1;; esac\nfor i in 1; do X=3; done\nexport command_args="a b"',
        'A="it\'s"; B=${C:-$A}; command_args="\\"$B\\" ${D:-${E:-deep}}"',
    ],
)
def test_command_args_come_out_as_in_a_real_shell(text):
    real = subprocess.check_output(
        ["sh", "-c", f"{text}\neval printf '%s\\\\n' $command_args"], env={}, text=True
    )
    shell = Shell(NOWHERE, {})
    shell.follow(text, "script")
    assert shell.split(shell.variables["command_args"], "script") == real.splitlines()


@pytest.mark.parametrize(
    ("files", "args"),
    [
        ({CONF: "OPTS=-d"}, ["-d"]),
        ({CONF: "OPTS=-d\ncommand_args=ignored"}, ["-d"]),
        ({CONF: "OPTS=-d", f"{CONF}.default": "OPTS=-v"}, ["-v"]),
        ({"etc/rc.conf": "OPTS=-v", CONF: 'OPTS="$OPTS -d"'}, ["-v", "-d"]),
        ({CONF: ". /etc/site", "etc/site": "OPTS=--labels=$RC_SVCNAME"}, ["--labels=k0sworker"]),
        ({CONF: "if [ -f /etc/absent ]; then . /etc/absent; fi"}, []),
        ({CONF: "command_args_foreground=-v"}, ["-v"]),
    ],
)
def test_conf_d_is_read_before_the_script(inspect, files, args):
    assert inspect({SCRIPT: HEAD + 'command_args="worker ${OPTS}"', **files}).args == ("worker", *args)


@pytest.mark.parametrize(
    ("conf", "env"),
    [
        ("AUTOPILOT_HOSTNAME=a", {}),
        ("AUTOPILOT_HOSTNAME=a\nexport AUTOPILOT_HOSTNAME", {"AUTOPILOT_HOSTNAME": "a"}),
        ("set -a\nAUTOPILOT_HOSTNAME=a", {"AUTOPILOT_HOSTNAME": "a"}),
        ("supervise_daemon_args='--env AUTOPILOT_HOSTNAME=a'", {"AUTOPILOT_HOSTNAME": "a"}),
    ],
)
def test_only_exported_variables_reach_k0s(inspect, conf, env):
    assert inspect({SCRIPT: PLAIN, CONF: conf}).env == env


def test_crlf_is_read_and_warned_of(inspect):
    install = inspect({SCRIPT: "\ufeff" + PLAIN.replace("\n", "\r\n")})
    assert (install.binary, install.args) == ("/usr/local/bin/k0s", ("worker",))
    assert "Windows line ends" in install.warnings[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('command_args="worker $(cat hush)"', "k0sworker:4: command_args depends on a command substitution"),
        ('A=`cat hush`\ncommand_args="worker ${A:-x}"', "k0sworker:5: command_args"),
        ('command_args="worker \\$(cat hush)"', "command_args depends"),
        ('command_args="worker ${A%hush}"', "command_args depends"),
        ('command_args="worker; hush"', "command_args depends"),
        ("command_args=worker\nif grep -q a b; then command_args=hush; fi", "command_args depends"),
        ("start_pre() {\n command_args=hush\n}\ncommand_args=worker", "command_args depends"),
        ("command=$(which k0s)", "command depends"),
        ("start() { k0s worker hush; }", r"start\(\) function"),
        ('command_args="worker hush', "k0sworker:4 has a quote"),
        ("if true; then", "block that is never closed"),
        ("eval hush", "k0sworker:4 does something"),
        ("export $(cat hush)", "k0sworker:4 does something"),
        (". /etc/absent", "sources /etc/absent, which is missing"),
        (". /etc/init.d/k0sworker", "in a loop"),
        ("command=", "sets no command"),
        ("command_args=worker\nexport AUTOPILOT_HOSTNAME=$(hostname)", "AUTOPILOT_HOSTNAME"),
    ],
)
def test_what_only_running_would_tell_is_refused(inspect, text, cause):
    with pytest.raises(AgentError, match=cause) as refusal:
        inspect({SCRIPT: HEAD + text})
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("sign", "init"),
    [
        ("run/openrc/softlevel", "openrc"),
        ("run/systemd/system/other.service", "systemd"),
        ("etc/runlevels/default/k0sworker", "openrc"),
    ],
)
def test_with_a_unit_and_a_script_the_init_system_in_use_decides(inspect, sign, init):
    unit = {"etc/systemd/system/k0sworker.service": "[Service]\nExecStart=/k0s worker"}
    assert inspect({SCRIPT: PLAIN, sign: "", **unit}).init == init


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("ab '\"\\$`#;&(){}=\n"), max_size=4))
def test_any_quoted_arguments_survive(words):
    shell = Shell(NOWHERE, {})
    shell.follow(shlex.join(["exec", "k0s", *words]), "script")
    assert shell.exec == ["k0s", *words]


PIECES = [
    *"a =\"'\\$`#;&|(){}<>\n",
    "${",
    "$(",
    ":-",
    "if ",
    "then ",
    "fi",
    "export ",
    "exec ",
    "unset ",
    "for ",
]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_no_text_crashes_the_shell_reader(text):
    shell = Shell(NOWHERE, {})
    with suppress(AgentError):
        shell.follow(text, "script")
        assert all(value.encode().decode() == value for value in shell.variables.values())
        shell.split(text, "script")
