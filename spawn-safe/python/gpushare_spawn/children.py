"""Decides for each child of a process that has started CUDA: it stays a fork unless its work leads to the GPU.

A pool's worker does not know its work yet, so it decides again at every task.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from multiprocessing import util
from multiprocessing.reduction import ForkingPickler
from typing import Any, Iterator

from . import cuda, lending, origin, report
from .reach import Reach

# The loop of each kind of pool worker, and the place of its limit on tasks among its arguments.
POOL_LOOPS = {("multiprocessing.pool", "worker"): 4, ("concurrent.futures.process", "_process_worker"): None}
# A task that holds one of these cannot even be unpickled without CUDA.
GPU_DATA = (b"rebuild_cuda_tensor", b"cupy._core", b"jax._src.array")


def _loop(process: Any) -> tuple[Any, Any]:
    target = getattr(process, "_target", None)
    return getattr(target, "__module__", None), getattr(target, "__name__", None)


class Launch:
    """What the parent prepares before the fork."""

    def __init__(self, process: Any) -> None:
        # The child will have only the forking thread's frames.
        stacks = [origin.frames(frame) for frame in sys._current_frames().values()]
        self.running = [(frame.f_code, frame.f_globals) for stack in stacks for frame in stack]
        self.needs_gpu = bool(_reach_of(process, self).evidence)
        self.is_pool_worker = _loop(process) in POOL_LOOPS
        self.lender = lending.Lender() if lending.has_gpu_data() and (self.needs_gpu or self.is_pool_worker) else None

    def in_parent(self) -> None:
        if self.lender is not None:
            # `start` drops the target and its arguments once we return, so the child must have them by then.
            self.lender.serve(wait=self.needs_gpu)


def _reach_of(process: Any, launch: Launch | None) -> Reach:
    work = [type(process), getattr(process, "_target", None)]
    if _loop(process) == ("torch.utils.data._utils.worker", "_worker_loop"):
        work.append(process._args[1])
    return Reach(_adopted(work, launch)).follow(process.run)


def _adopted(work: list[Any], launch: Launch | None) -> set[str]:
    """The installed packages that start children on work of their own: they are the program, and no library."""
    packages = {origin.package_of(getattr(item, "__module__", None)) for item in work}
    return {
        origin.package_of(namespace.get("__name__"))
        for code, namespace in (launch.running if launch else ())
        if origin.is_library(code.co_filename) and not origin.is_standard(code.co_filename)
    }.intersection(packages) - set(origin.FRAMEWORKS)


def in_child(process: Any, launch: Launch | None, parent_sentinel: int | None) -> None:
    """Returns only if this process stays a fork."""
    if launch is None or launch.needs_gpu:
        reach = _reach_of(process, launch)
        if reach.evidence:
            _renew(process, launch, parent_sentinel, reach, None)
            if launch and launch.lender:
                launch.lender.decline()
            return
    if _loop(process) in POOL_LOOPS:
        Worker(process, launch, parent_sentinel)
    else:
        report.verbose(f"{process.name} stays forked: nothing in its work leads to the GPU")


def _renew(process: Any, launch: Launch | None, parent_sentinel: int | None, reach: Reach, task: Any) -> None:
    try:
        from . import renewal, snapshot

        _wait_until_alone()
        util._flush_std_streams()  # type: ignore[attr-defined]
        arrival = functools.partial(_arrive, process, parent_sentinel, task)
        state = snapshot.take(arrival, reach, launch.running if launch else [], launch.lender if launch else None)
        report.verbose(f"{process.name} is spawned: it uses {reach.evidence}")
        renewal.replace_interpreter(state)
    except Exception as error:
        cuda.obstacle = str(error) or repr(error)
        report.verbose(f"{process.name} stays forked: {cuda.obstacle}")


def _wait_until_alone() -> None:
    """No thread survives `exec`. Only a queue's feeder can be spared, once it has sent everything."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            if thread.name != "QueueFeederThread":
                raise RuntimeError("it has started threads")
            deadline = time.monotonic() + 10
            while thread._args[0] or sys._current_frames()[thread.ident or 0].f_code.co_name != "wait":  # type: ignore[attr-defined]
                if time.monotonic() > deadline:
                    raise RuntimeError("it is still writing to a queue")
                time.sleep(0.001)


def _arrive(process: Any, parent_sentinel: int | None, task: Any) -> int:
    """In the fresh interpreter: carries on where the fork left off."""
    from . import tensors

    # A pool ends its workers when it likes, and their GPU memory with them.
    tensors.send_copies = _loop(process) in POOL_LOOPS
    if task is not None:
        _put_back(process._args[0], task)
    code: int = process._bootstrap(parent_sentinel)
    return code


def _put_back(queue: Any, task: Any) -> None:
    real, pending = queue.get, [task]

    def get(**options: Any) -> Any:
        if not pending:
            return real(**options)
        return ForkingPickler.loads(pending.pop()) if isinstance(pending[0], bytes) else pending.pop()

    queue.get = get


class Worker:
    """Looks at each task of a forked pool worker before it runs."""

    def __init__(self, process: Any, launch: Launch | None, parent_sentinel: int | None) -> None:
        self.process, self.launch, self.parent_sentinel = process, launch, parent_sentinel
        self.queue = process._args[0]
        self.queue.get = self.get
        self.reach = Reach(set())
        self.refused: set[str] = set()
        self.done = 0

    def get(self, block: bool = True) -> Any:
        # What the queue's own `get` does, with a look before the unpickling.
        with self.queue._rlock:
            data = self.queue._reader.recv_bytes()
        if hasattr(self.queue, "_sem"):
            self.queue._sem.release()
        holds_gpu_data = any(mark in data for mark in GPU_DATA)
        task = data if holds_gpu_data else ForkingPickler.loads(data)
        if task is not None:
            with report.harmless("looking at a task"):
                self.consider(task)
        self.done += 1
        return ForkingPickler.loads(data) if holds_gpu_data else task

    def consider(self, task: Any) -> None:
        if isinstance(task, bytes):
            work, evidence = list(_named_in(task)), "GPU data in a task"
        else:
            work = list(_parts(task))
            self.reach.adopt(_adopted(work, self.launch))
            evidence = self.reach.again(work).evidence
        if not evidence or evidence in self.refused:
            return
        reach = Reach(_adopted(work, self.launch)).follow(work)
        if isinstance(task, bytes):
            reach.evidence = evidence
        if not reach.evidence:
            return
        arguments = self.process._args
        finalizers = _finalizers()
        reach.follow([each._callback for each in finalizers])
        # In place of the initializer, which has run.
        rest: list[Any] = [arguments[0], arguments[1], _register, (finalizers,), *arguments[4:]]
        limit = POOL_LOOPS[_loop(self.process)]
        if limit and rest[limit]:
            rest[limit] -= self.done
        self.process._args = tuple(rest)
        _renew(self.process, self.launch, self.parent_sentinel, reach, task)
        self.process._args = arguments
        self.refused.add(evidence)


def _finalizers() -> list[Any]:
    """Those of this worker, but for the ones that queues, proxies and the like make for themselves."""
    return [each for each in list(util._finalizer_registry.values()) if not _is_internal(each)]  # type: ignore[attr-defined]


def _is_internal(finalizer: Any) -> bool:
    module, name = (getattr(finalizer._callback, each, "") for each in ("__module__", "__name__"))
    return origin.package_of(module) == "multiprocessing" and (name.startswith("_") or finalizer._key[0] is None)


def _register(finalizers: list[Any]) -> None:
    """In the fresh interpreter, once the start of the process has cleared the registry."""
    for each in finalizers:
        each._key = each._key[0], next(util._finalizer_counter)  # type: ignore[attr-defined]
        util._finalizer_registry[each._key] = each  # type: ignore[attr-defined]


def _parts(task: Any) -> Iterator[Any]:
    """A task's function and arguments, with the user's function taken out of what `map` wraps it in."""
    function, arguments, options = task[2:] if isinstance(task, tuple) else (task.fn, task.args, task.kwargs)
    yield from (function, arguments, options)
    if isinstance(function, functools.partial):
        yield from (function.func, *function.args[:1])
    elif getattr(function, "__module__", None) == "multiprocessing.pool" and isinstance(arguments[0], tuple):
        yield arguments[0][0]


def _named_in(data: bytes) -> Iterator[Any]:
    """The functions and classes that a pickle may name."""
    import pickletools

    words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    for module in filter(None, map(sys.modules.get, words)):
        yield from (value for name, value in list(vars(module).items()) if name in words)
