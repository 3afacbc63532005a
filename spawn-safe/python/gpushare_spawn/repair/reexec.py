"""Replaces a forked child's interpreter with a new one, in which CUDA can start.

`exec` keeps the process: its id, parent, descriptors and user. Until the new interpreter has loaded the state and
replayed the journal, a fork of the old one waits. If either goes wrong, that fork carries on as if nothing was tried.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import functools
import os
import pickle
import signal
import socket
import sys
from multiprocessing import popen_fork, util
from typing import Any, NoReturn

from .. import origin, report
from ..hooks import queries
from . import inspection, replay
from .spare import Refusal, Spare

PR_SET_PDEATHSIG = 1
HASH_SECRET_BYTES = 24
ENTRY = "import sys; sys.path[:] = [%r, *filter(None, sys.path)]; import %s as reexec; reexec.main(*%r)"


def replace_interpreter(spare: Spare, descriptors: dict[int, Any], record: Any, line: str) -> NoReturn:
    """Raises, with the reason, in the process that is to carry on as a fork."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True), theirs.setblocking(True)  # type: ignore[func-returns-value]
    # Python's fork handlers could wait for a lock that the program holds at this point.
    fallback = ctypes.PyDLL(None).fork()
    if fallback < 0:
        raise Refusal("no process could be started")
    if fallback == 0:
        ours.close()
        spare.pid = 0  # Not this process's child.
        _wait_as_fallback(theirs, pickle.dumps((record, line)))
    try:
        channels = _restore_descriptors(descriptors, [ours.fileno(), spare.channel])
        # Its handlers are not there until the state has been loaded.
        handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
        signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        private = [number for number, (_, is_inheritable) in descriptors.items() if not is_inheritable]
        python, arguments = origin.interpreter(), (*channels, fallback, spare.pid, private)
        os.execve(python, [python, *_flags(), "-c", ENTRY % (origin.OURS, __name__, arguments)], _environment())
    except Exception as error:
        _stand_in_for(fallback, ours.fileno(), f"no new interpreter could start ({error})")


def _wait_as_fallback(channel: socket.socket, message: bytes) -> NoReturn:
    reason, libc = b"", ctypes.CDLL(None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        with channel:
            with contextlib.suppress(BrokenPipeError):  # It has given up already, and its reason is waiting.
                channel.sendall(message)
            reason = channel.recv(1000)
    finally:
        if not reason:
            os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    inspection.take_over()
    raise Refusal(reason.decode(errors="replace"))


def _flags() -> list[str]:
    flags: list[str] = util._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if "dev" in flags:  # It would replace the allocator, through which the preload library sets the hash secret.
        del flags[flags.index("dev") - 1 : flags.index("dev") + 1]
    return flags + ["-u"] * getattr(sys.__stdout__, "write_through", False)


def _environment() -> dict[str, str]:
    secret = bytes((ctypes.c_char * HASH_SECRET_BYTES).in_dll(ctypes.pythonapi, "_Py_HashSecret"))
    kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONMALLOC", "PYTHONDEVMODE")}
    return {**kept, "PYTHONHASHSEED": "random" if any(secret) else "0", "GPUSHARE_HASH_SECRET": secret.hex()}


def _restore_descriptors(descriptors: dict[int, Any], channels: list[int]) -> list[int]:
    """Lets those of the checkpoint survive `exec`, and no others. One that was closed since is closed in the replay."""
    now, null = inspection.descriptors(), os.open(os.devnull, os.O_RDWR)
    channels = [fcntl.fcntl(each, fcntl.F_DUPFD, max(descriptors) + 1) for each in channels]
    for number in {*now, *descriptors}:
        target = descriptors.get(number, [None])[0]
        if target and (now.get(number, [None])[0] != target or target.startswith("/dev/nvidia")):
            os.dup2(null, number)
        os.set_inheritable(number, target is not None)
    return channels


def main(fallback_channel: int, spare_channel: int, fallback: int, spare: int, private: list[int]) -> NoReturn:
    """The new interpreter's whole program."""
    give_up = functools.partial(_stand_in_for, fallback, fallback_channel)
    try:
        from .state import snapshot

        for number in (fallback_channel, *private):
            os.set_inheritable(number, False)
        with open(fallback_channel, "rb", closefd=False) as stream:
            record, line = pickle.load(stream)
        with open(spare_channel, "rb") as stream:
            work, left_behind = snapshot.restore(stream)
    except BaseException as error:
        give_up(f"its state did not load ({error!r})")
    queries.reap(spare)

    def caught_up() -> None:
        os.close(fallback_channel)
        queries.reap(fallback)
        if line:
            report.say(f"{line}{'. Not carried: ' if left_behind else ''}{', '.join(sorted(set(left_behind)))}.")

    replay.start(record, caught_up, give_up)
    # The end of a forked child, on each version of Python.
    runs_atexit, code = hasattr(popen_fork, "atexit"), 1
    try:
        if runs_atexit:
            atexit._clear()
            atexit.register(util._exit_function)  # type: ignore[attr-defined]
        code = work()
        replay.give_up("a replay of its start ended early")
    finally:
        if runs_atexit:
            atexit._run_exitfuncs()
        os._exit(code)


def _stand_in_for(fallback: int, channel: int, reason: str) -> NoReturn:
    """The parent knows only our id, so we pass signals on to the fallback and exit as it does."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: os.kill(fallback, number))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    inspection.release_locks()
    os.write(channel, reason.encode(errors="replace")[:1000])
    os.closerange(0, max(inspection.descriptors()) + 1)
    _, status = os.waitpid(fallback, 0)
    if os.WIFSIGNALED(status):
        with contextlib.suppress(OSError):
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))
