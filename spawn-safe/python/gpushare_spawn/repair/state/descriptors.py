"""Carries open files and memory maps. The child keeps its descriptors through `exec`, so they go by their numbers."""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import sys
from typing import Any, NamedTuple

from .by_value import Reduced

SYS_MEMFD_CREATE = 319  # Python that was built for an old glibc has no `os.memfd_create`.

inherited: dict[int, os.stat_result] = {}
"""In the spare: what each of the child's descriptors leads to."""
unwritten: list[tuple[Any, bytes]] = []
"""In the new interpreter: what goes back into files' buffers once all has loaded, lest a failed load flush it."""

_buffered: dict[int, tuple[bytes, str]] = {}


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    file: int | str | None
    """A descriptor or path by which the same file can be mapped again."""


def mapping_at(address: int) -> Mapping:
    with open("/proc/self/maps") as lines:
        for span, permissions, offset, _, inode, *path in (line.rstrip("\n").split(None, 5) for line in lines):
            start, end = (int(each, 16) for each in span.split("-"))
            if start <= address < end:
                files: dict[Any, Any] = {**{each: os.stat(each) for each in path if os.path.isfile(each)}, **inherited}
                same = [file for file, status in files.items() if status.st_ino == int(inode) > 0]
                return Mapping(start, end, permissions, int(offset, 16), same[-1] if same else None)
    raise ValueError("it holds memory that a fork does not inherit")


def reduce_map(address: int, size: int, position: int = 0) -> Reduced:
    found = mapping_at(address)
    if found.file is None and "s" in found.permissions:
        raise TypeError("cannot pickle shared memory that has no file")
    if "p" in found.permissions and (found.file is None or "w" in found.permissions):
        return _private_map, (ctypes.string_at(address, size), position)
    return _map, (found.file, size, "w" in found.permissions, found.offset + address - found.start, position)


def _map(file: int | str, size: int, is_writable: bool, offset: int, position: int) -> mmap.mmap:
    with open(file, "r+b" if is_writable else "rb", 0, closefd=isinstance(file, str)) as opened:
        memory = mmap.mmap(
            opened.fileno(), size, access=mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ, offset=offset
        )
    memory.seek(position)
    return memory


def _private_map(data: bytes, position: int) -> mmap.mmap:
    memory = mmap.mmap(-1, len(data), mmap.MAP_PRIVATE)
    memory[:] = data
    memory.seek(position)
    return memory


def reduce_file(file: Any) -> Reduced | None:
    """Only for a plain file that is open for writing alone. Each layer is carried by itself, as others may hold it."""
    for name in ("__stdin__", "__stdout__", "__stderr__"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
        if file is getattr(getattr(sys, name), "buffer", None):
            return getattr, (getattr(sys, name), "buffer")
    if type(file) not in (io.TextIOWrapper, io.BufferedWriter, io.FileIO) or file.closed or file.readable():
        return None
    if type(file) is io.FileIO:
        return _raw_file, (file.fileno(), file.mode, file.closefd, file.name)
    if type(file) is io.BufferedWriter:
        data = _buffered_in(file)[0] if type(file.raw) is io.FileIO else b""
        return _buffered_file, (file.raw, max(sys.getsizeof(file), len(data) + 1), data)
    if type(file.buffer) not in (io.BufferedWriter, io.FileIO):
        raise TypeError(f"cannot pickle text that is written to a {type(file.buffer).__name__!r} object")
    _buffered_in(file.buffer)
    data, newline = _buffered_in(file)
    return _text_file, (file.buffer, data, file.encoding, file.errors, newline, file.line_buffering, file.write_through)


def _buffered_in(file: Any) -> tuple[bytes, str]:
    """Flushes the spare's copy of the file into memory. A text file also shows how it ends its lines."""
    if id(file) not in _buffered:
        with open(ctypes.CDLL(None).syscall(SYS_MEMFD_CREATE, b"buffer", 0), "rb") as sink:
            os.dup2(sink.fileno(), file.fileno())
            file.flush()
            size, encoding = sink.seek(0, os.SEEK_END), getattr(file, "encoding", None)
            if encoding:
                file.write("\n")
                file.flush()
            written = os.pread(sink.fileno(), size + 16, 0)
        _buffered[id(file)] = written[:size], written[size:].decode(encoding or "ascii", "ignore").lstrip("\ufeff")
    return _buffered[id(file)]


def standard_stream(name: str) -> Reduced:
    stream = getattr(sys, name)
    data = _buffered_in(stream.buffer)[0] + _buffered_in(stream)[0]
    return _configure_stream, (name, data, stream.encoding, stream.errors, stream.line_buffering)


def _configure_stream(name: str, data: bytes, encoding: str, errors: str, line_buffering: bool) -> None:
    getattr(sys, name).reconfigure(encoding=encoding, errors=errors, line_buffering=line_buffering)
    unwritten.append((getattr(sys, name).buffer, data))


def _raw_file(number: int, mode: str, closefd: bool, name: Any) -> io.FileIO:
    file = io.FileIO(number, mode, closefd)
    file.name = name
    return file


def _buffered_file(raw: Any, size: int, data: bytes) -> io.BufferedWriter:
    unwritten.append((io.BufferedWriter(raw, size + io.DEFAULT_BUFFER_SIZE), data))
    return unwritten[-1][0]  # type: ignore[no-any-return]


def _text_file(buffer: Any, data: bytes, *settings: Any) -> io.TextIOWrapper:
    unwritten.append((buffer, data))
    return io.TextIOWrapper(buffer, *settings)
