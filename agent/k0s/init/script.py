"""Works out what OpenRC would run for a service, from its script and conf.d, without running either."""

import os
import re

from agent.api.errors import AgentError
from agent.k0s.init.launch import UNKNOWN, Launch, Opaque
from agent.k0s.init.shell import Shell
from agent.k0s.init.tree import Tree

FOLDERS = ("/etc/init.d", "/usr/local/etc/init.d")


def script_path(tree: Tree, name: str) -> str | None:
    return next((path for folder in FOLDERS if tree.has(path := f"{folder}/{name}")), None)


def is_in_runlevel(tree: Tree, name: str) -> bool:
    return any(tree.has(f"{runlevel}/{name}") for runlevel in tree.glob("/etc/runlevels/*"))


def read_script(tree: Tree, name: str, path: str) -> Launch:
    shell = _follow(tree, name, path)
    if "start" in shell.functions:
        raise Opaque(
            f"{path} has a start() function of its own, so what it runs cannot be read from it",
            "Set command and command_args instead, as `k0s install` does.",
        )
    if not (command := _words(shell, "command", path)):
        raise AgentError(f"{path} sets no command", "Write the service again with `k0s install --force`.")
    if _words(shell, "chroot", path):
        raise AgentError(f"{path} runs k0s in a chroot", "Run k0s on the host itself.")
    supervised = shell.variables.get("supervisor") == "supervise-daemon"
    extra = "command_args_foreground" if supervised else "command_args_background"
    argv = (*command, *_words(shell, "command_args", path), *_words(shell, extra, path))

    env = shell.env
    for assignment in _daemon_options(shell, path, "--env", "-e"):
        variable, _, value = assignment.partition("=")
        env[variable] = value
    directories = ["/", *_words(shell, "directory", path), *_daemon_options(shell, path, "--chdir", "-d")]
    warnings = tuple(
        f"{file} has Windows line ends or a byte-order mark, which the shell does not accept"
        for file in (path, *_conf_files(tree, name, path))
        if re.search(rb"^\xef\xbb\xbf|\r\n", tree.head(file, 4096))
    )
    user = shell.variables.get("command_user", "").partition(":")[0]
    return Launch(shell.sources.get("command_args", path), argv, env, directories[-1], user, warnings)


def log_files(tree: Tree, name: str) -> list[str]:
    """Return the files that receive the service's standard output and standard error, in that order."""
    try:
        path = script_path(tree, name) or ""
        shell = _follow(tree, name, path)
        # k0s's script names the logs after the file that its command resolves to. It uses a command
        # substitution for that, which the agent reads as UNKNOWN, so the name is worked out here.
        program = os.path.basename(tree.real("".join(_words(shell, "command", path)[:1])))
        files = [
            file.replace(UNKNOWN, program)
            for variable, *options in (("output_log", "--stdout", "-1"), ("error_log", "--stderr", "-2"))
            for file in [shell.variables.get(variable, ""), *_daemon_options(shell, path, *options)]
            if file
        ]
    except AgentError:
        files = []
    return list(dict.fromkeys(files)) or ["/var/log/k0s.log", "/var/log/k0s.err"]


def _follow(tree: Tree, name: str, path: str) -> Shell:
    shell = Shell(tree, {"RC_SVCNAME": name, "SVCNAME": name, "RC_SERVICE": path})
    for file in ("/etc/rc.conf", *tree.glob("/etc/rc.conf.d/*.conf"), *_conf_files(tree, name, path), path):
        shell.source(file)
    return shell


def _conf_files(tree: Tree, name: str, path: str) -> list[str]:
    """Return the service's conf.d file, if any. A file for the current runlevel replaces the plain one."""
    plain = os.path.normpath(f"{path}/../../conf.d/{name}")
    runlevel = tree.read("/run/openrc/softlevel").strip() or "default"
    return [file for file in (f"{plain}.{runlevel}", plain) if tree.is_file(file)][:1]


def _words(shell: Shell, variable: str, path: str) -> list[str]:
    source = shell.sources.get(variable, path)
    words = shell.split(shell.variables.get(variable, ""), f"{variable} (set at {source})")
    if words is None or any(UNKNOWN in word for word in words):
        raise Opaque(
            f"{source}: {variable} depends on a command substitution, a condition or other shell code",
            "Write its value out. The agent reads the script, and never runs it.",
        )
    return words


def _daemon_options(shell: Shell, path: str, *names: str) -> list[str]:
    """Return the values that the script gives to one option of supervise-daemon or start-stop-daemon."""
    text = shell.variables.get("supervise_daemon_args", shell.variables.get("start_stop_daemon_args", ""))
    words = shell.split(text, f"supervise_daemon_args (in {path})") or []
    return [
        value if equals else following
        for word, following in zip(words, [*words[1:], ""], strict=False)
        for option, equals, value in [word.partition("=")]
        if option in names
    ]
