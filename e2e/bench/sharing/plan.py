"""What is compared with what, as plain data."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

CAP = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
PRIORITY = "CUDA_MPS_CLIENT_PRIORITY"
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
MEMORY = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
PIPES = "CUDA_MPS_PIPE_DIRECTORY"

SAFE_CAPS: list[int] = json.loads(
    (Path(__file__).parents[3] / "charts/gpushare/files/safe-compute-limits.json").read_text()
)
"""Those under which cuBLAS is right on an H100 or H200."""

SHARES: dict[str, dict[str, object]] = {
    "default": {"memory": "3Gi"},
    "tuned": {"memory": "2Gi", "computeLimitPercent": 25},
    "critical": {"memory": "2Gi", "computeLimitPercent": 100},
    "bulk": {"memory": "4Gi", "computeLimitPercent": 50, "computePriority": "Low"},
}
"""All but the first are the settings that docs/performance.md advises."""
PLAIN = "plain"
"""In place of a share: a process on the node, with the settings of a pod of the default share."""

DEFAULT, TUNED, NVIDIA, SLICING, STREAMS = "default", "tuned", "NVIDIA's policy", "time-slicing", "one process"
PERIOD = 0.003


@dataclass(frozen=True)
class Work:
    model: str
    batch: int = 1
    graph: bool = True


RESNET, BULK, EAGER = Work("resnet"), Work("resnet", batch=128), Work("resnet", graph=False)


@dataclass(frozen=True)
class Crew:
    """Like workers, each in another pod. With no `env` they have just what their share gave the pod."""

    work: Work
    count: int
    share: str = "default"
    env: tuple[tuple[str, str | None], ...] = ()
    streams: int = 1
    memory_part: int = 0
    """Limits each worker to the card's memory divided by this."""

    def having(self, **env: object) -> "Crew":
        return replace(self, env=(*self.env, *((k, None if v is None else str(v)) for k, v in env.items())))

    def capped(self, percent: int, low: bool = False) -> "Crew":
        return self.having(**{CAP: percent, PRIORITY: int(low)})

    def sliced(self) -> "Crew":
        """With no daemon to find, CUDA runs without MPS."""
        return self.having(**{PIPES: "/nowhere", CAP: None, MEMORY: None, PRIORITY: None})

    def nvidia(self, tenants: int) -> "Crew":
        return replace(self.capped(100 // tenants), memory_part=tenants)

    @property
    def through_mps(self) -> bool:
        return PIPES not in dict(self.env)


@dataclass(frozen=True)
class Shift:
    """So many of a crew's workers, or streams, are busy: without a pause, or with a request every `period`."""

    crew: Crew
    busy: int
    period: float = 0


@dataclass(frozen=True)
class Trial:
    way: str
    load: str
    shifts: tuple[Shift, ...]


@dataclass(frozen=True)
class Round:
    """Trials whose workers live at the same time and take turns. MPS serves 48 at most, the lately ended included."""

    table: str
    trials: list[Trial]
    seconds: float = 0.25
    repeats: int = 3
    doubted: tuple[str, ...] = ()
    """The ways whose wrong answers are a finding, and no failure."""

    @property
    def crews(self) -> list[Crew]:
        return list(dict.fromkeys(shift.crew for trial in self.trials for shift in trial.shifts))


def at_loads(ways: dict[str, Crew], loads: Iterable[int]) -> list[Trial]:
    return [Trial(way, f"{busy} busy", (Shift(crew, busy),)) for busy in loads for way, crew in ways.items()]


def one_process(work: Work, streams: int) -> Crew:
    return Crew(work, 1, PLAIN, streams=streams).sliced().having(**{CONNECTIONS: 32})


def every_way(work: Work) -> dict[str, Crew]:
    crew = Crew(work, 8)
    ways = {DEFAULT: crew, TUNED: replace(crew, share="tuned"), NVIDIA: crew.nvidia(8), SLICING: crew.sliced()}
    return ways | ({STREAMS: one_process(work, 8)} if work.graph else {})


def beside(way: str, critical: Crew, bulk: Crew) -> Trial:
    return Trial(way, "together", (Shift(critical, 1, PERIOD), Shift(bulk, 1)))


def latency() -> Round:
    critical, bulk = Crew(RESNET, 1), Crew(BULK, 1)
    trials = [
        beside(TUNED, replace(critical, share="critical"), replace(bulk, share="bulk")),
        beside(SLICING, critical.sliced(), bulk.sliced()),
        beside(NVIDIA, critical.nvidia(2), bulk.nvidia(2)),
        beside(DEFAULT, critical, bulk),
        Trial(SLICING, "critical alone", (Shift(critical.sliced(), 1, PERIOD),)),
        Trial(SLICING, "bulk alone", (Shift(bulk.sliced(), 1),)),
    ]
    return Round("latency", trials, seconds=0.6, repeats=5)


def overhead(table: str, crew: Crew) -> Round:
    ways = {"pod": crew, PLAIN: replace(crew, share=PLAIN)}
    return Round(table, at_loads(ways, [8, 1]), seconds=0.3, repeats=8)


def caps() -> Round:
    """Only the advised ones: under most others cuBLAS gives wrong answers."""
    ways = {f"cap {cap}": Crew(RESNET, 8).capped(cap) for cap in (12, 25, 50, 100)}
    return Round("caps", at_loads(ways, [8, 4, 2, 1]))


def alone() -> Round:
    """Five processes of each kind, since their rates differ."""
    crew = Crew(RESNET, 5)
    return Round(
        "alone", at_loads({DEFAULT: crew, "cap 100": crew.capped(100), SLICING: crew.sliced()}, [1]), repeats=5
    )


def answers() -> list[Round]:
    """A cap changes which kernels NVIDIA's libraries choose. Each is tried alone, outside any pod."""
    tried = [6, 10, 12, 15, 20, 25, 27, 30, 33, 35, 40, 45, 50, 55, 60, 66, 70, 75, 80, 90, 100]
    works = {"resnet": RESNET, "batch 128": BULK, "encoder": Work("encoder"), "decoder": Work("decoder")}
    doubted = tuple(f"cap {cap}" for cap in tried if cap not in SAFE_CAPS)

    def trials(work: Work) -> list[Trial]:
        return at_loads({f"cap {cap}": Crew(work, 1, PLAIN).capped(cap) for cap in tried}, [1])

    return [Round(f"answers of {name}", trials(work), 0.05, 1, doubted) for name, work in works.items()]


def latency_sweep() -> Round:
    critical, bulk = Crew(RESNET, 1), Crew(BULK, 1)
    trials = [
        beside(f"cap 100, bulk cap {cap}{' low' * low}", critical.capped(100), bulk.capped(cap, low))
        for cap in (25, 50, 100)
        for low in (False, True)
    ]
    return Round("latency sweep", trials, seconds=0.6)


def other_settings() -> list[Round]:
    """In two rounds, since more connections leave room for fewer clients."""
    crew = Crew(RESNET, 8)
    rounds = [
        {"low": crew.having(**{PRIORITY: 1}), "1 connection": crew.having(**{CONNECTIONS: 1})},
        {"4 connections": crew.having(**{CONNECTIONS: 4})},
    ]
    return [Round("settings", at_loads({DEFAULT: crew} | ways, [8])) for ways in rounds]


def tenants() -> list[Round]:
    """Only NVIDIA's policy depends on the number of tenants; for the others, those who are idle stand for absent.

    The workers are too many for one round, so each round has the default's to compare with.
    """
    crew, counts = Crew(RESNET, 16), [1, 2, 4, 8, 16]
    policy = [at_loads({NVIDIA: Crew(RESNET, count).nvidia(count)}, [count])[0] for count in counts]
    return [
        Round("tenants", at_loads({DEFAULT: crew, STREAMS: one_process(RESNET, 16)}, counts) + policy[:4]),
        Round("tenants", at_loads({DEFAULT: crew, SLICING: crew.sliced()}, counts)),
        Round("tenants", at_loads({DEFAULT: crew}, [16]) + policy[4:]),
        Round("tenants", at_loads({DEFAULT: crew, "cap 12": crew.capped(12)}, [16])),
    ]


def saturating() -> Round:
    crew = Crew(BULK, 2)
    return Round("batch 128", at_loads({DEFAULT: crew, NVIDIA: crew.nvidia(2), SLICING: crew.sliced()}, [2, 1]))


PARTS = {
    "throughput": [Round("resnet", at_loads(every_way(RESNET), [8, 1]), seconds=0.3, repeats=8)],
    "latency": [latency()],
    "overhead": [overhead("overhead", Crew(RESNET, 8))],
    "answers": answers(),
    "caps": [caps()],
    "alone": [alone()],
    "priorities": [latency_sweep()],
    "settings": other_settings(),
    "tenants": tenants(),
    "encoder": [Round("encoder", at_loads(every_way(Work("encoder")), [8, 1]))],
    "decoder": [Round("decoder", at_loads(every_way(Work("decoder")), [8, 1]))],
    "eager": [Round("eager", at_loads(every_way(EAGER), [8, 1]))],
    "batches": [saturating()],
}


def seats(round: Round, share: str) -> dict[Crew, range]:
    """Numbers a share's workers. Worker N goes to pod N modulo the number of pods."""
    found, first = {}, 0
    for crew in round.crews:
        if crew.share == share:
            found[crew], first = range(first, first + crew.count), first + crew.count
    return found


def pods_needed(round: Round, share: str) -> int:
    """A share has room for two workers with small batches, or for one with large ones."""
    crews = seats(round, share)
    each = 1 if any(crew.work.batch > 1 for crew in crews) else 2
    return max([-(-sum(crew.count for crew in crews) // each), *(crew.count for crew in crews)])


def rehearsal(round: Round) -> Round:
    """Small enough for a CPU."""

    def shrink(shift: Shift) -> Shift:
        crew = shift.crew
        work = replace(crew.work, batch=min(crew.work.batch, 2))
        crew = replace(crew, work=work, count=1, streams=min(crew.streams, 2))
        return Shift(crew, min(shift.busy, crew.streams), shift.period * 100)

    trials = [replace(trial, shifts=tuple(map(shrink, trial.shifts))) for trial in round.trials]
    return replace(round, trials=trials, seconds=0.1, repeats=1)
