"""What a scenario's snippet has at hand. This folder is /programs in the workload image."""

import json
import os
import signal
import sys
import time

import neighbours
from gpu import CudaError, Gpu, call, report

__all__ = [
    "CudaError",
    "Gpu",
    "call",
    "idle",
    "json",
    "neighbours",
    "os",
    "report",
    "signal",
    "sys",
    "time",
    "wait_for_file",
]


def idle() -> None:
    """Waits until the pod is deleted."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        signal.pause()


def wait_for_file(path: str) -> None:
    """Waits until the test has called `Pod.touch`."""
    while not os.path.exists(path):
        time.sleep(0.05)
