"""Follows the work from call to call, to find how sure its need of the GPU is and whether an effect comes first."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import types
from itertools import islice
from typing import Any, Callable, Iterator

from ... import origin, report
from . import gpu_hints
from .bytecode import Instruction
from .gpu_hints import Effect, Need
from .interpreter import NO_RETURN, SCALARS, UNKNOWN, Closure, Frame, Instance, Unknown, identity
from .reachability import CONTAINERS, Reachability, is_plain, is_standard

FUNCTIONS = (Closure, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)
PURE = (len, range, bool, int, isinstance)
PURE_TEXT = ("startswith", "endswith", "lower", "strip")
READS_ONLY = ("get", "keys", "values", "items", "index", "count", "copy")
CHANGES = ("update", "pop", "clear", "remove", "discard", "setdefault")
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
MOST_STEPS, MOST_CALLS_DEEP = 100_000, 16
MOST_LIBRARY_BYTES = 3000
"""How much of libraries' bytecode is read: enough for a thin wrapper. Past that their need is hidden."""


def analyse(work: Callable[[Analysis], Any], program: origin.Program, prunes: bool = True) -> Analysis:
    """`work` makes, on the analysis, the calls that the child will make."""
    changed: set[Any] = set()
    for attempt in range(3):
        analysis = Analysis(program, prunes and attempt < 2, set(changed))
        analysis.run(work)
        # A value that the work itself changes was not known after all.
        if not prunes or analysis.relied_on.isdisjoint(analysis.changed - changed):
            break
        changed = analysis.changed
    return analysis


class Analysis(Reachability):
    _steps = _depth = _library_bytes = 0
    _device_taker = ""

    def run(self, work: Callable[[Analysis], Any]) -> None:
        self._results: dict[Any, tuple[Any, bool, Effect, int, Any]] = {}
        with self._hidden_on_error():
            work(self)
        is_certain, uses, self.effect = self.used_gpu and not self.may_avoid_gpu, self.uses, Effect.NONE
        while self.escaped and self._steps < MOST_STEPS:
            value, self._steps = self.escaped.popleft(), self._steps + 1
            with self._hidden_on_error():
                if type(value) is Frame:
                    self._run(value)
                elif type(value) in FUNCTIONS:
                    self.call(value, [], None)
                else:
                    self.open(value.cls if type(value) is Instance else value)
        self.changed |= self.escaped_ids if self.changes_unknown else set()
        if self.device_name and self._device_taker:
            self.note(Need.POSSIBLE, f"{self._device_taker} with {self.device_name!r}")
        if self.uses > uses or self.effect:  # What has escaped may run at any time.
            self.effect_first, self.last_use = max(self.effect_first, self.any_effect), None
        self.need = Need.CERTAIN if is_certain else max(self.need, Need.HIDDEN if self.escaped else Need.NONE)
        for holder in (self._results, self.escaped, self._seen, self._objects):
            holder.clear()  # The program's objects are not ours to keep alive.

    @contextlib.contextmanager
    def _hidden_on_error(self) -> Iterator[None]:
        """An object that resists inspection, or work that is too large, hides only itself."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, RecursionError):
                report.skipped("following a child's work", error)
            self._depth = self.library_depth = 0
            self.may_avoid_gpu = True
            self.note(Need.HIDDEN)

    def step(self, frame: Frame, this: Instruction) -> Any:
        self._steps, uses, calls = self._steps + 1, self.uses, len(self._results)
        if self._steps > MOST_STEPS:
            raise RecursionError("the work is too large to follow")
        stops = getattr(frame, this.operation)(this)
        if self.uses > uses and self.last_use is not None:
            # While a followed call runs, its own frame tells whether the use is still ahead.
            last = this.offset - 1 if len(self._results) > calls else this.end - 1
            loops = [each.end for each in frame.program if each.target and each.target <= this.offset <= each.offset]
            self.last_use[frame.function.code] = max(self.last_use.get(frame.function.code, 0), last, *loops)
        return stops

    def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception:
            self.may_stop()
            return UNKNOWN

    def call(self, function: Any, arguments: list[Any], keywords: dict[str, Any] | None) -> Any:
        """With no `keywords`, nothing is known of the arguments beyond the given ones."""
        kind, given = type(function), keywords or {}
        if kind is types.MethodType and function.__self__ is not os.environ:
            return self.call(function.__func__, [function.__self__, *arguments], keywords)
        if kind is functools.partial:
            self.escape(function.keywords if keywords is None else None)
            known = None if keywords is None else {**function.keywords, **keywords}
            return self.call(function.func, [*function.args, *arguments], known)
        if kind is Closure:
            return self._follow(function, None, arguments, keywords)
        name = str(function) if kind is Unknown else gpu_hints.name_of(function.cls if kind is Instance else function)
        self.note_effect(
            gpu_hints.effect_of_call(
                name, bool(given) or any(type(each) in (int, Unknown) for each in arguments), self.effect
            )
        )
        result = self._call_builtin(function, name, arguments, given) if keywords is not None else NotImplemented
        if result is not NotImplemented:
            return result

        is_own = kind is not Unknown and self.program.defines(function.cls if kind is Instance else function)
        need = Need.NONE if is_own else gpu_hints.in_call(name, arguments, given)
        self.note(need, name)
        if not is_own and not self.library_depth:
            self._note_device(function, name, arguments, given)
        is_foreign = not is_own and not is_plain(name)
        self.note(Need.HIDDEN if is_foreign else Need.NONE)
        if is_foreign and kind is types.FunctionType:
            self._library_bytes += len(function.__code__.co_code)
        is_readable = not need and (is_own or (is_foreign and self._library_bytes < MOST_LIBRARY_BYTES))
        if kind is types.FunctionType and (
            is_readable or (not need and not is_foreign and "__wrapped__" in vars(function))
        ):
            cells = dict(zip(function.__code__.co_freevars, map(_contents, function.__closure__ or ())))
            return self._follow(Closure(function.__code__, function.__globals__, cells), function, arguments, keywords)
        if issubclass(kind, type) and is_readable:
            instance = Instance()
            instance.cls = function
            started = self.call(self.attribute(instance, "__init__"), arguments, keywords)
            return started if started is NO_RETURN else instance
        if kind not in (Unknown, *FUNCTIONS) and not issubclass(kind, type) and not need:
            methods = (self.member(function, name, runs_now=False) for name in ("forward", "__wrapped__", "__call__"))
            method = next((each for each in methods if each is not UNKNOWN), None)
            if origin.is_instance(function, "torch.nn", "Module") and not self.program.defines(method):
                for weight in filter(gpu_hints.is_gpu_data, islice(function.parameters(), 1)):
                    self.note(Need.CERTAIN, gpu_hints.describe_gpu_data(weight), is_in_data=True)
            if method is not None:
                return self.call(method, arguments, keywords)
        return self._call_unread(name, [*arguments, *given.values()])

    def _note_device(self, function: Any, name: str, arguments: list[Any], keywords: dict[str, Any]) -> None:
        code = getattr(function, "__code__", None) if type(function) is types.FunctionType else None
        if gpu_hints.takes_device(name, [*keywords, *(code.co_varnames[: code.co_argcount] if code else ())]):
            self._device_taker = name if gpu_hints.is_unwatched(name) else self._device_taker or name
            for device in filter(gpu_hints.names_a_gpu, [*arguments, *keywords.values()]):
                self.note(Need.POSSIBLE, f"{name} with {str(device)!r}")

    def _call_unread(self, name: str, values: list[Any]) -> Any:
        self.runs_library_first = self.runs_library_first or not (self.used_gpu or is_standard(name) or name[:1] == ".")
        self.changes_unknown = self.changes_unknown or (name[:1] == "." and name.rpartition(".")[2] in CHANGES)
        if name.startswith("multiprocess") and name.endswith((".get", ".get_nowait", ".recv")):
            self.note(Need.HIDDEN)  # What comes from a queue may be anything.
        if not name.startswith("builtins.") or name.endswith(("attr", "vars")):
            self.changed.update(id(value) for value in values if type(value) not in (*SCALARS, Unknown, tuple))
        return self.escape(*values)

    def _call_builtin(self, function: Any, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """The result of a call whose meaning is known, or else `NotImplemented`."""
        first = arguments[0] if arguments else UNKNOWN
        owner = function.__self__ if type(function) in (types.BuiltinFunctionType, types.MethodType) else UNKNOWN
        if name in ("sys.exit", "posix._exit", "_sitebuiltins.Quitter"):
            self.may_stop()
            return NO_RETURN
        if name == "ctypes.CDLL" and gpu_hints.names_a_gpu(first):
            self.note(Need.POSSIBLE, first)
            return Unknown(first.rpartition("/")[2].partition(".")[0])
        if name == "ctypes.CDLL":
            return Unknown("a native library")
        if name == "torch.device":
            return first
        if function is getattr and len(arguments) == 2 and type(arguments[1]) is str:
            return self.attribute(*arguments)
        if function is getattr and (self.program.has_module(first) or self.program.defines(type(first))):
            members = origin.namespace_of(first) if self.program.has_module(first) else vars(type(first))
            self.escape(
                *(self.member(first, each, runs_now=False) for each in list(members) if callable(members[each]))
            )
        reads_environment = function is os.getenv or (owner is os.environ and function.__name__ == "get")
        if (
            reads_environment
            or any(function is each for each in PURE)
            or (type(owner) is str and function.__name__ in PURE_TEXT)
        ):
            are_known = SCALARS.issuperset(map(type, arguments)) and not keywords
            are_known = are_known and (not reads_environment or self.is_unchanged(first))
            return self.evaluate(function, *arguments) if are_known else UNKNOWN
        if type(owner) in CONTAINERS and isinstance(owner, dict) and function.__name__ == "get" and type(first) is str:
            return self.read(first, owner.get(first, *arguments[1:2]), owner)
        if type(owner) in CONTAINERS:
            self.changed.update([] if function.__name__ in READS_ONLY else [id(owner)])
            return self.escape(owner, *arguments, *keywords.values())
        return NotImplemented

    def _follow(self, closure: Closure, function: Any, arguments: list[Any], keywords: dict[str, Any] | None) -> Any:
        is_too_deep = self._depth >= MOST_CALLS_DEEP
        if is_too_deep:
            arguments, keywords = [self.escape(*arguments, keywords)], None
        variables = {**closure.cells, **_bind(closure.code, function, arguments, keywords or {})}
        if keywords is None:
            unbound = closure.code.co_varnames[min(closure.code.co_argcount, len(arguments)) :]
            variables.update({name: self.escape(variables[name]) for name in unbound if name in variables})
        key = closure.code, self.used_gpu, self.effect, *((name, identity(each)) for name, each in variables.items())
        if key not in self._results:
            frame, uses = Frame(self, closure, variables), self.uses
            self._results[key] = UNKNOWN, self.used_gpu, self.effect, 0, frame  # For a call of itself.
            result = self.escape(frame) if is_too_deep or closure.code.co_flags & SUSPENDS else self._run(frame)
            self._results[key] = result, self.used_gpu, self.effect, self.uses - uses, frame
        result, self.used_gpu, self.effect, uses, _ = self._results[key]
        self.uses += bool(uses)
        return result

    def _run(self, frame: Frame) -> Any:
        code, namespace, _ = frame.function
        outer, is_own = self.library_depth, self.program.has_file(namespace.get("__name__"), code.co_filename)
        self._depth, self.library_depth = self._depth + 1, 0 if is_own else outer + 1
        result = frame.run()
        self._depth, self.library_depth = self._depth - 1, outer
        return result


def _bind(code: types.CodeType, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    count, last = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    variables = dict(zip(code.co_varnames[:count][::-1], (getattr(function, "__defaults__", None) or ())[::-1]))
    variables.update(getattr(function, "__kwdefaults__", None) or {})
    variables.update(zip(code.co_varnames[:count], arguments))
    variables.update({name: value for name, value in keywords.items() if name in code.co_varnames[:last]})
    rest: list[Any] = [tuple(arguments[count:])] if code.co_flags & inspect.CO_VARARGS else []
    if code.co_flags & inspect.CO_VARKEYWORDS:
        rest.append({name: value for name, value in keywords.items() if name not in code.co_varnames[:last]})
    return {**variables, **dict(zip(code.co_varnames[last:], rest))}


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNKNOWN
