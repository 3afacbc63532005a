"""Finds out whether a child's work leads to the GPU, by following what its code names. Runs none of that code.

Only what is named is followed: a dataset may belong to a model on the GPU and still be work for the CPU alone.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import sys
import types
from itertools import islice
from typing import Any, Iterable, Iterator

from . import origin, signs
from .bytecode import Path, Uses, uses

# How code uses an object without naming an attribute.
IMPLICIT = ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__enter__", "__wrapped__")
CONTAINERS = (list, tuple, set, frozenset, collections.deque)
DEFINITIONS = (types.FunctionType, types.ModuleType, type)
PLAIN = (type(None), bool, int, float, complex, bytes)
SCALARS = frozenset((*PLAIN, str))
ITEMS_OF_A_CONTAINER = 200
MOST_OBJECTS = 50_000


def _is_as_in_dict(value: Any, method: str) -> bool:
    return issubclass(type(value), dict) and getattr(type(value), method) is getattr(dict, method)


class Reach:
    def __init__(self, adopted: set[str]) -> None:
        self.evidence = ""
        """The first sign of the GPU that was met."""
        self.adopted = adopted
        self.globals: set[tuple[int, str]] = set()
        """The globals that the work reads, by the id of their namespace."""
        self.names: set[str] = set(IMPLICIT)
        """Attributes that are read from objects we cannot identify."""
        self._takes_device = False  # Whether the code could put a string such as "cuda" to use.
        self._texts: list[Any] = []  # With other scalars among them, since sorting those out takes time.
        self._loose: list[Any] = []  # Objects that are passed around, and so may be any of those.
        self._seen: dict[Any, Any] = {}
        self._seen_definitions: dict[Any, Any] = {}
        self._pending: collections.deque[Any] = collections.deque()
        self._data: collections.deque[Any] = collections.deque()  # Waits for the code, lest it use up the limit.

    def is_program(self, module_name: object, path: str) -> bool:
        return not origin.is_library(path) or origin.package_of(module_name) in self.adopted

    def is_program_module(self, module: Any) -> bool:
        namespace = object.__getattribute__(module, "__dict__")
        name, path = namespace.get("__name__"), namespace.get("__file__")
        if name in ("__main__", "__mp_main__"):
            return True
        is_source = isinstance(path, str) and path.endswith((".py", ".pyc"))
        return is_source and name not in ("sitecustomize", "usercustomize") and self.is_program(name, path)

    def adopt(self, packages: set[str]) -> None:
        if not packages <= self.adopted:
            self.adopted |= packages
            self._seen_definitions.clear()

    def again(self, work: Any) -> Reach:
        """Follows more work, but no function a second time unless it held a sign.

        What earlier work could do with a string still counts, so only a fresh search can confirm the evidence.
        """
        if self.evidence:
            self._seen_definitions.clear()
        self.evidence, took_device = "", self._takes_device
        self.follow(work)
        self._seen, self._loose = {}, []  # A task's data is not ours to keep alive.
        if self._takes_device and not took_device:  # The strings of functions that were followed before count now.
            self._seen_definitions.clear()
            return self.again(work)
        return self

    def follow(self, work: Any) -> Reach:
        self._pending.append(work)
        while (self._pending or self._data) and len(self._seen) < MOST_OBJECTS:
            try:
                self._visit((self._pending or self._data).popleft())
            except Exception:  # An object that resists inspection hides only itself.
                continue
        self._pending.clear()
        self._data.clear()
        if self._takes_device:
            self._note(signs.in_texts(self._texts))
        self._texts.clear()
        return self

    def _note(self, sign: str) -> bool:
        self.evidence = self.evidence or sign
        return bool(sign)

    def _note_name(self, dotted: str) -> bool:
        self._meet(dotted)
        return self._note(signs.in_name(dotted))

    def _note_code(self, used: Uses) -> None:
        self._takes_device = self._takes_device or signs.takes_device(used)
        self._note(signs.in_code(used))

    def _meet(self, module_name: object) -> None:
        self._takes_device |= origin.package_of(module_name) in signs.DEVICE_PACKAGES

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in PLAIN:
            return
        if kind is str:
            self._texts.append(value)
            return
        seen = self._seen_definitions if issubclass(kind, DEFINITIONS) else self._seen
        key = (id(value.__func__), id(value.__self__)) if kind is types.MethodType else id(value)
        if key in seen:
            return
        seen[key] = value
        if kind in CONTAINERS or kind is dict:
            self._open(value.values() if kind is dict else value)
        elif kind is types.FunctionType:
            self._visit_function(value, None)
        elif kind is types.MethodType and type(value.__func__) is types.FunctionType:
            self._visit_function(value.__func__, value.__self__)
        elif kind in (types.MethodType, types.BuiltinFunctionType):
            self._note_name(f"{value.__module__}.{value.__name__}")
            self._pending += [getattr(value, "__func__", None), value.__self__]
        elif issubclass(kind, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif issubclass(kind, types.ModuleType):
            if not self._note_name(vars(value)["__name__"]) and self.is_program_module(value):
                self._let_loose(value, ())
        elif issubclass(kind, type):
            if not self._note_name(f"{value.__module__}.{value.__qualname__}"):
                self._let_loose(value, ("__new__", "__init__", "__post_init__"))
        elif not self._note(signs.in_object(value)):
            if issubclass(kind, dict):
                self._open(dict.values(value))
            for container in CONTAINERS:
                if issubclass(kind, container):
                    self._open(container.__iter__(value))
            if kind.__module__ != "builtins":
                self._meet(kind.__module__)
                self._let_loose(value, ())

    def _open(self, container: Iterable[Any]) -> None:
        items = list(islice(container, ITEMS_OF_A_CONTAINER))
        if SCALARS.issuperset(map(type, items)):
            self._texts += items
            return
        self._pending += filter(callable, items)
        if len(self._data) < MOST_OBJECTS:
            self._data += items

    def _let_loose(self, value: Any, also: tuple[str, ...]) -> None:
        self._loose.append(value)
        for name in (*self.names, *also):
            self._pending += self._attribute(value, name)

    def _read_anywhere(self, name: str) -> None:
        if name not in self.names:
            self.names.add(name)
            for value in self._loose:
                self._pending += self._attribute(value, name)

    def _attribute(self, owner: Any, name: str) -> Iterator[Any]:
        """What `owner.name` may be. Overridden methods count, since `super()` leads to them."""
        is_class = issubclass(type(owner), type)
        own: Any = {}
        if not is_class:
            with contextlib.suppress(AttributeError):
                own = object.__getattribute__(owner, "__dict__")
        if name == "__dict__":
            yield own
        if name in own:
            if issubclass(type(owner), types.ModuleType):
                self.globals.add((id(own), name))
            yield own[name]
            return
        for cls in (owner if is_class else type(owner)).__mro__[:-1]:
            member: Any = vars(cls).get(name)
            kind: Any = type(member)
            if kind in (staticmethod, classmethod):
                function = member.__func__
                yield function if kind is staticmethod else types.MethodType(function, cls)
            elif kind in (types.FunctionType, property, functools.cached_property):
                function = getattr(member, "fget", None) or getattr(member, "func", member)
                yield function if is_class else types.MethodType(function, owner)
            elif kind is types.MemberDescriptorType and not is_class:
                with contextlib.suppress(AttributeError):
                    yield member.__get__(owner)
            elif member is not None:
                yield member
        # PyTorch keeps these apart, behind `__getattr__`.
        for store in ("_parameters", "_buffers", "_modules"):
            if type(own.get(store)) in (dict, collections.OrderedDict) and name in own[store]:
                yield own[store][name]

    def _visit_function(self, function: types.FunctionType, this: Any) -> None:
        code, namespace = function.__code__, function.__globals__
        is_program = self.is_program(namespace.get("__name__"), code.co_filename)
        if not is_program and self._note_name(f"{function.__module__}.{function.__name__}"):
            return
        if not is_program and not origin.is_standard(code.co_filename):
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            self._takes_device |= signs.has_device_parameter(parameters)
        known = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):
                known[name] = cell.cell_contents
        if this is not None and code.co_argcount:
            known[code.co_varnames[0]] = this
        else:
            self._pending.append(this)  # A decorator's wrapper passes it on in `*args`.
        if not is_program and not known:
            return
        used = uses(code)
        for path in used.reads:
            if not path.is_global and path.root in known:
                self._follow_path(known[path.root], path, is_program)
            elif is_program:
                self._follow_unbound(path, namespace)
        if is_program:
            self._note_code(used)
            self._pending += [function.__defaults__, function.__kwdefaults__]
            self._follow_imports(used, namespace)
            if Path(True, "getattr", ()) in used.reads:
                for text in used.strings:
                    self._read_anywhere(text)

    def _follow_unbound(self, path: Path, namespace: dict[str, Any]) -> None:
        if path.is_global and path.root in namespace:
            self.globals.add((id(namespace), path.root))
            self._follow_path(namespace[path.root], path, True)
        elif path.is_global and path.root in ("globals", "eval"):
            self._pending += [value for value in list(namespace.values()) if type(value) is types.FunctionType]
        else:
            for _, name in path.steps:
                self._read_anywhere(name)

    def _follow_path(self, value: Any, path: Path, is_program: bool) -> None:
        steps = path.steps
        for index, (is_attribute, name) in enumerate(steps):
            if issubclass(type(value), types.ModuleType):
                self._meet(vars(value).get("__name__"))
            if path.key is not None and index == len(steps) - 1 and _is_as_in_dict(value, "get"):
                value = dict.get(value, path.key)
                break
            if issubclass(type(value), DEFINITIONS) or not signs.in_object(value):
                if is_attribute:
                    found = list(self._attribute(value, name))
                else:
                    found = (
                        [value[name]] if _is_as_in_dict(value, "__getitem__") and dict.__contains__(value, name) else []
                    )
            elif name in ("shape", "dtype", "ndim"):
                return
            else:
                found = []
            if not found or type(found[0]) in (types.MethodDescriptorType, types.GetSetDescriptorType):
                if not is_program and type(value) not in (dict, *CONTAINERS):
                    return
                for _, later in steps[index:] if is_program else ():
                    self._read_anywhere(later)
                break
            value, *overridden = found
            self._pending += overridden
            if type(value) is types.MethodType:  # Perhaps a property, whose result we cannot know.
                for _, later in steps[index + 1 :]:
                    self._read_anywhere(later)
                break
        self._pending.append(value)

    def _follow_imports(self, used: Uses, namespace: dict[str, Any]) -> None:
        for level, relative, taken in used.imports:
            with contextlib.suppress(Exception):
                name = importlib.util.resolve_name("." * level + relative, namespace.get("__package__"))
                for each in taken:
                    self._read_anywhere(each)
                if name in sys.modules:
                    self._pending += [sys.modules[name]] if self.is_program_module(sys.modules[name]) else []
                elif name.rpartition(".")[0] in ("", *sys.modules):  # Finding it must not import its parent.
                    spec: Any = importlib.util.find_spec(name)
                    if self.is_program(name, spec.origin):
                        self._note_code(uses(spec.loader.get_code(name)))
