"""What an analysis has found so far, and what holds on the path that it is following."""

from __future__ import annotations

from types import CodeType
from typing import Any

from . import gpu_hints
from .gpu_hints import Effect, Need


class Findings:
    def __init__(self, prunes: bool, changed: set[Any]) -> None:
        self.need, self.evidence = Need.NONE, ""
        self.effect_first = self.any_effect = Effect.NONE
        """The gravest effect before a use of the GPU, and the gravest anywhere."""
        self.runs_library_first = False
        """Whether a library's code, whose writes no hook may see, runs before the GPU has been used for certain."""
        self.globals: set[tuple[int, str]] = set()
        """Those that the work reads, by the id of their namespace."""
        self.gpu_data: list[Any] = []
        self.last_use: dict[CodeType, int] | None = {}
        """For each function, the last offset from which it may still use the GPU. None if that is not known."""

        self.prunes = prunes
        """Whether a branch on a known value is followed one way only."""
        self.changed = changed
        """The names that the work assigns, and the ids of the objects that it may change."""
        self.relied_on: set[Any] = set()
        """The same for the values that were taken as known."""

        self.used_gpu, self.effect = False, Effect.NONE
        """On the present path."""
        self.may_avoid_gpu = False
        self.uses = self.library_depth = 0

    def note(self, need: Need, evidence: str = "", is_in_data: bool = False) -> None:
        self.used_gpu = self.used_gpu or need is Need.CERTAIN
        # Libraries have a GPU branch wherever one looks, so theirs count only if they are certain.
        need = min(need, Need.HIDDEN if self.library_depth and not is_in_data else Need.POSSIBLE)
        self.evidence, self.need = self.evidence or (evidence if need else ""), max(self.need, need)
        if need is Need.POSSIBLE:
            self.uses += 1
            effect = Effect.UNSEEN if gpu_hints.is_unwatched(evidence) else self.effect
            self.effect_first = max(self.effect_first, effect)
        elif need and self.effect is Effect.UNSEEN:
            self.effect_first = Effect.UNSEEN

    def note_effect(self, effect: Effect) -> None:
        self.effect, self.any_effect = max(self.effect, effect), max(self.any_effect, effect)

    def may_stop(self) -> None:
        """The work may end here, or never get further."""
        self.may_avoid_gpu = self.may_avoid_gpu or not self.used_gpu

    def is_unchanged(self, key: Any) -> bool:
        self.relied_on.add(key)
        return key not in self.changed
