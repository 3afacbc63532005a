"""Replaces a forked child's interpreter with a fresh one, in which CUDA can start.

`exec` keeps the process: its id, parent, descriptors, user, directory and environment. Until the new interpreter has
loaded the child's state, a spare fork stands by; if loading fails, the spare carries on as if nothing had been tried.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import signal
import socket
import sys
import warnings
from multiprocessing import popen_fork, util
from typing import Any, NoReturn

from . import origin

PR_SET_PDEATHSIG = 1
ENTRY = "import sys; sys.path[:] = [%r, *filter(None, sys.path)]; import gpushare_spawn.renewal as r; r.arrive(*%r)"


def replace_interpreter(state: list[bytes]) -> NoReturn:
    """Raises, with the reason, in whichever process is to carry on as a fork."""
    python = origin.interpreter()
    util._flush_std_streams()  # type: ignore[attr-defined]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(True)
        theirs.setblocking(True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            spare = os.fork()
        if spare == 0:
            ours.close()
            _stand_by(theirs, state)
        theirs.close()
        private = _keep_descriptors()
        flags = util._args_from_interpreter_flags()  # type: ignore[attr-defined]
        flags += ["-u"] if getattr(sys.__stdout__, "write_through", False) else []
        try:
            os.execv(python, [python, *flags, "-c", ENTRY % (origin.OURS, (ours.fileno(), spare, private))])
        finally:
            os.kill(spare, signal.SIGKILL)
            _set_private(private)
            os.waitpid(spare, 0)


def _stand_by(channel: socket.socket, state: list[bytes]) -> NoReturn:
    failure = b""
    try:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        for chunk in state:
            channel.sendall(chunk)
        channel.shutdown(socket.SHUT_WR)
        failure = channel.recv(1000)
    finally:
        if not failure:
            os._exit(0)
    util._run_after_forkers()  # type: ignore[attr-defined]
    raise RuntimeError(f"its state did not load ({failure.decode(errors='replace')})")


def _descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd")]


def _keep_descriptors() -> list[int]:
    """Lets every descriptor but the driver's survive `exec`. Returns those that would not have."""
    private = []
    for number in _descriptors():
        with contextlib.suppress(OSError):
            if not os.get_inheritable(number) and not os.readlink(f"/proc/self/fd/{number}").startswith("/dev/nvidia"):
                os.set_inheritable(number, True)
                private.append(number)
    return private


def _set_private(numbers: list[int]) -> None:
    for number in numbers:
        os.set_inheritable(number, False)


def arrive(channel_number: int, spare: int, private: list[int]) -> NoReturn:
    """The fresh interpreter's whole program."""
    _set_private(private)
    with socket.socket(fileno=channel_number) as channel:
        try:
            from . import snapshot

            with channel.makefile("rb") as stream:
                work = snapshot.restore(stream.read())
        except BaseException as error:
            channel.sendall(repr(error).encode(errors="replace")[:1000])
            _stand_in_for(spare)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(spare, 0)
    # The end of a forked child, on each version of Python.
    runs_atexit = hasattr(popen_fork, "atexit")
    code = 1
    try:
        if runs_atexit:
            atexit._clear()
            atexit.register(util._exit_function)  # type: ignore[attr-defined]
        code = work()
    finally:
        if runs_atexit:
            atexit._run_exitfuncs()
        os._exit(code)


def _stand_in_for(spare: int) -> NoReturn:
    """The parent knows only our id, so we pass signals on to the spare and end as it does."""

    def forward(number: int, _: Any) -> None:
        os.kill(spare, number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, forward)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.closerange(0, max(_descriptors()) + 1)
    _, status = os.waitpid(spare, 0)
    if os.WIFSIGNALED(status):
        with contextlib.suppress(OSError):
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))
