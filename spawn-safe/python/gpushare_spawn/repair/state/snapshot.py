"""What a restarted child takes along: its work, and the program's own modules as they are now.

Those modules are rebuilt rather than imported, so no top level runs twice and every global keeps its present value.
Libraries are imported afresh.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import pickle
import signal
import sys
import types
from typing import Any, BinaryIO, Callable, Iterator

from ... import origin, report
from .. import replay
from ..analysis.interpreter import SCALARS
from . import arrays, by_value, code_names, descriptors, gpu_transfer, libraries, settings
from .by_value import Call
from .pickler import Pickler, Unpickler

LIMIT = 2048 << 20
"""Each child gets a copy of what a fork would share."""
LIMIT_OF_AN_EXTRA = 64 << 20
"""For a global that the work at hand does not read, but later work may."""

MADE_WITH_THE_MODULE = ("__builtins__", "__loader__", "__spec__", "__path__", "__annotations__", "__annotate__")
OPERATORS = (
    "call bool iter next len getitem setitem delitem contains setattr enter exit str repr format eq ne lt le gt ge"
)


class LeftBehind:
    """Stands for a value that could not be carried, and says so at any use."""

    def __init__(self, name: str, reason: str) -> None:
        message = f"could not take {name} into this spawned process: {reason}. Make it in the child."
        object.__setattr__(self, "message", message)

    def __getattribute__(self, *_: Any, **__: Any) -> Any:
        message = object.__getattribute__(self, "message")
        replay.give_up("gpushare " + message.rpartition(". ")[0])
        report.say_once(message)
        raise RuntimeError(f"gpushare {message}")

    vars().update(dict.fromkeys((f"__{name}__" for name in OPERATORS.split()), __getattribute__))


def take(work: Any, launch: Any, needed: set[tuple[int, str]], is_guess: bool, signal_mask: Any) -> list[Any]:
    """Raises, with the reason, if anything that the work reads cannot be carried.

    On a guess the child may never need the GPU, so nothing at all may be lost that it could come to use.
    """
    program: origin.Program = launch.program
    modules = {name: m for name, m in list(sys.modules.items()) if program.has_module(m) and not origin.is_lazy(m)}
    first_names = {id(module): name for name, module in reversed(list(modules.items()))}
    namespaces = {name: vars(modules[name]) for name in reversed(list(first_names.values()))}
    definitions = [function for each in namespaces.values() for function in _functions(each, program)]
    functions = [(function.__code__, function.__globals__) for function in definitions]
    frames = [(code, each) for code, each in launch.running if program.has_file(each.get("__name__"), code.co_filename)]
    mentioned = {word for code, _ in functions for word in code_names.words(code)}
    code = functions + frames + [(code_names.top_level(modules[name]), each) for name, each in namespaces.items()]
    may_get_tasks = is_guess and launch.is_pool_worker
    for_later_tasks = code_names.words_of_tasks(definitions, [piece for piece, _ in code]) if may_get_tasks else set()
    patches = dict(libraries.patches(code, program))
    new_pickler = functools.partial(Pickler, program, libraries.Globals(program, set(patches)), is_guess)
    left_behind: list[str] = []

    def carried(label: str, value: Any) -> Any:
        reason = _refusal(value, new_pickler(LIMIT_OF_AN_EXTRA))
        if reason and is_guess:
            raise RuntimeError(f"{label} cannot be taken along ({reason})")
        return Call(LeftBehind, label, reason) if reason else value

    def optional(calls: Iterator[tuple[str, Call | None]]) -> Iterator[Call]:
        for label, call in calls:
            if call is None or _refusal(call, new_pickler(LIMIT_OF_AN_EXTRA)):
                left_behind.append(label)
            else:
                yield call

    # Patches come first: importing one library may depend on a patch to another.
    steps: list[Any] = [
        Call(libraries.assign, *place, carried(label, value)) for label, (place, value) in patches.items()
    ]
    values = [value for _, _, value in _globals(namespaces)]
    steps += [Call(importlib.import_module, name) for name in libraries.submodules(values, mentioned, program)]
    steps += optional(libraries.containers(code, program))
    steps += optional(libraries.configured_values(values, needed, program))
    required = {}
    for module, name, value in sorted(_globals(namespaces), key=lambda each: _rank(each[2])):
        label = f"the global {name}" if module == "__main__" else f"the global {module}.{name}"
        is_mentioned = name in mentioned or "globals" in mentioned
        if (id(namespaces[module]), name) in needed or name in for_later_tasks:
            required[label] = value
        elif type(value) not in SCALARS or sys.getsizeof(value) > LIMIT_OF_AN_EXTRA:
            is_wanted = _rank(value) < 2 or is_mentioned or name.isupper()
            reason = _refusal(value, new_pickler(LIMIT_OF_AN_EXTRA)) if is_wanted else "no function names it"
            value = Call(LeftBehind, label.rpartition(" ")[2], reason) if reason else value
        steps.append(Call(_set_global, module, name, value))
    steps += settings.of_the_process(carried)
    steps += optional(settings.of_libraries())

    pickler = new_pickler(LIMIT)
    try:
        pickler.dump([*steps, work])
        pickler.complete()
        regions = [(region, arrays.describe(region)) for region in pickler.memory.regions()]
    except Exception as error:
        culprits = (label for label, value in required.items() if _refusal(value, new_pickler(LIMIT)))
        raise RuntimeError(f"{next(culprits, 'its work')} cannot be taken along ({error})") from None
    if pickler.gpu_data and launch.transfer is None:
        raise RuntimeError("it needs GPU data that its parent cannot pass on")
    gpu_data = launch.transfer.fetch(pickler.gpu_data) if launch.transfer else b""
    shells = [(name, first_names[id(module)], *_shell(module)) for name, module in modules.items()]
    process = sys.path, sys.argv, dict(os.environ), os.getcwd(), hash("probe"), list(map(int, signal_mask))
    header = pickle.dumps((process, shells, gpu_data, regions, left_behind))
    return [header, *(arrays.contents(region) for region, mapped in regions if not mapped), *pickler.chunks]


def restore(stream: BinaryIO) -> tuple[Callable[[], int], list[str]]:
    """In the new interpreter. Returns the work, and the names of the settings of libraries that were not carried."""
    process, shells, gpu_transfer.received, regions, left_behind = pickle.load(stream)
    sys.path[:], sys.argv[:], environment, folder, hashed, signal_mask = process
    if hash("probe") != hashed:
        raise RuntimeError("the hashes of strings would change")
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    arrays.load_regions(regions, stream)
    for shell in shells:
        _make_shell(*shell)
    # As while a spawned child unpickles its work: proxies then leave their reference counts to the process's start.
    sys.modules["multiprocessing"].current_process()._inheriting = True
    unpickler = Unpickler(stream)
    work: Callable[[], int] = unpickler.load()[-1]
    while stream.peek(1):  # type: ignore[attr-defined]
        unpickler.load()
    for name in (shell[0] for shell in shells if "." in shell[0]):
        parent, _, child = name.rpartition(".")
        with contextlib.suppress(ImportError):
            vars(importlib.import_module(parent)).setdefault(child, sys.modules[name])
    for cls, method in by_value.held_back:
        type.__setattr__(cls, "__init_subclass__", method)
    gpu_transfer.forget()
    arrays.forget_regions()
    signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
    return functools.partial(_begin, work), left_behind


def _begin(work: Callable[[], int]) -> int:
    while descriptors.unwritten:
        file, data = descriptors.unwritten.pop(0)
        file.write(data)
    return work()


def _shell(module: Any) -> tuple[str, tuple[str, str] | None, list[str] | None]:
    namespace = vars(module)
    spec, path = namespace.get("__spec__"), namespace.get("__path__")
    file = (spec.name, spec.origin) if spec and spec.has_location else None
    return namespace["__name__"], file, None if path is None else list(path)


def _make_shell(name: str, first_name: str, own_name: str, file: Any, path: list[str] | None) -> None:
    module = sys.modules[name] = types.ModuleType(own_name) if name == first_name else sys.modules[first_name]
    if file:
        module.__spec__ = importlib.util.spec_from_file_location(*file, submodule_search_locations=path)
        module.__loader__ = module.__spec__ and module.__spec__.loader  # type: ignore[assignment]
    if path is not None:
        module.__path__ = path


def _set_global(module: str, name: str, value: Any) -> None:
    vars(sys.modules[module])[name] = value


def _globals(namespaces: dict[str, dict[str, Any]]) -> Iterator[tuple[str, str, Any]]:
    for module, namespace in namespaces.items():
        yield from ((module, *item) for item in list(namespace.items()) if item[0] not in MADE_WITH_THE_MODULE)


def _rank(value: Any) -> int:
    """Imports and constants, then definitions, then the objects whose unpickling may run those."""
    if issubclass(type(value), (types.ModuleType, *SCALARS)):
        return 0
    return 1 if callable(value) and hasattr(type(value), "__get__") or issubclass(type(value), type) else 2


def _functions(namespace: dict[str, Any], program: origin.Program) -> Iterator[types.FunctionType]:
    """The program's functions and methods in a namespace, under their decorators."""
    pending, seen = list(namespace.values()), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if kind is types.FunctionType and program.has_file(value.__module__, value.__code__.co_filename):
            yield value
        if issubclass(kind, type) and value.__module__ == namespace["__name__"]:
            pending += vars(value).values()
        elif kind in (staticmethod, classmethod, property):
            pending.append(value.fget if kind is property else value.__func__)
        elif callable(value):
            with contextlib.suppress(AttributeError):
                pending.append(object.__getattribute__(value, "__wrapped__"))


def _refusal(value: Any, pickler: Pickler) -> str:
    try:
        pickler.dump(value)
    except Exception as error:
        return str(error) or repr(error)
    return ""
