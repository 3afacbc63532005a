"""Waiting for a condition, never for a time."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from .api import ApiError

T = TypeVar("T")

# Generous: it is reached only when a test fails. The second variable is the name that release 0.1 documented.
TIMEOUT = float(os.environ.get("GPUSHARE_TIMEOUT") or os.environ.get("GPUSHARE_PATIENCE") or 180)


class StopWaiting(Exception):
    """Raised by a condition that can no longer come true, so that `wait_for` fails at once."""


def wait_for(check: Callable[[], T | None], what: str = "", seconds: float = TIMEOUT) -> T:
    """The first true value of `check`. A failed assertion, a missing key and an API error all mean "not yet"."""
    __tracebackhide__ = True
    began = time.monotonic()
    while True:
        try:
            if value := check():
                return value
            last = repr(value)
        except (AssertionError, LookupError, ApiError) as error:
            last = f"{type(error).__name__}: {error}"
        waited = time.monotonic() - began
        if waited > seconds:
            raise AssertionError(f"waited {waited:.0f} s for {what or 'a condition'}; last seen: {last}")
        time.sleep(min(0.1 + waited / 4, 0.5))


def stays(check: Callable[[], object], what: str, seconds: float = 3) -> None:
    """Asserts that `check` is true throughout `seconds`: for showing that something does not happen."""
    __tracebackhide__ = True
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert check(), f"no longer true: {what}"
        time.sleep(0.25)
