"""Pods that behave badly for as long as they run, and one that only wants its share. Each reports lines of JSON."""

from __future__ import annotations

import itertools
import os
import signal
import sys
import time
from collections.abc import Callable

from gpu import CudaError, Gpu, report


def _fork(work: Callable[[], object]) -> int:
    """The child exits with 0, or with 1 after a CUDA error."""
    if pid := os.fork():
        return pid
    try:
        work()
    except CudaError as error:
        report(failed=str(error), code=error.code, at=time.time())
        os._exit(1)
    os._exit(0)


def _exit_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def allocate_and_free(mib: int) -> None:
    """Takes and frees memory four times a second."""
    _exit_on_sigterm()
    gpu = Gpu()
    for tried in itertools.count(1):
        try:
            address = gpu.allocate(mib)
            time.sleep(0.1)
            gpu.free(address)
        except CudaError as error:
            report(failed=str(error), code=error.code, at=time.time())
            if error.code != 2:
                raise
        if tried % 4 == 1:
            report(tried=tried)
        time.sleep(0.15)


def short_processes(count: int, mib: int = 3000) -> None:
    """Runs processes one after another. Each takes most of the share for 0.7 s, and exits."""

    def work() -> None:
        Gpu().allocate(mib)
        time.sleep(0.7)

    _exit_on_sigterm()
    began = time.monotonic()
    failures = sum(os.waitpid(_fork(work), 0)[1] != 0 for _ in range(count))
    report(failures=failures, seconds_each=round((time.monotonic() - began) / count, 2))


def overrun(mib: int = 3072) -> None:
    """Keeps three workers that each take most of the share, and replaces each that is killed."""

    def work() -> None:
        gpu = Gpu()
        while not gpu.can_allocate(mib):
            time.sleep(0.1)
        signal.pause()

    _exit_on_sigterm()
    report(began=time.time())
    for _ in range(3):
        _fork(work)
    while True:
        os.wait()
        _fork(work)


def fault_after(seconds: float) -> None:
    """Works for a while, and then makes an illegal access."""
    _exit_on_sigterm()
    gpu = Gpu()
    gpu.compute()
    report(**gpu.identify())
    time.sleep(seconds)
    gpu.illegal_access()


def many_contexts(count: int) -> None:
    """Starts that many CUDA processes at once."""

    def work() -> None:
        Gpu().compute()
        report(context=os.getpid())
        signal.pause()

    _exit_on_sigterm()
    for _ in range(count):
        _fork(work)
    for ended in range(1, count + 1):
        os.wait()
        report(ended=ended)
