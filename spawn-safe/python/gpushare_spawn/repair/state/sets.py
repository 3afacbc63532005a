"""Gives a carried set the order that it had.

Equal hashes are not enough: the order also depends on the size of the table and on what was added and removed before.
So the table is laid out as it was, slot by slot.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

DELETED = -1
"""The hash in a slot whose item was removed."""


class _SetObject(ctypes.Structure):
    _fields_ = [(name, ctypes.c_ssize_t) for name in ("references", "type", "fill", "used", "mask", "table")]


def _slots(header: _SetObject) -> Any:
    """An item's address and its hash, in turn."""
    return (ctypes.c_ssize_t * (2 * header.mask + 2)).from_address(header.table)


def layout(items: Any) -> tuple[list[Any], int, list[tuple[int, int]]] | None:
    """The items, the table's mask, and the index and hash of each slot in use. None on an unknown Python."""
    header = _SetObject.from_address(id(items))
    base = set if isinstance(items, set) else frozenset
    if sys.version_info >= (3, 15) or header.used != base.__len__(items):
        return None
    slots = _slots(header)[:]
    used = [(index, hashed) for index, (key, hashed) in enumerate(zip(slots[::2], slots[1::2])) if key]
    return list(base.__iter__(items)), header.mask, used


def lay_out(items: Any, ordered: list[Any], mask: int, used: list[tuple[int, int]]) -> None:
    header = _SetObject.from_address(id(items))
    now, live = _slots(header)[:], [slot for slot in used if slot[1] != DELETED]
    # A hash that comes from an address has changed, and the old order cannot be had.
    if dict(zip(map(id, ordered), (hashed for _, hashed in live))) != {a: h for a, h in zip(now[::2], now[1::2]) if a}:
        return
    allocate = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_Calloc", ctypes.pythonapi))
    table, old_table = allocate(mask + 1, 16), header.table
    slots, keys = (ctypes.c_ssize_t * (2 * mask + 2)).from_address(table), iter(ordered)
    deleted = ctypes.c_ssize_t.in_dll(ctypes.pythonapi, "_PySet_Dummy").value
    for index, hashed in used:
        slots[2 * index : 2 * index + 2] = [deleted if hashed == DELETED else id(next(keys)), hashed]
    header.table, header.mask, header.fill = table, mask, len(used)
    if not 0 < old_table - id(items) < set.__basicsize__:  # A small table lies within the object.
        ctypes.pythonapi.PyMem_Free(ctypes.c_void_p(old_table))
