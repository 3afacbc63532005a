"""Runs our hooks when the program imports a module that they are about."""

from __future__ import annotations

import sys

from .. import HOOKS, MODE, call, origin, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def catch_up(sizing: str) -> None:
    """For an unusual start: a setting that may be mistyped, or modules that a `.pth` file has imported already."""
    if MODE not in ("auto", "strict", "always", "never"):
        report.say(f"GPUSHARE_PYTHON_SPAWN is {MODE!r}, not auto, strict, always or never: using auto")
    if sizing not in ("on", "off"):
        report.say(f"GPUSHARE_ENGINE_SIZING is {sizing!r}, not on or off: using on")
    for name in list(filter(origin.loaded, HOOKS)):
        run_hooks(name)


def run_hooks(name: str) -> None:
    for hook in HOOKS[name]:
        call(hook, sys.modules[name])


def find(ours: Any, name: str, path: Any, target: Any) -> Any:
    """Lets the other finders find the module, and stands in for its loader until it has been run."""
    for finder in sys.meta_path[sys.meta_path.index(ours) + 1 :]:
        spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec is not None:
            if hasattr(spec.loader, "exec_module"):
                spec.loader = Loader(spec.loader)
            return spec
    return None


class Loader:
    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "real"), name)

    def exec_module(self, module: Any) -> None:
        spec = origin.namespace_of(module)["__spec__"]
        origin.namespace_of(module)["__loader__"] = spec.loader = self.real
        self.real.exec_module(module)
        if spec.name in sys.modules:
            run_hooks(spec.name)
