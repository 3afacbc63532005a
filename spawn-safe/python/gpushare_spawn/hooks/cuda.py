"""Whether CUDA has started in this process or the one it was forked from, and the line that explains a failure."""

from __future__ import annotations

import os
import sys

from .. import HOOKS, call, origin, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

USE_SPAWN = 'Start CUDA only after the fork, or use multiprocessing\'s "spawn" start method'
# By the package that forks.
CURES = {
    "gunicorn": "Remove --preload (preload_app), or start CUDA only in the workers",
    "uwsgi": "Run uWSGI with --lazy-apps, or start CUDA only in the workers",
    "billiard": "Run Celery with --pool=threads or --pool=solo, or start CUDA only in tasks",
    "rq": "Run RQ with --worker-class rq.worker.SimpleWorker, or start CUDA only in jobs",
    "pebble": 'Give Pebble context=multiprocessing.get_context("spawn"), or start CUDA only after the fork',
    "mpire": 'Give WorkerPool start_method="spawn", or start CUDA only after the fork',
    "joblib": 'Give joblib backend="loky", or start CUDA only after the fork',
    "multiprocess": 'Call multiprocess.set_start_method("spawn") first, or start CUDA only after the fork',
}

inherited = False
"""This process was forked after CUDA had started, so CUDA cannot work in it."""
context = 0
"""The context that was last current at a fork."""
started_at = ""
cure = USE_SPAWN
repair: Callable[[], str] | None = None
"""In a child that can be restarted: does so, or returns why it could not."""

_get_current: Any = None
_forking_after_start = False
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
            # uWSGI forks in C, with no word to Python.
            uwsgi = sys.modules.get("uwsgi")
            if uwsgi and uwsgi.worker_id() == 0 and (uwsgi.masterpid() or uwsgi.numproc > 1):
                _explain("so uWSGI's workers cannot use the GPU.", CURES["uwsgi"])


def before_fork() -> None:
    global _forking_after_start, context, cure
    if inherited:
        return
    current = _current_context()
    _forking_after_start, context = current is not None, current or context
    if _forking_after_start:
        from . import garbage  # noqa: F401  Once here, and not in each child.

        _load_unwinder()
        callers = [frame.f_globals.get("__name__") for frame in origin.frames(sys._getframe())]
        forker = next((name for name in callers if origin.package_of(name) != origin.package_of(__name__)), "")
        # These servers are also below every fork that the program's own code makes in their workers.
        packages = {origin.package_of(name) for name in callers} - {"gunicorn", "billiard", "rq"}
        cure = next((CURES[name] for name in CURES if name in packages or name == origin.package_of(forker)), USE_SPAWN)
        # Left to its workers, the cause would show only once requests fail.
        if forker == "gunicorn.arbiter" and not _explained:
            _explain("so gunicorn's workers cannot use the GPU.", cure)


def _load_unwinder() -> None:
    """Before Python 3.10, the first thread to exit has glibc load this library, without the GIL.

    A child that is forked at that moment dies in its next `dlopen`, and our code in the child makes such calls.
    """
    if sys.version_info < (3, 10):
        import contextlib
        import ctypes

        with contextlib.suppress(OSError):
            ctypes.CDLL("libgcc_s.so.1")


def after_fork() -> None:
    global inherited, _explained, repair
    _explained, repair = False, None
    if _forking_after_start and not inherited:
        inherited = True
        call("hooks.garbage.keep_gpu_objects")
        for name in ("torch.cuda", "numba.cuda", "cupy"):
            if origin.loaded(name):
                call("hooks.frameworks.watch_errors", sys.modules[name])
            else:
                HOOKS[name].append("hooks.frameworks.watch_errors")


def note_failure() -> None:
    """A CUDA call is failing here. Returns only if the process cannot be restarted."""
    with report.harmless("handling a failure"):
        obstacle = f" It could not be restarted: {repair()}." if repair else ""
        if inherited and not _explained:
            _explain(f"so the forked process {os.getpid()} cannot use the GPU.{obstacle}", cure)


def _explain(consequence: str, advice: str) -> None:
    global _explained
    _explained = True
    place = f"at {started_at}" if started_at else "by native code"
    report.say(f"CUDA was started {place}, before a fork, {consequence} {advice}.")
