"""Shell completion scripts, generated from a command's argument parser."""

import argparse
import shlex
from collections.abc import Callable, Iterator
from typing import NamedTuple

from agent.cli.output import say_json


class _Argument(NamedTuple):
    # Empty for a positional argument.
    flags: tuple[str, ...]
    help: str
    takes_value: bool
    choices: tuple[str, ...]
    is_path: bool


class _Command(NamedTuple):
    # Empty for the program itself.
    name: str
    help: str
    arguments: tuple[_Argument, ...]


def add_arguments(command: argparse.ArgumentParser, program: argparse.ArgumentParser) -> None:
    command.add_argument("shell", choices=tuple(_WRITERS))
    command.set_defaults(parser=program)


def script(parser: argparse.ArgumentParser, shell: str) -> str:
    return "\n".join(_WRITERS[shell](parser.prog, list(_commands(parser)))) + "\n"


def print_script(args: argparse.Namespace) -> int:
    text = script(args.parser, args.shell)
    if args.json:
        say_json({"script": text})
    else:
        print(text, end="", flush=True)
    return 0


def _commands(parser: argparse.ArgumentParser) -> Iterator[_Command]:
    """The program first. argparse has no public way to list these."""
    group = next(each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
    yield _Command("", "", tuple(_argument(each) for each in parser._actions if each is not group))
    for listed in group._choices_actions:
        arguments = tuple(map(_argument, group.choices[listed.dest]._actions))
        yield _Command(listed.dest, listed.help or "", arguments)


def _argument(action: argparse.Action) -> _Argument:
    return _Argument(
        flags=tuple(action.option_strings),
        help=action.help or "",
        takes_value=action.nargs != 0,
        choices=tuple(action.choices or ()),
        is_path=action.metavar in ("FILE", "DIR"),
    )


def _bash(program: str, commands: list[_Command]) -> Iterator[str]:
    function = "_" + program.replace("-", "_")
    valued = "|".join(flag for each in commands[0].arguments if each.takes_value for flag in each.flags)
    yield f"{function}() {{"
    yield '    local current=$2 previous=$3 command="" words="" paths="" i'
    # Bash splits --flag=value into three words.
    yield "    [[ $previous != = ]] || previous=${COMP_WORDS[COMP_CWORD - 2]}"
    yield "    for ((i = 1; i < COMP_CWORD; i++)); do"
    yield "        case ${COMP_WORDS[i]} in"
    if valued:
        yield f"        {valued}) [[ ${{COMP_WORDS[++i]}} != = ]] || ((++i)) ;;"
    yield "        -*) ;;"
    yield "        *) command=${COMP_WORDS[i]}; break ;;"
    yield "        esac"
    yield "    done"
    yield '    case "$command $previous" in'
    for command in commands:
        for each in command.arguments:
            if each.flags and each.takes_value:
                pattern = "|".join(f'"{command.name} {flag}"' for flag in each.flags)
                yield f"    {pattern}) {_bash_offer(each.choices, each.is_path)} ;;"
        positional = [each for each in command.arguments if not each.flags]
        words = [] if command.name else [each.name for each in commands[1:]]
        words += [choice for each in positional for choice in each.choices]
        flags = [flag for each in command.arguments for flag in each.flags]
        offer = _bash_offer(tuple(words), any(each.is_path for each in positional))
        yield f'    "{command.name} "*) [[ $current == -* ]] && words="{" ".join(flags)}" || {offer} ;;'
    yield "    esac"
    yield '    mapfile -t COMPREPLY < <(compgen -W "$words" ${paths:+-f} -- "$current")'
    yield "}"
    yield f"complete -o filenames -F {function} {program}"


def _bash_offer(words: tuple[str, ...], paths: bool) -> str:
    return "paths=1" if paths else f'words="{" ".join(words)}"'


def _zsh(program: str, commands: list[_Command]) -> Iterator[str]:
    function = f"_{program}"
    listed = " ".join(shlex.quote(f"{each.name}:{each.help}") for each in commands[1:])
    yield f"#compdef {program}"
    yield f"{function}() {{"
    yield "    local curcontext=$curcontext state line"
    yield f"    local -a subcommands=({listed})"
    yield f"    _arguments -C {_zsh_specs(commands[0])} '1: :->command' '*:: :->rest' && return"
    yield "    case $state:$line[1] in"
    yield "    command:*) _describe command subcommands ;;"
    for command in commands[1:]:
        yield f"    rest:{command.name}) _arguments {_zsh_specs(command)} ;;"
    yield "    esac"
    yield "}"
    # The first when it is loaded from $fpath, and the second when it is sourced.
    yield f'if [[ $funcstack[1] == {function} ]]; then {function} "$@"; else compdef {function} {program}; fi'


def _zsh_specs(command: _Command) -> str:
    specs = []
    for each in command.arguments:
        offer = "_files" if each.is_path else f"({' '.join(each.choices)})" if each.choices else " "
        value = f":value:{offer}" if each.takes_value else ""
        about = each.help.replace("]", r"\]")
        specs += [f"{flag}[{about}]{value}" for flag in each.flags] or [value]
    return shlex.join(specs)


def _fish(program: str, commands: list[_Command]) -> Iterator[str]:
    no_command = f"not __fish_seen_subcommand_from {' '.join(each.name for each in commands[1:])}"
    yield f"complete -c {program} -f"
    for command in commands[1:]:
        yield shlex.join(
            ["complete", "-c", program, "-n", no_command, "-a", command.name, "-d", command.help]
        )
    for command in commands:
        when = f"__fish_seen_subcommand_from {command.name}" if command.name else no_command
        for each in command.arguments:
            words = ["complete", "-c", program, "-n", when]
            for flag in each.flags:
                words += ["-l" if flag.startswith("--") else "-s", flag.lstrip("-")]
            words += ["-r"] if each.flags and each.takes_value else []
            words += ["-F" if each.is_path else "-f"]
            words += ["-a", " ".join(each.choices)] if each.choices else []
            yield shlex.join([*words, "-d", each.help] if each.flags else words)


_WRITERS: dict[str, Callable[[str, list[_Command]], Iterator[str]]] = {
    "bash": _bash,
    "zsh": _zsh,
    "fish": _fish,
}
