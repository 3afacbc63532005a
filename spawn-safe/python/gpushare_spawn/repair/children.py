"""Decides for each child of a process that has started CUDA: it restarts now, takes a checkpoint, or is left alone."""

from __future__ import annotations

import _multiprocessing
import functools
import importlib
import os
import sys
from typing import Any, Callable, Iterable

from .. import MODE, origin, report
from ..hooks import cuda
from . import checkpoint, journal, pools, spare
from .analysis import gpu_hints
from .analysis.calls import Analysis, analyse
from .analysis.gpu_hints import Effect, Need
from .analysis.interpreter import UNKNOWN
from .checkpoint import Checkpoint
from .state import gpu_transfer

LOADER_LOOP = ("torch.utils.data._utils.worker", "_worker_loop")
REASONS = {
    Need.NONE: "nothing in its work leads to the GPU",
    Need.HIDDEN: "it has a checkpoint, since not all of its work can be read",
    Need.POSSIBLE: "it has a checkpoint, since it may use {}",
}

_unannounced: dict[str, Any] = {}
"""For each place in the program that starts children, a semaphore that the first to be restarted takes."""
_first_worker: tuple[Any, Analysis] | None = None
_child: Child | None = None


def loop_of(process: Any) -> tuple[Any, Any]:
    target = getattr(process, "_target", None)
    return getattr(target, "__module__", None), getattr(target, "__name__", None)


def _package_of(process: Any) -> Any:
    """`multiprocessing` or `multiprocess`."""
    base = next(cls for cls in type(process).__mro__ if cls.__name__ == "BaseProcess")
    return sys.modules[origin.package_of(base.__module__)]


class Launch:
    """What is prepared before the fork."""

    def __init__(self, process: Any, has_parent: bool = True) -> None:
        # The child will have only the forking thread's frames.
        stacks = [origin.frames(frame) for frame in sys._current_frames().values()]
        self.running = [(frame.f_code, frame.f_globals) for stack in stacks for frame in stack]
        self.program, self.is_pool_worker = origin.Program(), loop_of(process) in pools.LOOPS
        self.adopt([type(process), *([process._args[1]] if loop_of(process) == LOADER_LOOP else [])])
        self.adopt([getattr(process, "_target", None)])
        self.analysis = _analysis_of(process, self.program)
        self.may_guess = MODE != "strict"
        """False too once the child's state has proved unfit for a guess."""
        self.place, self.unannounced, self.transfer = "", None, None
        if has_parent and (self.analysis.need or self.is_pool_worker):
            spare.reap_orphans()
            for name in ("queues", "synchronize", "resource_sharer"):  # A checkpoint can hook only what is loaded.
                importlib.import_module(f"{_package_of(process).__name__}.{name}")
            # A pool replaces its workers from a thread of its own, far from the line that made it.
            holder = vars(process._args[0]) if self.is_pool_worker else {}
            self.place = holder.setdefault("_gpushare_place", origin.calling_line())
            if self.place not in _unannounced:
                _unannounced[self.place] = _multiprocessing.SemLock(1, 1, 1, f"/gpushare-{os.urandom(8).hex()}", True)
            self.unannounced = _unannounced[self.place]
            self.transfer = gpu_transfer.Transfer(self.analysis.gpu_data) if gpu_transfer.has_framework() else None

    def adopt(self, work: Iterable[Any]) -> None:
        """An installed package that starts children on work of its own is the program, and no library."""
        packages = {origin.package_of(getattr(item, "__module__", None)) for item in work}
        packages -= {*origin.FRAMEWORKS, *gpu_hints.CPU_PACKAGES, *gpu_hints.POOL_PACKAGES}
        for code, namespace in self.running:
            if origin.package_of(namespace.get("__name__")) in packages and not origin.is_standard(code.co_filename):
                self.program.adopted.add(origin.package_of(namespace["__name__"]))

    def restarts_at_once(self, analysis: Analysis) -> bool:
        """Only if waiting for evidence would be too late: the child would have an effect that no hook sees coming."""
        is_too_late = analysis.effect_first >= Effect.SEEN or not checkpoint.can_replay()
        if analysis.need is Need.CERTAIN:  # GPU data should be fetched before the parent changes it.
            return is_too_late or analysis.runs_library_first or bool(analysis.gpu_data)
        return self.may_guess and analysis.need is Need.POSSIBLE and is_too_late

    def in_parent(self) -> None:
        if self.transfer is not None:
            # The child should get the values that the data has now, and the parent may be about to exit.
            self.transfer.serve(wait=self.restarts_at_once(self.analysis))


def _analysis_of(process: Any, program: origin.Program) -> Analysis:
    """A `DataLoader` starts all its workers on the same work, one right after the other."""
    global _first_worker
    work = (id(process._args[1]), id(process._args[3])) if loop_of(process) == LOADER_LOOP else None
    if work and _first_worker and _first_worker[0] == work and process._args[10] > 0:
        return _first_worker[1]
    analysis = analyse(functools.partial(_work_of, process), program)
    _first_worker = (work, analysis) if work and not analysis.gpu_data else None
    return analysis


def _work_of(process: Any, analysis: Analysis) -> None:
    if loop_of(process) in pools.LOOPS:
        initializer, arguments = process._args[2:4]
        if initializer is not None:
            analysis.call(initializer, list(arguments), {})
    elif loop_of(process) == LOADER_LOOP:
        is_iterable, dataset, _, _, _, _, collate, _, _, initializer, *_ = process._args
        if initializer is not None:
            analysis.call(initializer, [UNKNOWN], {})
        fetches = ["__iter__"] if is_iterable else ["__getitems__", "__getitem__"]
        fetch = next(
            (each for each in (analysis.member(dataset, name, False) for name in fetches) if callable(each)), None
        )
        for _ in range(2):  # What one batch does comes before the next.
            analysis.escape(analysis.call(fetch, [] if is_iterable else [UNKNOWN], {}) if fetch else dataset)
            analysis.call(collate, [UNKNOWN], {})
        analysis.last_use = None
    elif not type(process).run.__module__.startswith("multiprocess"):
        analysis.call(process.run, [], {})
    elif process._target is not None:
        analysis.call(process._target, list(process._args), process._kwargs)


def in_child(process: Any, launch: Launch | None, parent_sentinel: int | None) -> None:
    global _child
    _child = Child(process, launch or Launch(process, has_parent=False), parent_sentinel)
    # The last of these callbacks runs when the start of the process is complete, just before its work.
    _child.package.util.register_after_fork(_child, Child.begin)


class Child:
    def __init__(self, process: Any, launch: Launch, parent_sentinel: int | None) -> None:
        self.process, self.launch, self.parent_sentinel = process, launch, parent_sentinel
        self.package = _package_of(process)
        self.is_loader, self.has_had_effect = loop_of(process) == LOADER_LOOP, False
        self.checkpoint: Checkpoint | None = None
        self.obstacle = ""
        """Why it cannot be restarted now."""

    def begin(self) -> None:
        if self.package.current_process() is not self.process:
            return  # A callback that a grandchild has inherited.
        cuda.repair = self._repair
        self.package.util.Finalize(None, self.drop_checkpoint, exitpriority=sys.maxsize)  # As soon as the work ends.
        if self.launch.transfer is not None:
            self.launch.transfer.parent_end.close()
        with report.harmless("deciding on a child"):
            if self.launch.is_pool_worker:
                self.worker = pools.Worker(self)
            self.decide(self.launch.analysis, lambda: functools.partial(resume, self.process, self.parent_sentinel))
        if self.launch.transfer is not None and self.launch.restarts_at_once(self.launch.analysis):
            with journal.unrecorded():
                self.launch.transfer.release_parent()

    def decide(self, analysis: Analysis, work: Callable[[], Callable[..., int]]) -> None:
        """Returns only if the child goes on as a fork. `work` gives what a new interpreter is to call, from here."""
        self.drop_checkpoint()
        is_news = analysis.need in REASONS and (analysis.need or not self.launch.is_pool_worker)
        if is_news and not self.launch.restarts_at_once(analysis):
            report.verbose(f"{self.process.name} stays forked: {REASONS[analysis.need].format(analysis.evidence)}")
        self.obstacle = "nothing in its code showed that it uses the GPU"
        if analysis.need:
            self.checkpoint = Checkpoint(self, analysis, work)
            if self.launch.restarts_at_once(analysis):
                self.checkpoint.restart(is_guess=analysis.need is not Need.CERTAIN)
            self.checkpoint.watch()

    def drop_checkpoint(self) -> None:
        if self.checkpoint is not None:
            self.obstacle = self.checkpoint.obstacle or self.obstacle
            self.checkpoint.close()
        self.checkpoint = None

    def _repair(self) -> str:
        if self.launch.is_pool_worker:
            self.worker.on_failure()
        return self.checkpoint.restart(is_guess=False) if self.checkpoint else self.obstacle


def resume(process: Any, parent_sentinel: int | None) -> int:
    """In the new interpreter: starts the process again, on the state that was carried."""
    from ..hooks import tensors

    # A pool ends its workers when it likes, and their GPU memory with them.
    tensors.send_copies = loop_of(process) in pools.LOOPS
    code: int = process._bootstrap(parent_sentinel)
    return code
