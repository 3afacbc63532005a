"""A point in a forked child's life from which it can be restarted, for as long as all since then can be replayed."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable

from .. import MODE, origin, report
from . import effects, inspection, journal, spare
from .analysis.calls import Analysis
from .analysis.gpu_hints import Effect, Need

RESTARTED = "a child started {place} was restarted in a new interpreter, {why}. State inside libraries may differ from \
a fork's"
ON_EVIDENCE = "because it uses the GPU and CUDA had started before its fork"
AS_A_GUESS = "ahead of need: it may use the GPU after an effect that cannot be replayed. With pythonSpawn: Strict it \
stays a plain fork"


@functools.lru_cache(maxsize=None)
def can_replay() -> bool:
    return inspection.bytes_written() is not None


class Checkpoint:
    def __init__(self, child: Any, analysis: Analysis, work: Callable[[], Any]) -> None:
        self.child, self.launch, self.analysis = child, child.launch, analysis
        self.globals = set(analysis.globals)
        self.need = analysis.need
        """That of the work that is running: none between a pool's tasks."""
        self.obstacle = "it has started threads" if inspection.has_threads() else ""
        """Why the child cannot be restarted from here."""
        self.descriptors = inspection.descriptors()
        self._serves = False
        self._recorder: journal.Recorder | None = None
        self._watch: effects.Watch | None = None
        self._spare = None if self.obstacle else spare.Spare(self.launch, work)

    def watch(self) -> None:
        """The child runs on from here."""
        if self.analysis.effect_first is Effect.UNSEEN or not can_replay():
            self.give_up("may have had an effect that cannot be seen")
        if self._spare is not None:
            self._recorder = journal.Recorder(self._before_entry, self._before_effect)
            self._watch = effects.Watch(self._before_entry, self._before_effect, self._spare.channel)

    def go_on_with(self, analysis: Analysis) -> None:
        """A pool's worker goes on to another task."""
        self.need = analysis.need
        if analysis is not self.analysis:
            self.analysis, self.globals = analysis, self.globals | analysis.globals
            if analysis.effect_first is Effect.UNSEEN:
                self.give_up("may have had an effect that cannot be seen")

    def _before_entry(self, name: str) -> None:
        """A replay can go wrong, so a child whose need is certain does without one. A result ends a pool's task."""
        ends_task = name == "_send_bytes" and self.launch.is_pool_worker
        if self.need is Need.CERTAIN and not ends_task and self._is_use_ahead():
            self.restart(is_guess=False)
        # A file that a request names may be gone by the time of a replay.
        self._serves = self._serves or (name in ("get", "_recv_bytes") and not self.child.is_loader)
        if name == "read" and self._serves and self.need is Need.POSSIBLE and self.launch.may_guess:
            self.restart(is_guess=True)

    def _before_effect(self, what: str) -> None:
        self.child.has_had_effect, refusal = True, ""
        may_restart = self.need is Need.CERTAIN or (self.need is Need.POSSIBLE and self.launch.may_guess)
        if may_restart and self._is_use_ahead():
            refusal = self.restart(is_guess=self.need is not Need.CERTAIN)
        self.give_up(f"{what}, and {refusal}" if refusal else what)

    def _is_use_ahead(self) -> bool:
        last_use, frames = self.analysis.last_use, origin.frames(sys._getframe())
        return last_use is None or any(frame.f_lasti <= last_use.get(frame.f_code, -1) for frame in frames)

    def give_up(self, what: str) -> None:
        advice = ", and only pythonSpawn: Auto restarts a child ahead of need" if MODE == "strict" else ""
        self.obstacle = self.obstacle or f"before its first CUDA call it {what}{advice}"
        self.close()

    def restart(self, is_guess: bool) -> str:
        """Returns only if that fails, with the reason."""
        if self._spare is None or threading.current_thread() is not threading.main_thread():
            return self.obstacle or "the call came from another thread"
        try:
            unnoticed = self._watch.unnoticed_effect() if self._watch else ""
            if unnoticed:
                self.give_up(unnoticed)
            else:
                self._restart(self._spare, is_guess)
        except spare.Refusal as refusal:
            self.launch.may_guess = False
            report.verbose(f"{self.child.process.name} stays forked: {refusal}")
            if is_guess and not refusal.is_final:
                return str(refusal)
            self.obstacle = str(refusal)
            self.close()
        return self.obstacle

    def _restart(self, copy: spare.Spare, is_guess: bool) -> None:
        from . import reexec

        with journal.unrecorded():
            copy.take_snapshot(self.globals, self.launch.program, is_guess)
            inspection.wait_until_sent(timeout=None if self.child.is_loader else 10)
            record = self._recorder.finish()._replace(compares=not self.child.is_loader) if self._recorder else None
            self._stop_watching()
            is_first = self.launch.unannounced is None or self.launch.unannounced.acquire(False)
            place = f"at {self.launch.place}" if self.launch.place else "by the fork server"
            line = RESTARTED.format(place=place, why=AS_A_GUESS if is_guess else ON_EVIDENCE) if is_first else ""
            report.verbose(f"{self.child.process.name} is spawned: it uses {self.analysis.evidence or 'the GPU'}")
            reexec.replace_interpreter(copy, self.descriptors, record, line)

    def _stop_watching(self) -> None:
        for each in (self._recorder, self._watch):
            if each is not None:
                each.stop()

    def close(self) -> None:
        self._stop_watching()
        if self._spare is not None:
            self._spare.close()
        self._spare = self._recorder = self._watch = None
