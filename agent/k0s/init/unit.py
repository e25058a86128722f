"""Works out what systemd would run for a service, from its unit, drop-ins and environment files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agent.api.errors import AgentError
from agent.k0s.init.service import LONGEST_COMMAND, UNKNOWN, Launch, Opaque, too_long
from agent.k0s.init.tree import Tree

_ESCAPE = re.compile(
    r"\\(?:x(?!00)([0-9a-fA-F]{2})|(?!000)([0-3][0-7]{2})|"
    r"u(?!0000|[dD][89a-fA-F])([0-9a-fA-F]{4})|U(?!0000)(000[0-9a-fA-F]{5})|(.?))",
    re.DOTALL,
)
_LETTERS = dict(zip("abfnrtvs\\\"'", "\a\b\f\n\r\t\v \\\"'", strict=True))
_ENV_LINE = re.compile(
    r"""[ \t]*+ (?: [#;][^\n]*                             # a comment
        | ([^=\n]*) = [ \t]*                               # or a name,
          ((?: (?:'[^']*' | "(?:\\.|[^"\\])*") [ \t]* )*)  # the value's quoted beginning
          ((?: \\. | [^\n\\] )*)                           # and its bare rest
        | [^\n]* )                                         # or a line that means nothing
    """,
    re.DOTALL | re.VERBOSE,
)
_VARIABLE = re.compile(r"\$\$|\$\{([^}:]{0,255})\}")
_QUOTED = re.compile(r"""'([^']*)'|"((?:\\.|[^"\\])*)\"""", re.DOTALL)
# systemd's search path for units. The first folder that has the file wins.
UNIT_FOLDERS = (
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    "/run/systemd/transient",
    "/run/systemd/generator.early",
    "/etc/systemd/system",
    "/etc/systemd/system.attached",
    "/run/systemd/system",
    "/run/systemd/system.attached",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/run/systemd/generator.late",
)
_FIXED_SPECIFIERS = {
    "%": "%",
    "i": "",
    "I": "",
    "u": "root",
    "g": "root",
    "U": "0",
    "G": "0",
    "h": "/root",
    "C": "/var/cache",
    "E": "/etc",
    "L": "/var/log",
    "S": "/var/lib",
    "t": "/run",
    "T": "/tmp",
    "V": "/var/tmp",
}


class Setting(NamedTuple):
    key: str
    value: str
    # Where the setting is, as "path:line".
    source: str


# The [Service] settings by key, each list in the order in which systemd reads them.
_Settings = defaultdict[str, list[Setting]]


def unit_path(tree: Tree, name: str) -> str | None:
    return next((path for folder in UNIT_FOLDERS if tree.has(path := f"{folder}/{name}.service")), None)


def is_masked(tree: Tree, path: str) -> bool:
    return tree.real(path) == "/dev/null" or (tree.is_file(path) and not tree.head(path, 1))


def is_enabled(tree: Tree, name: str) -> bool:
    return any(
        tree.has(f"{wants}/{name}.service")
        for folder in UNIT_FOLDERS
        for kind in ("wants", "requires")
        for wants in tree.glob(f"{folder}/*.{kind}")
    )


def read_unit(tree: Tree, name: str, path: str) -> Launch:
    """Work out the command, environment, directory and user that systemd would give a service."""
    settings = _settings(tree, name, path)
    specifiers = _specifiers(tree, name)

    def last(key: str) -> str:
        return _with_specifiers(settings[key][-1].value, specifiers) if settings[key] else ""

    for setting in settings["RootDirectory"] + settings["RootImage"]:
        raise AgentError(
            f"{setting.source} runs k0s in another root with {setting.key}=", "Run k0s on the host itself."
        )
    start = _only_start(settings["ExecStart"], path)
    env = _environment(tree, settings, specifiers)
    argv, unset = _command(start, specifiers, env)
    directory = last("WorkingDirectory").removeprefix("-") or "/"
    user = last("User")
    if directory == "~":
        directory = "/root" if user in ("", "root", "0") else UNKNOWN
    warnings = tuple(f"{start.source} uses ${each}, which the unit does not set" for each in unset)
    return Launch(start.source, argv, env, directory, user, warnings)


def _settings(tree: Tree, name: str, path: str) -> _Settings:
    """The [Service] settings of a unit and its drop-ins. As in systemd, an empty value clears the earlier ones."""
    drop_ins: dict[str, str] = {}
    # The drop-ins of a-.service apply to a-b.service too.
    prefixes = [name[: at + 1] for at in reversed(range(len(name))) if name[at] == "-"]
    for unit in (*(f"{each}.service" for each in (name, *prefixes)), "service"):
        for folder in UNIT_FOLDERS:
            for found in tree.glob(f"{folder}/{unit}.d/*.conf"):
                # A drop-in hides those of the same name later in the search, even if it is empty or links to
                # /dev/null.
                drop_ins.setdefault(os.path.basename(found), found)
    settings: _Settings = defaultdict(list)
    for file in [path, *(drop_ins[each] for each in sorted(drop_ins))]:
        for setting in service_settings(tree.read(file), file):
            if setting.value:
                settings[setting.key].append(setting)
            else:
                settings[setting.key].clear()
    return settings


def _specifiers(tree: Tree, name: str) -> dict[str, str]:
    """The values of systemd's `%` specifiers for this unit, by letter."""
    hostname = tree.hostname()[:255] or UNKNOWN
    return {
        **_FIXED_SPECIFIERS,
        **dict.fromkeys("Np", name),
        "P": name.replace("-", "/"),
        **dict.fromkeys("jJ", name.rpartition("-")[2]),
        "n": f"{name}.service",
        "d": f"/run/credentials/{name}.service",
        "H": hostname,
        "l": hostname.partition(".")[0],
        "m": tree.read("/etc/machine-id").strip()[:32] or UNKNOWN,
    }


def _only_start(starts: list[Setting], path: str) -> Setting:
    if not starts:
        raise AgentError(
            f"{path} and its drop-ins leave no ExecStart= under [Service]", "Add the line that runs k0s."
        )
    if len(starts) > 1:
        raise AgentError(
            f"ExecStart= is set more than once, at {' and '.join(each.source for each in starts)}",
            "To replace the command, put an empty ExecStart= before the new one.",
        )
    return starts[0]


def _environment(tree: Tree, settings: _Settings, specifiers: dict[str, str]) -> dict[str, str]:
    """The environment that systemd builds from Environment=, EnvironmentFile= and UnsetEnvironment=."""

    def words(key: str) -> list[str]:
        split = (word for each in settings[key] for word in split_words(each.value, each.source))
        return [_with_specifiers(word, specifiers) for word in split]

    env = {name: value for name, equals, value in (w.partition("=") for w in words("Environment")) if equals}
    # EnvironmentFile= overrides Environment=, whatever the order of the lines.
    for setting in settings["EnvironmentFile"]:
        for file in _environment_files(tree, setting, specifiers):
            env |= parse_environment_file(tree.read(file))
    unset = words("UnsetEnvironment")
    return {name: value for name, value in env.items() if not {name, f"{name}={value}"} & set(unset)}


def _environment_files(tree: Tree, setting: Setting, specifiers: dict[str, str]) -> list[str]:
    pattern = _with_specifiers(setting.value, specifiers).removeprefix("-")
    if UNKNOWN in pattern:
        raise _unknown_specifier(setting)
    # systemd ignores a relative path.
    if not pattern.startswith("/"):
        return []
    files = [file for file in tree.glob(pattern) if tree.is_file(file)]
    if not files and not setting.value.startswith("-"):
        raise AgentError(
            f"{setting.source} needs {pattern}, which is missing, so the service cannot start",
            "Restore the file, or make it optional with a leading `-`.",
        )
    return files


def _command(
    start: Setting, specifiers: dict[str, str], env: dict[str, str]
) -> tuple[tuple[str, ...], list[str]]:
    """Return the expanded ExecStart= command, and the names of the variables that it uses but are not set."""
    if start.value.endswith("\\"):
        raise AgentError(
            f"{start.source}: a backslash with spaces after it does not continue ExecStart=",
            "Remove the spaces at the end of the line.",
        )
    if len(start.value) > LONGEST_COMMAND:
        raise too_long(start.source)
    first, *words = [_with_specifiers(word, specifiers) for word in split_words(start.value, start.source)]
    program = first.lstrip("-@:+!")
    prefixes = first.removesuffix(program)
    if ";" in words or program.startswith(("|", "$")):
        raise AgentError(
            f"{start.source}: ExecStart= is not one command that begins with a program's path",
            "Write it as ExecStart=/path/to/k0s with its arguments.",
        )
    if "@" in prefixes:
        # With the "@" prefix, the word after the program is argv[0] and not an argument.
        del words[:1]
    unset = []
    # The ":" prefix turns the expansion of variables off.
    if ":" not in prefixes:
        unset = _unset_variables(words, env)
        words = _expanded(words, env, start.source)
    if any(UNKNOWN in word for word in (program, *words)):
        raise _unknown_specifier(start)
    return (program, *words), unset


def _unset_variables(words: list[str], env: dict[str, str]) -> list[str]:
    used = (found for word in words for found in re.finditer(r"\$\$|^\$(\w+)$|\$\{(\w+)\}", word))
    return sorted({name for found in used if (name := found[1] or found[2]) and name not in env})


def _expanded(words: list[str], env: dict[str, str], source: str) -> list[str]:
    # Check the size before expanding, since the expansion itself could exhaust memory.
    names = (name for word in words for name in _variables_in(word))
    if sum(len(env.get(name, "")) for name in names) > LONGEST_COMMAND:
        raise too_long(source)
    return [each for word in words for each in _with_variables(word, env, source)]


def _unknown_specifier(setting: Setting) -> AgentError:
    return Opaque(
        f"{setting.source}: {setting.key}= depends on a % specifier that the files do not resolve",
        "Write the value out, or %% for a percent sign. In a copied tree, %H needs etc/hostname.",
    )


def service_settings(text: str, path: str) -> Iterator[Setting]:
    section = ""
    for number, line in _logical_lines(text):
        key, equals, value = line.partition("=")
        if line.startswith("["):
            if not line.endswith("]"):
                raise AgentError(f"{path}:{number} is not a valid section header", "Write it as [Service].")
            section = line
        elif equals and section == "[Service]":
            yield Setting(key.strip(), value.strip(), f"{path}:{number}")


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """A unit file's lines with continuations joined and comments dropped, each with its first line's number."""
    joined, first = "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        # systemd drops a comment even within a continued line, and a backslash does not continue a comment.
        if line.lstrip().startswith(("#", ";")):
            continue
        first = first or number
        if (len(line) - len(line.rstrip("\\"))) % 2:
            joined += line[:-1] + " "
        else:
            yield first, (joined + line).strip()
            joined, first = "", 0


def split_words(text: str, source: str, *, c_escapes: bool = True) -> list[str]:
    r"""Split a value into words as systemd does. An escaped space, such as \x20, stays inside its word."""
    words: list[bytearray] = []
    quote, inside, at = "", False, 0
    while at < len(text):
        char = text[at]
        at += 1
        if not quote and char in " \t\n\r":
            inside = False
            continue
        if not inside:
            words.append(bytearray())
            inside = True
        if escape := _ESCAPE.match(text, at - 1) if c_escapes else None:
            words[-1] += _unescaped(escape)
            at = escape.end()
        elif char == "\\":
            words[-1] += text[at : at + 1].encode()
            at += 1
        elif char == quote:
            quote = ""
        elif not quote and char in "\"'":
            quote = char
        else:
            words[-1] += char.encode()
    if quote:
        raise AgentError(f"{source} has a quote that is never closed", "Close it.")
    return [word.decode(errors="replace") for word in words]


def _unescaped(escape: re.Match[str]) -> bytes:
    byte, octal, short, long, letter = escape.groups()
    if byte or octal:
        return bytes([int(byte, 16) if byte else int(octal, 8)])
    if short or long:
        return chr(int(short or long, 16)).encode()
    # systemd keeps an unknown escape as written, including the backslash.
    return _LETTERS.get(letter, escape[0]).encode()


def _with_specifiers(text: str, specifiers: Mapping[str, str]) -> str:
    return re.sub(r"%([%A-Za-z0-9])", lambda found: specifiers.get(found[1], UNKNOWN), text)


def _with_variables(word: str, env: Mapping[str, str], source: str) -> list[str]:
    """Expand the variables in one word of ExecStart=, which may turn it into several words.

    `$NAME` is expanded only as a whole word, and its value is split. `${NAME}` is expanded anywhere in a
    word, and is not split.
    """
    if _is_variable(word):
        return split_words(env.get(word[1:], ""), f"{word} in {source}", c_escapes=False)
    return [_VARIABLE.sub(lambda m: "$" if m[1] is None else env.get(m[1], ""), word)]


def _variables_in(word: str) -> list[str]:
    return [word[1:]] if _is_variable(word) else _VARIABLE.findall(word)


def _is_variable(word: str) -> bool:
    return word.startswith("$") and word[1:2] not in ("{", "$")


def parse_environment_file(text: str) -> dict[str, str]:
    """Parse an EnvironmentFile= as systemd does.

    The syntax is like a shell's, but nothing is expanded, `export` is not supported, and a comment must be on
    its own line.
    """
    env = {}
    for name, quoted, bare in _ENV_LINE.findall(text):
        if name.strip().isidentifier():
            parts = [
                single or re.sub(r'\\(?:\n|(["\\`$]))', r"\1", double)
                for single, double in _QUOTED.findall(quoted)
            ]
            env[name.strip()] = "".join(parts) + re.sub(r"\\(?:\n|(.))", r"\1", bare.rstrip())
    return env
