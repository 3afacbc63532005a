"""Follows every path through a function, with the values that are known now and `UNKNOWN` for the rest.

A branch on a known value is followed one way only. Attributes are left to `reachability`, and calls to `calls`.
"""

from __future__ import annotations

import operator
import types
from typing import Any, NamedTuple

from .bytecode import Instruction, decode

SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes, range))
SEQUENCES = (tuple, list, set, frozenset, dict, range)
OPERATORS: dict[str, Any] = {
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"+": operator.add, "-": operator.sub, "%": operator.mod},
    **{"in": lambda item, items: item in items, "not in": lambda item, items: item not in items},
}


class Unknown(str):
    """A value that only running the code would give. The text is how it was reached, as in `torch.cuda.init`."""


class Instance(Unknown):
    """An object that the work makes, of which only the class is known."""

    cls: type


class Super(NamedTuple):
    instance: Any
    cls: Any
    after: Any


class Closure(NamedTuple):
    code: types.CodeType
    namespace: dict[str, Any]
    cells: dict[str, Any]


UNKNOWN, NULL, NO_RETURN = Unknown(), Unknown(), Unknown()


def identity(value: Any) -> Any:
    """Equal for values that mean the same, although each pass over the code makes them anew."""
    if type(value) is Closure:
        return value.code, *map(id, value.cells.values())
    if type(value) is types.MethodType:
        return id(value.__func__), identity(value.__self__)
    if type(value) is Instance:
        return Instance, id(value.cls)
    if type(value) in (tuple, dict) and len(value) < 8:
        return tuple(map(id, [*value, *value.values()] if type(value) is dict else value))
    return (type(value), value) if type(value) in (Unknown, int, str) else id(value)


class Stack(list):  # type: ignore[type-arg]
    def take(self, count: int) -> list[Any]:
        taken = [self.pop() if self else UNKNOWN for _ in range(count)]
        return [value for value in reversed(taken) if value is not NULL]

    def top(self) -> Any:
        return (self.take(1) or [UNKNOWN])[0]


class Frame:
    """One call. Each operation of `bytecode` is a method, which returns true if the path stops there."""

    def __init__(self, analysis: Any, function: Closure, variables: dict[str, Any]) -> None:
        self.analysis, self.function, self.program = analysis, function, decode(function.code)
        self.stack, self.variables, self.arguments = Stack(), variables, dict(variables)
        self.starts = {each.offset: index for index, each in reversed(list(enumerate(self.program)))}
        self.joins = {each.target for each in self.program}
        self.states: dict[tuple[int, bool, int], tuple[list[Any], dict[str, Any]]] = {}
        self.pending: set[tuple[int, bool, int]] = set()
        self.returns: list[tuple[Any, bool, int]] = []

    def run(self) -> Any:
        """Returns the result, and leaves the analysis with what holds on every path that returns."""
        analysis = self.analysis
        self._flow(0, [], self.variables)
        while self.pending:
            offset, analysis.used_gpu, analysis.effect = key = min(self.pending)
            self.pending.remove(key)
            self.stack, self.variables = Stack(self.states[key][0]), dict(self.states[key][1])
            for this in self.program[self.starts[offset] :]:
                if this.offset != offset and this.offset in self.joins:
                    self._flow(this.offset, self.stack, self.variables)
                    break
                if this.handler is not None and this.operation not in ("skip", "load", "constant"):
                    assigned = {each.value for each in self.program if each.operation == "store"}
                    self._flow(this.handler, [], {n: v for n, v in self.arguments.items() if n not in assigned})
                if analysis.step(self, this):
                    break
        if not self.returns:
            return NO_RETURN
        results, used_gpu, effects = zip(*self.returns)
        analysis.used_gpu, analysis.effect = all(used_gpu), max(effects)
        return self._either(*results)

    def _flow(self, offset: int, stack: list[Any], variables: dict[str, Any]) -> None:
        """Continues at `offset`, with only what this path and the earlier ones to it agree on."""
        key = offset, self.analysis.used_gpu, self.analysis.effect
        old = self.states.get(key)
        if old is not None:
            stack = list(map(self._either, old[0], [UNKNOWN] * (len(old[0]) - len(stack)) + stack))
            names = [*old[1], *(name for name in variables if name not in old[1])]
            variables = {n: self._either(*(each[n] for each in (old[1], variables) if n in each)) for n in names}
        if old is None or list(map(id, [*stack, *variables.values()])) != list(map(id, [*old[0], *old[1].values()])):
            self.states[key] = list(stack), dict(variables)
            self.pending.add(key)

    def _either(self, first: Any, *others: Any) -> Any:
        if all(each is first or (identity(each) == identity(first) and first is not NULL) for each in others):
            return first
        return self.analysis.escape(first, *others)

    def _truth(self, value: Any) -> bool | None:
        is_known = type(value) in SCALARS or (type(value) in SEQUENCES and self.analysis.is_unchanged(id(value)))
        return bool(value) if is_known and self.analysis.prunes else None

    def skip(self, this: Instruction) -> None:
        pass

    def other(self, this: Instruction) -> None:
        only_pushes = this.opcode.startswith(("LOAD_", "BUILD_", "RETURN_GENERATOR"))
        taken = max(1 - this.effect, 0 if only_pushes else 1)
        self.analysis.escape(*self.stack.take(taken))
        self.stack += [UNKNOWN] * (taken + this.effect)
        if this.target is not None:
            self._flow(this.target, self.stack, self.variables)

    def constant(self, this: Instruction) -> None:
        self.stack.append(this.value)

    def push_null(self, this: Instruction) -> None:
        self.stack.append(NULL)

    def drop(self, this: Instruction) -> None:
        self.stack.take(-this.effect)

    def copy(self, this: Instruction) -> None:
        self.stack.append(self.stack[-(this.value or 1) :][0] if self.stack else UNKNOWN)

    def swap(self, this: Instruction) -> None:
        if len(self.stack) >= (this.value or 2):
            self.stack[-1], self.stack[-(this.value or 2)] = self.stack[-(this.value or 2)], self.stack[-1]

    def load(self, this: Instruction) -> None:
        value = self.variables.get(this.value, UNKNOWN)
        self.stack.append(self.analysis.read(this.value, value) if "DEREF" in this.opcode else value)

    def store(self, this: Instruction) -> None:
        if "DEREF" in this.opcode and this.value in self.variables:
            self.analysis.changed.add(this.value)
        self.variables[this.value] = self.stack.top()

    def load_global(self, this: Instruction) -> None:
        value = self.analysis.read_global(self.function.namespace, this.value)
        self.stack += [NULL, value][-this.effect :]

    def store_global(self, this: Instruction) -> None:
        self.analysis.write(UNKNOWN, this.value, self.stack.top())

    def attribute(self, this: Instruction) -> None:
        self.stack += [self.analysis.attribute(self.stack.top(), this.value), NULL][: this.effect + 1]

    def load_super_attr(self, this: Instruction) -> None:
        self.stack.take(3)
        self.stack += [self.analysis.attribute(self._super(), this.value), NULL][: this.effect + 3]

    def _super(self) -> Any:
        cls, instance = (self.variables.get(name, UNKNOWN) for name in ("__class__", self.function.code.co_varnames[0]))
        own = instance.cls if type(instance) is Instance else type(instance)
        return Super(instance, own, cls) if cls in own.__mro__ else self.analysis.escape(cls, instance)

    def store_attr(self, this: Instruction) -> None:
        self.analysis.write(self.stack.top(), this.value, self.stack.top())

    def store_subscr(self, this: Instruction) -> None:
        key, owner = self.stack.top(), self.stack.top()
        self.analysis.write(owner, key if type(key) is str else id(owner), self.stack.top())
        self.analysis.changed.update([id(owner)] if type(owner) in SEQUENCES else [])

    def unary_not(self, this: Instruction) -> None:
        truth = self._truth(self.stack.top())
        self.stack.append(UNKNOWN if truth is None else not truth)

    def binary(self, this: Instruction) -> None:
        right, left = self.stack.top(), self.stack.top()
        is_short = type(right) in SEQUENCES and len(right) < 1000 and self.analysis.is_unchanged(id(right))
        are_scalars = SCALARS.issuperset(map(type, [left, *(right if is_short else [right])]))
        if this.value in ("is", "is not") and not {Unknown, Instance} & {type(left), type(right)}:
            self.stack.append((left is right) == (this.value == "is"))
        elif this.value in OPERATORS and are_scalars:
            self.stack.append(self.analysis.evaluate(OPERATORS[this.value], left, right))
        else:
            self.stack.append(self.analysis.operate(this.value, left, right))

    def build_tuple(self, this: Instruction) -> None:
        self.stack.append(tuple(self.stack.take(this.value)))

    def unpack_sequence(self, this: Instruction) -> None:
        items = self.stack.top()
        is_known = type(items) is tuple and len(items) == this.value
        self.stack += reversed(items) if is_known else [self.analysis.escape(items)] * this.value

    def build_map(self, this: Instruction) -> None:
        self.stack.append(self.analysis.escape(*self.stack.take(2 * this.value)) if this.value else Unknown("{}"))

    def dict_merge(self, this: Instruction) -> None:
        new, old = self.stack.top(), self.stack.top()
        self.stack.append(new if type(old) is Unknown and old == "{}" else self.analysis.escape(old, new))

    def import_name(self, this: Instruction) -> None:
        names, level = self.stack.top(), self.stack.top()
        self.stack.append(self.analysis.imported("." * level + this.value, bool(names), self.function.namespace))

    def import_from(self, this: Instruction) -> None:
        self.stack.append(self.analysis.attribute(self.stack[-1], this.value))

    def make_function(self, this: Instruction) -> None:
        code = next(each for each in self.stack.take(1 - this.effect) if type(each) is types.CodeType)
        cells = {name: self.variables.get(name, UNKNOWN) for name in code.co_freevars}
        self.stack.append(Closure(code, self.function.namespace, cells))

    def set_function_attribute(self, this: Instruction) -> None:
        self.stack.append(self.stack.take(2)[-1])

    def call(self, this: Instruction) -> bool:
        names = self.stack.top() if this.opcode.endswith("_KW") else this.value
        function, *values = self.stack.take(1 - this.effect - this.opcode.endswith("_KW"))
        count = len(values) - len(names)
        if function is super and not values:
            self.stack.append(self._super())
        else:
            self.stack.append(self.analysis.call(function, values[:count], dict(zip(names, values[count:]))))
        return self.stack[-1] is NO_RETURN

    def call_function_ex(self, this: Instruction) -> bool:
        function, arguments, keywords, *_ = *self.stack.take(1 - this.effect), {}
        if type(arguments) in (tuple, list) and type(keywords) is dict:
            self.stack.append(self.analysis.call(function, list(arguments), keywords))
        else:
            self.stack.append(self.analysis.call(function, [self.analysis.escape(arguments, keywords)], None))
        return self.stack[-1] is NO_RETURN

    def branch(self, this: Instruction) -> bool:
        value = self.stack.top()
        tested = value if "NONE" not in this.opcode or type(value) is Unknown else value is None
        truth, jumps_if = self._truth(tested), "FALSE" not in this.opcode and "NOT_NONE" not in this.opcode
        if truth in (None, jumps_if):
            self._jump(this, self.stack + [value] * ("OR_POP" in this.opcode))
        return truth is jumps_if

    def jump(self, this: Instruction) -> bool:
        self._jump(this, self.stack)
        return True

    def _jump(self, this: Instruction, stack: list[Any]) -> None:
        assert this.target is not None
        if this.target <= this.offset and self.program[self.starts[this.target]].operation != "for_iter":
            self.analysis.may_stop()  # A `while` loop may never end.
        self._flow(this.target, stack, self.variables)

    def for_iter(self, this: Instruction) -> None:
        items = self.stack.top()
        self.stack.append(UNKNOWN)
        if not self._truth(items) and this.target is not None:
            is_dropped_there = self.program[self.starts[this.target]].opcode == "END_FOR"
            self._flow(this.target, self.stack + [UNKNOWN] if is_dropped_there else self.stack[:-1], self.variables)
        self.stack.append(self.analysis.escape(items))

    def return_value(self, this: Instruction) -> bool:
        self.returns.append((self.stack.top(), self.analysis.used_gpu, self.analysis.effect))
        return True

    def raise_varargs(self, this: Instruction) -> bool:
        self.analysis.may_stop()
        return True

    def reraise(self, this: Instruction) -> bool:
        return True
