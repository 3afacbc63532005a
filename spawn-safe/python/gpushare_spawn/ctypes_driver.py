"""Follows programs that call the CUDA driver through `ctypes`."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
import sys
from itertools import islice

from . import report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

NEED_NO_START = ("cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString")

in_use = False
"""The program itself has called `cuInit`."""
owed_start = False
"""The program believes that `cuInit` has run: it will, before the first call that needs it."""
owed_context = False
"""The same for a current context, which a renewed child's parent had."""

_device_count: int | None = None


def watch(_: object) -> None:
    real = ctypes.CDLL.__init__

    @functools.wraps(real)
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        real(self, *arguments, **options)
        with report.harmless("watching libcuda"):
            if os.path.basename(str(self._name)).startswith("libcuda.so"):
                self._FuncPtr = _watched(self._FuncPtr)

    ctypes.CDLL.__init__ = __init__  # type: ignore[method-assign]


def _watched(base: Any) -> Any:
    def __call__(self: Any, *arguments: Any) -> Any:
        from . import cuda

        if in_use and not owed_start and not cuda.inherited:
            return base.__call__(self, *arguments)
        name = getattr(self, "__name__", "")
        with report.harmless(f"preparing {name}"):
            if _answered(self, name, arguments):
                return 0
        if cuda.inherited and name not in NEED_NO_START and name != "cuCtxGetCurrent":
            cuda.note_failure()
        return base.__call__(self, *arguments)

    members = {"_flags_": base._flags_, "_restype_": base._restype_, "__call__": __call__, "is_cuda_driver": True}
    return type(base)(base.__name__, (base,), members)


def _answered(function: Any, name: str, arguments: tuple[Any, ...]) -> bool:
    """Answers a mere count of the devices without starting CUDA. Before anything else, starts what is owed."""
    from . import cuda

    global in_use, owed_start, owed_context, _device_count
    plain = function.restype is ctypes.c_int and function.errcheck is None and len(arguments) == 1
    if name == "cuInit":
        in_use, owed_context = True, False
        if plain and getattr(arguments[0], "value", arguments[0]) == 0 and _only_counts():
            _device_count = _device_count or cuda.ask_elsewhere(_count_devices, __name__, "_count_devices")
            if _device_count:
                owed_start = True
                return True
        cuda.note_start()
        if owed_start:
            _unwatched("cuInit")(0)
            owed_start, _device_count = False, None
    elif name == "cuDeviceGetCount" and plain and owed_start and _device_count and arguments[0]:
        target = ctypes.byref(arguments[0]) if isinstance(arguments[0], ctypes.c_int) else arguments[0]
        ctypes.cast(target, ctypes.POINTER(ctypes.c_int))[0] = _device_count
        return True
    elif owed_start and name not in NEED_NO_START:
        cuda.note_start()
        _unwatched("cuInit")(0)
        if owed_context and not name.startswith(("cuCtxCreate", "cuDevice")):
            _unwatched("cuCtxSetCurrent")(primary_context())
            owed_context = False
        owed_start, _device_count = owed_context, None
    return False


def _only_counts() -> bool:
    """Whether the code that calls `cuInit` goes on to count devices and to nothing else.

    A lone `cuInit` may be meant for a native library, whose calls we would not see.
    """
    from . import origin

    callers = (f.f_code for f in origin.frames(sys._getframe()) if not origin.is_standard(f.f_code.co_filename))
    for code in islice(callers, 2):
        words = [word for word in (*code.co_names, *code.co_consts) if isinstance(word, str)]
        calls = {word for word in words if word[:2] == "cu" and word[2:3].isupper() and word.isidentifier()}
        others = calls.difference(NEED_NO_START, ["cuInit"])
        if others:
            return others == {"cuDeviceGetCount"}
    return False


def _unwatched(name: str) -> Callable[..., int]:
    class Function(_ctypes.CFuncPtr):
        _flags_ = ctypes._FUNCFLAG_CDECL  # type: ignore[attr-defined]
        _restype_ = ctypes.c_int

    return Function((name, ctypes.CDLL("libcuda.so.1")))


def _count_devices() -> int:
    count = ctypes.c_int()
    failed = _unwatched("cuInit")(0) or _unwatched("cuDeviceGetCount")(ctypes.byref(count))
    return 0 if failed else count.value


def primary_context() -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _unwatched("cuInit")(0)
    _unwatched("cuDevicePrimaryCtxRetain")(ctypes.byref(context), 0)
    return context
