"""Gets a restarted child the GPU data that it inherited but cannot read.

A fork keeps every object's id, so the child names the objects and a thread of the parent sends them: PyTorch's tensors
shared through CUDA IPC, other arrays as copies.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import pickle
import socket
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ... import origin
from ...hooks import tensors
from ..analysis.gpu_hints import is_gpu_data

TIMEOUT = 120

received = b""
"""In a restarted child: what the parent sent."""
_unpacked: list[Any] = []


def has_framework() -> bool:
    return any(map(origin.loaded, ("torch", "cupy", "jax", "numba.cuda")))


def is_tensor(value: Any) -> bool:
    return origin.is_instance(value, "torch", "Tensor")


def _mark(value: Any) -> tuple[Any, ...]:
    """Tells an object from a later one that has been given its id."""
    return id(type(value)), tuple(value.shape), value.data_ptr() if is_tensor(value) else None


class Transfer:
    """Used on both sides of a fork. The parent keeps `held` alive until the child asks for it or exits."""

    def __init__(self, held: list[Any]) -> None:
        (self.parent_end, self._child_end), self._held = socket.socketpair(), list(held)
        self.fd = self._child_end.fileno()

    def serve(self, wait: bool) -> None:
        self._child_end.close()
        self.parent_end.setblocking(True)
        answered = threading.Event()
        _thread.start_new_thread(self._serve, (answered,))
        if wait:
            answered.wait(TIMEOUT)

    def _serve(self, answered: threading.Event) -> None:
        try:
            with self.parent_end, self.parent_end.makefile("rb") as requests, tensors.shared_until_exit():
                while True:
                    self.parent_end.sendall(pickle.dumps(_pickled(pickle.load(requests))))
                    self._held.clear()
                    answered.set()
        except (EOFError, OSError):
            return
        finally:
            answered.set()

    def fetch(self, values: list[Any]) -> bytes:
        allocations = [each.data.mem.ptr for each in values if hasattr(getattr(each, "data", None), "mem")]
        if len(set(allocations)) < len(allocations):
            raise RuntimeError("it has several views of one CuPy array")
        self._child_end.settimeout(TIMEOUT)
        self._child_end.sendall(pickle.dumps([(id(value), _mark(value)) for value in values]))
        with self._child_end.makefile("rb") as answers:
            answer = pickle.load(answers)
        if isinstance(answer, str):
            raise RuntimeError(f"its GPU data cannot be passed on ({answer})")
        return bytes(answer)

    def release_parent(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            self.fetch([])


def _pickled(wanted: list[tuple[int, Any]]) -> bytes | str:
    try:
        ids = dict(wanted)
        alive = {id(value): value for value in gc.get_objects() if id(value) in ids} if ids else {}
        if not all(key in alive and is_gpu_data(alive[key]) and _mark(alive[key]) == mark for key, mark in wanted):
            raise LookupError("the parent no longer has it")
        return bytes(ForkingPickler.dumps([_portable(alive[key]) for key, _ in wanted]))
    except Exception as error:
        return str(error)


def _portable(value: Any) -> Any:
    from .by_value import Call

    if hasattr(value, "copy_to_host") and hasattr(value, "gpu_data"):
        return Call(_to_numba, value.copy_to_host())
    return value.detach() if is_tensor(value) and not value.is_leaf else value


def _to_numba(array: Any) -> Any:
    from numba import cuda

    return cuda.to_device(array)


def unpack(index: int) -> Any:
    if not _unpacked:
        _unpacked.extend(pickle.loads(received))
    return _unpacked[index]


def forget() -> None:
    global received
    received = b""
    _unpacked.clear()
