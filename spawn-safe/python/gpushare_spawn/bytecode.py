"""Reads from a function's bytecode what it refers to, without running it."""

from __future__ import annotations

import dis
import functools
import sys
import warnings
from types import CodeType, ModuleType
from typing import Any, NamedTuple, Tuple

Step = Tuple[bool, str]
"""Whether it is an attribute or else a string key, and its name."""


class Path(NamedTuple):
    """An expression such as `config.sizes["batch"]`."""

    is_global: bool
    root: str
    """Empty where the expression starts with something other than a name."""
    steps: tuple[Step, ...]
    key: str | None = None
    """The literal that it asks for, if it ends in `.get("batch")`."""


class Uses:
    """All that a piece of code and the functions nested in it mention."""

    def __init__(self) -> None:
        self.reads: dict[Path, None] = {}
        self.writes: dict[Path, None] = {}
        """Attributes that are assigned."""
        self.rebinds: set[str] = set()
        """Globals that a function assigns."""
        self.methods: set[str] = set()
        """Attributes that are called."""
        self.strings: set[str] = set()
        """But for those that something is only compared with."""
        self.keywords: set[str] = set()
        """The names of keyword arguments, and the other strings that are kept as they are: in constant tuples."""
        self.imports: set[tuple[int, str, tuple[str, ...]]] = set()
        """Each with its level of relative import and the names taken from it."""


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType) -> Uses:
    found = Uses()
    _scan(code, found)
    return found


@functools.lru_cache(maxsize=None)
def top_level(module: ModuleType) -> Uses:
    """Of a module's whole code, which Python does not keep. Empty if it cannot be read again."""
    spec: Any = vars(module).get("__spec__")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The compiler has given them once.
            if spec is not None:
                return uses(spec.loader.get_code(spec.name))
            with open(vars(module)["__file__"], "rb") as script:
                return uses(compile(script.read(), script.name, "exec", dont_inherit=True))
    except Exception:
        return Uses()


def _scan(code: CodeType, found: Uses) -> None:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "NOP")]
    path: Path | None = None
    for index, this in enumerate(instructions):
        name, value = this.opname, this.argval
        following = instructions[min(index + 1, len(instructions) - 1)]
        if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if name == "LOAD_METHOD" or (sys.version_info >= (3, 12) and (this.arg or 0) & 1):
                found.methods.add(value)
            if path and name == "LOAD_SUPER_ATTR":
                found.reads[path], path = None, None
            path = _extended(path, (True, value))
            continue
        if name == "LOAD_CONST" and isinstance(value, str) and path and _is_subscript(following):
            path = _extended(path, (False, value))
            continue
        is_get = name == "LOAD_CONST" and isinstance(value, str) and path and path.steps[-1:] == ((True, "get"),)
        if path and is_get and _is_first_argument(instructions, index):
            found.reads[path._replace(key=value)], path = None, None
            continue
        if _is_subscript(this) and path and path.steps and not path.steps[-1][0]:
            continue
        if path and name == "STORE_ATTR":
            found.writes[_extended(path, (True, value))] = None
        if path and name in ("DUP_TOP", "COPY") and following.opname == "LOAD_ATTR":  # As in `a.b += 1`.
            found.writes[_extended(path, (True, following.argval))] = None
        if path:
            found.reads[path], path = None, None

        if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            path = Path(True, value, ())
        elif "LOAD_FAST" in name or name in ("LOAD_DEREF", "LOAD_CLASSDEREF"):
            *others, last = value if isinstance(value, tuple) else (value,)
            found.reads.update((Path(False, other, ()), None) for other in others if name.startswith("LOAD"))
            path = Path(False, last, ())
        elif name == "STORE_GLOBAL":
            found.rebinds.add(value)
        elif name == "IMPORT_NAME":
            level, taken = (each.argval for each in instructions[index - 2 : index])
            found.imports.add((level, value, taken or ()))
        elif name == "LOAD_CONST" and following.opname not in ("COMPARE_OP", "CONTAINS_OP"):
            constants = value if isinstance(value, (tuple, frozenset)) else (value,)
            found.strings.update(constant for constant in constants if isinstance(constant, str))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, found)
        elif isinstance(constant, tuple):
            found.keywords.update(each for each in constant if isinstance(each, str))


def _extended(path: Path | None, step: Step) -> Path:
    return Path(False, "", (step,)) if path is None else path._replace(steps=(*path.steps, step))


def _is_first_argument(instructions: list[dis.Instruction], index: int) -> bool:
    """Whether the constant at `index` is the whole first of one or two arguments, and not the start of `"a" + b`."""
    above = 0
    for each in instructions[index + 1 : index + 20]:
        if each.opname in ("CALL", "PRECALL", "CALL_METHOD") and above < 2 and each.arg == above + 1:
            return True
        if above == 0 and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return False
        above += dis.stack_effect(each.opcode, each.arg)
        if above <= 0:
            return False
    return False


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname == "BINARY_OP" and instruction.argrepr == "[]")
