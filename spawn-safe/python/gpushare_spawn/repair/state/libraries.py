"""Carries what the program has changed in libraries, which the new interpreter imports afresh."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import functools
import importlib
import inspect
import sys
import types
from typing import Any, Dict, Iterator, List, Tuple

from ... import origin
from ..analysis import gpu_hints
from ..analysis.interpreter import SCALARS
from . import by_value, code_names
from .by_value import Call, Reduced

Code = List[Tuple[types.CodeType, Dict[str, Any]]]
"""Pieces of the program, each with its globals."""
Contents = Tuple[List[Any], Dict[str, Any]]
"""A container's items and attributes."""

CONTAINERS: tuple[Any, ...] = (collections.OrderedDict, dict, list, set, collections.deque)
NOT_OBJECTS = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, *SCALARS)


def is_framework(module_name: object) -> bool:
    """What these hold may belong to the parent's CUDA, so it is never written into the new process's copy."""
    return origin.package_of(module_name) in origin.FRAMEWORKS or bool(gpu_hints.in_name(str(module_name)))


class Globals:
    """The objects that libraries make on import. Each is carried as that same global, with its contents."""

    def __init__(self, program: origin.Program, patched: set[str]) -> None:
        self.places: dict[int, list[tuple[Any, str, Any]]] = {}
        """By an object's id: each module that holds it, its name there, and the object."""
        for module_name, module in _library_modules(program):
            is_ours = origin.package_of(module_name) == origin.package_of(__name__)
            for name, value in list(vars(module).items()) if "__file__" in vars(module) and not is_ours else ():
                if (
                    not issubclass(type(value), NOT_OBJECTS)
                    and name[:2] != "__"
                    and f"{module_name}.{name}" not in patched
                ):
                    self.places.setdefault(id(value), []).append((module, name, value))

    def reduce(self, value: Any) -> Reduced | None:
        """None for what is no such global, or is better served by its own way of pickling."""
        places = self.places.get(id(value))
        if not places or any(name in code_names.assigned_globals(code_names.top_level(m)) for m, name, _ in places):
            return None
        kind, (module, name, _) = type(value), places[0]
        found = _global, (module.__name__, name, kind.__name__)
        if is_framework(module.__name__):
            return found if kind is object or is_framework(kind.__module__) else None
        # NumPy's arrays and types must not be given a state while others use them.
        if is_framework(kind.__module__) or hasattr(kind, "itemsize"):
            return None
        if issubclass(kind, CONTAINERS):
            return *found, _contents(value), None, None, _refill
        with contextlib.suppress(TypeError):
            reduced = value.__reduce_ex__(5)
            if not isinstance(reduced, str) and len(reduced) > 2 and reduced[2] is not None:
                return *found, reduced[2]
            if reduced[:2] != (copyreg.__newobj__, (kind,)):  # type: ignore[attr-defined]
                return None
        return found


def _global(module: str, name: str, kind: str) -> Any:
    value = getattr(importlib.import_module(module), name)
    if type(value).__name__ != kind:
        raise TypeError(f"{module}.{name} has been replaced since its import")
    return value


def _base(container: Any) -> Any:
    """A subclass's own methods may check, convert or load what passes through them."""
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def _contents(container: Any) -> Contents:
    base = _base(container)
    items = list(base.items(container) if issubclass(base, dict) else base.__iter__(container))
    return items, dict(vars(container)) if type(container).__dictoffset__ else {}


def _refill(container: Any, state: Contents) -> None:
    base, (items, attributes) = _base(container), state
    base.clear(container)
    (getattr(base, "update", None) or base.extend)(container, items)
    if attributes:
        vars(container).update(attributes)


def _library_modules(program: origin.Program) -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if (
            type(module) is types.ModuleType
            and getattr(module.__spec__, "name", None) == name
            and not program.has_module(module)
        ):
            yield name, module


def submodules(values: list[Any], mentioned: set[str], program: origin.Program) -> Iterator[str]:
    """Those that `import a.b` brought in: the global `a` alone would not."""
    imported = {gpu_hints.name_of(value) for value in values if issubclass(type(value), types.ModuleType)}
    for name, _ in _library_modules(program):
        top, *rest = name.split(".")
        if rest and top in imported and mentioned.issuperset(rest):
            yield name


def find(module: str, names: list[str]) -> Any:
    return functools.reduce(getattr, names, importlib.import_module(module))


def assign(module: str, path: str, value: Any) -> None:
    *owners, name = path.split(".")
    setattr(find(module, owners), name, value)


def _places(code: Code, program: origin.Program, assigned: bool) -> list[tuple[str, str]]:
    """The module and the dotted attributes of each expression that starts at a library's module or class."""
    found = set()
    for piece, namespace in code:
        for (first, *names), is_assigned in code_names.paths(piece):
            root: Any = namespace.get(first, sys.modules.get(first))
            if issubclass(type(root), type) and by_value.is_findable(root):
                root, names = sys.modules[root.__module__], [root.__qualname__, *names]
            is_library = issubclass(type(root), types.ModuleType) and not program.has_module(root)
            if is_library and is_assigned == assigned and not origin.is_lazy(root):
                found.add((gpu_hints.name_of(root), ".".join(names)))
    return sorted(found)


def patches(code: Code, program: origin.Program) -> Iterator[tuple[str, tuple[tuple[str, str], Any]]]:
    """The place and value of what the program's code assigns, as in `torch.backends.cudnn.benchmark = True`."""
    streams = [("sys", name) for name in ("stdout", "stderr") if getattr(sys, name) is not getattr(sys, f"__{name}__")]
    for module, dotted in _places(code, program, assigned=True) + streams:
        value = sys.modules.get(module)
        try:
            for name in dotted.split("."):
                owner, value = value, getattr(value, name)
        except Exception:  # The assignment has not run.
            continue
        if isinstance(owner, type) and callable(value):  # As it was assigned: a static method stays one.
            value = inspect.getattr_static(owner, name, value)
        yield f"{module}.{dotted}", ((module, dotted), value)


def containers(code: Code, program: origin.Program) -> Iterator[tuple[str, Call]]:
    """The contents of those that the program's code names, and so may have changed: `library.CONFIG["scale"] = 5`."""
    for module, dotted in _places(code, program, assigned=False):
        value, names = sys.modules.get(module), dotted.split(".")
        for name in names:
            value = None if name.startswith("__") else inspect.getattr_static(value, name, None)
        if issubclass(type(value), CONTAINERS) and module != "sys" and not is_framework(module):
            yield f"{module}.{dotted}", Call(_refill, Call(find, module, names), _contents(value))


def configured_values(values: list[Any], read: set[Any], program: origin.Program) -> Iterator[tuple[str, Call]]:
    """The numbers and strings that a library's own functions, such as a `configure`, assign to its globals.

    So are the lists, sets and dictionaries among its globals that the work is seen to `read`.
    Flags and objects stay behind: they mostly say that something has been set up, and in a new process it has not.
    """
    used = {each.__module__ for each in values if type(each) is types.FunctionType}
    used |= {each.__name__ for each in values if type(each) is types.ModuleType}
    for name, module in _library_modules(program):
        namespace, path = vars(module), vars(module).get("__file__") or origin.STANDARD
        if name in used and not (is_framework(name) or origin.is_standard(path)):
            own = [f for f in list(namespace.values()) if type(f) is types.FunctionType and f.__globals__ is namespace]
            for key in sorted({key for function in own for key in code_names.assigned_globals(function.__code__)}):
                is_read = (id(namespace), key) in read and type(namespace.get(key)) in (tuple, *CONTAINERS)
                if is_read or type(namespace.get(key)) in (int, float, str):
                    yield f"{name}.{key}", Call(assign, name, key, namespace[key])
            for key, value in list(namespace.items()):
                if (id(namespace), key) in read and type(value) in CONTAINERS:
                    yield f"{name}.{key}", Call(_refill, Call(find, name, [key]), _contents(value))
