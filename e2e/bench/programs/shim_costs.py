"""Measurements in a pod that need no model."""

import ctypes
import os
import subprocess
import sys
import time


def load_ms() -> float:
    """What loading the shim adds to this process's start of CUDA."""
    ctypes.CDLL("libcuda.so.1")
    start = ctypes.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection
    del os.environ["GPUSHARE_START_SOCKET"]
    began = time.perf_counter()
    start()
    return 1000 * (time.perf_counter() - began)


def load_ms_after_importing(module: str) -> float:
    """In a new process. The shim reads the tables of every library that has been loaded."""
    return float(subprocess.check_output([sys.executable, __file__, module]))


def duty_cycle(percent: int, period: float, seconds: float) -> float:
    """Keeps a kernel running for that part of each period. Returns the seconds for which one ran."""
    from gpu import Gpu

    gpu, periods, busy = Gpu(), round(seconds / period), period * percent / 100
    began = time.monotonic()
    for number in range(periods):
        time.sleep(max(0, began + number * period - time.monotonic()))
        gpu.launch_long(busy)
        gpu.synchronize()
    # The last samples are reported once the process is idle.
    time.sleep(2)
    return periods * busy


if __name__ == "__main__":
    __import__(sys.argv[1])
    print(load_ms())
