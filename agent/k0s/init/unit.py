"""Works out what systemd would run for a service, from its unit, drop-ins and environment files."""

import os
import re
from collections import defaultdict

from agent.api.errors import AgentError
from agent.k0s.init import unitsyntax
from agent.k0s.init.launch import LONGEST_COMMAND, UNKNOWN, Launch, Opaque, too_long
from agent.k0s.init.tree import Tree
from agent.k0s.init.unitsyntax import Setting, split_words, with_specifiers

# systemd's search path for units. The first folder that has the file wins.
FOLDERS = (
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
# The [Service] settings by key, each list in the order in which systemd reads them.
_Settings = defaultdict[str, list[Setting]]


def unit_path(tree: Tree, name: str) -> str | None:
    return next((path for folder in FOLDERS if tree.has(path := f"{folder}/{name}.service")), None)


def is_masked(tree: Tree, path: str) -> bool:
    return tree.real(path) == "/dev/null" or (tree.is_file(path) and not tree.head(path, 1))


def is_enabled(tree: Tree, name: str) -> bool:
    return any(
        tree.has(f"{wants}/{name}.service")
        for folder in FOLDERS
        for kind in ("wants", "requires")
        for wants in tree.glob(f"{folder}/*.{kind}")
    )


def read_unit(tree: Tree, name: str, path: str) -> Launch:
    settings = _settings(tree, name, path)
    specifiers = _specifiers(tree, name)

    def last(key: str) -> str:
        return with_specifiers(settings[key][-1].value, specifiers) if settings[key] else ""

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
    drop_ins: dict[str, str] = {}
    # The drop-ins of a-.service apply to a-b.service too.
    prefixes = [name[: at + 1] for at in reversed(range(len(name))) if name[at] == "-"]
    for unit in (*(f"{each}.service" for each in (name, *prefixes)), "service"):
        for folder in FOLDERS:
            for found in tree.glob(f"{folder}/{unit}.d/*.conf"):
                # A drop-in hides those of the same name later in the search, even if it is empty or links to
                # /dev/null.
                drop_ins.setdefault(os.path.basename(found), found)
    settings: _Settings = defaultdict(list)
    for file in [path, *(drop_ins[each] for each in sorted(drop_ins))]:
        for setting in unitsyntax.service_settings(tree.read(file), file):
            if setting.value:
                settings[setting.key].append(setting)
            else:
                settings[setting.key].clear()
    return settings


def _specifiers(tree: Tree, name: str) -> dict[str, str]:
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
    def words(key: str) -> list[str]:
        split = (word for each in settings[key] for word in split_words(each.value, each.source))
        return [with_specifiers(word, specifiers) for word in split]

    env = {name: value for name, equals, value in (w.partition("=") for w in words("Environment")) if equals}
    # EnvironmentFile= overrides Environment=, whatever the order of the lines.
    for setting in settings["EnvironmentFile"]:
        pattern = with_specifiers(setting.value, specifiers).removeprefix("-")
        if UNKNOWN in pattern:
            raise _unknown_specifier(setting)
        # systemd ignores a relative path.
        if not pattern.startswith("/"):
            continue
        files = [file for file in tree.glob(pattern) if tree.is_file(file)]
        if not files and not setting.value.startswith("-"):
            raise AgentError(
                f"{setting.source} needs {pattern}, which is missing, so the service cannot start",
                "Restore the file, or make it optional with a leading `-`.",
            )
        for file in files:
            env |= unitsyntax.parse_environment_file(tree.read(file))
    unset = words("UnsetEnvironment")
    return {name: value for name, value in env.items() if not {name, f"{name}={value}"} & set(unset)}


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
    first, *words = [with_specifiers(word, specifiers) for word in split_words(start.value, start.source)]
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
    if ":" not in prefixes:
        used = (m for word in words for m in re.finditer(r"\$\$|^\$(\w+)$|\$\{(\w+)\}", word))
        unset = sorted({name for m in used if (name := m[1] or m[2]) and name not in env})
        # Check the size before expanding, since the expansion itself could exhaust memory.
        names = (name for word in words for name in unitsyntax.variables_in(word))
        if sum(len(env.get(name, "")) for name in names) > LONGEST_COMMAND:
            raise too_long(start.source)
        words = [each for word in words for each in unitsyntax.with_variables(word, env, start.source)]
    if any(UNKNOWN in word for word in (program, *words)):
        raise _unknown_specifier(start)
    return (program, *words), unset


def _unknown_specifier(setting: Setting) -> AgentError:
    return Opaque(
        f"{setting.source}: {setting.key}= depends on a % specifier that the files do not resolve",
        "Write the value out, or %% for a percent sign. In a copied tree, %H needs etc/hostname.",
    )
