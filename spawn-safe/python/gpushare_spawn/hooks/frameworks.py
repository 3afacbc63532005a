"""What each framework needs: a clean parent when it is only asked, and a note of where it starts CUDA and fails."""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any, Callable

from . import cuda, queries


def torch_cuda(module: Any) -> None:
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    module._lazy_call(cuda.note_start)
    if module._is_compiled():
        _answer_from_driver(module, "get_device_capability", lambda name, major, minor: (major, minor))
        _answer_from_driver(module, "get_device_name", lambda name, major, minor: name)


def _answer_from_driver(module: Any, name: str, pick: Callable[..., Any]) -> None:
    real = getattr(module, name)

    @functools.wraps(real)
    def question(device: Any = None) -> Any:
        is_first = str(device) in ("None", "0", "cuda", "cuda:0")
        devices = queries.ask_elsewhere(f"{__package__}.ctypes_driver", "describe_devices") if is_first else None
        return pick(*devices[0]) if devices else real(device)

    setattr(module, name, question)


def numba_cuda(module: Any) -> None:
    driver = sys.modules["numba.cuda.cudadrv.driver"].Driver
    real = driver.ensure_initialized
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    # Numba marks its driver as started before it starts it, so a second thread would run ahead.
    @functools.wraps(real)
    def ensure_initialized(self: Any) -> None:
        with lock:
            if not self.is_initialized:
                cuda.note_start()
            real(self)

    driver.ensure_initialized = ensure_initialized
    _ask_elsewhere(module, "is_available")


def cupy(module: Any) -> None:
    _ask_elsewhere(module.cuda.runtime, "getDeviceCount")
    on_first_allocation(module, cuda.note_start)


def on_first_allocation(cupy: Any, action: Callable[[], None]) -> None:
    """CuPy is compiled throughout; its allocator is the one place where it calls back."""
    real = cupy.cuda.get_allocator()
    pending = [action]

    def allocate(size: int) -> Any:
        if cupy.cuda.get_allocator() is allocate:
            cupy.cuda.set_allocator(real)
        while pending:
            pending.pop()()
        return real(size)

    cupy.cuda.set_allocator(allocate)


def jax(module: Any) -> None:
    _call_first(module, "make_c_api_client", cuda.note_start)


def tensorflow(module: Any) -> None:
    _call_first(module.Context, "_initialize_physical_devices", cuda.note_start)


def watch_errors(module: Any) -> None:
    """In a child forked after CUDA had started: notices the framework's failure before the program sees it."""
    if module.__name__ == "torch.cuda":
        _call_first(module, "_lazy_init", cuda.note_failure)
        errors = [getattr(sys.modules["torch"], "AcceleratorError", None)]
    elif module.__name__ == "cupy":
        errors = [module.cuda.runtime.CUDARuntimeError, module.cuda.driver.CUDADriverError]
    else:
        errors = [module.cudadrv.error.CudaDriverError, module.cudadrv.error.CudaSupportError]
    for error in filter(None, errors):
        _call_first(error, "__init__", cuda.note_failure)


def _call_first(owner: Any, name: str, action: Callable[[], None]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        action()
        return real(*arguments, **options)

    setattr(owner, name, wrapper)


def _ask_elsewhere(owner: Any, name: str) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def question() -> Any:
        answer = queries.ask_elsewhere(owner.__name__, name, real)
        if not answer:
            cuda.note_start()
        return answer or real()

    setattr(owner, name, question)
