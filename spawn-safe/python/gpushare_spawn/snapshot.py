"""What a renewed child takes along: its work, and the program's own modules as they are now.

Those modules are rebuilt rather than imported, so no top level runs twice and every global keeps its present value.
Libraries are imported afresh.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import io
import multiprocessing
import pickle
import sys
import types
from typing import Any, Callable, Iterable, Iterator

from . import by_value, lending, libraries, report, settings
from .bytecode import Uses, top_level, uses
from .carry import Carrier, Loader
from .reach import PLAIN, Reach
from .settings import Call

LIMIT = 2048 << 20
"""Each child gets a copy of what a fork would share."""
LIMIT_OF_AN_EXTRA = 64 << 20
"""For a global that the work at hand does not read, but later work may."""

MADE_WITH_THE_MODULE = ("__builtins__", "__loader__", "__spec__", "__path__", "__annotations__", "__annotate__")


class LeftBehind:
    """Stands for a global that was not taken along, and says so at any use."""

    def __init__(self, name: str, reason: str) -> None:
        vars(self)["message"] = f"gpushare could not take {name} into this spawned process: {reason}"

    def _fail(self, *arguments: Any, **options: Any) -> Any:
        raise RuntimeError(vars(self)["message"])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._fail()

    __call__ = __bool__ = __iter__ = __len__ = __getitem__ = __setitem__ = __setattr__ = _fail
    __enter__ = __exit__ = __str__ = __eq__ = _fail


def take(work: Callable[[], int], reach: Reach, running: list[Any], lender: lending.Lender | None) -> list[bytes]:
    """Raises, with the reason, if anything that the work reads cannot be taken along."""
    modules = {
        name: module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), types.ModuleType) and reach.is_program_module(module)
    }
    first_names = {id(module): name for name, module in reversed(list(modules.items()))}
    namespaces = {name: vars(modules[name]) for name in reversed(list(first_names.values()))}
    functions = [(uses(f.__code__), f.__globals__) for n in namespaces.values() for f in _functions(n, reach)]
    frames = [(uses(code), n) for code, n in running if reach.is_program(n.get("__name__"), code.co_filename)]
    mentioned = _mentioned([used for used, _ in functions])

    code = functions + frames + [(top_level(modules[name]), namespace) for name, namespace in namespaces.items()]
    patches = list(settings.patches(code, reach))
    new_carrier = functools.partial(Carrier, reach, libraries.Globals(reach, {label for label, _ in patches}))

    # Patches come first: importing one library may depend on a patch to another.
    steps: list[Any] = list(_that_pickle(patches, new_carrier))
    steps += [Call(importlib.import_module, name) for name in _submodules(namespaces, mentioned | reach.names, reach)]
    imported = [value for _, _, value in _globals(namespaces) if type(value) in (types.ModuleType, types.FunctionType)]
    steps += _that_pickle(settings.library_containers(code, reach), new_carrier)
    steps += _that_pickle(settings.library_values(imported, reach), new_carrier)
    needed = {}
    for module, name, value in sorted(_globals(namespaces), key=lambda each: _rank(each[2])):
        label = name if module == "__main__" else f"{module}.{name}"
        if (id(namespaces[module]), name) in reach.globals:
            needed[label] = value
        elif type(value) not in (*PLAIN, str) or sys.getsizeof(value) > LIMIT_OF_AN_EXTRA:
            wanted = _rank(value) < 2 or name in mentioned or name.isupper() or "globals" in mentioned
            reason = _refusal(value, new_carrier(LIMIT_OF_AN_EXTRA)) if wanted else "no function names it"
            value = Call(LeftBehind, label, reason) if reason else value
        steps.append(Call(_set_global, module, name, value))
    steps += _that_pickle(settings.settings(), new_carrier)

    carrier = new_carrier(LIMIT)
    try:
        body = carrier.carry([*steps, work])
    except Exception as error:
        for label, value in needed.items():
            if _refusal(value, new_carrier(LIMIT)):
                raise RuntimeError(f"the global {label} cannot be taken along ({error})") from None
        raise RuntimeError(f"its work cannot be taken along ({error})") from None
    if carrier.gpu_data and lender is None:
        raise RuntimeError("it needs GPU data that its parent cannot lend")
    loan = lender.borrow(carrier.gpu_data) if lender else b""
    shells = [(name, first_names[id(module)], *_shell(module)) for name, module in modules.items()]
    return [pickle.dumps((sys.path, sys.argv, shells, loan)), *body]


def restore(data: bytes) -> Callable[[], int]:
    """In the fresh interpreter. Returns the work."""
    stream = io.BytesIO(data)
    sys.path[:], sys.argv[:], shells, lending.loan = pickle.load(stream)
    for name, first_name, own_name, file, path in shells:
        if name != first_name:
            sys.modules[name] = sys.modules[first_name]
            continue
        module = sys.modules[name] = types.ModuleType(own_name)
        if file:
            module.__spec__ = importlib.util.spec_from_file_location(*file, submodule_search_locations=path)
            module.__loader__ = module.__spec__ and module.__spec__.loader  # type: ignore[assignment]
        if path is not None:
            module.__path__ = path
    # As while a spawned child unpickles its work: proxies then leave their reference counts to the process's start.
    multiprocessing.current_process()._inheriting = True  # type: ignore[attr-defined]
    loader = Loader(stream)
    work: Callable[[], int] = loader.load()[-1]
    while stream.tell() < len(data):
        loader.load()
    for name in (shell[0] for shell in shells if "." in shell[0]):
        parent, _, child = name.rpartition(".")
        with contextlib.suppress(ImportError):
            vars(importlib.import_module(parent)).setdefault(child, sys.modules[name])
    for cls, method in by_value.held_back:
        type.__setattr__(cls, "__init_subclass__", method)
    lending.forget()
    return work


def _shell(module: Any) -> tuple[str, tuple[str, str] | None, list[str] | None]:
    namespace = vars(module)
    spec, path = namespace.get("__spec__"), namespace.get("__path__")
    file = (spec.name, spec.origin) if spec and spec.has_location else None
    return namespace["__name__"], file, None if path is None else list(path)


def _set_global(module: str, name: str, value: Any) -> None:
    vars(sys.modules[module])[name] = value


def _globals(namespaces: dict[str, dict[str, Any]]) -> Iterator[tuple[str, str, Any]]:
    for module, namespace in namespaces.items():
        yield from ((module, *item) for item in list(namespace.items()) if item[0] not in MADE_WITH_THE_MODULE)


def _rank(value: Any) -> int:
    """Imports and constants, then definitions, then the objects whose unpickling may run those."""
    if issubclass(type(value), (types.ModuleType, str, *PLAIN)):
        return 0
    return 1 if callable(value) and hasattr(type(value), "__get__") or issubclass(type(value), type) else 2


def _functions(namespace: dict[str, Any], reach: Reach) -> Iterator[types.FunctionType]:
    """The program's functions and methods in a namespace, under their decorators."""
    pending, seen = list(namespace.values()), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if kind is types.FunctionType and reach.is_program(value.__module__, value.__code__.co_filename):
            yield value
        if issubclass(kind, type) and value.__module__ == namespace["__name__"]:
            pending += vars(value).values()
        elif kind in (staticmethod, classmethod, property):
            pending.append(value.fget if kind is property else value.__func__)
        elif callable(value):
            with contextlib.suppress(AttributeError):
                pending.append(object.__getattribute__(value, "__wrapped__"))


def _mentioned(code: list[Uses]) -> set[str]:
    names = {name for used in code for path in used.reads for name in (path.root, *(n for _, n in path.steps))}
    keys = {path.key for used in code for path in used.reads if path.key}
    return names.union(keys, *(used.strings for used in code))


def _submodules(namespaces: dict[str, dict[str, Any]], mentioned: set[str], reach: Reach) -> Iterator[str]:
    """Those that `import a.b` brought in: the global `a` alone would not."""
    imported = {vars(v)["__name__"] for _, _, v in _globals(namespaces) if issubclass(type(v), types.ModuleType)}
    for name, module in list(sys.modules.items()):
        top, *rest = name.split(".")
        is_named = bool(rest) and top in imported and mentioned.issuperset(rest)
        if is_named and type(module) is types.ModuleType and module.__spec__ and not reach.is_program_module(module):
            yield name


def _refusal(value: Any, carrier: Carrier) -> str:
    try:
        carrier.carry(value, complete=False)
    except Exception as error:
        return str(error) or repr(error)
    return ""


def _that_pickle(calls: Iterable[tuple[str, Call]], new_carrier: Callable[[int], Carrier]) -> Iterator[Call]:
    for label, call in calls:
        reason = _refusal(call, new_carrier(LIMIT_OF_AN_EXTRA))
        if reason:
            report.verbose(f"left {label} behind: {reason}")
        else:
            yield call
