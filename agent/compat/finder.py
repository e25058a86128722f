"""An import hook that serves the old paths in `moved`, so that no file has to stand at any of them."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from agent.compat.moved import MODULES, NAMES


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _Alias())  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path) if name in NAMES else None
        if spec and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
        return spec


class _Alias:
    """Gives the new module itself, so that a patch made through either path reaches both."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__
        sys.modules[old] = importlib.import_module(MODULES[old])
        _add_old_names(sys.modules[old], old)

    def get_code(self, name: str) -> CodeType | None:
        """For `python -m`: a daemon that outlives its package's update starts children by the old name."""
        spec = importlib.util.find_spec(MODULES[name])
        assert spec and spec.origin
        return SourceFileLoader(spec.name, spec.origin).get_code(spec.name)


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module, self.name)


def _add_old_names(module: ModuleType, old: str) -> None:
    """Each is imported only when it is asked for."""
    homes: dict[str, tuple[str, str]] = vars(module).setdefault("_old_names", {})
    for home, names in NAMES.get(old, {}).items():
        homes |= {each.partition("=")[0]: (home, each.rpartition("=")[2]) for each in names.split()}

    def look_up(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        home, now = homes[name]
        return getattr(importlib.import_module(home), now)

    vars(module)["__getattr__"] = look_up


def install() -> None:
    sys.meta_path.insert(0, _Finder())
