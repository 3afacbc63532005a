"""Whether CUDA has started in this process or the one it was forked from, and the line that explains a failure."""

from __future__ import annotations

import os
import sys

from . import HOOKS, call, origin, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# By the module that forks.
CURES = {
    "gunicorn.arbiter": "Remove --preload (preload_app), or start CUDA only in the workers",
    "billiard.popen_fork": "Run Celery with --pool=threads or --pool=solo, or start CUDA only in tasks",
}
ASK = (
    "import importlib, os, sys; sys.path[:] = %r; os.write(1, b'%%d' %% importlib.import_module(%r).%s()); os._exit(0)"
)

inherited = False
"""This process was forked after CUDA had started, so CUDA cannot work in it."""
context = 0
"""The context that was last current at a fork."""
started_at = ""
obstacle = ""
"""Why this child, which needs the GPU, could not be given a fresh interpreter."""

_get_current: Any = None
_forking_after_start = False
_forked_by = ""
_explained = False


def started() -> bool:
    """Asks the driver, without loading or starting it."""
    return inherited or _current_context() is not None


def _current_context() -> int | None:
    global _get_current
    if "ctypes" not in sys.modules:
        with open("/proc/self/maps", "rb") as maps:
            if b"/libcuda.so" not in maps.read():
                return None
    import ctypes

    if _get_current is None:
        try:
            driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        except OSError:
            return None
        _get_current = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("cuCtxGetCurrent", driver))
    current = ctypes.c_void_p()
    return (current.value or 0) if _get_current(ctypes.byref(current)) == 0 else None


def note_start() -> None:
    """A framework is about to start CUDA, or just has."""
    global started_at
    with report.harmless("noting where CUDA starts"):
        if not started_at and not inherited:
            started_at = origin.calling_line()


def before_fork() -> None:
    global _forking_after_start, _forked_by, context
    if inherited:
        return
    current = _current_context()
    _forking_after_start, context = current is not None, current or context
    callers = (
        frame for frame in origin.frames(sys._getframe()) if not frame.f_code.co_filename.startswith(origin.OURS)
    )
    _forked_by = next((frame.f_globals.get("__name__", "") for frame in callers), "")
    # Left to its workers, the cause would show only once requests fail.
    if _forking_after_start and _forked_by == "gunicorn.arbiter" and not _explained:
        _explain("so gunicorn's workers cannot use the GPU")


def after_fork() -> None:
    global inherited, _explained, obstacle
    _explained, obstacle = False, ""
    if _forking_after_start and not inherited:
        inherited = True
        for name in ("torch.cuda", "numba.cuda", "cupy"):
            if name in sys.modules:
                call("frameworks.watch_errors", sys.modules[name])
            else:
                HOOKS[name].append("frameworks.watch_errors")


def note_failure() -> None:
    """A CUDA call has failed here."""
    with report.harmless("explaining a failure"):
        if inherited and not _explained:
            _explain(f"so the forked process {os.getpid()} cannot use the GPU")


def _explain(consequence: str) -> None:
    global _explained
    _explained = True
    cure = CURES.get(_forked_by, 'Start CUDA only after the fork, or use multiprocessing\'s "spawn" start method')
    place = f"at {started_at}" if started_at else "by native code"
    why_not = f" It could not be spawned instead: {obstacle}." if obstacle else ""
    report.say(f"CUDA was started {place}, before a fork, {consequence}.{why_not} {cure}.")


def ask_elsewhere(question: Callable[[], int], module: str, name: str) -> int | None:
    """Has another process answer `module.name()`, which would start CUDA. None where the caller must ask by itself."""
    import select

    with report.harmless("asking about CUDA in another process"):
        if started():
            return None
        reader, writer = os.pipe()
        with open(reader, "rb", 0) as answers:
            with open(writer, "wb", 0):
                # A fork could inherit a lock that another thread holds, or wait for one in a library's fork handler.
                is_alone = len(sys._current_frames()) == 1
                pid = _ask_a_fork(question, writer) if is_alone else _ask_a_new_python(module, name, writer)
            ready = select.poll()
            ready.register(answers, select.POLLIN)
            if not ready.poll(60_000):
                os.kill(pid, 9)
            answer = answers.read(32)
        with report.harmless("waiting for that process"):  # The program may reap children by itself.
            os.waitpid(pid, 0)
        if answer:
            report.verbose(f"answered {origin.calling_line()} without starting CUDA")
            return int(answer)
    return None


def _ask_a_fork(question: Callable[[], int], writer: int) -> int:
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pid = os.fork()
    if pid == 0:
        try:
            os.write(writer, b"%d" % question())
        finally:
            os._exit(0)
    return pid


def _ask_a_new_python(module: str, name: str, writer: int) -> int:
    path = [origin.OURS, *(entry for entry in sys.path if type(entry) is str)]
    command = [origin.interpreter(), "-I", "-c", ASK % (path, module, name)]
    streams = [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    return os.posix_spawn(command[0], command, os.environ, file_actions=streams)
