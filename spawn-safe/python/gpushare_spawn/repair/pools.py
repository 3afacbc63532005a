"""Looks at each task of a forked pool worker, whose work is not known when it starts.

A task may take only microseconds. So each kind of task is analysed once with no branch ruled out, and most need no
more. For the others, a closer look and a new checkpoint are taken only as often as costs a small part of the time.
"""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import sys
import time
from typing import Any, Callable, Iterator

from .. import origin, report
from . import journal
from .analysis.calls import Analysis, analyse
from .analysis.gpu_hints import Effect, Need
from .analysis.interpreter import NO_RETURN

# The loop of each kind of worker, and the place of its limit on tasks among its arguments.
LOOPS = {
    ("multiprocessing.pool", "worker"): 4,
    ("multiprocess.pool", "worker"): 4,
    ("concurrent.futures.process", "_process_worker"): None,
}
# A task that names one of these cannot even be unpickled without CUDA.
GPU_DATA = ("torch.multiprocessing.reductions.rebuild_cuda_tensor", "cupy._core", "jax._src.array")
TASK_NUMBERS = 22
"""The first bytes of a task's pickle, which hold its length and its numbers."""
EXECUTOR_FUNCTION = b"\x02fn"
"""In an executor's task, the numbers end here."""
MOST_CALLS = 64
LOOKS_AFTER_EFFECTS = 16
"""So many times, a task with no checkpoint gets one whatever it costs."""
FIRST_SECONDS, PART_OF_THE_TIME = 0.01, 0.01
"""How much time closer looks and checkpoints may take: at once, and of all the time after that."""


class Pickled(bytes):
    """A task that only a new interpreter can unpickle."""


@journal.journalled
def receive(queue: Any) -> Any:
    """What the queue's own `get` does, but for the unpickling."""
    with queue._rlock:
        data = queue._reader.recv_bytes()
    if hasattr(queue, "_sem"):
        queue._sem.release()
    return data


class Worker:
    def __init__(self, child: Any) -> None:
        self.child, self.queue = child, child.process._args[0]
        self.queue.get = self.get
        self.done, self.looks, self.next_look = 0, 0, float("-inf")
        self.kinds: dict[tuple[Any, ...], Analysis] = {}
        self.unpickling: bytes | None = None
        self.names: list[Any] = []
        self.globals_named: tuple[bytes, bool] | None = None
        """The part of the last task's pickle that named its classes and functions: a `map` repeats it."""
        self.analysis: Analysis | None = None
        """That of the last task's kind."""
        self.has_effects = False
        self.is_executor = hasattr(self.queue, "_sem")
        self.uses_dill = child.package.__name__ == "multiprocess"
        base = sys.modules["dill" if self.uses_dill else "pickle"].Unpickler
        self.unpickler = type("Unpickler", (base,), {"find_class": lambda *arguments: self._find(base, *arguments)})

    def _find(self, base: Any, unpickler: Any, module: str, name: str) -> Any:
        """The classes and functions that a task's pickle names tell its kind."""
        if f"{module}.{name}".startswith(GPU_DATA):
            self.on_failure()
        self.names.append((module, name))
        found = base.find_class(unpickler, module, name)
        if name == "_create_function":  # dill sends the program's functions whole.
            return lambda code, *rest: self.names.append(code) or found(code, *rest)  # type: ignore[func-returns-value]
        return found

    def get(self, block: bool = True) -> Any:
        checkpoint = self.child.checkpoint
        if checkpoint and self.done == 0:  # That of the initializer.
            self.child.drop_checkpoint()
        elif checkpoint and checkpoint.analysis.any_effect:
            checkpoint.give_up("had an effect outside its process")
        elif checkpoint:
            checkpoint.need = Need.NONE
        data = self.unpickling = receive(self.queue)
        start = data.find(EXECUTOR_FUNCTION, 0, 128) if self.is_executor else TASK_NUMBERS
        globals_named = data[max(start, 0) : data.rfind(pickle.STACK_GLOBAL)], b"cud" in data
        if globals_named == self.globals_named:
            task = pickle.loads(data)
        else:
            self.names = [globals_named[1]]
            task = self.unpickler(io.BytesIO(data)).load()
            self.globals_named = None if self.uses_dill or len(data) > 4096 else globals_named
            self.analysis = self.kinds.get(tuple(self.names))
        self.unpickling = None
        checkpoint, analysis = self.child.checkpoint, self.analysis
        if (
            checkpoint
            and checkpoint.analysis is analysis
            and not checkpoint.obstacle
            and not self.has_effects
            and time.monotonic() < self.next_look
        ):
            checkpoint.go_on_with(checkpoint.analysis)
        elif task is not None and (checkpoint or analysis is None or analysis.need):
            try:
                self._consider(task)
            except Exception as error:
                report.skipped("looking at a task", error)
        self.done += 1
        return task

    def _consider(self, task: Any) -> None:
        child, checkpoint, analysis = self.child, self.child.checkpoint, self.analysis
        is_new = analysis is None
        if analysis is None:
            child.launch.adopt(function for function, _, _ in _calls(task))
            analysis = analyse(functools.partial(_work, task), child.launch.program, prunes=False)
            self.analysis = self.kinds[tuple(self.names)] = analysis
        began = time.monotonic()
        has_time = is_new or began > self.next_look
        is_covered = checkpoint is not None and not checkpoint.obstacle
        has_time = has_time or (self.looks < LOOKS_AFTER_EFFECTS and not is_covered and analysis.need is Need.POSSIBLE)
        has_effects = self.has_effects = bool(child.has_had_effect or analysis.any_effect or analysis.effect_first)
        if analysis.need and (has_time or (has_effects and analysis.need is Need.POSSIBLE)):
            analysis = analyse(functools.partial(_work, task), child.launch.program)
            if not has_time and not is_covered:  # An earlier task's effect comes before this one's need.
                analysis.effect_first = max(analysis.effect_first, Effect.SEEN)
            takes_checkpoint = has_time or analysis.need is Need.CERTAIN or child.launch.restarts_at_once(analysis)
        else:
            takes_checkpoint = bool(analysis.need) and not is_covered and not has_effects
        if takes_checkpoint:
            child.decide(analysis, functools.partial(self._work_from, task))
            self.looks += 1
            spent = time.monotonic() - began
            self.next_look = max(self.next_look, began - FIRST_SECONDS / PART_OF_THE_TIME) + spent / PART_OF_THE_TIME
        elif checkpoint:
            checkpoint.go_on_with(analysis)

    def on_failure(self) -> None:
        """Unpickling a task may need CUDA already. No checkpoint is needed for that: the task has not begun."""
        data, self.unpickling = self.unpickling, None
        if data is not None:
            analysis = analyse(lambda each: each.note(Need.CERTAIN, "GPU data in a task"), self.child.launch.program)
            named = [getattr(origin.loaded(each[0]), each[1], None) for each in self.names if type(each) is tuple]
            self.child.launch.adopt(named)
            analysis.globals = analyse(lambda each: each.escape(*named), self.child.launch.program).globals
            analysis.effect_first = Effect.SEEN  # The task has been taken from the queue.
            self.child.decide(analysis, functools.partial(self._work_from, Pickled(data)))

    def _work_from(self, task: Any) -> Callable[..., int]:
        """In the spare: makes the process into one that starts with this task."""
        from . import children

        process, util = self.child.process, self.child.package.util
        finalizers = [each for each in list(util._finalizer_registry.values()) if not _is_internal(each)]
        # In place of the initializer, which has run.
        arguments: list[Any] = [*process._args[:2], _register, (util, finalizers), *process._args[4:]]
        limit = LOOPS[children.loop_of(process)]
        if limit and arguments[limit]:
            arguments[limit] -= self.done
        process._args = tuple(arguments)
        return functools.partial(_resume, process, self.child.parent_sentinel, self.child.package.reduction, [task])


def _calls(task: Any) -> Iterator[tuple[Any, list[Any], dict[str, Any]]]:
    """The calls of the user's function in a task, taken out of what `map` and its like wrap them in."""
    function, arguments, keywords = task[2:] if isinstance(task, tuple) else (task.fn, task.args, task.kwargs)
    if getattr(function, "__name__", "") in ("mapstar", "starmapstar") and function.__module__.endswith(".pool"):
        spreads = function.__name__ == "starmapstar"
        yield from ((arguments[0][0], list(item) if spreads else [item], {}) for item in arguments[0][1])
    elif type(function) is functools.partial and getattr(function.func, "__name__", "") == "_process_chunk":
        yield from ((function.args[0], list(item), {}) for item in arguments[0])
    else:
        yield function, list(arguments), keywords


def _work(task: Any, analysis: Analysis) -> None:
    calls = list(itertools.islice(_calls(task), MOST_CALLS + 1))
    for call in calls[:MOST_CALLS] if analysis.prunes else ():
        if analysis.call(*call) is NO_RETURN or analysis.used_gpu:
            break
    if calls and (len(calls) > MOST_CALLS or not analysis.prunes):
        analysis.escape(*(each for _, arguments, keywords in calls for each in (*arguments, keywords)))
        analysis.call(calls[0][0], [], None)
    if len(calls) > 1:
        analysis.last_use = None


def _is_internal(finalizer: Any) -> bool:
    """Queues, proxies and the like make their own again."""
    module, name = (getattr(finalizer._callback, each, "") for each in ("__module__", "__name__"))
    is_ours = origin.package_of(module) == origin.package_of(__name__)
    return is_ours or str(module).startswith("multiprocess") and (name.startswith("_") or finalizer._key[0] is None)


def _register(util: Any, finalizers: list[Any]) -> None:
    """In the new interpreter, once the start of the process has cleared the registry."""
    for each in finalizers:
        each._key = each._key[0], next(util._finalizer_counter)
        util._finalizer_registry[each._key] = each


def _resume(process: Any, parent_sentinel: int | None, reduction: Any, pending: list[Any]) -> int:
    from . import children

    def get(block: bool = True) -> Any:
        task = pending.pop() if pending else Pickled(receive(process._args[0]))
        return reduction.ForkingPickler.loads(task) if type(task) is Pickled else task

    process._args[0].get = get
    return children.resume(process, parent_sentinel)
