"""Changing k0s.yaml: only the fields that are named, with everything else left as it was written."""

import codecs
from pathlib import Path

from ruamel.yaml.error import MarkedYAMLError, YAMLError

from agent.api.configpatch import changed_fields, merged, split
from agent.api.errors import AgentError
from agent.api.meta import Json
from agent.files import read_bounded
from agent.formats.documents import MAX_BYTES
from agent.host.act.configfile.edit import edited
from agent.host.act.configfile.positions import read_tree
from agent.host.k0s.install import Install

_BOM = "\ufeff"
_MINIMAL: Json = {
    "apiVersion": "k0s.k0sproject.io/v1beta1",
    "kind": "ClusterConfig",
    "metadata": {"name": "k0s"},
}


def file_change(install: Install, change: Json) -> Json:
    """The part of a change that belongs in this host's k0s.yaml."""
    if install.config_file is None:
        return {}
    return split(change)[0] if install.dynamic_config else change


def patched_text(path: Path, change: Json) -> str | None:
    """The text with the change made, or None if it has it already. k0s reads only the first document."""
    original = _read(path)
    text = original.removeprefix(_BOM)
    try:
        root = read_tree(text)
        document = root.value if root and root.value is not None else _MINIMAL
        if not isinstance(document, dict) or document.get("kind", "ClusterConfig") != "ClusterConfig":
            raise ValueError("its first document is not a ClusterConfig")
        if not isinstance(spec := document.get("spec") or {}, dict):
            raise ValueError("its spec is not a mapping")
        if not changed_fields(spec, change):
            return None
        bom = _BOM if original.startswith(_BOM) else ""
        return bom + edited(text, {**document, "spec": merged(spec, change)})
    except (YAMLError, ValueError, RecursionError) as error:
        raise AgentError(f"cannot edit {path}: {_reason(error)}", "Correct the file on this host.") from None


def _reason(error: Exception) -> str:
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        # The error's own text quotes the line, which may hold a password.
        return f"line {error.problem_mark.line + 1} is not valid YAML"
    return str(error) if isinstance(error, ValueError) else "it is not valid YAML"


def _read(path: Path) -> str:
    """The text with its own line endings, or "" if there is no file."""
    try:
        data = read_bounded(path, MAX_BYTES)
        return data.decode(
            "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
        )
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise AgentError(f"cannot read {path}: {error.strerror}", "Check that file.") from error
    except UnicodeError:
        raise AgentError(f"{path} is not UTF-8 text", "Save it as UTF-8.") from None
