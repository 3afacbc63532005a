"""Records what a child does with `multiprocessing`'s queues and pipes and the standard streams, for `replay`."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
from typing import Any, Callable, Iterator, NamedTuple

from .. import origin

OPERATIONS = {
    "connection.Connection": ("_recv_bytes", "_send_bytes", "_poll"),
    "queues.Queue": ("get", "put", "qsize", "full", "empty"),
    "queues.SimpleQueue": ("get",),
    "queues.JoinableQueue": ("put", "task_done"),
    "synchronize.Event": ("is_set",),
}
MOST_BYTES, BYTES_OF_AN_ENTRY = 64 << 20, 200

_main_thread = threading.main_thread().ident
_active: Any = None
_depth = 0


class Record(NamedTuple):
    entries: list[list[Any]]
    """Each has the operation's name, the message or else None, the result, and the exception."""
    streams: tuple[bytearray, bytearray]
    compares: bool = True
    """Whether a replay must send the same. A `DataLoader` worker's batches may be random."""


class Patches:
    """Attributes that are replaced for a while."""

    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        hook = wrapper(getattr(owner, name))
        self._originals.append((owner, name, vars(owner).get(name), hook))
        setattr(owner, name, hook)

    def undo(self) -> None:
        while self._originals:
            owner, name, original, hook = self._originals.pop()
            if vars(owner).get(name) is hook:  # Otherwise the program has put its own there.
                delattr(owner, name) if original is None else setattr(owner, name, original)


def classes(path: str) -> Iterator[Any]:
    """The class of `multiprocessing` and that of `multiprocess`, where they are loaded."""
    module, name = path.split(".")
    modules = (origin.loaded(f"{package}.{module}") for package in ("multiprocessing", "multiprocess"))
    return (getattr(each, name) for each in modules if hasattr(each, name))


def is_recording() -> bool:
    """False inside an operation of the journal's or ours, and in the threads that send for queues."""
    return _depth == 0 and threading.get_ident() == _main_thread


def bytes_recorded() -> int:
    return _active.written if isinstance(_active, Recorder) else 0


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def journalled(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def operation(*arguments: Any, **options: Any) -> Any:
        journal = _active
        if journal is not None and threading.get_ident() == _main_thread:
            return journal.run(real, arguments, options)
        if isinstance(journal, Recorder) and real.__name__ == "_send_bytes":
            journal.note_fed(*arguments)
        return real(*arguments, **options)

    return operation


def activate(journal: Any, patches: Patches) -> None:
    """The journal's `run` gets every operation from now on. With None, nothing does."""
    global _active, _main_thread
    _active, _main_thread = journal, threading.get_ident()
    if journal is None:
        return patches.undo()
    for path, names in OPERATIONS.items():
        for cls, name in ((cls, name) for cls in classes(path) for name in names):
            patches.wrap(cls, name, journalled)


def raw_streams() -> list[Any]:
    buffers = (getattr(stream, "buffer", None) for stream in (sys.__stdout__, sys.__stderr__))
    return [getattr(buffer, "raw", buffer) for buffer in buffers]


def _flush_streams() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, ValueError, OSError, RuntimeError):
            stream.flush()  # type: ignore[union-attr]


class Recorder:
    def __init__(self, before_entry: Callable[[str], None], before_effect: Callable[[str], None]) -> None:
        self._before_entry, self._before_effect = before_entry, before_effect
        self._unfed: dict[int, collections.deque[list[Any]]] = {}
        """By a queue's pipe: the entries of the items that its thread has yet to pickle and send."""
        self._record, self._room = Record([], (bytearray(), bytearray())), MOST_BYTES
        self.written = 0
        """How many bytes this thread has written by the journal's operations."""
        self._patches = Patches()
        self._receiving: list[Any] = [None, None]
        activate(self, self._patches)
        for raw, record in zip(raw_streams(), self._record.streams):
            if raw is not None:
                self._patches.wrap(raw, "write", functools.partial(functools.partial, self._write, record))

    def _write(self, record: bytearray, real: Any, data: Any) -> Any:
        if is_recording():
            self._before_entry("write")
        count = real(data) or 0
        record += bytes(data)[:count]
        self.written, self._room = self.written + count, self._room - count
        return count

    def run(self, real: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        global _depth
        name = real.__name__
        if _depth:
            result = real(*arguments, **options)
            if name == "_recv_bytes" and self._receiving[0] == "get":
                # `get` unpickles this next, which may have an effect or need CUDA.
                self._receiving[1], _depth = result.getvalue(), 0
            return result
        if self._room < 0:
            self._before_effect(f"passed more than {MOST_BYTES >> 20} MiB through queues, pipes and streams")
            return real(*arguments, **options)
        self._before_entry(name)
        entry: list[Any] = [name, bytes(arguments[1]) if name == "_send_bytes" else None, None, None]
        self._receiving = entry
        self._record.entries.append(entry)
        if name == "put":
            earlier = collections.deque([None, None] for _ in range(len(arguments[0]._buffer)))
            unfed = self._unfed.setdefault(id(arguments[0]._writer), earlier)
            unfed.append(entry)
        _depth = 1
        try:
            result = real(*arguments, **options)
        except Exception as error:
            if name == "put":
                unfed.pop()
            entry[3] = type(error)(*error.args) if entry[1] is None or name != "get" else None
            raise
        finally:
            _depth, self._receiving = 0, [None, None]
        if name == "_recv_bytes":
            entry[1] = result.getvalue()
        elif name == "_send_bytes":
            self.written += len(arguments[1]) + 4
        elif name != "get":
            entry[2] = result
        self._room -= BYTES_OF_AN_ENTRY + (
            0 if name == "put" else len(entry[1] or (result if name == "receive" else b""))
        )
        return result

    def note_fed(self, pipe: Any, data: Any) -> None:
        """In a queue's thread."""
        unfed = self._unfed.get(id(pipe))
        if unfed:
            unfed.popleft()[1] = bytes(data)
            self._room -= len(data)

    def finish(self) -> Record:
        _flush_streams()
        return self._record

    def stop(self) -> None:
        if _active is self:
            activate(None, self._patches)
