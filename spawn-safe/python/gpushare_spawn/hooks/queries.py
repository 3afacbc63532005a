"""Answers a question about the GPU in a short-lived process, so that CUDA does not start in one that may fork."""

from __future__ import annotations

import marshal
import os
import select
import sys
import warnings
from typing import Any, Callable

from .. import origin, report
from . import cuda

ASK = """import importlib, marshal, os, sys
sys.path[:] = %r
os.write(1, marshal.dumps(importlib.import_module(%r).%s()))
os._exit(0)"""

_answers: dict[tuple[str, str, str | None], Any] = {}


def ask_elsewhere(module: str, name: str, function: Callable[[], Any] | None = None) -> Any:
    """Has another process answer `module.name()`, which would start CUDA. None where the caller must ask by itself.

    Given the `function`, a fork can answer, which saves importing the module again.
    """
    key = module, name, os.environ.get("CUDA_VISIBLE_DEVICES")
    with report.harmless("asking about CUDA in another process"):
        if cuda.started():
            return None
        if key not in _answers:
            reader, writer = os.pipe()
            with open(reader, "rb", 0) as answers:
                with open(writer, "wb", 0):
                    # A fork could inherit a lock that another thread holds, or wait for one in a fork handler.
                    is_alone = len(sys._current_frames()) == 1
                    pid = _ask_a_fork(function, writer) if function and is_alone else _ask_python(module, name, writer)
                ready = select.poll()
                ready.register(answers, select.POLLIN)
                if not ready.poll(60_000):
                    os.kill(pid, 9)
                answer = answers.read(4096)
            _answers[key] = marshal.loads(answer) if answer else None
            report.verbose(f"answered {origin.calling_line()} without starting CUDA")
            reap(pid)
    return _answers.get(key)


def _ask_a_fork(function: Callable[[], Any], writer: int) -> int:
    pid = fork()
    if pid == 0:
        try:
            os.write(writer, marshal.dumps(function()))
        finally:
            os._exit(0)
    return pid


def _ask_python(module: str, name: str, writer: int) -> int:
    path = [origin.OURS, *(entry for entry in sys.path if type(entry) is str)]
    command = [origin.interpreter(), "-I", "-c", ASK % (path, module, name)]
    streams = [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    return os.posix_spawn(command[0], command, os.environ, file_actions=streams)


def fork() -> int:
    """Without Python's warning about threads, which the program has done nothing to earn."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def reap(pid: int) -> None:
    try:
        os.waitpid(pid, 0x40000000)  # __WALL: also a child that sends no SIGCHLD.
    except ChildProcessError:  # The program reaps children by itself.
        return
