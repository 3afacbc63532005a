"""Carries a library's global as that same global of the new process, with its present contents."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import importlib
import sys
import types
from typing import Any, Dict, List, Tuple

from . import origin, signs
from .by_value import Reduced
from .bytecode import top_level
from .reach import DEFINITIONS, SCALARS, Reach

Contents = Tuple[List[Any], Dict[str, Any]]
"""A container's items and attributes."""

CONTAINERS: tuple[Any, ...] = (collections.OrderedDict, dict, list, set, collections.deque)


def is_framework(module_name: object) -> bool:
    """What these hold may belong to the parent's CUDA, so it is never written into the new process's copy."""
    return origin.package_of(module_name) in origin.FRAMEWORKS or bool(signs.in_name(str(module_name)))


class Globals:
    """The objects that libraries make when they are imported."""

    def __init__(self, reach: Reach, patched: set[str]) -> None:
        self.places: dict[int, list[tuple[Any, str, Any]]] = {}
        """By an object's id: each module that holds it, its name there, and the object."""
        for module_name, module in list(sys.modules.items()):
            if (
                type(module) is not types.ModuleType
                or "__file__" not in vars(module)
                or reach.is_program_module(module)
            ):
                continue
            if getattr(module.__spec__, "name", None) != module_name or origin.package_of(module_name) == __package__:
                continue
            for name, value in list(vars(module).items()):
                is_object = not issubclass(type(value), (*DEFINITIONS, *SCALARS, types.BuiltinFunctionType))
                if is_object and name[:2] != "__" and f"{module_name}.{name}" not in patched:
                    self.places.setdefault(id(value), []).append((module, name, value))

    def reduce(self, value: Any) -> Reduced | None:
        """None for what is no such global, or is better served by its own way of pickling."""
        places = self.places.get(id(value))
        if not places or any(name in top_level(module).rebinds for module, name, _ in places):
            return None
        kind, (module, name, _) = type(value), places[0]
        found = _find, (module.__name__, name, kind.__name__)
        if is_framework(module.__name__):
            return found if kind is object or is_framework(kind.__module__) else None
        # NumPy's arrays and types must not be given a state while others use them.
        if is_framework(kind.__module__) or hasattr(kind, "itemsize"):
            return None
        if issubclass(kind, CONTAINERS):
            return *found, contents(value), None, None, refill
        with contextlib.suppress(TypeError):
            reduced = value.__reduce_ex__(5)
            if not isinstance(reduced, str) and len(reduced) > 2 and reduced[2] is not None:
                return *found, reduced[2]
            if reduced[:2] != (copyreg.__newobj__, (kind,)):  # type: ignore[attr-defined]
                return None
        return found


def _find(module: str, name: str, kind: str) -> Any:
    value = getattr(importlib.import_module(module), name)
    if type(value).__name__ != kind:
        raise TypeError(f"{module}.{name} has been replaced since its import")
    return value


def _base(container: Any) -> Any:
    """A subclass's own methods may check, convert or load what passes through them."""
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def contents(container: Any) -> Contents:
    base = _base(container)
    items = list(base.items(container) if issubclass(base, dict) else base.__iter__(container))
    return items, dict(vars(container)) if type(container).__dictoffset__ else {}


def refill(container: Any, state: Contents) -> None:
    base, (items, attributes) = _base(container), state
    base.clear(container)
    (getattr(base, "update", None) or base.extend)(container, items)
    if attributes:
        vars(container).update(attributes)
