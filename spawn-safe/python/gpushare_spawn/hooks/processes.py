"""Hooks into `multiprocessing` and its fork `multiprocess`, for children whose start method is the default."""

from __future__ import annotations

import functools
import sys

from .. import MODE, call, origin, report
from . import cuda

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LAUNCH = "_gpushare_launch"


def install(context: Any) -> None:
    _wrap_bootstrap(context.process.BaseProcess)
    default = context._default_context
    if MODE == "always":
        default._default_context = context._concrete_contexts["spawn"]
        return
    real = default._default_context.Process
    # Python's own class is also that of a program which names its start method, so the default gets a subclass. It has
    # the real one's name, which is part of every process's. Without a start method, its children keep ours.
    members = {"_start_method": None, "_Popen": staticmethod(functools.partial(_start, real))}
    members.update(__module__=context.__name__, __qualname__="_DefaultProcess")  # type: ignore[call-overload]
    context._DefaultProcess = type(real.__name__, (real,), members)
    default._default_context = type(default._default_context)()
    default._default_context.Process = context._DefaultProcess


def _start(real: Any, process: Any) -> Any:
    """In the parent."""
    launch: Any = None
    if real._start_method != "fork":
        setattr(process, LAUNCH, None)  # Only the fork server's child can tell what it has inherited.
    elif call("hooks.cuda.started"):
        launch = call("repair.children.Launch", process)
        setattr(process, LAUNCH, launch)
    try:
        return real._Popen(process)
    finally:
        vars(process).pop(LAUNCH, None)
        if launch is not None:
            with report.harmless("offering GPU data"):
                launch.in_parent()


def _wrap_bootstrap(base: Any) -> None:
    real = base._bootstrap

    @functools.wraps(real)
    def _bootstrap(self: Any, parent_sentinel: int | None = None) -> Any:
        if LAUNCH in vars(self):
            launch = vars(self).pop(LAUNCH)
            if cuda.inherited:
                call("repair.children.in_child", self, launch, parent_sentinel)
        try:
            return real(self, parent_sentinel)
        finally:
            if f"{origin.package_of(__name__)}.hooks.tensors" in sys.modules:
                call("hooks.tensors.let_go", self)

    base._bootstrap = _bootstrap
