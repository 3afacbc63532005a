"""Decodes the bytecode of Python 3.8 to 3.14 into one small set of operations."""

from __future__ import annotations

import dis
import functools
import re
from types import CodeType
from typing import Any, NamedTuple

# The first pattern that matches an opcode's name gives its operation. Any other opcode is `other`.
OPERATIONS = {
    "skip": "NOP|EXTENDED_ARG|RESUME|PRECALL|KW_NAMES|TO_BOOL|GET_ITER|MAKE_CELL|COPY_FREE_VARS|NOT_TAKEN|POP_BLOCK"
    "|DELETE_(FAST|NAME|GLOBAL|DEREF)|SETUP_FINALLY|GEN_START",
    "constant": "LOAD_CONST|LOAD_SMALL_INT",
    "load": "LOAD_FAST.*|LOAD_DEREF|LOAD_CLASSDEREF",
    "store": "STORE_FAST|STORE_DEREF",
    "load_global": "LOAD_GLOBAL|LOAD_NAME",
    "store_global": "STORE_GLOBAL|STORE_NAME",
    "attribute": "LOAD_ATTR|LOAD_METHOD|LOAD_SPECIAL",
    "branch": "POP_JUMP.*|JUMP_IF_(TRUE|FALSE)_OR_POP",
    "jump": "JUMP_(FORWARD|BACKWARD.*|ABSOLUTE)",
    "call": "CALL(_KW|_METHOD|_FUNCTION|_FUNCTION_KW)?",
    "binary": "COMPARE_OP|IS_OP|CONTAINS_OP|BINARY_(?!SLICE).*|INPLACE_.*",
    "copy": "COPY|DUP_TOP",
    "swap": "SWAP|ROT_TWO",
    "drop": "POP_(TOP|ITER|EXCEPT)|END_FOR",
}
# These have an operation of their own, named as the opcode in lower case.
OWN_OPERATION = (
    "PUSH_NULL LOAD_SUPER_ATTR STORE_ATTR STORE_SUBSCR UNARY_NOT BUILD_TUPLE UNPACK_SEQUENCE BUILD_MAP DICT_MERGE "
    "FOR_ITER IMPORT_NAME IMPORT_FROM MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE CALL_FUNCTION_EX RETURN_VALUE "
    "RAISE_VARARGS RERAISE"
)
SYMBOLS = {"BINARY_SUBSCR": "[]", "BINARY_MODULO": "%", "BINARY_ADD": "+", "BINARY_SUBTRACT": "-"}


class Instruction(NamedTuple):
    operation: str
    opcode: str
    value: Any
    effect: int
    """On the depth of the stack, if it does not jump."""
    offset: int
    end: int
    target: int | None
    """The offset to which it may jump."""
    handler: int | None
    """The offset of the `except` or `finally` block that covers it."""


@functools.lru_cache(maxsize=None)
def _operation(opcode: str) -> str:
    other = opcode.lower() if opcode in OWN_OPERATION.split() else "other"
    return next((name for name, pattern in OPERATIONS.items() if re.fullmatch(pattern, opcode)), other)


@functools.lru_cache(maxsize=4096)
def decode(code: CodeType) -> list[Instruction]:
    raw = list(dis.get_instructions(code))
    handlers, decoded, keywords = _handlers(code, raw), [], ()
    for this, end in zip(raw, [each.offset for each in raw[1:]] + [len(code.co_code)]):
        opcode, value, argument = this.opname, this.argval, this.arg or 0
        effect = 0 if opcode in ("NOP", "EXTENDED_ARG") else dis.stack_effect(this.opcode, this.arg, jump=False)
        target = value if this.opcode in (*dis.hasjrel, *dis.hasjabs) and not opcode.startswith("SETUP_") else None
        if opcode == "KW_NAMES":
            keywords = code.co_consts[argument]
        elif _operation(opcode) == "call":
            value, keywords, effect = keywords, (), -argument - 1 if opcode == "CALL" else effect
        elif opcode == "LOAD_SPECIAL":
            value = this.argrepr
        elif opcode in ("IS_OP", "CONTAINS_OP"):
            value = (("is", "is not") if opcode == "IS_OP" else ("in", "not in"))[argument]
        elif _operation(opcode) == "binary" and opcode != "COMPARE_OP":
            value = SYMBOLS.get(opcode, this.argrepr)
        parts = [(opcode, value, effect)]
        if opcode == "RETURN_CONST":
            parts = [("LOAD_CONST", value, 1), ("RETURN_VALUE", None, -1)]
        elif opcode in ("DELETE_SUBSCR", "DELETE_ATTR"):  # As if it were assigned.
            parts = [("PUSH_NULL", None, 1), ("SWAP", 1 - effect, 0), *[("SWAP", 2, 0)] * (-effect - 1)]
            parts.append((opcode.replace("DELETE", "STORE"), value, 0))
        elif opcode == "ROT_THREE":
            parts = [("SWAP", 3, 0), ("SWAP", 2, 0)]
        elif "FAST" in opcode and isinstance(value, tuple):
            parts = [(name, each, 0) for name, each in zip(re.findall("(?:LOAD|STORE)_FAST", opcode), value)]
        handler = next((to for start, stop, to in handlers if start <= this.offset < stop), None)
        decoded += [Instruction(_operation(part[0]), *part, this.offset, end, target, handler) for part in parts]
    return decoded


def _handlers(code: CodeType, raw: list[dis.Instruction]) -> list[tuple[int, int, int]]:
    """Innermost first. A `with` block counts only where it may swallow an exception."""
    swallows = not {"suppress", "raises"}.isdisjoint(code.co_names)
    setups = ("SETUP_FINALLY", "SETUP_WITH") if swallows else ("SETUP_FINALLY",)
    exits = {a.offset for a, b in zip(raw, raw[1:]) if b.opname == "WITH_EXCEPT_START" and not swallows}
    table = getattr(dis.Bytecode(code), "exception_entries", ())
    found = [(each.offset, each.argval, each.argval) for each in reversed(raw) if each.opname in setups]
    return found + [(each.start, each.end, each.target) for each in table if each.target not in exits]
