"""A paused copy of a child. Asked to, it pickles the state that the child had when the copy was made.

The pickling therefore never touches the child itself. The copy gives up every descriptor, so that it keeps no pipe open
and can write to nothing, and it exits when the child does.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import marshal
import os
import signal
import socket
import sys
from typing import Any, BinaryIO, Callable, NoReturn

from .. import origin
from ..hooks import queries

SYS_CLONE, PR_SET_NAME, NAME = 56, 15, b"gpushare-spare"

_libc = ctypes.PyDLL(None)


class Refusal(Exception):
    """The child cannot be restarted, and the text says why."""

    is_final = True


class Spare:
    def __init__(self, launch: Any, work: Callable[[], Any]) -> None:
        ours, theirs = (end.detach() for end in socket.socketpair())
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # A bare `clone` runs none of the program's fork handlers, and its `wait` and SIGCHLD never show the copy.
        is_alone = len(sys._current_frames()) == 1
        random_state = None if is_alone or "random" not in sys.modules else sys.modules["random"].getstate()
        self.pid = _libc.syscall(SYS_CLONE, None, None, None, None, None) if is_alone else queries.fork()
        if self.pid == 0:
            if random_state:
                sys.modules["random"].setstate(random_state)
            _serve(theirs, launch, work, mask)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # Out of the way of the numbers that the program will get.
        self.channel = fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, min(os.sysconf("SC_OPEN_MAX") - 16, 1000))
        os.close(ours), os.close(theirs)  # type: ignore[func-returns-value]

    def take_snapshot(self, needed: set[tuple[int, str]], program: origin.Program, is_guess: bool) -> None:
        """Raises if the state cannot be carried. Otherwise the spare sends it next."""
        os.set_blocking(self.channel, True)
        with open(self.channel, "wb", closefd=False) as request:
            request.write(b"\0" + marshal.dumps((needed, program.adopted, is_guess)))
        with open(self.channel, "rb", 0, closefd=False) as answer:
            reason = answer.readline().decode(errors="replace")
        if reason != "\n":
            refusal = Refusal(reason.strip() or "its state could not be read")
            refusal.is_final = not reason
            os.set_blocking(self.channel, False)
            raise refusal

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.channel)
            if self.pid > 0:
                os.kill(self.pid, signal.SIGKILL)
                queries.reap(self.pid)


def _serve(channel: int, launch: Any, work: Callable[[], Any], mask: Any) -> NoReturn:
    try:
        _libc.prctl(PR_SET_NAME, NAME)
        files, null = {}, os.open(os.devnull, os.O_RDWR)
        for number in set(map(int, os.listdir("/proc/self/fd"))) - {
            channel,
            null,
            launch.transfer and launch.transfer.fd,
        }:
            with contextlib.suppress(OSError):
                files[number] = os.fstat(number)
                os.dup2(null, number)
        os.set_blocking(channel, True)
        with open(channel, "rb") as requests, open(channel, "wb", closefd=False) as answers:
            _answer(requests, answers, launch, work, files, mask)
    finally:
        os._exit(0)


def _answer(requests: BinaryIO, answers: BinaryIO, launch: Any, work: Callable[[], Any], files: Any, mask: Any) -> None:
    has_had_signal, resume = False, None
    for first in iter(lambda: requests.read(1), b""):
        if first != b"\0":  # Python writes here the number of each signal that the child handles.
            has_had_signal = True
            continue
        needed, launch.program.adopted, is_guess = marshal.load(requests)
        try:
            from .state import descriptors, snapshot

            descriptors.inherited.update(files)
            if has_had_signal:
                raise RuntimeError("before its first CUDA call it handled a signal")
            origin.interpreter()
            resume = resume or work()
            chunks = snapshot.take(resume, launch, needed, is_guess, mask)
        except Exception as error:
            answers.write(f"{' '.join((str(error) or repr(error)).split())}\n".encode(errors="replace"))
            answers.flush()
        else:
            answers.writelines([b"\n", *chunks])
            return


def reap_orphans() -> None:
    """The spare of a child that was killed falls to PID 1, which in a container is often the program itself."""
    for pid in filter(str.isdigit, os.listdir("/proc")) if os.getpid() == 1 else ():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
            if status.read().split()[1:4] == [b"(%s)" % NAME, b"Z", b"1"]:
                queries.reap(int(pid))
