"""Follows `env`, `sh -c` and wrapper scripts to find the program that a service really runs."""

import os
import re
from dataclasses import replace

from agent.api.errors import AgentError
from agent.k0s.init.launch import UNKNOWN, Launch, Opaque
from agent.k0s.init.programs import SYSTEM_PATH
from agent.k0s.init.shell import Shell
from agent.k0s.init.shellsyntax import commands
from agent.k0s.init.tree import Tree

_SHELLS = ("sh", "ash", "bash", "dash")
_SHEBANG = re.compile(rb"#![^\n]*[/ ](?:a|ba|da)?sh\b")
_MOST_WRAPPERS = 5


def unwrapped(tree: Tree, launch: Launch) -> Launch:
    """Return the launch of the program behind any wrappers, with that program's full path."""
    # systemd looks up the first program in a fixed list of folders, and ignores the unit's PATH.
    search = SYSTEM_PATH
    for _ in range(_MOST_WRAPPERS):
        if not launch.argv or any(UNKNOWN in word for word in (*launch.argv, launch.directory)):
            break
        name = os.path.basename(launch.argv[0])
        if name == "env":
            launch = _through_env(launch)
        elif name in _SHELLS:
            launch = _through_shell(tree, launch)
        else:
            program = _located(tree, launch, search)
            if not _is_wrapper(tree, program):
                return replace(launch, argv=(program, *launch.argv[1:]))
            launch = _through_script(tree, launch, program, launch.argv[1:])
        search = launch.env.get("PATH", SYSTEM_PATH)
    raise _opaque(launch.source)


def _is_wrapper(tree: Tree, program: str) -> bool:
    if not _SHEBANG.match(tree.head(program, 128)):
        return program.endswith(".sh")
    # In a copied tree, a stub script named k0s may stand in for the binary. It is a wrapper only if it execs.
    return tree.live or os.path.basename(program) != "k0s" or "exec " in tree.read(program)


def _located(tree: Tree, launch: Launch, search: str) -> str:
    program = launch.argv[0]
    if "/" in program:
        return os.path.normpath(os.path.join(launch.directory, program))
    if UNKNOWN in search:
        raise _opaque(launch.source)
    for folder in search.split(":"):
        if tree.is_file(path := os.path.normpath(os.path.join(launch.directory, folder, program))):
            return path
    raise AgentError(
        f"{launch.source} names its program without a path, and it is in none of {search}",
        "Give the full path of k0s.",
    )


def _through_env(launch: Launch) -> Launch:
    env, words = dict(launch.env), list(launch.argv[1:])
    while words and (words[0].startswith("-") or "=" in words[0]):
        word = words.pop(0)
        if word in ("-", "-i", "--ignore-environment"):
            env.clear()
        elif word in ("-u", "--unset") and words:
            env.pop(words.pop(0), None)
        elif not word.startswith("-"):
            name, _, value = word.partition("=")
            env[name] = value
        elif word != "--":
            raise _opaque(launch.source)
    return replace(launch, argv=tuple(words), env=env)


def _through_shell(tree: Tree, launch: Launch) -> Launch:
    words, options = list(launch.argv[1:]), ""
    while words and words[0].startswith("-"):
        options += words.pop(0)
    # Other options cannot be followed. For example, a login shell (-l) reads profiles, which may set anything.
    if not words or set(options) - set("-ceux"):
        raise _opaque(launch.source)
    if "c" not in options:
        script = os.path.join(launch.directory, words[0])
        return _through_script(tree, launch, script, tuple(words[1:]))
    text = words[0]
    found = [command for command in commands(text, launch.source) if command.words]
    if len(found) == 1 and found[0].end == "\n" and "exec" not in found[0].words:
        # Most shells exec a single command even without `exec`, so treat the command as if it had one.
        text = f"exec env {text.strip()}"
        warning = f"{launch.source} runs k0s through a shell without `exec`, so a stop may not reach k0s"
        launch = replace(launch, warnings=(*launch.warnings, warning))
    return _follow(tree, launch, text, launch.source, tuple(words[2:]))


def _through_script(tree: Tree, launch: Launch, script: str, arguments: tuple[str, ...]) -> Launch:
    if not tree.is_file(script):
        raise AgentError(f"{script} starts k0s through a wrapper, and is missing", "Restore the file.")
    return _follow(tree, launch, tree.read(script), script, arguments)


def _follow(tree: Tree, launch: Launch, text: str, source: str, arguments: tuple[str, ...]) -> Launch:
    shell = Shell(tree, {"PATH": SYSTEM_PATH} | launch.env, arguments)
    shell.follow(text, source)
    if shell.exec is None:
        raise _opaque(source)
    directory = os.path.join(launch.directory, shell.directory)
    return replace(launch, source=source, argv=tuple(shell.exec), env=shell.env, directory=directory)


def _opaque(source: str) -> AgentError:
    return Opaque(
        f"{source} starts k0s through a wrapper that cannot be followed without running it",
        "Have the service run k0s itself, or end the wrapper with a plain `exec /path/to/k0s` and its flags.",
    )
