"""A pickler for what a forked child holds. Whatever would not arrive the same, it refuses."""

from __future__ import annotations

import _thread
import functools
import importlib
import importlib.util
import os
import pickle
import sys
import types
import typing
import weakref
from typing import Any, Callable, Iterable

from ... import origin
from ...hooks import locks
from .. import journal
from ..analysis import gpu_hints
from . import arrays, by_value, caches, code_names, ctypes_values, descriptors, gpu_transfer, libraries, sets
from .by_value import Call, Reduced

PICKLING_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}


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


class Unpickler(pickle.Unpickler):
    def persistent_load(self, value: Any) -> Any:
        return value


class Pickler(pickle.Pickler):
    """Runs in the spare alone. If it `is_exact`, it does not take an object's own word for how to rebuild it."""

    def __init__(self, program: origin.Program, known: libraries.Globals, is_exact: bool, limit: int) -> None:
        self.chunks: list[Any] = []
        super().__init__(types.SimpleNamespace(write=self._write), 5)
        self.program, self.known, self.is_exact, self.limit, self.room = program, known, is_exact, limit, limit
        self.dispatch_table = {}
        for reducer, set_spawning in zip(
            *map(journal.classes, ("reduction.ForkingPickler", "context.set_spawning_popen"))
        ):
            self.dispatch_table.update({**reducer._copyreg_dispatch_table, **reducer._extra_reducers})
            set_spawning(Spawning())
        self.memory = arrays.Memory(self._take_room)
        self.gpu_data: list[Any] = []
        """To be fetched from the parent, since a forked child cannot read it."""
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._containers: dict[int, Any] = {}
        self._sets: list[Any] = []
        self._late: list[tuple[Callable[..., None], Any, Callable[[Any], Iterable[Any]]]] = []
        """Each is a function that completes an object, that object, and a function that lists the parts for it."""
        self._trial: Pickler | None = None
        self._is_trial = False

    def _take_room(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise ValueError(f"it is larger than {self.limit >> 20} MiB")

    def _write(self, data: Any) -> None:
        self._take_room(memoryview(data).nbytes)
        self.chunks.append(data)

    def complete(self) -> None:
        """Adds pickles with the parts that need every class whole. A cache or an annotation can be done without."""
        while self._late:
            fill, owner, parts = self._late.pop()
            fitting = [part for part in parts(owner) if self._pickles(part)]
            if fitting:
                self.dump(Call(fill, owner, fitting))
        layouts = ((each, sets.layout(each)) for each in self._sets)
        self.dump([Call(sets.lay_out, each, *layout) for each, layout in layouts if layout])

    def _pickles(self, value: Any) -> bool:
        """One trial serves until it fails, so that what many values share is tried once."""
        self._trial = self._trial or Pickler(self.program, self.known, self.is_exact, self.room)
        self._trial._is_trial = True
        try:
            self._trial.dump(value)
            self._trial.chunks.clear()
        except Exception:
            self._trial = None
        return self._trial is not None

    def persistent_id(self, value: Any) -> Any:
        """For the containers that `reducer_override` is not asked about."""
        if not issubclass(type(value), (dict, list, set, frozenset, bytearray)):
            return None
        if id(value) not in self._containers:
            if type(value) in (dict, set) and ctypes_values.is_address(next(iter(value), None)):
                raise TypeError("it holds the id() of an object, which would change")
            if isinstance(value, (set, frozenset)) and len(value) > 1:
                self._sets.append(value)
            if isinstance(value, bytearray):
                self.memory.note_buffer(value)
            reduced = self.known.reduce(value) if type(value) in (dict, list, set) else None
            self._containers[id(value)] = value, reduced and by_value.Reducible(reduced)
        return self._containers[id(value)][1]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            if not self.program.defines(value) and by_value.is_findable(value):
                return NotImplemented
            self._late.append((by_value.keep_relatives, value, by_value.relatives))
            return ctypes_values.reduce_class(value) or by_value.reduce_class(value)
        if issubclass(kind, types.ModuleType):
            return _module(value)
        if kind is functools._lru_cache_wrapper:
            if hasattr(value, "__qualname__") and not self.program.defines(value) and by_value.is_findable(value):
                return NotImplemented
            self._late.append((caches.remember, value, caches.entries))
            return caches.reduce(value)
        if gpu_hints.is_gpu_data(value):
            self._take_room(0 if gpu_transfer.is_tensor(value) else value.nbytes)
            self.gpu_data.append(value)
            unpack = gpu_transfer.unpack, len(self.gpu_data) - 1
            if gpu_transfer.is_tensor(value):
                return arrays.complete_tensor, (Call(*unpack), value.grad if value.is_leaf else None, value.is_leaf)
            return unpack[0], unpack[1:]
        if issubclass(kind, arrays.BUFFERS) and not getattr(value, "closed", False):
            self.memory.note_buffer(value)
        reduced = descriptors.reduce_file(value) or _standard(value) or ctypes_values.reduce(value)
        reduced = reduced or self.memory.reduce(value)
        if not reduced and self.program.defines(kind):
            reduced = self._instance(value)
        elif not reduced and kind not in self.dispatch_table:
            reduced = self.known.reduce(value)
        return reduced or NotImplemented

    def _instance(self, value: Any) -> Reduced | None:
        """A fork has every attribute, so the program's own way of pickling is only for an object that needs it."""
        with_hooks = [
            cls for cls in type(value).__mro__ if cls.__module__ != "builtins" and PICKLING_HOOKS & vars(cls).keys()
        ]
        has_own = any(map(self.program.defines, with_hooks)) or type(value) in self.dispatch_table
        reduced = None if with_hooks and not has_own else by_value.reduce_instance(value)
        if reduced and (not has_own or self.is_exact or (not self._is_trial and self._pickles(reduced[2]))):
            return reduced
        if has_own and self.is_exact:
            raise TypeError(f"a {type(value).__name__!r} object has its own way of pickling")
        own_way = None if type(value) in self.dispatch_table else value.__reduce_ex__(5)
        if isinstance(own_way, str):
            raise TypeError(f"cannot pickle {type(value).__name__!r} object")
        return own_way

    def _function(self, function: types.FunctionType) -> Any:
        if not self.program.defines(function) and by_value.is_findable(function):
            return NotImplemented
        self._late.append((by_value.annotate, function, by_value.annotations_of))
        namespace = function.__globals__
        module = sys.modules.get(namespace.get("__name__", ""))
        if module is not None and origin.namespace_of(module) is namespace:
            return by_value.reduce_function(function, module, {})
        needed = {name: namespace[name] for name in {"__name__", *code_names.words(function.__code__)} & set(namespace)}
        return by_value.reduce_function(function, self._namespaces.setdefault(id(namespace), {}), needed)


def _module(module: Any) -> Reduced:
    own_name = origin.namespace_of(module).get("__name__")
    if origin.is_lazy(module):
        return _lazy_module, (own_name,)
    for name in (own_name, *sys.modules):
        if sys.modules.get(str(name)) is module:
            return importlib.import_module, (name,)
    raise TypeError(f"cannot pickle the module {own_name!r}, which is not in sys.modules")


def _lazy_module(name: str) -> Any:
    if name not in sys.modules:
        spec: Any = importlib.util.find_spec(name)
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _standard(value: Any) -> Reduced | None:
    kind = type(value)
    if value is os.environ:
        return getattr, (os, "environ")
    if kind is types.CellType:
        return by_value.reduce_cell(value)
    if kind is types.MethodType:
        return kind, (value.__func__, value.__self__)
    if kind in (staticmethod, classmethod):
        return kind, (value.__func__,)
    if kind is property:
        return kind, (value.fget, value.fset, value.fdel, value.__doc__)
    if kind is types.MappingProxyType:
        return kind, (by_value.mapping_behind(value),)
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
        return kind, (), dict(vars(value)), None, None, by_value.set_attributes
    if issubclass(kind, tuple(journal.classes("synchronize.SemLock"))) and value._semlock.name is None:
        return locks.reduce(value)
    if kind in journal.classes("util.Finalize"):  # Its object may stay behind, which must not set it off.
        return object.__new__, (kind,), {**vars(value), "_weakref": None}
    if kind in journal.classes("connection.Connection") and value.closed:
        return _closed_connection, (kind,)
    return None


def _closed_connection(kind: Any) -> Any:
    closed = kind(os.open(os.devnull, os.O_RDWR))
    closed.close()
    return closed
