"""What every suite has: its command line, and a JSON file that is complete after each measurement."""

import argparse
import json
import math
import os
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from harness import Object


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank."""
    return round(sorted(values)[math.ceil(len(values) * percent / 100) - 1], 3)


@dataclass
class Target:
    what: str
    measured: float
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool:
        return (self.least or -math.inf) <= self.measured <= (self.most or math.inf)

    def __str__(self) -> str:
        bound = f"at least {self.least}" if self.least else f"at most {self.most}"
        return f"{'met   ' if self.met else 'MISSED'} {self.what}: {self.measured:.3f} ({bound})"


def arguments(description: str | None, parts: Collection[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"in this order; the default is {', '.join(parts)}")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--within", type=float, default=math.inf, help="begin nothing after so many seconds")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}: choose from {', '.join(parts)}")
    options.parts = options.parts or list(parts)
    return options


class Results:
    def __init__(self, options: argparse.Namespace, suite: str) -> None:
        self._file: Path = options.out / f"{suite}.json"
        self._within: float = options.within
        self._began = time.monotonic()
        self.facts: Object = {"cores": os.cpu_count()}
        self.targets: list[Target] = []
        self.failures: list[str] = []
        self._left_out: list[str] = []

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def has_time_for(self, what: str) -> bool:
        if late := self.elapsed() > self._within:
            self._left_out.append(what)
        return not late

    def fail(self, what: str, why: str) -> None:
        self.failures.append(f"{what} failed: {why}")
        print(self.failures[-1])
        self.save()

    def save(self) -> None:
        targets = [asdict(target) | {"met": target.met} for target in self.targets]
        draft = self._file.with_suffix(".part")
        outcome = {"targets": targets, "failures": self.failures, "left_out": self._left_out}
        draft.write_text(json.dumps(outcome | self.facts, indent=1) + "\n")
        draft.replace(self._file)

    def finish(self) -> int:
        """The exit status."""
        self.save()
        if self._left_out:
            print(f"left out for lack of time, with their targets: {', '.join(dict.fromkeys(self._left_out))}")
        print(*self.targets, f"{len(self.failures)} parts failed; {self.elapsed():.0f} s; {self._file}", sep="\n")
        return int(bool(self.failures) or not all(target.met for target in self.targets))
