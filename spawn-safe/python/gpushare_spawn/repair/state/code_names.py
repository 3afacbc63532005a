"""The names that a piece of code mentions, with the functions nested in it."""

from __future__ import annotations

import functools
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
