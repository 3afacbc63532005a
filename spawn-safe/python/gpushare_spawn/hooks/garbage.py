"""Keeps a forked child's garbage collector from freeing its parent's GPU objects, which would call CUDA and abort."""

from __future__ import annotations

import gc
import itertools
import sys

from .. import origin, report

GPU_CLASSES = ("torch.cuda", "cupy", "numba.cuda", "pycuda", "cuda.")
FULL_COLLECTION = 1 if sys.version_info >= (3, 14) else 2
FROZEN_BY_PYTHON = 1000

_kept: list[object] = []


def keep_gpu_objects() -> None:
    """Moves all that was inherited to the oldest generation, so that only a full collection has to search it."""
    program_has_frozen = gc.get_freeze_count() > FROZEN_BY_PYTHON
    gc.freeze()
    if not program_has_frozen:
        gc.unfreeze()
        gc.callbacks.append(_before_collection)


def _before_collection(phase: str, info: dict[str, int]) -> None:
    if info["generation"] >= FULL_COLLECTION and not _kept:
        with report.harmless("keeping the parent's GPU objects"):
            objects = gc.get_objects()
            kinds = set(filter(_frees_gpu_memory, set(map(type, objects))))
            _kept.extend([kinds, *itertools.compress(objects, map(kinds.__contains__, map(type, objects)))])
            _kept[:] = [each for each in _kept if not origin.is_instance(each, "torch", "Tensor") or _on_gpu(each)]


def _on_gpu(tensor: object) -> bool:
    return bool(sys.modules["torch"].Tensor.is_cuda.__get__(tensor))


def _frees_gpu_memory(kind: type) -> bool:
    for cls in kind.__mro__:
        names = getattr(getattr(vars(cls).get("__del__"), "__code__", None), "co_names", ())
        if cls.__name__ in ("TensorBase", "_TensorBase") or str(cls.__module__).startswith(GPU_CLASSES):
            return True
        if any(name[:2] == "cu" and "Free" in name or name.startswith(("cuStream", "cuEvent")) for name in names):
            return True
    return False
