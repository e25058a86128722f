"""Interprets a shell script without running it, to learn its variables and what it would exec.

Assignments, sourced files and simple tests are understood. Any value that depends on more becomes UNKNOWN.

`unwrapped` uses this to follow `env`, `sh -c` and wrapper scripts to the program that a service really runs.
"""

import os
import re
from dataclasses import dataclass, replace

from agent.api.errors import AgentError
from agent.k0s.init.service import UNKNOWN, Launch, Opaque
from agent.k0s.init.shellsyntax import Allowance, Expander, ShellCommand, commands
from agent.k0s.init.tree import Tree
from agent.runtime.programs import SYSTEM_PATH

_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\+?)=(.*)", re.DOTALL)
_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "esac", "{", "}"}
# OpenRC calls none of these functions before it starts a service, so their bodies are ignored.
_NOT_BEFORE_START = {"depend", "start_post", "stop_pre", "stop", "stop_post", "status", "reload"}
_BEYOND_FOLLOWING = {"eval", "shift", "return", "declare", "typeset", "function"}
_MOST_FILES = 100
MOST_BLOCKS = 200

# True, False, or None if the answer cannot be known without running the script.
Maybe = bool | None
_SHELLS = ("sh", "ash", "bash", "dash")
_SHEBANG = re.compile(rb"#![^\n]*[/ ](?:a|ba|da)?sh\b")
_MOST_WRAPPERS = 5


@dataclass
class _Block:
    runs: Maybe
    # "function" or "subshell". None for any other block.
    kind: str | None = None
    # In an `if`: whether the conditions of all earlier branches were false, so that a later branch can run.
    open: Maybe = True


def _all(*values: Maybe) -> Maybe:
    """Logical `and`, where None stands for unknown."""
    return False if False in values else None if None in values else True


def _not(value: Maybe) -> Maybe:
    """Logical `not`, where None stands for unknown."""
    return None if value is None else not value


class Shell:
    """Tracks the variables and the final `exec` of a shell script, as far as they can be known without running it."""

    def __init__(self, tree: Tree, env: dict[str, str], arguments: tuple[str, ...] = ()) -> None:
        # Only some shells set these variables automatically, so their values are unknown unless `env` has them.
        self.variables = dict.fromkeys(("HOSTNAME", "HOME", "PWD", "RANDOM"), UNKNOWN) | env
        # The file and line at which each variable was last assigned.
        self.sources: dict[str, str] = {}
        self.functions: set[str] = set()
        # The program and arguments of the `exec` that ends the script.
        self.exec: list[str] | None = None
        # The directory that `cd` has changed to, relative to the script's initial working directory.
        self.directory = ""
        self._tree = tree
        self._arguments = arguments
        self._exported = set(env)
        self._export_all = False
        self._set_in_functions: set[str] = set()
        self._blocks: list[_Block] = []
        self._status: Maybe = True
        self._files = 0
        self._allowance = Allowance()
        self._allowance.spend(words=len(env))

    @property
    def env(self) -> dict[str, str]:
        return {name: value for name, value in self.variables.items() if name in self._exported}

    def source(self, path: str) -> None:
        self._files += 1
        if self._files > _MOST_FILES:
            raise AgentError(f"{path} is sourced in a loop", "Remove the line that sources it again.")
        self.follow(self._tree.read(path), path)

    def follow(self, text: str, path: str) -> None:
        """Interpret a script's text, command by command. `path` names the script in errors."""
        depth = len(self._blocks)
        before, function = "\n", None
        for command in commands(text, path):
            self._check_limits(command)
            words = list(command.words)
            while words and words[0] in _KEYWORDS:
                self._keyword(words.pop(0), function)
                function = None
            if command.end == "()" and words:
                function = words[-1]
                self.functions.add(function)
            elif words:
                self._step(command._replace(words=words), before)
            if command.end == "(":
                # Assignments in a subshell do not affect the parent shell, so its commands are skipped.
                self._blocks.append(_Block(False, "subshell"))
            elif command.end == ")" and self._blocks and self._blocks[-1].kind == "subshell":
                self._blocks.pop()
                self._status = None
            # A newline after && or || continues the list, so an empty line must not replace the operator.
            if command.words or command.end != "\n":
                before = command.end
        if len(self._blocks) != depth:
            raise AgentError(f"{path} has a block that is never closed", f"Check it with `sh -n {path}`.")

    def split(self, text: str, source: str) -> list[str] | None:
        """Split text into words as `eval` would split an unquoted variable.

        Returns None if the text is more than one command.
        """
        first, *others = commands(re.sub(r"[ \t\n]+", " ", text), source)
        if first.end != "\n" or any(each.words for each in others):
            return None
        self._check_limits(first)
        return Expander(dict(self.variables), self._allowance).fields(first.words)

    def _check_limits(self, command: ShellCommand) -> None:
        """Count a command against the limits on a script's size and nesting, and raise if one is exceeded."""
        self._allowance.source = command.source
        self._allowance.spend(words=len(command.words))
        if len(self._blocks) > MOST_BLOCKS:
            raise AgentError(
                f"{command.source} is nested more than {MOST_BLOCKS} blocks deep", "Simplify it."
            )

    def _keyword(self, word: str, function: str | None) -> None:
        """Open, switch or close a block for a shell keyword, noting whether the block's commands would run.

        `function` is the name of the function that has just been declared, if one has.
        """
        block = self._blocks[-1] if self._blocks else _Block(True)
        match word:
            case "{" if function:
                self._blocks.append(_Block(False if function in _NOT_BEFORE_START else None, "function"))
            case "if" | "{":
                self._blocks.append(_Block(True))
            case "while" | "until":
                self._blocks.append(_Block(None))
            case "then":
                block.runs, block.open = _all(block.open, self._status), _all(block.open, _not(self._status))
            case "elif" | "else":
                block.runs = block.open
            case "fi" | "done" | "esac" | "}":
                del self._blocks[-1:]
                self._status = None

    def _step(self, command: ShellCommand, before: str) -> None:
        """Interpret one command, unless it certainly would not run.

        `before` is the operator in front of it, such as `&&`.
        """
        chained = {"&&": self._status, "||": _not(self._status), "|": False}.get(before, True)
        if command.words[0] in ("for", "case"):
            self._blocks.append(_Block(None))
            if command.words[0] == "for" and command.words[1:]:
                self.variables[command.words[1]] = UNKNOWN
            return
        runs = _all(chained, self.exec is None, *(block.runs for block in self._blocks))
        if runs is not False:
            status = self._run(command, certain=runs is True)
            self._status = status if chained else None

    def _run(self, command: ShellCommand, *, certain: bool) -> Maybe:
        """Apply a simple command to the variables, and return whether it succeeds.

        `certain` is false if the command may not run at all. Whatever it assigns is then unknown.
        """
        variables = dict(self.variables)
        expander = Expander(variables, self._allowance, self._arguments)
        assigned = _leading_assignments(command, variables, expander)
        words, argv = command.words[len(assigned) :], []
        if command.words[0] in ("export", "readonly"):
            variables |= self._declare(command, expander)
        else:
            argv = expander.fields(words)
            self._allowance.spend(words=max(0, len(argv) - len(words)))
        if argv[:1] == ["exec"] or self._export_all:
            self._exported.update(assigned)
        # An assignment in front of a command applies only to that command, except for `exec`, `:` and `.`.
        temporary = assigned if argv and argv[0] not in ("exec", ":", ".") else []
        for name, value in variables.items():
            if name not in temporary and value != self.variables.get(name):
                self._assign(name, value if certain else UNKNOWN, command.source)
        return self._builtin(argv, command, certain)

    def _declare(self, command: ShellCommand, expander: Expander) -> dict[str, str]:
        """Follow `export` or `readonly`, and return the values that the command assigns."""
        verb, *words = command.words
        # Unlike other arguments, an assignment after `export` is not split into words.
        fields = [
            each.partition("=")
            for word in words
            for each in ([expander.value(word)] if _ASSIGNMENT.match(word) else expander.fields([word]))
        ]
        names = {name for name, _, _ in fields}
        if any(UNKNOWN in name for name in names):
            raise _cannot_follow(command)
        if verb == "export":
            self._exported |= names
        self._allowance.spend(words=len(fields))
        return {name: value for name, equals, value in fields if equals}

    def _assign(self, name: str, value: str, source: str) -> None:
        # OpenRC calls functions after it has read the whole script. So once a function may set a variable, a
        # later top-level assignment does not make its value known again.
        if name not in self._set_in_functions:
            self.variables[name], self.sources[name] = value, source
        if self._in_function():
            self._set_in_functions.add(name)

    def _in_function(self) -> bool:
        return any(block.kind == "function" for block in self._blocks)

    def _builtin(self, argv: list[str], command: ShellCommand, certain: bool) -> Maybe:
        """Apply the effect of a builtin such as `.`, `cd` or `exec`.

        Returns a test's result, or None if that is unknown.
        """
        match argv:
            case ["." | "source", path, *_]:
                self._include(path, command, certain)
            case [verb, *rest] if verb in _BEYOND_FOLLOWING or (verb == "set" and "--" in rest):
                if not self._in_function():
                    raise _cannot_follow(command)
            case ["set", *options]:
                self._set(options)
            case ["unset" | "read" as verb, *names]:
                self._forget(names, command.source, remove=certain and verb == "unset")
            case ["cd", path]:
                self.directory = os.path.join(self.directory, path) if certain else UNKNOWN
            case ["exec", _, *_]:
                self.exec = argv[1:] if certain else [UNKNOWN]
            case ["[", *test, "]"] | ["test", *test]:
                return self._test(test)
        return None

    def _include(self, path: str, command: ShellCommand, certain: bool) -> None:
        """Interpret a file that the script sources.

        Unless the command is `certain` to run, what it sets is unknown.
        """
        if UNKNOWN in path or not path.startswith("/"):
            raise _cannot_follow(command)
        if certain and not self._tree.is_file(path):
            raise AgentError(f"{command.source} sources {path}, which is missing", "Restore the file.")
        self._blocks.append(_Block(certain or None))
        self.source(path)
        del self._blocks[-1:]

    def _set(self, options: list[str]) -> None:
        """Follow the only option of `set` that affects variables: the one that exports them all."""
        match options:
            case ["-o" | "+o" as switch, "allexport"]:
                self._export_all = switch == "-o"
            case [switch, *_] if "a" in switch:
                self._export_all = switch.startswith("-")

    def _forget(self, names: list[str], source: str, remove: bool) -> None:
        """Mark variables as unknown, as after `read`. With `remove`, delete them, as `unset` does."""
        for name in names:
            self._assign(name, UNKNOWN, source)
            if remove:
                self.variables.pop(name, None)

    def _test(self, words: list[str]) -> Maybe:
        """Evaluate the arguments of `test` or `[`. None if the result cannot be known."""
        # POSIX defines `test` for at most four arguments.
        if len(words) > 4 or any(UNKNOWN in word for word in words):
            return None
        match words:
            case ["!", *rest]:
                return _not(self._test(rest))
            case ["-f" | "-r" | "-e" as kind, path] if path.startswith("/"):
                return self._tree.is_file(path) if kind == "-f" else os.path.exists(self._tree.resolve(path))
            case ["-n" | "-z" as kind, text]:
                return bool(text) == (kind == "-n")
            case [left, "=" | "!=" as kind, right]:
                return (left == right) == (kind == "=")
        return None


def _leading_assignments(command: ShellCommand, variables: dict[str, str], expander: Expander) -> list[str]:
    """Apply the `name=value` words that begin the command to `variables`, and return their names."""
    names = []
    for word in command.words:
        if not (found := _ASSIGNMENT.fullmatch(word)):
            break
        name, append, value = found.groups()
        variables[name] = (variables.get(name, "") if append else "") + expander.value(value)
        # `name=(...)` is a bash array, which is not supported.
        if command.end == "(":
            variables[name] = UNKNOWN
        names.append(name)
    return names


def _cannot_follow(command: ShellCommand) -> AgentError:
    return Opaque(
        f"{command.source} does something that cannot be followed without running the script",
        "Use plain assignments, and source files by their full paths.",
    )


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
            program = _full_path(tree, launch, search)
            if not _is_wrapper(tree, program):
                return replace(launch, argv=(program, *launch.argv[1:]))
            launch = _through_script(tree, launch, program, launch.argv[1:])
        search = launch.env.get("PATH", SYSTEM_PATH)
    raise _opaque(launch.source)


def _is_wrapper(tree: Tree, program: str) -> bool:
    """Whether the program is a shell script, which must be read to find the program that it starts."""
    if not _SHEBANG.match(tree.head(program, 128)):
        return program.endswith(".sh")
    # In a copied tree, a stub script named k0s may stand in for the binary. It is a wrapper only if it execs.
    return tree.live or os.path.basename(program) != "k0s" or "exec " in tree.read(program)


def _full_path(tree: Tree, launch: Launch, search: str) -> str:
    """The full path of the command's program. A bare name is looked up in `search`, which has the form of PATH."""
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
    """The command that `env ...` would run, with the environment that it would have."""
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
    """The command that `sh -c ...` or `sh SCRIPT` would finally exec."""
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
    """The command that a wrapper script would finally exec."""
    if not tree.is_file(script):
        raise AgentError(f"{script} starts k0s through a wrapper, and is missing", "Restore the file.")
    return _follow(tree, launch, tree.read(script), script, arguments)


def _follow(tree: Tree, launch: Launch, text: str, source: str, arguments: tuple[str, ...]) -> Launch:
    """Interpret shell text, and return the command that it execs. Raises Opaque if it has no `exec`."""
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
