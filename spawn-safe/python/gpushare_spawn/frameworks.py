"""What each framework needs: a clean parent when it is only asked, and a note of where it starts CUDA and fails."""

from __future__ import annotations

import functools
import os
import sys
import threading

from . import cuda

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


def torch_cuda(module: Any) -> None:
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    module._lazy_call(cuda.note_start)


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
    _ask_elsewhere(module, "is_available", bool)


def cupy(module: Any) -> None:
    _ask_elsewhere(module.cuda.runtime, "getDeviceCount", int)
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
    """In a child forked after CUDA had started: notices the framework's failure, even if the program catches it."""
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


def _ask_elsewhere(owner: Any, name: str, kind: type[int]) -> None:
    real = getattr(owner, name)
    answers: dict[str | None, int | None] = {}

    @functools.wraps(real)
    def question() -> Any:
        if not cuda.started():
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            if visible not in answers:
                answers[visible] = cuda.ask_elsewhere(real, owner.__name__, name)
            answer = answers[visible]
            if answer:
                return kind(answer)
            cuda.note_start()
        return real()

    setattr(owner, name, question)
