"""Notices what a child does outside its own memory and outside the journal: a replay would do that a second time.

Python's audit events and a few hooks tell of an effect before it happens. The kernel tells of the rest afterwards: of
bytes that were written, of shared memory that was touched, and of new sockets.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
import signal
import socket
import sys
import threading
import time
from importlib.machinery import SourceFileLoader
from typing import Any, Callable, Iterator

from .. import origin, report
from ..hooks import locks
from . import journal
from .spare import Refusal

EVENTS = {
    **dict.fromkeys(
        ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink"), "changed a file"
    ),
    **dict.fromkeys(("os.chmod", "os.chown", "os.truncate", "os.utime", "sqlite3.connect"), "changed a file"),
    **dict.fromkeys(("fcntl.flock", "fcntl.lockf", "os.lockf"), "locked a file"),
    **dict.fromkeys(("os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn"), "started a process"),
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"), "used a socket"),
    **{"subprocess.Popen": "started a process", "syslog.syslog": "wrote a log"},
    **dict.fromkeys(("os.kill", "os.killpg"), "sent a signal"),
}
SOCKET_METHODS = ("accept", "send", "sendall", "sendfile", "recv", "recv_into", "recvfrom", "recvmsg", "shutdown")
# A mapping that other processes see and this one may write: its addresses and its name.
SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) rw.s \S+ \S+ \S+ *(.*)$", re.MULTILINE)
NOT_THE_PROGRAMS = re.compile(r"/dev/nvidia|.*cuda\.shm|/dev/shm/sem\.")
QUEUE_MODULES = re.compile(r"multiprocess(ing)?\.(queues|resource_sharer)$")

_watch: Watch | None = None


def descriptors() -> dict[int, tuple[str, bool]]:
    """What each leads to, and whether `exec` keeps it."""
    found = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            found[number] = os.readlink(f"/proc/self/fd/{number}").replace(" (deleted)", ""), os.get_inheritable(number)
    return found


def bytes_written() -> int | None:
    with contextlib.suppress(OSError), open("/proc/thread-self/io", "rb") as counters:
        return int(counters.read().split()[3])
    return None


def _unexplained_bytes() -> int:
    return (bytes_written() or 0) - journal.bytes_recorded() - report.bytes_written


def _is_of_a_queue(definition: Any) -> bool:
    return bool(QUEUE_MODULES.match(str(getattr(definition, "__module__", None))))


def _is_for_a_queue(thread: Any) -> bool:
    return _is_of_a_queue(getattr(thread, "_target", None))


def has_threads() -> bool:
    """No thread survives `exec`. Those of queues start again by themselves, and tqdm can do without its own."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return any(not _is_for_a_queue(each) and type(each).__name__ != "TMonitor" for each in others)


def wait_until_sent(timeout: float | None) -> None:
    """Until the queues' threads have sent all that they were given, and its descriptors have been fetched."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while any(map(_is_sending, filter(_is_for_a_queue, threading.enumerate()))):
        if deadline and time.monotonic() > deadline:
            raise Refusal("no one reads what it has put on a queue")
        time.sleep(0.001)


def _is_sending(thread: Any) -> bool:
    frame = sys._current_frames().get(thread.ident)
    unsent = thread._args[0] if thread._args else thread._target.__self__._cache
    return frame is not None and (bool(unsent) or frame.f_code.co_name not in ("wait", "accept"))


def forget_queue_threads() -> None:
    """After a fork that goes on in its parent's place."""
    for each in _registered():
        if _is_of_a_queue(type(each)):
            each._after_fork() if hasattr(each, "_after_fork") else each._afterfork()


def _registered() -> list[Any]:
    """Every lock and queue is among these."""
    return [each for registry in journal.classes("util._afterfork_registry") for each in list(registry.values())]


def _locks() -> list[Any]:
    return [each for each in _registered() if isinstance(each, tuple(journal.classes("synchronize.SemLock")))]


def _held_locks() -> list[Any]:
    return [each._semlock for each in _locks() if each._semlock._is_mine() and each._semlock.maxvalue == 1]


def release_locks() -> None:
    """A replay that gives up may be inside a queue's `put`."""
    for semlock in _held_locks():
        for _ in range(semlock._count()):
            semlock.release()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in EVENTS and _watch is not None and not _is_harmless(event, arguments):
        _watch.announce(EVENTS[event])


def _is_harmless(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "os.mkdir":
        return os.path.isdir(arguments[0])
    if event != "open" or isinstance(arguments[0], int):
        return False
    only_reads = not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    is_stream = os.path.exists(arguments[0]) and not os.path.isfile(arguments[0]) and not os.path.isdir(arguments[0])
    return arguments[0] == os.devnull or (only_reads and not is_stream)


@functools.lru_cache(maxsize=None)
def _start_auditing() -> None:
    sys.addaudithook(_audit)


class Watch:
    def __init__(self, before_effect: Callable[[str], None], signal_channel: int) -> None:
        global _watch
        self._before_effect, self._patches = before_effect, journal.Patches()
        self._sockets = {target for target, _ in descriptors().values()}
        self._shared = [(start, end) for start, end, _ in _shared_mappings("maps")]
        for start, end in self._shared:  # This drops no data, but makes the next touch of each page show.
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
        os.set_blocking(signal_channel, False)
        self._old_channel = signal.set_wakeup_fd(signal_channel, warn_on_full_buffer=False)
        if self._old_channel != -1:
            signal.set_wakeup_fd(self._old_channel)
        self._install()
        self._written, _watch = _unexplained_bytes(), self
        _start_auditing()

    def _install(self) -> None:
        hooked = [(os, ("read", "write"), "used a descriptor"), (socket.socket, SOCKET_METHODS, "used a socket")]
        hooked += [(threading.Thread, ("start",), "started a thread"), (signal, ("set_wakeup_fd",), "handled signals")]
        hooked += [(cls, ("__init__", "fileno"), "used a pipe") for cls in journal.classes("connection.Connection")]
        hooked += [(cls, ("_callmethod",), "called a manager") for cls in journal.classes("managers.BaseProxy")]
        of_queues = {id(part) for each in _registered() if _is_of_a_queue(type(each)) for part in vars(each).values()}
        hooked += [(each, ("acquire", "release"), "used a lock") for each in _locks() if id(each) not in of_queues]
        handlers = (reference() for reference in getattr(origin.loaded("logging"), "_handlerList", ()))
        hooked += [(each, ("emit",), "wrote a log") for each in handlers if each and not _logs_replayably(each)]
        for owner, names, what in hooked:
            for name in names:
                self._patches.wrap(owner, name, functools.partial(self._announced, what))
        # These write only what the process makes for itself: bytecode, a socket, a new semaphore, a batch's memory.
        private = [(SourceFileLoader, "set_data")]
        private += [(cls, "_start") for cls in journal.classes("resource_sharer._ResourceSharer")]
        private += [(cls, "__init__") for cls in journal.classes("synchronize.SemLock")]
        private += [
            (cls, "_new_shared") for cls in filter(None, [getattr(origin.loaded("torch"), "TypedStorage", None)])
        ]
        for owner, name in private:
            self._patches.wrap(owner, name, self._excused)
        self._patches.wrap(SourceFileLoader, "exec_module", self._importing)

    def announce(self, what: str) -> None:
        if journal.is_recording():
            with report.harmless("noting an effect"):
                self._before_effect(what)

    def _announced(self, what: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*arguments: Any, **options: Any) -> Any:
            self.announce(what)
            return real(*arguments, **options)

        return hook

    def _excused(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*arguments: Any, **options: Any) -> Any:
            if not journal.is_recording():
                return real(*arguments, **options)
            with journal.unrecorded():
                before = _unexplained_bytes()
                try:
                    return real(*arguments, **options)
                finally:
                    self._written += _unexplained_bytes() - before

        return hook

    def _importing(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """A new interpreter imports every library again, so what an import does is no reason against a restart."""
        return lambda loader, module: (self._excused(real) if origin.is_library(loader.path) else real)(loader, module)

    def unnoticed_effect(self) -> str:
        if _unexplained_bytes() > self._written:
            return "wrote to a file, or handled a signal"
        if any(touched and (start, end) in self._shared for start, end, touched in _shared_mappings("smaps")):
            return "used shared memory"
        if _held_locks():
            return "took a lock"
        opened = {target for target, _ in descriptors().values() if target.startswith("socket:")} - self._sockets
        return "used a socket" if opened and not any(map(_is_for_a_queue, threading.enumerate())) else ""

    def stop(self) -> None:
        global _watch
        if _watch is self:
            _watch = None
            self._patches.undo()
            signal.set_wakeup_fd(self._old_channel)


def _logs_replayably(handler: Any) -> bool:
    stream, formatter = getattr(handler, "stream", None), handler.formatter
    if type(handler).__name__ in ("NullHandler", "QueueHandler") or stream is sys.__stderr__:
        return True
    return stream is sys.__stdout__ and not (formatter and formatter.usesTime())


def _shared_mappings(source: str) -> Iterator[tuple[int, int, bool]]:
    """With `smaps` for a source, each says whether any of its pages has been touched."""
    with open(f"/proc/self/{source}", errors="replace") as file:
        text = file.read()
    ours = {segment.address for segment in locks.segments}
    for found in SHARED_MAPPING.finditer(text):
        if int(found[1], 16) not in ours and not NOT_THE_PROGRAMS.match(found[3]):
            resident = re.compile(r"Rss: +(\d+)").search(text, found.end(), found.end() + 200)
            yield int(found[1], 16), int(found[2], 16), bool(resident and int(resident[1]))
