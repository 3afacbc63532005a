"""From requests to figures, and from figures to the ratios that gpushare must reach."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from statistics import geometric_mean, median

from harness import Object
from results import Target, percentile

from .plan import BURST, BURST_76, DEFAULT, LARGE, MODELS, NO_SHIM, NVIDIA, PLAIN, PRIVATE, SLICING, TUNED


@dataclass
class Window:
    opens: float
    closes: float
    requests: list[tuple[float, float, float]]
    """When each was due, when it began and when it was answered."""
    wrong: str
    """What was wrong with an answer, if anything."""
    burst_overrun: float | None
    """Seconds from the last activity's start to the end of the last request that had every SM."""

    def rate(self) -> float:
        """A request that lies across an edge counts by the part inside."""
        inside = (
            max(0, min(end, self.closes) - max(began, self.opens)) / (end - began) for _, began, end in self.requests
        )
        return sum(inside) / (self.closes - self.opens)

    def milliseconds(self, queued: bool = True) -> list[float]:
        return [1000 * (end - (due if queued else began)) for due, began, end in self.requests if end > self.opens]


def summarise(repeats: Sequence[Window], batch: int) -> Object:
    rates = [round(window.rate() * batch, 1) for window in repeats]
    waits = [wait for window in repeats for wait in window.milliseconds()]
    return {
        "per_second": median(rates),
        "per_second_each": rates,
        "p50_ms": percentile(waits, 50),
        "p99_ms": percentile(waits, 99),
        "p99_ms_each": [percentile(window.milliseconds(), 99) for window in repeats],
        "p99_ms_unqueued": percentile([wait for window in repeats for wait in window.milliseconds(False)], 99),
        "requests": len(waits),
        "burst_overrun_ms": [round(1000 * w.burst_overrun, 1) for w in repeats if w.burst_overrun is not None],
        "wrong": repeats[-1].wrong,
    }


def wrongs(row: Object) -> list[str]:
    return [f"{row['way']}, {s['multiprocessors']} SMs: {s['wrong']}" for s in row["shifts"] if s["wrong"]]


def targets(rows: list[Object]) -> Iterator[Target]:
    """Those that the rows can decide."""
    found = {(row["table"], row["load"], row["way"]): row["shifts"] for row in rows if not wrongs(row)}

    def has(table: str, load: str, *ways: str) -> bool:
        return all((table, load, way) in found for way in ways)

    def speed(table: str, load: str, way: str) -> float:
        return float(found[table, load, way][-1]["per_second"])

    for table, load, way, baseline, least in [
        ("resnet", "8 busy", DEFAULT, SLICING, 4),
        ("resnet", "8 busy", DEFAULT, NVIDIA, 1),
        ("resnet", "8 busy", TUNED, NVIDIA, 1.05),
        ("resnet", "1 busy", DEFAULT, NVIDIA, 1.3),
        ("overhead", "8 busy", "pod", PLAIN, 0.98),
        ("overhead", "1 busy", "pod", PLAIN, 0.98),
        ("density", "16 busy", DEFAULT, SLICING, 5.8),
        *(("lean", model, DEFAULT, NO_SHIM, 0.92) for model in MODELS),
        *(("lean", work, DEFAULT, NO_SHIM, 0.98) for work in LARGE),
        *(("burst", work, BURST, PRIVATE, 0.95) for work in LARGE),
    ]:
        if has(table, load, way, baseline):
            ratio = speed(table, load, way) / speed(table, load, baseline)
            yield Target(f"{load}: {way} against {baseline}", ratio, least=least)
    grid = [(f"density of {model}", f"{count} busy") for model in MODELS for count in (2, 4, 8, 16)]
    if all(has(*cell, DEFAULT, NVIDIA) for cell in grid):
        ratios = [speed(*cell, DEFAULT) / speed(*cell, NVIDIA) for cell in grid]
        yield Target(f"2 to 16 busy pods against {NVIDIA}: geometric mean", geometric_mean(ratios), least=1)
        yield Target("the worst of those", min(ratios), least=0.83)
    if has("lean", "together", DEFAULT, NO_SHIM):
        lean, plain = (found["lean", "together", way][0]["p99_ms"] for way in (DEFAULT, NO_SHIM))
        yield Target(f"p99 beside a bulk pod, against {NO_SHIM}", lean / plain, most=1.1)
    if has("burst", "together", BURST, DEFAULT, BURST_76, SLICING):
        request = {way: found["burst", "together", way][0] for way in (BURST, DEFAULT, BURST_76, SLICING)}
        ratio = request[BURST]["p99_ms"] / request[DEFAULT]["p99_ms"]
        yield Target("p99 beside a pod that bursts, against a fixed cap", ratio, most=1.1)
        ratio = request[BURST_76]["p99_ms"] / request[SLICING]["p99_ms_unqueued"]
        yield Target("the same with a limit of 76 %, against time-slicing", ratio, most=0.6)
        kept = speed("burst", "together", BURST_76) / speed("burst", "bulk alone", PRIVATE)
        yield Target("that pod meanwhile, against its speed alone", kept, least=0.75)
    if ending := found.get(("burst", "ending", BURST)):
        # A repeat in which the pod was not bursting when the request came shows nothing.
        overruns = [ms for ms in ending[-1]["burst_overrun_ms"] if ms > -5]
        is_shown = len(overruns) == len(ending[-1]["per_second_each"])
        yield Target(
            "ms from a neighbour's first request to the burst's end", max(overruns) if is_shown else inf, most=50
        )
    if has("latency", "together", TUNED, SLICING) and has("latency", "bulk alone", SLICING):
        # Time-slicing cannot keep up, so its queue grows with the window. Its best showing leaves the queue out.
        ours = found["latency", "together", TUNED][0]["p99_ms"]
        theirs = found["latency", "together", SLICING][0]["p99_ms_unqueued"]
        yield Target("p99 beside a bulk pod, against time-slicing", ours / theirs, most=0.55)
        kept = speed("latency", "together", TUNED) / speed("latency", "bulk alone", SLICING)
        yield Target("the bulk pod meanwhile, against its speed alone", kept, least=0.6)


def describe(row: Object) -> str:
    cells = (
        f"{cell['per_second']:8.0f}/s ({min(cell['per_second_each']):.0f} to {max(cell['per_second_each']):.0f})"
        f" p99 {cell['p99_ms']:.2f} ms, {cell['multiprocessors']} SMs"
        for cell in row["shifts"]
    )
    return f"  {row['load']:15}{row['way']:26}{' |'.join(cells)}{''.join(f' WRONG: {line}' for line in wrongs(row))}"
