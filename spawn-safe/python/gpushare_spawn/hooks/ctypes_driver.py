"""Follows programs that call the CUDA driver through `ctypes`."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
import sys
from itertools import islice

from .. import origin, report
from . import cuda

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

NEED_NO_START = ("cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString")
QUERIES = {"cuDeviceGetCount", "cuDeviceGet", "cuDeviceComputeCapability", "cuDeviceGetAttribute"}
CAPABILITY_ATTRIBUTES = (75, 76)

in_use = False
"""The program itself has called `cuInit`."""
start_pending = False
"""The program believes that `cuInit` has run: it will, before the first call that needs it."""
context_pending = False
"""The same for a current context, which a restarted child's parent had."""

_devices: list[tuple[str, int, int]] = []


def install(_: object) -> None:
    real = ctypes.CDLL.__init__

    @functools.wraps(real)
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        real(self, *arguments, **options)
        with report.harmless("watching libcuda"):
            if os.path.basename(str(self._name)).startswith("libcuda.so"):
                self._FuncPtr = _watched(self._FuncPtr)

    ctypes.CDLL.__init__ = __init__  # type: ignore[method-assign]


def shows_need(name: str) -> bool:
    """Whether a forked child that makes this call needs the GPU. One that only frees what it inherited does not."""
    frees = any(word in name for word in ("Free", "Destroy", "Release", "Unload"))
    return not frees and name not in (*NEED_NO_START, "cuCtxGetCurrent")


def _watched(base: Any) -> Any:
    def __call__(self: Any, *arguments: Any) -> Any:
        name = getattr(self, "__name__", "")
        if cuda.inherited and shows_need(name):
            cuda.note_failure()
        elif start_pending or not in_use:
            with report.harmless(f"preparing {name}"):
                if self.restype is ctypes.c_int and self.errcheck is None and _answered(name, arguments):
                    return 0
                _start_if_pending(name)
        return base.__call__(self, *arguments)

    members = {"_flags_": base._flags_, "_restype_": base._restype_, "__call__": __call__, "is_cuda_driver": True}
    return type(base)(base.__name__, (base,), members)


def _answered(name: str, arguments: tuple[Any, ...]) -> bool:
    """Answers `cuInit` and the questions after it about the number of devices and the first one's capability."""
    global in_use, start_pending
    *_, last = numbers = [getattr(each, "value", each) for each in arguments] or [None]
    if name == "cuInit" and numbers == [0] and _only_asks():
        from . import queries

        _devices[:] = queries.ask_elsewhere(__name__, "describe_devices", describe_devices) or []
        if _devices:
            in_use = start_pending = True
        return bool(_devices)
    if not _devices or name not in QUERIES or not arguments[0] or (name != "cuDeviceGetCount" and last != 0):
        return False
    capability = _devices[0][1:]
    answers = {"cuDeviceGetCount": (len(_devices),), "cuDeviceGet": (0,), "cuDeviceComputeCapability": capability}
    if name == "cuDeviceGetAttribute" and numbers[1] in CAPABILITY_ATTRIBUTES:
        answers[name] = (capability[CAPABILITY_ATTRIBUTES.index(numbers[1])],)
    for target, answer in zip(arguments, answers.get(name, ())):
        pointer = ctypes.byref(target) if isinstance(target, ctypes.c_int) else target
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = answer
    return name in answers


def _start_if_pending(name: str) -> None:
    global in_use, start_pending, context_pending
    if name == "cuInit" or (start_pending and name not in NEED_NO_START):
        cuda.note_start()
        if start_pending:
            _unwatched("cuInit")(0)
        if context_pending and not name.startswith(("cuInit", "cuCtxCreate", "cuDevice")):
            _unwatched("cuCtxSetCurrent")(primary_context())
        context_pending = context_pending and name.startswith(("cuCtxCreate", "cuDevice"))
        in_use, start_pending, _devices[:] = True, context_pending, []


def _only_asks() -> bool:
    """Whether the code that calls `cuInit` goes on to ask about devices and to nothing else.

    A lone `cuInit` may be meant for a native library, whose calls we would not see.
    """
    callers = (f.f_code for f in origin.frames(sys._getframe()) if not origin.is_standard(f.f_code.co_filename))
    for code in islice(callers, 2):
        words = [word for word in (*code.co_names, *code.co_consts) if isinstance(word, str)]
        calls = {word for word in words if word[:2] == "cu" and word[2:3].isupper() and word.isidentifier()}
        others = calls.difference(NEED_NO_START, ["cuInit"])
        if others:
            return others <= QUERIES
    return False


def _unwatched(name: str) -> Callable[..., int]:
    class Function(_ctypes.CFuncPtr):
        _flags_ = ctypes._FUNCFLAG_CDECL  # type: ignore[attr-defined]
        _restype_ = ctypes.c_int

    return Function((name, ctypes.CDLL("libcuda.so.1")))


def describe_devices() -> list[tuple[str, int, int]]:
    """The name and compute capability of each. Starts CUDA."""
    count, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    devices = []
    failed = _unwatched("cuInit")(0) or _unwatched("cuDeviceGetCount")(ctypes.byref(count))
    for device in range(count.value):
        failed = failed or _unwatched("cuDeviceGetName")(name, len(name), device)
        failed = failed or _unwatched("cuDeviceComputeCapability")(ctypes.byref(major), ctypes.byref(minor), device)
        devices.append((name.value.decode(), major.value, minor.value))
    return [] if failed else devices


def primary_context() -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _unwatched("cuInit")(0)
    _unwatched("cuDevicePrimaryCtxRetain")(ctypes.byref(context), 0)
    return context
