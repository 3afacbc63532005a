"""The settings that a fork inherits and a new interpreter would lack: the process's, and those of common libraries."""

from __future__ import annotations

import functools
import gc
import importlib
import locale
import signal
import sys
import warnings
from typing import Any, Callable, Iterator

from ... import origin
from ...hooks import ctypes_driver, cuda
from . import descriptors
from .by_value import Call, Reducible
from .libraries import assign


def of_the_process(carried: Callable[[str, Any], Any]) -> Iterator[Any]:
    """`carried` gives a value itself, or what stands for it if it cannot be carried."""
    yield Call(sys.setrecursionlimit, sys.getrecursionlimit())
    yield Call(gc.enable if gc.isenabled() else gc.disable)
    yield Call(locale.setlocale, locale.LC_ALL, locale.setlocale(locale.LC_ALL))
    yield Call(assign, "warnings", "filters", list(warnings.filters))
    for name in ("__stdout__", "__stderr__"):
        if hasattr(getattr(sys, name), "buffer") and not getattr(sys, name).closed:
            yield Reducible(descriptors.standard_stream(name))
    for number in signal.Signals:
        handler = signal.getsignal(number)
        is_asyncios = origin.package_of(getattr(getattr(handler, "func", handler), "__module__", None)) == "asyncio"
        is_set_by_python = number in (signal.SIGINT, signal.SIGPIPE) and handler is not None
        if (callable(handler) or is_set_by_python) and not is_asyncios:
            yield Call(signal.signal, number, carried(f"the handler of {number.name}", handler))
    if ctypes_driver.in_use:
        yield Call(assign, ctypes_driver.__name__, "start_pending", True)
        yield Call(assign, ctypes_driver.__name__, "context_pending", bool(cuda.context))
    yield from _logging(sys.modules["logging"], carried) if origin.loaded("logging") else ()


def _logging(logging: Any, carried: Callable[[str, Any], Any]) -> Iterator[Call]:
    yield _call("logging.disable", logging.root.manager.disable)
    yield from (_call("logging.addLevelName", *each) for each in logging._levelToName.items())
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        if isinstance(logger, logging.Logger):
            members = {"propagate": logger.propagate, "disabled": logger.disabled}
            # A library sets up its own handlers again when it is imported.
            file = getattr(origin.loaded(origin.package_of(logger.name)), "__file__", None)
            for name in () if file and origin.is_library(file) else ("handlers", "filters"):
                members[name] = [carried(f"the logger {logger.name}", each) for each in getattr(logger, name)]
            yield Call(_configure_logger, logger, logger.level, members)


def _configure_logger(logger: Any, level: int, members: dict[str, Any]) -> None:
    vars(logger).update(members)
    logger.setLevel(level)


def _call(dotted: str, *arguments: Any, **keywords: Any) -> Call:
    return Call(_make_call, dotted, arguments, keywords)


def _make_call(dotted: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    module, _, function = dotted.rpartition(".")
    getattr(importlib.import_module(module), function)(*arguments, **keywords)


def _torch(torch: Any) -> Iterator[Call]:
    yield _call("torch.manual_seed", torch.initial_seed())
    yield _call("torch.set_rng_state", torch.get_rng_state())
    yield _call("torch.set_grad_enabled", torch.is_grad_enabled())
    yield _call("torch.set_default_dtype", torch.get_default_dtype())
    yield _call("torch.set_num_threads", torch.get_num_threads())
    yield _call("torch.multiprocessing.set_sharing_strategy", torch.multiprocessing.get_sharing_strategy())
    yield _call("torch.set_printoptions", **vars(torch._tensor_str.PRINT_OPTS))
    if torch.are_deterministic_algorithms_enabled():
        yield _call(
            "torch.use_deterministic_algorithms", True, warn_only=torch.is_deterministic_algorithms_warn_only_enabled()
        )
    for flag in ("benchmark", "deterministic", "enabled"):
        yield Call(assign, "torch", f"backends.cudnn.{flag}", getattr(torch.backends.cudnn, flag))
    device = getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)
    if device is not None:
        yield _call("torch.set_default_device", device.device)
    if torch.is_autocast_enabled():
        yield _call("torch.set_autocast_enabled", True)
        yield _call("torch.set_autocast_gpu_dtype", torch.get_autocast_gpu_dtype())
    if torch.get_float32_matmul_precision() != "highest":
        yield _call("torch.set_float32_matmul_precision", torch.get_float32_matmul_precision())


def _numpy(numpy: Any) -> Iterator[Call]:
    yield _call("numpy.seterr", **numpy.geterr())
    yield _call("numpy.seterrcall", numpy.geterrcall())
    yield _call("numpy.set_printoptions", **numpy.get_printoptions())


def _pandas(pandas: Any) -> Iterator[Call]:
    config = sys.modules["pandas._config.config"]
    for name, option in config._registered_options.items():
        value = functools.reduce(dict.get, name.split("."), config._global_config)
        if value is not option.defval:
            yield _call("pandas.set_option", name, value)
    grouped, window = pandas.core.groupby, pandas.core.window
    classes = pandas.Series, pandas.DataFrame, grouped.GroupBy, grouped.SeriesGroupBy, grouped.DataFrameGroupBy
    for cls in (*classes, window.Rolling, window.Expanding):  # What `tqdm.pandas()` adds.
        yield from (Call(setattr, cls, name, each) for name, each in vars(cls).items() if name.startswith("progress_"))


def _yaml(yaml: Any) -> Iterator[Call]:
    tables = "constructors multi_constructors representers multi_representers implicit_resolvers path_resolvers"
    for name in (name for name in vars(yaml) if name.endswith(("Loader", "Dumper"))):
        for table in (f"yaml_{each}" for each in tables.split()):
            if table in vars(getattr(yaml, name)):
                yield Call(assign, "yaml", f"{name}.{table}", getattr(getattr(yaml, name), table))


BY_MODULE: dict[str, Callable[[Any], Any]] = {
    "cv2": lambda m: [_call("cv2.setNumThreads", m.getNumThreads())],
    "decimal": lambda m: [_call("decimal.setcontext", m.getcontext())],
    **dict.fromkeys(
        ("multiprocessing.resource_tracker", "multiprocess.resource_tracker"),
        lambda m: [Call(assign, m.__name__, "_resource_tracker._fd", m._resource_tracker._fd)],
    ),
    "numpy": _numpy,
    "numpy.random": lambda m: [_call("numpy.random.set_state", m.get_state())],
    "pandas": _pandas,
    "random": lambda m: [_call("random.setstate", m.getstate())],
    "sklearn": lambda m: [_call("sklearn.set_config", **m.get_config())],
    "socket": lambda m: [_call("socket.setdefaulttimeout", m.getdefaulttimeout())],
    "structlog": lambda m: [_call("structlog.configure", **m.get_config())] if m.is_configured() else [],
    "torch": _torch,
    "yaml": _yaml,
}


def of_libraries() -> Iterator[tuple[str, Call | None]]:
    """None stands for the settings of a version that we cannot read."""
    for name in filter(origin.loaded, BY_MODULE):
        try:
            yield from ((f"the settings of {name}", call) for call in BY_MODULE[name](sys.modules[name]))
        except Exception:
            yield f"the settings of {name}", None
