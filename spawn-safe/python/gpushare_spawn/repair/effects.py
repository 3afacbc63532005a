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
import signal
import socket
import sys
import threading
import weakref
from importlib.machinery import SourceFileLoader
from typing import Any, Callable

from .. import origin, report
from . import inspection, journal

EVENTS = {
    **dict.fromkeys(
        ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink"), "changed a file"
    ),
    **dict.fromkeys(("os.chmod", "os.chown", "os.truncate", "os.utime", "sqlite3.connect"), "changed a file"),
    **dict.fromkeys(("fcntl.flock", "fcntl.lockf", "os.lockf"), "locked a file"),
    **dict.fromkeys(("os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn"), "started a process"),
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"), "used a socket"),
    **{"subprocess.Popen": "started a process", "syslog.syslog": "wrote a log"},
    **dict.fromkeys(("os.listdir", "os.scandir"), "read a folder"),
    **dict.fromkeys(("os.kill", "os.killpg"), "sent a signal"),
}
PROCESS_CHANGES = ("nice", "setsid", "setuid", "setgid", "setgroups", "chroot", "umask", "dup2", "closerange")
SOCKET_METHODS = ("accept", "send", "sendall", "sendfile", "recv", "recv_into", "recvfrom", "recvmsg", "shutdown")

_watch: Watch | None = None


def _unexplained_bytes() -> int:
    return (inspection.bytes_written() or 0) - journal.bytes_recorded() - report.bytes_written


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in EVENTS and _watch is not None and journal.is_recording():
        with report.harmless("noting an effect"):
            if _only_reads(event, arguments):
                _watch.note_read(arguments[0])
            else:
                _watch.announce(EVENTS[event])


def _version_of(path: Any) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _only_reads(event: str, arguments: tuple[Any, ...]) -> bool:
    if event in ("os.mkdir", "os.listdir", "os.scandir"):
        return event != "os.mkdir" or os.path.isdir(arguments[0])
    if event != "open" or isinstance(arguments[0], int):
        return False
    only_reads = not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    is_stream = os.path.exists(arguments[0]) and not os.path.isfile(arguments[0]) and not os.path.isdir(arguments[0])
    return arguments[0] == os.devnull or (only_reads and not is_stream)


@functools.lru_cache(maxsize=None)
def _start_auditing() -> None:
    sys.addaudithook(_audit)


class Watch:
    def __init__(
        self, before_entry: Callable[[str], None], before_effect: Callable[[str], None], signal_channel: int
    ) -> None:
        global _watch
        self._before_entry = before_entry
        self._read: dict[Any, Any] = {}
        """The files and folders that a replay would read again."""
        self._pairs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._before_effect, self._patches = before_effect, journal.Patches()
        self._sockets = {target for target, _ in inspection.descriptors().values()}
        self._shared = [(start, end) for start, end, _ in inspection.shared_mappings("maps")]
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
        hooked += [(os, PROCESS_CHANGES, "changed its process")]
        hooked += [(cls, ("__enter__",), "used a semaphore") for cls in journal.classes("synchronize.Semaphore")]
        hooked += [(threading.Thread, ("start",), "started a thread"), (signal, ("set_wakeup_fd",), "handled signals")]
        hooked += [(cls, ("__init__", "fileno"), "used a pipe") for cls in journal.classes("connection.Connection")]
        hooked += [(cls, ("_callmethod",), "called a manager") for cls in journal.classes("managers.BaseProxy")]
        of_queues = {
            id(part)
            for each in inspection.registered()
            if inspection.is_of_a_queue(type(each))
            for part in vars(each).values()
        }
        hooked += [
            (each, ("acquire", "release"), "used a lock")
            for each in inspection.all_locks()
            if id(each) not in of_queues
        ]
        handlers = (reference() for reference in getattr(origin.loaded("logging"), "_handlerList", ()))
        hooked += [(each, ("emit",), "wrote a log") for each in handlers if each and not _logs_replayably(each)]
        for owner, names, what in hooked:
            for name in names:
                self._patches.wrap(owner, name, functools.partial(self._announced, what))
        # These write only for the process itself: bytecode, a socket, a new semaphore, a batch's memory, NVML's start.
        private: list[tuple[Any, str]] = [(SourceFileLoader, "set_data")]
        private += [(cls, "_start") for cls in journal.classes("resource_sharer._ResourceSharer")]
        private += [(cls, "__init__") for cls in journal.classes("synchronize.SemLock")]
        if origin.loaded("torch.cuda"):
            private += [
                (sys.modules["torch"].TypedStorage, "_new_shared"),
                (sys.modules["torch.cuda"], "_device_count_nvml"),
            ]
        for owner, name in (each for each in private if hasattr(*each)):
            self._patches.wrap(owner, name, self._excused)
        self._patches.wrap(SourceFileLoader, "exec_module", self._importing)
        self._patches.wrap(socket, "socketpair", self._pairing)

    def announce(self, what: str) -> None:
        if journal.is_recording():
            with report.harmless("noting an effect"):
                self._before_effect(what)

    def _announced(self, what: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*arguments: Any, **options: Any) -> Any:
            if not (arguments and id(arguments[0]) in self._pairs):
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

    def _pairing(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """What goes between two sockets of its own, as in asyncio's loop, stays inside the process."""

        def hook(*arguments: Any, **options: Any) -> Any:
            pair = real(*arguments, **options)
            self._pairs.update((id(end), end) for end in pair)
            self._sockets.update(os.readlink(f"/proc/self/fd/{end.fileno()}") for end in pair)
            return pair

        return hook

    def note_read(self, path: Any) -> None:
        is_import = sys._getframe(2).f_code.co_filename.startswith("<frozen importlib")
        if (
            not isinstance(path, int)
            and not is_import
            and not os.fsdecode(path or ".").startswith(("/proc/", "/sys/", "/dev/null"))
        ):
            self._read.setdefault(os.path.abspath(path or "."), _version_of(path or "."))
            if os.path.exists(path or "."):
                self._before_entry("read")

    def unnoticed_effect(self) -> str:
        changed = next((path for path, version in self._read.items() if _version_of(path) != version), None)
        if changed:
            return f"read {os.fsdecode(changed)}, which has changed since"
        if _unexplained_bytes() > self._written:
            return "wrote to a file, or handled a signal"
        if any(touched and (start, end) in self._shared for start, end, touched in inspection.shared_mappings("smaps")):
            return "used shared memory"
        if inspection.held_locks():
            return "took a lock"
        opened = {
            target for target, _ in inspection.descriptors().values() if target.startswith("socket:")
        } - self._sockets
        return "used a socket" if opened and not any(map(inspection.is_for_a_queue, threading.enumerate())) else ""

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
