"""A pickler for what a forked child holds. Whatever it cannot carry faithfully, it refuses.

The child keeps its descriptors through `exec`, so files, pipes and shared memory go by their numbers.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import importlib
import io
import os
import pickle
import sys
import types
import typing
import warnings
import weakref
from multiprocessing import connection, context, synchronize, util
from multiprocessing.reduction import ForkingPickler
from typing import Any, Callable, Iterable

from . import arrays, by_value, caches, ctypes_values, lending, libraries, locks
from .by_value import Reduced
from .bytecode import uses
from .reach import Reach


class SameDescriptor:
    def __init__(self, number: int) -> None:
        self.number = number

    def detach(self) -> int:
        return self.number


class Spawning:
    """Stands where `multiprocessing` looks for the child that is being spawned."""

    DupFd = SameDescriptor

    def duplicate_for_child(self, number: int) -> int:
        return number


class Sink:
    def __init__(self, limit: int) -> None:
        self.chunks: list[bytes] = []
        self.limit = self.room = limit

    def take_room(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise ValueError(f"it is larger than {self.limit >> 20} MiB")

    def write(self, data: Any) -> None:
        self.take_room(memoryview(data).nbytes)
        self.chunks.append(data if isinstance(data, bytes) else bytes(data.raw() if hasattr(data, "raw") else data))


class StandIn:
    """Is pickled in place of another object."""

    def __init__(self, reduced: Reduced) -> None:
        self.reduced = reduced

    def __reduce__(self) -> Reduced:
        return self.reduced


class Loader(pickle.Unpickler):
    def persistent_load(self, value: Any) -> Any:
        return value


class Carrier(ForkingPickler):
    def __init__(self, reach: Reach, known: libraries.Globals, limit: int) -> None:
        self.sink = Sink(limit)
        super().__init__(self.sink, 5)  # type: ignore[arg-type, unused-ignore]
        self.reach, self.known = reach, known
        self.gpu_data: list[Any] = []
        """To be borrowed from the parent, since a forked child cannot read it."""
        self._homes: dict[int, dict[str, Any]] = {}
        self._storages: dict[int, Any] = {}
        self._stand_ins: dict[int, StandIn | None] = {}
        self._late: list[tuple[Callable[..., None], Any, Callable[[Any], Iterable[Any]]]] = []
        """Each is a function that completes an object, that object, and a function that lists the parts for it."""
        self._trial: Carrier | None = None
        self._is_trial = False

    def carry(self, value: Any, complete: bool = True) -> list[bytes]:
        """Further pickles complete the first, with parts that need every class whole and can be done without."""
        context.set_spawning_popen(Spawning())  # type: ignore[arg-type]
        try:
            self.dump(value)
            while complete and self._late:
                fill, owner, parts = self._late.pop()
                fitting = [part for part in parts(owner) if self._pickles(part)]
                if fitting:
                    self.dump(StandIn((fill, (owner, fitting))))
        finally:
            context.set_spawning_popen(None)
        return self.sink.chunks

    def _pickles(self, value: Any) -> bool:
        """One trial serves until it fails, so that what many values share is tried once."""
        self._trial = self._trial or Carrier(self.reach, self.known, self.sink.room)
        self._trial._is_trial = True
        try:
            self._trial.dump(value)
            self._trial.sink.chunks.clear()
        except Exception:
            self._trial = None
        return self._trial is not None

    def persistent_id(self, value: Any) -> StandIn | None:
        """For the containers that `reducer_override` is not asked about."""
        if id(value) not in self.known.places or type(value) not in (dict, list, set):
            return None
        if id(value) not in self._stand_ins:
            reduced = self.known.reduce(value)
            self._stand_ins[id(value)] = StandIn(reduced) if reduced else None
        return self._stand_ins[id(value)]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return _module(value)
        if kind is functools._lru_cache_wrapper:
            return self._cached(value)
        if lending.is_gpu_data(value):
            self.sink.take_room(lending.copied_bytes(value))
            self.gpu_data.append(value)
            return lending.borrowed, (len(self.gpu_data) - 1,)
        reduced = _singleton(value) or _standard(value) or ctypes_values.reduce(value)
        if reduced and reduced[0] is _written_file and kind is not io.FileIO:
            self._late.insert(0, (_buffer, value, _unwritten))  # Last: a load that fails must not flush it.
        reduced = reduced or arrays.reduce(value, self._storages)
        if reduced is None and self._is_in_program(getattr(value, "__module__", None)):
            whole = None if self._is_trial or kind in self.dispatch_table else self._past_getstate(value)
            reduced = whole or value.__reduce_ex__(5)
            if isinstance(reduced, str):
                raise TypeError(f"cannot pickle {kind.__name__!r} object")
            return NotImplemented if kind in self.dispatch_table else reduced
        if reduced is None and kind not in self.dispatch_table:
            reduced = self.known.reduce(value)
        return reduced or NotImplemented

    def _past_getstate(self, value: Any) -> Reduced | None:
        """A fork has every attribute, so the program's own `__getstate__` is only for an object that needs it."""
        hooks = {"__getstate__", "__setstate__"}
        bases = [cls for cls in type(value).__mro__[:-1] if cls is not typing.Generic]
        if all(hooks.isdisjoint(vars(cls)) for cls in bases):
            return None
        for cls in bases:
            needed = () if self._is_in_program(cls.__module__) else (*hooks, "__new__")
            if any(name in vars(cls) for name in ("__reduce__", "__reduce_ex__", *needed)):
                return None
        reduced = by_value.reduce_instance(value)
        return reduced if self._pickles(reduced[2]) else None

    def _is_in_program(self, module_name: Any) -> bool:
        module = sys.modules.get(module_name) if isinstance(module_name, str) else None
        return module is not None and self.reach.is_program_module(module)

    def _function(self, function: types.FunctionType) -> Any:
        if not self._is_in_program(function.__module__) and by_value.is_findable(function):
            return NotImplemented
        self._late.append((by_value.annotate, function, by_value.annotations_of))
        namespace = function.__globals__
        module = sys.modules.get(namespace.get("__name__", ""))
        if module is not None and vars(module) is namespace:
            return by_value.reduce_function(function, module, {})
        names = {"__name__", *(path.root for path in uses(function.__code__).reads if path.is_global)}
        needed = {name: namespace[name] for name in names if name in namespace}
        return by_value.reduce_function(function, self._homes.setdefault(id(namespace), {}), needed)

    def _cached(self, cached: Any) -> Any:
        is_named = hasattr(cached, "__qualname__") and not self._is_in_program(cached.__module__)
        if is_named and by_value.is_findable(cached):
            return NotImplemented
        self._late.append((caches.remember, cached, caches.entries))
        return caches.reduce(cached)

    def _class(self, cls: type) -> Any:
        if not self._is_in_program(cls.__module__) and by_value.is_findable(cls):
            return NotImplemented
        return ctypes_values.reduce_class(cls) or by_value.reduce_class(cls)


def _module(module: Any) -> Reduced:
    for name in (module.__name__, *sys.modules):
        if sys.modules.get(name) is module:
            return importlib.import_module, (name,)
    raise TypeError(f"cannot pickle the module {module.__name__!r}, which is not in sys.modules")


def _singleton(value: Any) -> Reduced | None:
    """Objects of the standard library that are known by their identity."""
    for name in ("__stdin__", "__stdout__", "__stderr__"):
        if value is getattr(sys, name):
            return getattr, (sys, name)
    if value is os.environ:
        return getattr, (os, "environ")
    return None


def _standard(value: Any) -> Reduced | None:
    kind = type(value)
    if kind is types.CellType:
        return by_value.reduce_cell(value)
    if kind is types.MethodType:
        return kind, (value.__func__, value.__self__)
    if kind in (staticmethod, classmethod):
        return kind, (value.__func__,)
    if kind is property:
        return kind, (value.fget, value.fset, value.fdel, value.__doc__)
    if kind is types.MappingProxyType:
        return kind, (dict(value),)
    if kind is weakref.WeakKeyDictionary:  # Every function under `functools.singledispatch` has one.
        return kind, (), None, None, iter(list(value.items()))
    if kind is typing.TypeVar:
        return kind, (value.__name__, *value.__constraints__)
    if kind is typing.ForwardRef:
        return kind, (value.__forward_arg__,)
    if kind is _thread.LockType and not value.locked():
        return _thread.allocate_lock, ()
    if kind is _thread.RLock and "unlocked" in repr(value):
        return kind, ()
    if kind is _thread._local:
        return kind, (), (dict(vars(value)),), None, None, _fill_local
    if issubclass(kind, synchronize.SemLock) and locks.is_unnamed(value):
        return locks.reduce(value)
    if kind is util.Finalize:  # Its object may stay behind, which must not set it off.
        return object.__new__, (kind,), {**vars(value), "_weakref": None}
    if kind is connection.Connection and value.closed:
        return _closed_connection, ()
    if kind in (io.TextIOWrapper, io.BufferedWriter, io.FileIO) and not value.closed and not value.readable():
        return _written_file, (value.fileno(), value.name, *_text_settings(value))
    return None


def _fill_local(local: Any, state: tuple[dict[str, Any]]) -> None:
    vars(local).update(state[0])


def _closed_connection() -> Any:
    closed = connection.Connection(os.open(os.devnull, os.O_RDWR))
    closed.close()
    return closed


def _text_settings(file: Any) -> tuple[int, str | None, str | None]:
    if isinstance(file, io.FileIO):
        return 0, None, None
    size = sys.getsizeof(getattr(file, "buffer", file))  # Room for all that it may hold now.
    if hasattr(file, "encoding"):
        return 1 if file.line_buffering else size + file._CHUNK_SIZE, file.encoding, file.errors
    return size, None, None


def _written_file(number: int, name: Any, buffering: int, encoding: str | None, errors: str | None) -> Any:
    file: Any = open(number, "w" if encoding else "wb", buffering, encoding, errors)  # noqa: SIM115
    binary = getattr(file, "buffer", file)
    getattr(binary, "raw", binary).name = name
    return file


def _unwritten(file: Any) -> list[bytes]:
    """What is in a file's buffers. Flushing it here would repeat what the parent has yet to write, so a fork tells."""
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe:
        with open(writer, "wb"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pid = os.fork()
            if pid == 0:
                try:
                    os.dup2(writer, file.fileno())
                    file.flush()
                finally:
                    os._exit(0)
        data = pipe.read()
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    return [data] if data else []


def _buffer(file: Any, chunks: list[bytes]) -> None:
    getattr(file, "buffer", file).writelines(chunks)
