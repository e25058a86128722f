"""Runs a guide's own YAML and commands in the lab, so that the page cannot drift from the product.

A fenced block whose first line is `# NAME.EXT` is a file, which the page's commands may name.
"""

import re
import shlex
from pathlib import Path

from ruamel.yaml import YAML

from agent.runtime.documents import dump_yaml
from tests.lab.host import capture

ROOT = Path(__file__).parents[2]
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"# ([\w/.-]+\.\w+)\n")


def blocks(page, language=None):
    """The text of the page's fenced blocks, in order. `page` is relative to the checkout."""
    return [
        re.sub(f"^{indent}", "", text, flags=re.MULTILINE)
        for indent, its_language, text in _FENCE.findall((ROOT / page).read_text())
        if language in (None, its_language)
    ]


def commands(page):
    """Each line of the `sh` blocks, with its continuation lines."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]


def manifests(page, swaps=None):
    """Every document of the `yaml` blocks. `swaps` maps text on the page to the text to put in its place."""
    return [each for block in blocks(page, "yaml") for each in _load(_swapped(block, swaps or {}))]


class Guide:
    """A reader of the page, who works in `folder`.

    `swaps` replaces example text, such as a mirror's URL, in files and commands. With `releases`, each list of
    `binaries` that stands beside a `version` becomes the lab's release of that version.
    """

    def __init__(self, lab, page, folder, swaps=None, releases=True):
        self.lab, self.page, self.folder = lab, page, Path(folder)
        self._swaps, self._releases = swaps or {}, releases
        self.not_run = commands(page)
        (self.folder / "packaging").symlink_to(ROOT / "packaging")
        for block in blocks(page):
            if named := _FILE_NAME.match(block):
                text = _swapped(block, self._swaps)
                self.write(named[1], self._localised(text) if named[1].endswith(".yaml") else text)

    def path(self, name):
        """Where the page's file is. One that belongs on a host, such as `/etc/x.yaml`, is in the folder too."""
        return self.folder / name.lstrip("/")

    def write(self, name, text):
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        self.path(name).write_text(text)

    def documents(self, name):
        return _load(self.path(name).read_text())

    def run(self, words, on=None, check=True, timeout=600):
        """Run the page's one command that holds `words`: as the cluster's admin, or as root `on` a host."""
        found = {command for command in commands(self.page) if words in command}
        assert len(found) == 1, f"{len(found)} commands in {self.page} hold {words!r}: {sorted(found)}"
        command = found.pop()
        self.not_run = [each for each in self.not_run if each != command]
        command = _swapped(command, self._swaps)
        if on:
            return self.lab.on(on, "sh", "-ec", command, check=check, timeout=timeout)
        tools = (
            f'{name}() {{ {shlex.join(self.lab.command(name))} "$@"; }}' for name in ("kubectl", "agentctl")
        )
        script = "\n".join([*tools, f"cd {shlex.quote(str(self.folder))}", command])
        return capture(["bash", "-eo", "pipefail", "-c", script], [command], check=check, timeout=timeout)

    def _localised(self, text):
        documents = _load(text)
        if self._releases:
            self._use_our_releases(documents)
        return "---\n".join(map(dump_yaml, documents))

    def _use_our_releases(self, part):
        if isinstance(part, dict):
            if "binaries" in part and "version" in part:
                part["binaries"] = [self.lab.release(part["version"])]
            part = list(part.values())
        for each in part if isinstance(part, list) else ():
            self._use_our_releases(each)


def _load(text):
    return [each for each in YAML(typ="safe", pure=True).load_all(text) if each is not None]


def _swapped(text, swaps):
    for theirs, ours in swaps.items():
        text = text.replace(theirs, ours)
    return text
