"""What the package says, and how it keeps its own errors from the program."""

from __future__ import annotations

import os
from os import write  # Not the hook that a checkpoint puts in its place.

bytes_written = 0
_said: set[str] = set()


def say(text: str) -> None:
    """Writes one line to the container's log, wherever the program has pointed `sys.stderr`."""
    global bytes_written
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    try:
        bytes_written += write(2, f"gpushare: {line}\n".encode(errors="replace"))
    except OSError:
        return


def say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        say(text)


def verbose(text: str) -> None:
    if os.environ.get("GPUSHARE_PYTHON_VERBOSE") == "1":
        say(text)


def skipped(what: str, error: Exception) -> None:
    verbose(f"skipped {what}: {error!r}")


class harmless:
    """A block whose failure leaves the program as it would be without us."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            skipped(self.what, error)
        return isinstance(error, Exception)
