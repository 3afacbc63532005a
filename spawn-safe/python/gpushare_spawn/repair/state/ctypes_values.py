"""Carries `ctypes` libraries, functions, types and pointers."""

from __future__ import annotations

import _ctypes
import ctypes
import mmap
import operator
from typing import Any

from ...hooks import ctypes_driver, cuda
from .by_value import Reduced


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("at", ctypes.c_void_p),
    )


def reduce_class(cls: Any) -> Reduced | None:
    if issubclass(cls, ctypes.Array):
        return operator.mul, (cls._type_, cls._length_)
    if issubclass(cls, ctypes._Pointer):
        return ctypes.POINTER, (cls._type_,)
    return None


def reduce(value: Any) -> Reduced | None:
    if isinstance(value, ctypes.CDLL):
        members = {name: member for name, member in vars(value).items() if not name.startswith("_")}
        uses_errno = bool(value._FuncPtr._flags_ & ctypes._FUNCFLAG_USE_ERRNO)  # type: ignore[attr-defined]
        return type(value), (value._name, ctypes.DEFAULT_MODE, None, uses_errno), members
    if isinstance(value, _ctypes.CFuncPtr) and hasattr(value, "__name__"):
        info = _SymbolInfo()
        ctypes.CDLL("libdl.so.2").dladdr(value, ctypes.byref(info))
        file = "libcuda.so.1" if hasattr(value, "is_cuda_driver") else info.file.decode()
        return _function, (file, value.__name__, value.restype, value.argtypes, value.errcheck)
    if type(value) is ctypes.c_void_p and not hasattr(value, "_wrapper"):
        if value.value and value.value == cuda.context:
            return ctypes_driver.primary_context, ()
        if value.value and _is_mapped(value.value):
            raise TypeError("it holds a pointer into the parent's memory")
        return ctypes.c_void_p, (value.value,)
    if type(value) in (ctypes.c_uint64, ctypes.c_int64) and not hasattr(value, "_wrapper") and is_address(value.value):
        raise TypeError("it holds a pointer into the parent's memory")
    is_data = isinstance(value, (ctypes.Array, ctypes.Structure, ctypes._SimpleCData))
    if is_data and not value._b_needsfree_ and not hasattr(value, "_wrapper"):
        raise TypeError(f"cannot pickle a {type(value).__name__!r} object that is a view of other memory")
    return None


def is_address(number: object) -> bool:
    return type(number) is int and 1 << 46 <= number < 1 << 47 and number % 8 == 0 and _is_mapped(number)


def _is_mapped(address: int) -> bool:
    page, residence = ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_char()
    return bool(ctypes.CDLL(None).mincore(page, ctypes.c_size_t(1), ctypes.byref(residence)) == 0)


def _function(file: str, name: str, result: Any, parameters: Any, check: Any) -> Any:
    function: Any = ctypes.CDLL(file)[name]
    function.restype = result
    if parameters is not None:
        function.argtypes = parameters
    if check is not None:
        function.errcheck = check
    return function
