"""Records what a child does with `multiprocessing`'s queues and pipes and the standard streams, and replays it.

In the replay, what the child received is handed to it again. What it sent is compared with the record and dropped.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import pickle
import re
import sys
import threading
from typing import Any, Callable, Iterator, NamedTuple, NoReturn

from .. import origin

OPERATIONS = {
    "connection.Connection": ("_recv_bytes", "_send_bytes", "_poll"),
    "queues.Queue": ("get", "put", "qsize", "full", "empty"),
    "queues.SimpleQueue": ("get",),
    "queues.JoinableQueue": ("put", "task_done"),
    "synchronize.Event": ("is_set",),
}
MOST_BYTES, BYTES_OF_AN_ENTRY = 64 << 20, 200
# A message with one of these refers to a descriptor or to shared memory, so it differs each time.
HANDLES = re.compile(rb"resource_sharer|rebuild_storage|_load_from_bytes")

_main_thread = threading.main_thread().ident
_active: Recorder | Replayer | None = None
_depth = 0


class Record(NamedTuple):
    entries: list[list[Any]]
    """Each has the operation's name, the message or else None, the result, and the exception."""
    streams: tuple[bytearray, bytearray]


class Patches:
    """Attributes that are replaced for a while."""

    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        self._originals.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, wrapper(getattr(owner, name)))

    def undo(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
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
        if _active is None or threading.get_ident() != _main_thread:
            return real(*arguments, **options)
        return _active.run(real, arguments, options)

    return operation


def _install(journal: Recorder | Replayer, patches: Patches) -> None:
    global _active, _main_thread
    _active, _main_thread = journal, threading.get_ident()
    for path, names in OPERATIONS.items():
        for cls, name in ((cls, name) for cls in classes(path) for name in names):
            patches.wrap(cls, name, journalled)


def _raw_streams() -> list[Any]:
    buffers = (getattr(stream, "buffer", None) for stream in (sys.__stdout__, sys.__stderr__))
    return [getattr(buffer, "raw", buffer) for buffer in buffers]


def _flush_streams() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()  # type: ignore[union-attr]


def _sent(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> bytes | None:
    """What the operation sends, if that can be told."""
    if name == "_send_bytes":
        return bytes(arguments[1])
    with contextlib.suppress(Exception), unrecorded():
        return pickle.dumps((*arguments, options.get("obj"))[1])
    return None


class Recorder:
    def __init__(self, before_effect: Callable[[str], None], compares: bool) -> None:
        self._before_effect, self._compares = before_effect, compares
        self._record, self._room = Record([], (bytearray(), bytearray())), MOST_BYTES
        self.written = 0
        """How many bytes this thread has written by the journal's operations."""
        self._patches = Patches()
        self._receiving: list[Any] = [None, None]
        _install(self, self._patches)
        for raw, record in zip(_raw_streams(), self._record.streams):
            if raw is not None:
                self._patches.wrap(raw, "write", functools.partial(functools.partial, self._write, record))

    def _write(self, record: bytearray, real: Any, data: Any) -> Any:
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
        sent = _sent(name, arguments, options) if self._compares and name in ("put", "_send_bytes") else None
        entry = self._receiving = [name, sent, None, None]
        self._record.entries.append(entry)
        _depth = 1
        try:
            result = real(*arguments, **options)
        except Exception as error:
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
        self._room -= BYTES_OF_AN_ENTRY + len(entry[1] or (result if name == "receive" else b""))
        return result

    def finish(self) -> Record:
        _flush_streams()
        return self._record

    def stop(self) -> None:
        global _active
        _active = None
        self._patches.undo()


class Replayer:
    def __init__(self, record: Record, caught_up: Callable[[], None], give_up: Callable[[str], NoReturn]) -> None:
        self._entries, (self._output, errors) = collections.deque(record.entries), record.streams
        # A log's lines have times in them, so its numbers may differ. A line that differs in more is written.
        self._error_lines = collections.Counter(re.sub(rb"\d+", b"", bytes(errors)).splitlines())
        self._caught_up, self.give_up, self._patches, self._error_line = caught_up, give_up, Patches(), b""
        _install(self, self._patches)
        stdout, stderr = _raw_streams()
        if self._output:
            sys.__stdout__.reconfigure(line_buffering=True)  # type: ignore[union-attr]
            stdout.write = functools.partial(self._write_output, stdout.write)
        if errors:
            stderr.write = functools.partial(self._write_error, stderr.write)
        self._check_progress()

    def _write_output(self, real: Any, data: Any) -> Any:
        count = min(len(self._output), len(data))
        if not count:
            return real(data)
        if self._output[:count] != bytes(data)[:count]:
            self.give_up("a replay of its start printed something else")
        del self._output[:count]
        self._check_progress()
        return count + (real(data[count:]) if len(data) > count else 0)

    def _write_error(self, real: Any, data: Any) -> Any:
        if not +self._error_lines:
            return real(data)
        *lines, self._error_line = re.split(rb"(?<=[\r\n])", self._error_line + bytes(data))
        for line in lines:
            text = re.sub(rb"\d+", b"", line).rstrip(b"\r\n")
            self._error_lines[text] -= 1
            if self._error_lines[text] < 0:
                real(line)
        if not +self._error_lines:
            real(self._error_line)
        return len(data)

    def run(self, real: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name, data, result, error = self._entries.popleft() if self._entries else [None] * 4
        is_send = name in ("put", "_send_bytes")
        if name != real.__name__ or (is_send and data and not _is_same(data, _sent(name, arguments, options))):
            self.give_up("a replay of its start used its queues or pipes in another way")
        self._check_progress()
        if error is not None:
            raise error
        if name == "get":
            return sys.modules[real.__module__]._ForkingPickler.loads(data)
        return io.BytesIO(data or b"") if name == "_recv_bytes" else result

    def _check_progress(self) -> None:
        global _active
        if _active is self and not self._entries and b"\n" not in self._output:
            _active = None
            self._patches.undo()
            self._caught_up()


def _is_same(recorded: bytes, replayed: bytes | None) -> bool:
    """Equal values may pickle differently, if equal strings in them are one object only in the first."""
    with contextlib.suppress(Exception):
        if replayed in (None, recorded) or HANDLES.search(recorded):
            return True
        return _plainly_pickled(recorded) == _plainly_pickled(replayed)
    return False


def _plainly_pickled(data: Any) -> bytes:
    pickler = pickle.Pickler(stream := io.BytesIO())
    pickler.fast = True
    pickler.dump(pickle.loads(data))
    return stream.getvalue()


def replay(record: Record | None, caught_up: Callable[[], None], give_up: Callable[[str], NoReturn]) -> None:
    Replayer(record, caught_up, give_up) if record else caught_up()


def give_up_replay(reason: str) -> None:
    """Does nothing once the replay has caught up."""
    if isinstance(_active, Replayer):
        _active.give_up(reason)
