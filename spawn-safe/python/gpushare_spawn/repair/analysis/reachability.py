"""Reads the globals, attributes and items that the work reads, without running any of their code.

A value that goes where it cannot be followed *escapes*: whatever it holds or could do then counts as possible, and
never as certain. Of an escaped object only the attributes count that some code names, so a dataset may belong to a
model on the GPU and still be work for the CPU alone.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import ctypes
import enum
import importlib.util
import os
import sys
import types
from itertools import islice
from typing import Any, Callable

from ... import origin
from . import gpu_hints
from .findings import Findings
from .gpu_hints import Effect, Need
from .interpreter import SCALARS, UNKNOWN, Closure, Instance, Super, Unknown, identity

CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque, collections.OrderedDict)
# How code uses an object without naming an attribute.
IMPLICIT = ("__call__", "forward", "__getitem__", "__getitems__", "__iter__", "__next__", "__enter__", "__wrapped__")
# PyTorch keeps a module's parts apart, behind `__getattr__`.
MODULE_PARTS = ("_parameters", "_buffers", "_modules")
MOST_ITEMS = 200


class Reachability(Findings):
    call: Callable[..., Any]

    def __init__(self, program: origin.Program, prunes: bool, changed: set[Any]) -> None:
        super().__init__(prunes, changed)
        self.program = program
        self.device_name = ""
        """One that has escaped. It counts only if some call could put it to use."""
        self.escaped: collections.deque[Any] = collections.deque()
        self.escaped_ids: set[int] = set()
        self.changes_unknown = False
        """Whether the work changes an unknown container, which may be any that has escaped."""
        self._seen: dict[Any, Any] = {}
        self._objects: list[Any] = []  # Any of these may be an unknown value.
        self._names = set(IMPLICIT)  # The attributes that are read from unknown values.

    def escape(self, *values: Any) -> Unknown:
        for value in values:
            if gpu_hints.names_a_gpu(value):
                self.device_name = str(value)
            elif type(value) is Unknown:
                self.note(gpu_hints.in_name(value) if "." in value else Need.NONE, str(value))
            elif type(value) in SCALARS:
                continue
            elif gpu_hints.is_gpu_data(value):
                self.gpu_data.append(value)
                self.note(Need.POSSIBLE, gpu_hints.describe_gpu_data(value), is_in_data=True)
            elif gpu_hints.is_shared(value):
                self.note_effect(Effect.SEEN)
            elif identity(value) not in self._seen:
                self._seen[identity(value)] = value
                self.escaped_ids.add(id(value))
                # Code comes first, lest much data use up the limit.
                (self.escaped.appendleft if callable(value) or type(value) is Closure else self.escaped.append)(value)
        return UNKNOWN

    def open(self, value: Any) -> None:
        """Lets all escape that an escaped object may give."""
        kind, name = type(value), gpu_hints.name_of(value)
        self.note(gpu_hints.in_name(name), name)
        for base in (base for base in CONTAINERS if issubclass(kind, base)):
            self.escape(*islice(dict.values(value) if issubclass(base, dict) else base.__iter__(value), MOST_ITEMS))
        if issubclass(kind, types.ModuleType) and not self.program.has_module(value):
            return
        parts = MODULE_PARTS if origin.is_instance(value, "torch.nn", "Module") else ()
        is_own = issubclass(kind, types.ModuleType) or self.program.defines(value if issubclass(kind, type) else kind)
        if is_own or (is_standard(name) and _own_attributes(value)):
            self._objects.append(value)
            constructors = ("__init__", "__post_init__") if issubclass(kind, type) else ()
            self._escape_members(value, [*self._names, *constructors, *parts])
        else:  # A library's methods are not read, so they may use all that the object has.
            self.note(Need.NONE if is_plain(name) else Need.HIDDEN)
            self.escape(*(_own_attributes(value).get(each) for each in parts or _own_attributes(value)))

    def _escape_members(self, owner: Any, names: list[str]) -> None:
        self.escape(*(self.member(owner, name, runs_now=False) for name in names))

    def read(self, name: Any, value: Any, owner: Any = None) -> Any:
        is_known = self.is_unchanged(name) and (callable(value) or self.is_unchanged(id(owner)))
        is_known = is_known and (self.prunes or type(value) not in SCALARS)
        return value if is_known else self.escape(value)

    def read_global(self, namespace: dict[str, Any], name: str) -> Any:
        self.globals.add((id(namespace), name))
        if name in ("globals", "eval"):
            self.escape(*(value for value in list(namespace.values()) if type(value) is types.FunctionType))
        return self.read(name, namespace.get(name, vars(builtins).get(name, Unknown(name))))

    def write(self, owner: Any, key: Any, value: Any) -> None:
        if type(owner) is not Instance:
            self.changed.add(key)
            self.changes_unknown = self.changes_unknown or (
                type(owner) is Unknown and type(key) is int and key == id(owner)
            )
        self.escape(value, owner if gpu_hints.is_shared(owner) or gpu_hints.is_gpu_data(owner) else None)

    def attribute(self, owner: Any, name: str) -> Any:
        if gpu_hints.is_gpu_data(owner):
            if name in gpu_hints.METADATA:
                return Unknown(f".{name}")
            return Unknown(f"{self.escape(owner)}{gpu_hints.describe_gpu_data(owner)}.{name}")
        if gpu_hints.is_shared(owner):
            return Unknown(f"{'' if name == 'is_set' else self.escape(owner)}.{name}")
        if type(owner) in (*SCALARS, *CONTAINERS) or owner is os.environ:
            return getattr(owner, name, UNKNOWN)
        found = UNKNOWN if type(owner) is Unknown else self.member(owner, name, runs_now=True)
        if found is not UNKNOWN:
            return found
        if name not in self._names and not self.library_depth:
            self._names.add(name)
            for value in list(self._objects):
                self._escape_members(value, [name])
        if type(owner) is Super:
            return Unknown(f".{name}")
        if type(owner) not in (Unknown, Instance) and not issubclass(type(owner), (types.ModuleType, ctypes.CDLL)):
            self.escape(owner)
        return Unknown(f"{owner if type(owner) in (Unknown, Instance) else gpu_hints.name_of(owner)}.{name}")

    def member(self, owner: Any, name: str, runs_now: bool) -> Any:
        """`owner.name` as far as dictionaries tell it. A property is followed if it `runs_now`, and else escapes."""
        kind = type(owner)
        if issubclass(kind, types.ModuleType):
            namespace = origin.namespace_of(owner)
            return self.read_global(namespace, name) if name in namespace else UNKNOWN
        cls = owner.cls if kind is Instance else owner if issubclass(kind, type) else kind
        classes, own = cls.__mro__, _own_attributes(owner) if cls is kind else {}
        if kind is Super:
            owner, cls, after = owner
            classes = cls.__mro__[cls.__mro__.index(after) + 1 :]
        for store in (own, *(own[each] for each in MODULE_PARTS if type(own.get(each)) in CONTAINERS)):
            if name in store:
                return self.read(name, store[name], owner)
        member: Any = next((vars(each)[name] for each in classes[:-1] if name in vars(each)), UNKNOWN)
        if type(member) in (staticmethod, classmethod):
            return member.__get__(None, cls)
        if owner is cls or not hasattr(type(member), "__get__"):
            return self.escape(member) if kind is Instance else self.read(name, member, owner)
        if type(member) is types.MemberDescriptorType and kind is not Instance:
            with contextlib.suppress(AttributeError):
                return self.read(name, member.__get__(owner), owner)
        getter = member.fget if type(member) is property else _own_attributes(member).get("func")
        if getter is not None:
            return self.call(getter, [owner], {}) if runs_now else self.escape(types.MethodType(getter, owner))
        is_python = type(member) is types.FunctionType or "__wrapped__" in _own_attributes(member)
        return types.MethodType(member, owner) if is_python else UNKNOWN

    def operate(self, symbol: str, left: Any, right: Any) -> Any:
        if symbol in ("==", "!=") and type(left) is type(right) and issubclass(type(left), enum.Enum):
            return (left is right) == (symbol == "==")
        if symbol != "[]":
            self.changed.update([id(left)] if symbol in ("+=", "|=", "-=", "") and type(left) in CONTAINERS else [])
            for value in filter(gpu_hints.is_gpu_data, (left, right)):
                self.note(Need.CERTAIN, gpu_hints.describe_gpu_data(value), is_in_data=True)
            return self.escape(*(each for each in (left, right) if type(each) is not str))
        if type(left) in (dict, collections.OrderedDict, tuple, list) and type(right) in (str, int):
            with contextlib.suppress(LookupError, TypeError):
                return self.read(right, left[right], left)
        if gpu_hints.is_gpu_data(left):
            self.escape(left, right)
            return left  # A part of it is on the GPU too.
        if self.program.defines(type(left)):
            return self.call(self.attribute(left, "__getitem__"), [right], {})
        return self.escape(left, right)

    def imported(self, name: str, takes_names: bool, namespace: dict[str, Any]) -> Any:
        name = importlib.util.resolve_name(name, namespace.get("__package__"))
        parent = name.rpartition(".")[0]
        if name not in sys.modules and (not parent or origin.loaded(parent)):  # Else this would import the parent.
            with contextlib.suppress(Exception):
                spec: Any = importlib.util.find_spec(name)
                if self.program.has_file(name, spec.origin):
                    self.escape(Closure(spec.loader.get_code(name), {"__name__": name, "__package__": spec.parent}, {}))
        name = name if takes_names else origin.package_of(name)
        return sys.modules.get(name, Unknown(name))


def is_plain(name: str) -> bool:
    """Whether this is a method of an unknown object, or code that finds no GPU by itself."""
    return name[:1] == "." or origin.package_of(name) in gpu_hints.CPU_PACKAGES or is_standard(name)


def is_standard(name: str) -> bool:
    module = sys.modules.get(origin.package_of(name))
    is_library = module is not None and origin.package_of(name) != "__main__"
    return is_library and origin.is_standard(origin.namespace_of(module).get("__file__") or origin.STANDARD)


def _own_attributes(value: Any) -> dict[str, Any]:
    return origin.namespace_of(value) if type(value).__dictoffset__ and not issubclass(type(value), type) else {}
