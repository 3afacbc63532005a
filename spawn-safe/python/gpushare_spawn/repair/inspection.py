"""What this process has now: descriptors, shared mappings, threads, and `multiprocessing`'s locks and queues."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from typing import Any, Iterator

from ..hooks import locks
from . import journal
from .spare import Refusal

# A mapping that other processes see and this one may write: its addresses and its name.
SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) rw.s \S+ \S+ \S+ *(.*)$", re.MULTILINE)
NOT_THE_PROGRAMS = re.compile(r"/dev/nvidia|.*cuda\.shm|/dev/shm/sem\.")
QUEUE_MODULES = re.compile(r"multiprocess(ing)?\.(queues|resource_sharer)$")


def descriptors() -> dict[int, tuple[str, bool]]:
    """What each leads to, and whether `exec` keeps it."""
    found = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            found[number] = os.readlink(f"/proc/self/fd/{number}").replace(" (deleted)", ""), os.get_inheritable(number)
    return found


def bytes_written() -> int | None:
    try:
        counters = os.open("/proc/thread-self/io", os.O_RDONLY)
    except OSError:
        return None
    text = os.pread(counters, 100, 0)
    os.close(counters)
    return int(text.split()[3])


def is_of_a_queue(definition: Any) -> bool:
    return bool(QUEUE_MODULES.match(str(getattr(definition, "__module__", None))))


def is_for_a_queue(thread: Any) -> bool:
    return is_of_a_queue(getattr(thread, "_target", None))


def has_threads() -> bool:
    """No thread survives `exec`. Those of queues start again by themselves, and tqdm can do without its own."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return any(not is_for_a_queue(each) and type(each).__name__ != "TMonitor" for each in others)


def wait_until_sent(timeout: float | None) -> None:
    """Until the queues' threads have sent all that they were given, and its descriptors have been fetched."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while any(map(_is_sending, filter(is_for_a_queue, threading.enumerate()))):
        if deadline and time.monotonic() > deadline:
            raise Refusal("no one reads what it has put on a queue")
        time.sleep(0.001)


def _is_sending(thread: Any) -> bool:
    frame = sys._current_frames().get(thread.ident)
    unsent = thread._args[0] if thread._args else thread._target.__self__._cache
    return frame is not None and (bool(unsent) or frame.f_code.co_name not in ("wait", "accept"))


def take_over() -> None:
    """After a fork that goes on in its parent's place: it has the finalizers, but not the queues' threads."""
    for registry in journal.classes("util._finalizer_registry"):
        for finalizer in (each for each in registry.values() if not is_of_a_queue(each._callback)):
            finalizer._pid = os.getpid()
    for each in registered():
        if is_of_a_queue(type(each)):
            each._after_fork() if hasattr(each, "_after_fork") else each._afterfork()


def registered() -> list[Any]:
    """Every lock and queue is among these."""
    return [each for registry in journal.classes("util._afterfork_registry") for each in list(registry.values())]


def all_locks() -> list[Any]:
    return [each for each in registered() if isinstance(each, tuple(journal.classes("synchronize.SemLock")))]


def held_locks() -> list[Any]:
    return [each._semlock for each in all_locks() if each._semlock._is_mine() and each._semlock.maxvalue == 1]


def release_locks() -> None:
    """A replay that gives up may be inside a queue's `put`."""
    for semlock in held_locks():
        for _ in range(semlock._count()):
            semlock.release()


def shared_mappings(source: str) -> Iterator[tuple[int, int, bool]]:
    """With `smaps` for a source, each says whether any of its pages has been touched."""
    with open(f"/proc/self/{source}", errors="replace") as file:
        text = file.read()
    ours = {segment.address for segment in locks.segments}
    for found in SHARED_MAPPING.finditer(text):
        if int(found[1], 16) not in ours and not NOT_THE_PROGRAMS.match(found[3]):
            resident = re.compile(r"Rss: +(\d+)").search(text, found.end(), found.end() + 200)
            yield int(found[1], 16), int(found[2], 16), bool(resident and int(resident[1]))
