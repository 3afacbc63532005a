"""Lets the locks of a fork context, and so its queues and values, survive a child's restart.

Python unlinks such a semaphore at once, so nothing can map it again after `exec`. Ours lie in System V shared memory,
which takes no descriptor, leaves no file, and can be attached by its id for as long as any process has it.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys

from .. import report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SEMAPHORE_BYTES = 32
SEGMENT_LOCKS = 1024
IPC_PRIVATE = IPC_RMID = 0

_libc = ctypes.PyDLL(None)
_libc.shmat.restype = ctypes.c_ssize_t


class Segment:
    def __init__(self, identifier: int) -> None:
        self.identifier, self.address = identifier, _libc.shmat(identifier, None, 0)
        self.semlocks: list[Any] = []
        self.free_slots: list[int] = []
        self.owner = os.getpid()
        if self.address == -1:
            raise OSError("System V shared memory is not available")


segments: list[Segment] = []


def install(synchronize: Any) -> None:
    real = synchronize.SemLock.__init__

    @functools.wraps(real)
    def __init__(self: Any, kind: int, value: int, maxvalue: int, *, ctx: Any) -> None:
        real(self, kind, value, maxvalue, ctx=ctx)
        if self._semlock.name is None:
            with report.harmless("moving a lock to shared memory"):
                segment, slot = _free_slot()
                ctypes.memmove(segment.address + slot * SEMAPHORE_BYTES, self._semlock.handle, SEMAPHORE_BYTES)
                _place(self, type(self._semlock), segment, slot, kind, maxvalue)

    synchronize.SemLock.__init__ = __init__


def _free_slot() -> tuple[Segment, int]:
    """A slot is never used twice, since a child may still have its lock. A segment goes with its last lock."""
    if segments and segments[-1].owner == os.getpid() and segments[-1].free_slots:
        return segments[-1], segments[-1].free_slots.pop()
    # A bound `release` may outlive its lock, so this counts who else refers to each semaphore.
    for old in [each for each in segments[:-1] if set(map(sys.getrefcount, each.semlocks)) == {2}]:
        segments.remove(old)
        _libc.shmdt(ctypes.c_void_p(old.address))
    segment = Segment(_libc.shmget(IPC_PRIVATE, ctypes.c_size_t(SEGMENT_LOCKS * SEMAPHORE_BYTES), 0o600))
    _libc.shmctl(segment.identifier, IPC_RMID, None)
    segment.free_slots += range(1, SEGMENT_LOCKS)
    segments.append(segment)
    return segment, 0


def _place(lock: Any, native: Any, segment: Segment, slot: int, kind: int, maxvalue: int) -> None:
    lock._semlock = native._rebuild(segment.address + slot * SEMAPHORE_BYTES, kind, maxvalue, None)
    lock._gpushare = segment.identifier, slot
    lock._make_methods()
    segment.semlocks.append(lock._semlock)


def reduce(lock: Any) -> tuple[Any, ...]:
    semlock = lock._semlock
    if semlock._is_mine() and semlock.maxvalue == 1 and semlock.kind == 0:
        raise ValueError("it holds a lock")
    return _rebuild, (type(lock), type(semlock), *lock._gpushare, semlock.kind, semlock.maxvalue)


def _rebuild(cls: Any, native: Any, identifier: int, slot: int, kind: int, maxvalue: int) -> Any:
    if all(each.identifier != identifier for each in segments):
        segments.append(Segment(identifier))
    lock = cls.__new__(cls)
    _place(lock, native, next(each for each in segments if each.identifier == identifier), slot, kind, maxvalue)
    lock._is_fork_ctx = True
    sys.modules[cls._make_methods.__module__].util.register_after_fork(lock, lambda lock: lock._semlock._after_fork())
    return lock
