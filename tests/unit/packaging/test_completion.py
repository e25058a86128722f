"""The completion scripts, with bash's run as bash runs it, and each command's help."""

import subprocess
import sys
from pathlib import Path

import pytest

from agent import __version__
from agent.cli import main, service
from agent.cli.completion import script

ROOT = Path(__file__).parents[3]
PARSERS = {"agentctl": main.build_parser(), "k0s-agent": service.build_parser()}
COMMANDS = [
    (program, name, command)
    for program, parser in PARSERS.items()
    for name, command in next(each for each in parser._actions if each.dest == "command").choices.items()
]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("agentctl p", "pause proven purge"),
        ("agentctl --v", "--version"),
        ("agentctl -o ", "text json"),
        ("agentctl -o json up", "upgrade"),
        ("agentctl --kubeconfig status wh", "why"),
        ("agentctl --kubeconfig=status wh", "why"),
        ("agentctl upgrade v1 --d", "--dry-run"),
        ("agentctl upgrade --name ", ""),
        ("agentctl status --output=j", "json"),
        ("agentctl apply -f ", "up.yaml"),
        ("agentctl validate u", "up.yaml"),
        ("agentctl skip ", ""),
        ("agentctl completion ", "bash zsh fish"),
        ("agentctl apply --file=u", "up.yaml"),
        ("k0s-agent un", "uninstall"),
        ("k0s-agent uninstall --", "--help --purge --force"),
        ("k0s-agent install --init o", "openrc"),
    ],
)
def test_bash_offers(tmp_path, line, offered):
    (tmp_path / "up.yaml").touch()

    assert sorted(press_tab(line, tmp_path)) == sorted(offered.split())


def press_tab(line, folder):
    program = line.split()[0]
    module = {"agentctl": main, "k0s-agent": service}[program].__name__
    keys = f"""
        {program}() {{ PYTHONPATH='{ROOT}' '{sys.executable}' -c 'from {module} import main; main()'; }}
        export COMP_WORDBREAKS COMP_LINE='{line}' COMP_POINT={len(line)}
        function=$(complete -p {program} | sed -E 's/.*-F ([^ ]+).*/\\1/')
        $function {program}
        echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(
        ["bash", "-c", script(PARSERS[program], "bash") + keys], cwd=folder, capture_output=True, text=True
    )
    assert done.stderr == ""
    return done.stdout.split()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(("program", "run"), [("agentctl", main.main), ("k0s-agent", service.main)])
def test_each_shell_gets_a_script_for_the_command(capsys, shell, program, run):
    assert run(["completion", shell]) == 0

    assert f"{'complete --command' if shell == 'fish' else '#compdef'} {program}" in capsys.readouterr().out


@pytest.mark.parametrize(("program", "name", "command"), COMMANDS, ids=[each[1] for each in COMMANDS])
def test_each_script_names_every_command_and_flag(tmp_path, program, name, command):
    flags = {flag for action in command._actions for flag in action.option_strings}

    assert set(press_tab(f"{program} {name} -", tmp_path)) == flags


@pytest.mark.parametrize(("program", "name", "command"), COMMANDS, ids=[each[1] for each in COMMANDS])
def test_each_help_has_an_example(program, name, command):
    assert f"{program} {name}" in command.epilog


@pytest.mark.parametrize(("program", "run"), [("agentctl", main.main), ("k0s-agent", service.main)])
def test_version(capsys, program, run):
    with pytest.raises(SystemExit, match="0"):
        run(["--version"])
    assert capsys.readouterr().out == f"{program} {__version__}\n"
