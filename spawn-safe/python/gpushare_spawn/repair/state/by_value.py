"""Pickles functions and classes themselves rather than their names, so that no module has to be run again."""

from __future__ import annotations

import _abc
import abc
import collections
import contextlib
import copyreg
import ctypes
import enum
import gc
import marshal
import sys
import types
from typing import Any, Tuple

Reduced = Tuple[Any, ...]

HEAP_TYPE = 1 << 9
# Made anew with the class, or of no use without the source.
NOT_CARRIED = ("__dict__", "__weakref__", "_abc_impl", "__annotate_func__", "__annotations_cache__", "__slotnames__")

_kept_classes: list[type] = []
held_back: list[tuple[type, Any]] = []
"""Each `__init_subclass__`, until all classes are there: it has run for them already."""


class Reducible:
    """Is pickled in place of another object."""

    def __init__(self, reduced: Reduced) -> None:
        self.reduced = reduced

    def __reduce__(self) -> Reduced:
        return self.reduced


class Call(Reducible):
    """Unpickling this makes the call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.reduced = function, arguments


def is_findable(definition: Any) -> bool:
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def reduce_function(function: types.FunctionType, home: Any, needed: dict[str, Any]) -> Reduced:
    """`home` is the module whose globals it uses, or a dictionary that is to get the `needed` ones."""
    names = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
    state = ({name: getattr(function, name) for name in names}, needed)
    return _function, (marshal.dumps(function.__code__), home, function.__closure__), state, None, None, _fill_function


def _function(code: bytes, home: Any, closure: Any) -> types.FunctionType:
    namespace = home if isinstance(home, dict) else vars(home)
    namespace.setdefault("__builtins__", sys.modules["builtins"])
    return types.FunctionType(marshal.loads(code), namespace, closure=closure)


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    function.__globals__.update(state[1])


def annotations_of(function: types.FunctionType) -> list[tuple[str, Any]]:
    try:
        return list(function.__annotations__.items())
    except Exception:  # From Python 3.14 they are evaluated only now.
        return []


def annotate(function: types.FunctionType, items: list[tuple[str, Any]]) -> None:
    function.__annotations__ = dict(items)


def reduce_instance(value: Any) -> Reduced | None:
    """Its attributes and items as they are, rebuilt by none of its class's code. None if it has native parts."""
    base: Any = next(cls for cls in type(value).__mro__ if type(vars(cls).get("__new__")) is types.BuiltinFunctionType)
    members = {}
    for name in ("__dict__", *copyreg._slotnames(type(value))):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            members[name] = object.__getattribute__(value, name)
    if base in (str, bytes, int, float, tuple) and not isinstance(value, enum.Enum):
        new, contents = base.__getnewargs__(value), None
    elif base in (dict, list, set) and not isinstance(value, (collections.OrderedDict, collections.defaultdict)):
        new, contents = (), (list(dict.items(value) if base is dict else base.__iter__(value)),)
    elif issubclass(base, BaseException):
        new = contents = base.__reduce__(value)[1]
    elif base is object and not isinstance(value, enum.Enum):
        new, contents = (), None
    else:
        return None
    return _instance, (base, type(value), new), (base, contents, members), None, None, _fill_instance


def _instance(base: Any, cls: Any, arguments: tuple[Any, ...]) -> Any:
    return base.__new__(cls, *arguments)


def _fill_instance(value: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    base, contents, members = state
    if contents is not None:
        base.__init__(value, *contents)
    for name, member in members.items():
        object.__setattr__(value, name, member)


def relatives(cls: Any) -> list[tuple[bool, type]]:
    """The classes that it knows only weakly: its subclasses, and (marked true) those registered with it as an ABC."""
    registered = [each() for each in _abc._get_dump(cls)[0]] if isinstance(cls, abc.ABCMeta) else []
    return [(False, each) for each in type.__subclasses__(cls)] + [(True, each) for each in registered]


def keep_relatives(cls: Any, found: list[tuple[bool, type]]) -> None:
    _kept_classes.extend(abc.ABCMeta.register(cls, each) if is_registered else each for is_registered, each in found)


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def mapping_behind(proxy: Any) -> Any:
    """A `MappingProxyType` is a view, but that of a class shows a dictionary that no one else can hold."""
    (mapping,) = gc.get_referents(proxy)
    return dict(mapping) if "__module__" in mapping else mapping


def reduce_cell(cell: Any) -> Reduced:
    try:
        return types.CellType, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return types.CellType, ()


def _fill_cell(cell: Any, state: tuple[Any]) -> None:
    cell.cell_contents = state[0]


def reduce_class(cls: Any) -> Reduced:
    if not cls.__flags__ & HEAP_TYPE:
        for name, value in vars(types).items():
            if value is cls:
                return _from_types, (name,)
        raise TypeError(f"cannot pickle {cls!r}")
    members = {name: value for name, value in vars(cls).items() if name not in NOT_CARRIED}
    early = ["__module__", "__doc__", "__slots__", "__orig_bases__", "_fields_", "_pack_"]
    frame = {"__qualname__": cls.__qualname__, **{name: members.pop(name) for name in early if name in members}}
    if issubclass(cls, enum.Enum):
        frame.update({name: member._value_ for name, member in cls.__members__.items()})
        methods = {n: value for n, value in members.items() if n not in frame and not _is_enums_own(n, value)}
        extras = {n: {k: v for k, v in vars(m).items() if not k[0] == k[-1] == "_"} for n, m in cls.__members__.items()}
        return _enum, (type(cls), cls.__name__, cls.__bases__, frame), (methods, extras), None, None, _fill_enum
    made_with_it = ("member_descriptor", "getset_descriptor", "CField")
    members = {name: value for name, value in members.items() if type(value).__name__ not in made_with_it}
    meta = None if issubclass(cls, (ctypes.Structure, ctypes.Union)) else type(cls)  # Theirs has no public name.
    return _class, (meta, cls.__name__, cls.__bases__, frame), (members,), None, None, _fill_class


def _is_enums_own(name: str, value: Any) -> bool:
    is_method = type(value) in (types.FunctionType, classmethod, staticmethod, property)
    return name[0] == name[-1] == "_" and (
        not is_method or name in ("__new__", "__new_member__", "_generate_next_value_")
    )


def _from_types(name: str) -> Any:
    return getattr(types, name)


def _class(meta: Any, name: str, bases: tuple[type, ...], frame: dict[str, Any]) -> Any:
    if meta is None:
        return type(bases[0])(name, bases, frame)
    # Past the metaclass: what it did to the class is among the members, and what else it did must not happen twice.
    return (abc.ABCMeta if issubclass(meta, abc.ABCMeta) else type).__new__(meta, name, bases, frame)


def _fill_class(cls: type, state: tuple[dict[str, Any]]) -> None:
    assign: Any = setattr if issubclass(cls, (ctypes.Structure, ctypes.Union)) else type.__setattr__
    for name, value in state[0].items():
        if name == "__init_subclass__":
            held_back.append((cls, value))
            value = classmethod(lambda cls, **options: None)
        assign(cls, name, value)


def _enum(meta: Any, name: str, bases: tuple[type, ...], frame: dict[str, Any]) -> Any:
    namespace = meta.__prepare__(name, bases)
    for key, value in frame.items():
        namespace[key] = value
    return meta(name, bases, namespace)


def _fill_enum(cls: Any, state: tuple[dict[str, Any], dict[str, dict[str, Any]]]) -> None:
    for name, value in state[0].items():
        with contextlib.suppress(AttributeError):
            setattr(cls, name, value)
    for name, extras in state[1].items():
        vars(cls[name]).update(extras)
