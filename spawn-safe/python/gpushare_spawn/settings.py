"""The process-wide settings that a fork inherits and a fresh interpreter would lack."""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import locale
import signal
import sys
import types
import warnings
from typing import Any, Callable, Iterable, Iterator

from . import by_value, ctypes_driver, cuda, libraries, origin, signs
from .bytecode import Path, Uses, uses
from .reach import Reach


class Call:
    """Unpickling this makes the call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _find(module: str, names: list[str]) -> Any:
    return functools.reduce(getattr, names, importlib.import_module(module))


def assign(module: str, path: str, value: Any) -> None:
    *owners, name = path.split(".")
    setattr(_find(module, owners), name, value)


def _refill(module: str, names: list[str], contents: libraries.Contents) -> None:
    libraries.refill(_find(module, names), contents)


def _in_libraries(paths: Iterable[Path], namespace: dict[str, Any], reach: Reach) -> Iterator[tuple[str, str]]:
    """The module and the dotted attributes of each path that starts at a library's module or class."""
    for path in paths:
        root: Any = namespace.get(path.root) if path.is_global else sys.modules.get(path.root)
        names = [name for _, name in itertools.takewhile(lambda step: step[0], path.steps)]
        if names and issubclass(type(root), type) and by_value.is_findable(root):
            root, names = sys.modules[root.__module__], [root.__qualname__, *names]
        if names and issubclass(type(root), types.ModuleType) and not reach.is_program_module(root):
            yield vars(root)["__name__"], ".".join(names)


def patches(code: list[tuple[Uses, dict[str, Any]]], reach: Reach) -> Iterator[tuple[str, Call]]:
    """What the program's code assigns in libraries, as in `torch.backends.cudnn.benchmark = True`."""
    places: set[tuple[str, str]] = set()
    for used, namespace in code:
        direct = (path for path in used.writes if all(is_attribute for is_attribute, _ in path.steps))
        places.update(_in_libraries(direct, namespace, reach))
    places.update(
        ("sys", name) for name in ("stdout", "stderr") if getattr(sys, name) is not getattr(sys, f"__{name}__")
    )
    for module, dotted in sorted(places):
        value = sys.modules.get(module)
        try:
            for name in dotted.split("."):
                owner, value = value, getattr(value, name)
        except Exception:  # The assignment has not run.
            continue
        if isinstance(owner, type):  # As it was assigned: a static method stays one.
            value = inspect.getattr_static(owner, name, value) if callable(value) else value
        yield f"{module}.{dotted}", Call(assign, module, dotted, value)


def library_containers(code: list[tuple[Uses, dict[str, Any]]], reach: Reach) -> Iterator[tuple[str, Call]]:
    """The contents of those that the program's code names, and so may have changed: `library.CONFIG["scale"] = 5`."""
    found = {}
    for module, dotted in sorted({place for used, n in code for place in _in_libraries(used.reads, n, reach)}):
        if module == "sys" or libraries.is_framework(module):
            continue
        value, names = sys.modules.get(module), dotted.split(".")
        for depth, name in enumerate(names, 1):
            value = None if name.startswith("__") else inspect.getattr_static(value, name, None)
            if issubclass(type(value), libraries.CONTAINERS) and id(value) not in found:
                path = names[:depth]
                found[id(value)] = ".".join([module, *path]), Call(_refill, module, path, libraries.contents(value))
    yield from found.values()


def library_values(imported: Iterable[Any], reach: Reach) -> Iterator[tuple[str, Call]]:
    """The numbers and strings that a library's own functions, such as a `configure`, assign to its globals.

    Flags and objects stay behind: they mostly say that something has been set up, and in a new process it has not.
    """
    names = {vars(each)["__name__"] if type(each) is types.ModuleType else each.__module__ for each in imported}
    for module in filter(None, map(sys.modules.get, sorted(filter(None, names)))):
        namespace, path = vars(module), vars(module).get("__file__") or origin.STANDARD
        package = origin.package_of(module.__name__)
        is_gpu = package in (*origin.FRAMEWORKS, *signs.MIXED_PACKAGES) or signs.in_name(module.__name__)
        if not (is_gpu or origin.is_standard(path) or reach.is_program_module(module)):
            own = [f for f in list(namespace.values()) if type(f) is types.FunctionType and f.__globals__ is namespace]
            for name in sorted({name for function in own for name in uses(function.__code__).rebinds}):
                if type(namespace.get(name)) in (int, float, str):
                    yield f"{module.__name__}.{name}", Call(assign, module.__name__, name, namespace[name])


def settings() -> Iterator[tuple[str, Call]]:
    yield "the recursion limit", Call(sys.setrecursionlimit, sys.getrecursionlimit())
    yield "the locale", Call(locale.setlocale, locale.LC_ALL, locale.setlocale(locale.LC_ALL))
    yield "the warning filters", Call(assign, "warnings", "filters", list(warnings.filters))
    for number in signal.Signals:
        handler = signal.getsignal(number)
        if callable(handler) and handler is not signal.default_int_handler:
            yield f"the handler of {number.name}", Call(signal.signal, number, handler)
    if ctypes_driver.in_use:
        yield "the driver's start", Call(assign, ctypes_driver.__name__, "owed_start", True)
        yield "the current context", Call(assign, ctypes_driver.__name__, "owed_context", bool(cuda.context))
    for name, describe in BY_MODULE.items():
        if name in sys.modules:
            yield from ((f"the settings of {name}", call) for call in describe(sys.modules[name]))


def _in(module: str, function: str, *arguments: Any) -> Call:
    return Call(_call, module, function, arguments)


def _call(module: str, function: str, arguments: tuple[Any, ...]) -> None:
    getattr(importlib.import_module(module), function)(*arguments)


def _torch(torch: Any) -> Iterator[Call]:
    yield _in("torch", "manual_seed", torch.initial_seed())
    yield _in("torch", "set_rng_state", torch.get_rng_state())
    yield _in("torch", "set_grad_enabled", torch.is_grad_enabled())
    yield _in("torch", "set_default_dtype", torch.get_default_dtype())
    yield _in("torch", "set_num_threads", torch.get_num_threads())
    yield _in("torch.multiprocessing", "set_sharing_strategy", torch.multiprocessing.get_sharing_strategy())


def _logging(logging: Any) -> Iterator[Call]:
    yield _in("logging", "disable", logging.root.manager.disable)
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        if isinstance(logger, logging.Logger):
            # A library sets up its own handlers again when it is imported.
            file = getattr(sys.modules.get(origin.package_of(logger.name)), "__file__", None)
            names = ["propagate", "disabled", *([] if file and origin.is_library(file) else ["handlers", "filters"])]
            yield Call(_configure_logger, logger, logger.level, {name: getattr(logger, name) for name in names})


def _configure_logger(logger: Any, level: int, members: dict[str, Any]) -> None:
    vars(logger).update(members)
    logger.setLevel(level)


BY_MODULE: dict[str, Callable[[Any], Any]] = {
    "decimal": lambda m: [_in(m.__name__, "setcontext", m.getcontext())],
    "logging": _logging,
    "multiprocessing.resource_tracker": lambda m: [
        Call(assign, m.__name__, "_resource_tracker._fd", m._resource_tracker._fd)
    ],
    "numpy.random": lambda m: [_in(m.__name__, "set_state", m.get_state())],
    "random": lambda m: [_in(m.__name__, "setstate", m.getstate())],
    "socket": lambda m: [_in(m.__name__, "setdefaulttimeout", m.getdefaulttimeout())],
    "torch": _torch,
}
