"""Replays a journal in a restarted child.

What the child received is handed to it again. What it sends or prints is compared with the record, and dropped.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import pickle
import re
import sys
from typing import Any, Callable, NoReturn

from .journal import Patches, Record, activate, raw_streams

# A message with one of these refers to a descriptor or to shared memory, so it differs each time.
HANDLES = re.compile(rb"resource_sharer|rebuild_storage|_load_from_bytes")
ADDRESS = re.compile(rb"0x[0-9a-f]+")

_replayer: Replayer | None = None
"""Until it has caught up."""


class Replayer:
    def __init__(self, record: Record, caught_up: Callable[[], None], give_up: Callable[[str], NoReturn]) -> None:
        self._entries, (self._output, errors) = collections.deque(record.entries), record.streams
        # A log's lines have times in them, so its numbers may differ. A line that differs in more is written.
        self._error_lines = collections.Counter(re.sub(rb"\d+", b"", bytes(errors)).splitlines())
        self._compares = record.compares
        self._caught_up, self.give_up, self._patches, self._error_line = caught_up, give_up, Patches(), b""
        global _replayer
        _replayer = self
        activate(self, self._patches)
        stdout, stderr = raw_streams()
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
        if _replayer and ADDRESS.sub(b"", self._output[:count]) != ADDRESS.sub(b"", bytes(data)[:count]):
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
        compares = name in ("put", "_send_bytes") and self._compares and data and not HANDLES.search(data)
        if name != real.__name__ or (compares and not _is_same(data, real, (*arguments, options.get("obj"))[1])):
            self.give_up("a replay of its start used its queues or pipes in another way")
        self._check_progress()
        if error is not None:
            raise error
        if name == "get":
            return sys.modules[real.__module__]._ForkingPickler.loads(data)
        return io.BytesIO(data or b"") if name == "_recv_bytes" else result

    def _check_progress(self) -> None:
        global _replayer
        if _replayer and not self._entries and b"\n" not in self._output:
            _replayer = None
            activate(None, self._patches)
            self._caught_up()


def _is_same(recorded: Any, operation: Any, sent: Any) -> bool:
    """Equal values may pickle differently, if equal strings in them are one object only in the first."""
    with contextlib.suppress(Exception):
        is_object = operation.__name__ == "put"
        replayed = bytes(sys.modules[operation.__module__]._ForkingPickler.dumps(sent) if is_object else sent)
        return replayed == recorded or _plainly_pickled(recorded) == _plainly_pickled(replayed)
    return False


def _plainly_pickled(data: Any) -> bytes:
    pickler = pickle.Pickler(stream := io.BytesIO())
    pickler.fast = True
    pickler.dump(pickle.loads(data))
    return stream.getvalue()


def start(record: Record | None, caught_up: Callable[[], None], give_up: Callable[[str], NoReturn]) -> None:
    Replayer(record, caught_up, give_up) if record else caught_up()


def give_up(reason: str) -> None:
    """Does nothing once the replay has caught up."""
    if _replayer:
        _replayer.give_up(reason)
