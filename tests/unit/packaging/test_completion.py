"""The completion scripts, with bash's run as bash runs it, and each command's help."""

import shlex
import subprocess

import pytest

from agent import __version__
from agent.cli import main, service
from agent.cli.completion import script

PARSERS = {"agentctl": main.build_parser(), "k0s-agent": service.build_parser()}
COMMANDS = [
    (program, name, command)
    for program, parser in PARSERS.items()
    for name, command in next(each for each in parser._actions if each.dest == "command").choices.items()
]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("agentctl p", "pause purge"),
        ("agentctl --v", "--version"),
        ("agentctl -o ''", "text json"),
        ("agentctl -o json up", "upgrade"),
        ("agentctl --kubeconfig status wh", "why"),
        ("agentctl --kubeconfig = status wh", "why"),
        ("agentctl upgrade v1 --d", "--dry-run"),
        ("agentctl upgrade --name ''", ""),
        ("agentctl status --output = j", "json"),
        ("agentctl apply -f ''", "up.yaml"),
        ("agentctl validate u", "up.yaml"),
        ("agentctl skip ''", ""),
        ("agentctl completion ''", "bash zsh fish"),
        ("agentctl nonsense ''", ""),
        ("k0s-agent un", "uninstall"),
        ("k0s-agent uninstall --", "--help --purge --force"),
        ("k0s-agent install --init o", "openrc"),
    ],
)
def test_bash_offers(tmp_path, line, offered):
    (tmp_path / "up.yaml").touch()
    program = line.split()[0]
    press_tab = f"""
        COMP_WORDS=({line}) COMP_CWORD={len(shlex.split(line)) - 1}
        read -r _ _ _ _ function _ < <(complete -p {program})
        $function {program} "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        echo "${{COMPREPLY[@]}}"
    """

    done = subprocess.run(
        ["bash", "-c", script(PARSERS[program], "bash") + press_tab],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert (done.stdout.strip(), done.stderr) == (offered, "")


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(("program", "run"), [("agentctl", main.main), ("k0s-agent", service.main)])
def test_each_script_names_every_command_and_flag(capsys, shell, program, run):
    assert run(["completion", shell]) == 0

    printed = capsys.readouterr().out
    for _, name, command in (each for each in COMMANDS if each[0] == program):
        assert name in printed
        for flag in (flag for action in command._actions for flag in action.option_strings if len(flag) > 2):
            assert (f"-l {flag[2:]}" if shell == "fish" else flag) in printed


@pytest.mark.parametrize(("program", "name", "command"), COMMANDS, ids=[each[1] for each in COMMANDS])
def test_each_help_has_an_example(program, name, command):
    assert f"{program} {name}" in command.epilog


@pytest.mark.parametrize(("program", "run"), [("agentctl", main.main), ("k0s-agent", service.main)])
def test_version(capsys, program, run):
    with pytest.raises(SystemExit, match="0"):
        run(["--version"])
    assert capsys.readouterr().out == f"{program} {__version__}\n"
