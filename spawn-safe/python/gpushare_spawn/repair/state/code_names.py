"""The names that a piece of code mentions, with the functions nested in it."""

from __future__ import annotations

import functools
import sys
import warnings
from types import CodeType, ModuleType
from typing import Any, Iterator

from ..analysis.bytecode import decode


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from nested(constant) if isinstance(constant, CodeType) else ()


def words(code: CodeType) -> set[str]:
    return {word for each in nested(code) for word in (*each.co_names, *each.co_consts) if type(word) is str}


def words_of_tasks(functions: list[Any], code: list[CodeType]) -> set[str]:
    """What a pool's later tasks could mention. A function that is only ever called by its name is no task."""
    passed_on: set[str] = set()
    found: set[str] = set()
    for program in (decode(each) for piece in code for each in nested(piece)):
        for before, this, after in zip([program[-1], *program], program, [*program[1:], program[0]]):
            # From Python 3.11 on, a function that is about to be called is loaded beside a NULL.
            is_called = this.effect == 2 or (before if sys.version_info < (3, 13) else after).operation == "push_null"
            if this.operation in ("load_global", "attribute") and not (is_called and this.operation == "load_global"):
                passed_on.add(this.value)
    pending = [each for each in functions if each.__name__ in passed_on or each.__name__ != each.__qualname__]
    while pending:
        new = words(pending.pop().__code__) - found
        found |= new
        pending += [each for each in functions if each.__name__ in new]
    return found


@functools.lru_cache(maxsize=None)
def assigned_globals(code: CodeType) -> set[str]:
    return {this.value for each in nested(code) for this in decode(each) if this.opcode == "STORE_GLOBAL"}


def paths(code: CodeType) -> Iterator[tuple[list[str], bool]]:
    """Each expression such as `torch.backends.cudnn.benchmark`, and whether it is assigned."""
    for each in nested(code):
        path: list[str] = []
        is_augmented = False
        for this in (this for this in decode(each) if this.operation != "skip"):
            if path and this.operation in ("attribute", "store_attr"):
                path = [*path, this.value]
                yield path, is_augmented or this.operation == "store_attr"
            is_augmented = this.operation == "copy"
            if this.operation not in ("attribute", "copy"):
                path = [this.value] if this.operation in ("load", "load_global") else []


@functools.lru_cache(maxsize=None)
def top_level(module: ModuleType) -> CodeType:
    """A module's whole code, which Python does not keep. Empty if it cannot be read again."""
    spec: Any = vars(module).get("__spec__")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The compiler has given them once.
            if spec is not None:
                return spec.loader.get_code(spec.name).replace()  # type: ignore[no-any-return]
            with open(vars(module)["__file__"], "rb") as script:
                return compile(script.read(), script.name, "exec", dont_inherit=True)
    except Exception:
        return compile("", "", "exec")
