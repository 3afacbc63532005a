"""Lets go of CUDA tensors between processes in the order that PyTorch needs: the receivers first, then the producer.

For each tensor that it sends, PyTorch keeps a counter in shared memory, which the receiver clears when it drops the
tensor. A producer that ends while it still holds a sent tensor, or with a counter set, prints a warning.
"""

from __future__ import annotations

import contextlib
import gc
import pickle
import sys
import threading
from multiprocessing import context, parent_process, reduction
from typing import Any, Iterator, Tuple

from .. import origin, report

Counter = Tuple[bytes, int]

COUNTER_FILE_HEADER = 64
COUNTERS_IN_A_FILE = 10_000

send_copies = False
"""Whether this process may end before its receiver has even opened what it sent."""

_storages: dict[int, Any] = {}  # Weak references to all that were sent.
_counters: list[Counter] = []  # Of batches, which are copied on arrival, and of tensors sent to children.
_transfer = threading.local()
_transfers: list[threading.Event] = []  # Each is set when its receiver has gone.


def install(multiprocessing: Any) -> None:
    torch_way = multiprocessing.reductions.reduce_tensor
    reducers = reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    reducers.update({kind: _reduce for kind, reducer in reducers.items() if reducer is torch_way})


def _in_loader_worker() -> bool:
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None) is not None


def _reduce(tensor: Any) -> Any:
    from torch.multiprocessing import reductions

    if not tensor.is_cuda:
        return reductions.reduce_tensor(tensor)
    if send_copies:
        return pickle.loads, (pickle.dumps(_copy(tensor)),)
    is_batch = _in_loader_worker()
    if is_batch and not tensor.untyped_storage().resizable():  # Received through IPC, which PyTorch refuses to pass on.
        tensor = _copy(tensor)
    rebuild, arguments = reductions.reduce_tensor(tensor)
    with report.harmless("following a CUDA tensor"):
        if rebuild is reductions.rebuild_cuda_tensor:
            _note_sent(tensor.untyped_storage(), dict(zip(rebuild.__code__.co_varnames, arguments)), is_batch)
            if is_batch:
                return _copy_on_arrival, (rebuild, arguments)
    return rebuild, arguments


def _note_sent(storage: Any, fields: dict[str, Any], is_batch: bool) -> None:
    from torch.multiprocessing.reductions import StorageWeakRef

    _storages[storage._cdata] = StorageWeakRef(storage)
    if fields["ref_counter_handle"] is not None:
        counter = fields["ref_counter_handle"], fields["ref_counter_offset"]
        if hasattr(_transfer, "counters"):
            _transfer.counters.append(counter)
        elif is_batch or context.get_spawning_popen() is not None or parent_process() is None:
            _counters.append(counter)
        if counter[1] % 1000 == 999:  # Now and then, forget what has been released.
            _counters[:] = filter(_is_set, _counters)
            for key in [key for key, reference in list(_storages.items()) if reference.expired()]:
                _storages.pop(key, None)


def _copy(tensor: Any) -> Any:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _copy_on_arrival(rebuild: Any, arguments: tuple[Any, ...]) -> Any:
    """A batch outlives the worker that made it."""
    return _copy(rebuild(*arguments))


def _is_set(counter: Counter) -> bool:
    with contextlib.suppress(OSError), open(b"/dev/shm" + counter[0], "rb", 0) as file:
        if file.seek(0, 2) == COUNTER_FILE_HEADER + 8 * COUNTERS_IN_A_FILE:
            file.seek(COUNTER_FILE_HEADER + 8 * counter[1])
            return int.from_bytes(file.read(8), sys.byteorder) == 1
    return False


def _release(counters: list[Counter]) -> None:
    """On behalf of receivers that have gone: one that was killed, as a pool's workers are, has cleared nothing."""
    while counters:
        counter = counters.pop()
        if _is_set(counter):
            sys.modules["torch"].UntypedStorage._release_ipc_counter_cuda(*counter)


@contextlib.contextmanager
def shared_until_exit() -> Iterator[None]:
    """What this thread sends in the block is released at its end, by which the receiver must have gone."""
    counters = _transfer.counters = []
    _transfers.append(ended := threading.Event())
    try:
        yield
    finally:
        with report.harmless("taking CUDA tensors back"):
            if counters:
                _release(counters)
                sys.modules["torch"].cuda.ipc_collect()
        _transfers.remove(ended)
        ended.set()


def _has_cuda() -> bool:
    return bool(origin.loaded("torch") and sys.modules["torch"].cuda.is_initialized())


def let_go(process: Any) -> None:
    """At the end of a child."""
    if _has_cuda():
        for name in ("_target", "_args", "_kwargs"):
            vars(process).pop(name, None)
        gc.collect()
        if _in_loader_worker():
            take_back()


def take_back() -> None:
    """At the end of a producer, after its children's."""
    if not _storages or not _has_cuda():
        return
    torch = sys.modules["torch"]
    for ended in list(_transfers):
        ended.wait(1)
    _release(_counters)
    for reference in list(_storages.values()):
        storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
        if storage is not None and storage.resizable():
            # This moves the values to new memory and so frees the shared block, whoever still refers to the tensor.
            storage.resize_(storage.nbytes())
    _storages.clear()
    torch.cuda.ipc_collect()
