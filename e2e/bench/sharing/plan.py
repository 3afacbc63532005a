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
LEAN = "GPUSHARE_LEAN_KERNELS"
BUSY_TIME = "GPUSHARE_BUSY_TIME"

SAFE_CAPS: list[int] = json.loads(
    (Path(__file__).parents[3] / "charts/gpushare/files/safe-compute-limits.json").read_text()
)
"""Those under which cuBLAS is right on an H100 or H200."""

SHARES: dict[str, dict[str, object]] = {
    "default": {"memory": "3Gi"},
    "tuned": {"memory": "2Gi", "computeLimitPercent": 25},
    "critical": {"memory": "2Gi", "computeLimitPercent": 100},
    "bulk": {"memory": "4Gi", "computeLimitPercent": 50, "computePriority": "Low"},
    "burst": {"memory": "4Gi", "computeBurst": True},
    "burst-76": {"memory": "4Gi", "computeBurst": True, "computeLimitPercent": 76},
}
"""All but the first are the settings that docs/shares.md advises."""
PLAIN = "plain"
"""In place of a share: a process on the node, with the settings of a pod of the default share."""

DEFAULT, TUNED, NVIDIA, SLICING, STREAMS = "default", "tuned", "NVIDIA's policy", "time-slicing", "one process"
NO_SHIM, PRIVATE, BURST, BURST_76 = "without the shim", "a private GPU", "burst", "burst, limit 76"
PERIOD = 0.003


@dataclass(frozen=True)
class Work:
    model: str
    batch: int = 1
    graph: bool = True
    watches_burst: bool = False
    """Looks before each request whether a kernel gets every SM."""


RESNET, BULK, EAGER = Work("resnet"), Work("resnet", batch=128), Work("resnet", graph=False)
LARGE = {"resnet x 128": BULK, "encoder x 32": Work("encoder", batch=32)}
MODELS = ["resnet", "encoder", "decoder"]


@dataclass(frozen=True)
class WorkerGroup:
    """Identical workers, each in another pod. With no `env` they have just what their share gave the pod."""

    work: Work
    count: int
    share: str = "default"
    env: tuple[tuple[str, str | None], ...] = ()
    streams: int = 1
    memory_part: int = 0
    """Limits each worker to the card's memory divided by this."""

    def with_env(self, **env: object) -> "WorkerGroup":
        return replace(self, env=(*self.env, *((k, None if v is None else str(v)) for k, v in env.items())))

    def capped(self, percent: int, low: bool = False) -> "WorkerGroup":
        return self.with_env(**{CAP: percent, PRIORITY: int(low)})

    def without_shim(self) -> "WorkerGroup":
        return self.with_env(**{LEAN: "off", BUSY_TIME: "off"})

    def sliced(self) -> "WorkerGroup":
        """With no daemon to find, CUDA runs without MPS."""
        return self.without_shim().with_env(**{PIPES: "/nowhere", CAP: None, MEMORY: None, PRIORITY: None})

    def on_the_node(self) -> "WorkerGroup":
        """Time-sliced, and in no pod. A pod without the shim would count as a busy neighbour, even while it waits."""
        return replace(self, share=PLAIN).sliced()

    def nvidia(self, tenants: int) -> "WorkerGroup":
        return replace(self.without_shim().capped(100 // tenants), memory_part=tenants)

    @property
    def through_mps(self) -> bool:
        return PIPES not in dict(self.env)


@dataclass(frozen=True)
class Activity:
    """So many of a group's workers, or streams, are busy: without a pause, or with a request every `period`."""

    group: WorkerGroup
    busy: int
    period: float = 0
    delay: float = 0


@dataclass(frozen=True)
class Trial:
    way: str
    load: str
    activities: tuple[Activity, ...]


@dataclass(frozen=True)
class Round:
    """Trials whose workers live at the same time and take turns. MPS serves 48, counting any that just exited."""

    table: str
    trials: list[Trial]
    seconds: float = 0.25
    repeats: int = 3
    may_be_wrong: tuple[str, ...] = ()
    """The ways whose wrong answers are a finding, and no failure."""
    pause: float = 0
    """Seconds before each window."""

    @property
    def groups(self) -> list[WorkerGroup]:
        return list(dict.fromkeys(activity.group for trial in self.trials for activity in trial.activities))


def at_loads(ways: dict[str, WorkerGroup], loads: Iterable[int]) -> list[Trial]:
    return [Trial(way, f"{busy} busy", (Activity(group, busy),)) for busy in loads for way, group in ways.items()]


def one_process(work: Work, streams: int) -> WorkerGroup:
    return WorkerGroup(work, 1, PLAIN, streams=streams).sliced().with_env(**{CONNECTIONS: 32})


def every_way(work: Work) -> dict[str, WorkerGroup]:
    group = WorkerGroup(work, 8)
    ways = {DEFAULT: group, TUNED: replace(group, share="tuned"), NVIDIA: group.nvidia(8), SLICING: group.sliced()}
    return ways | ({STREAMS: one_process(work, 8)} if work.graph else {})


def beside(way: str, critical: WorkerGroup, bulk: WorkerGroup) -> Trial:
    return Trial(way, "together", (Activity(critical, 1, PERIOD), Activity(bulk, 1)))


def latency() -> Round:
    critical, bulk = WorkerGroup(RESNET, 1), WorkerGroup(BULK, 1)
    trials = [
        beside(TUNED, replace(critical, share="critical"), replace(bulk, share="bulk")),
        beside(SLICING, critical.sliced(), bulk.sliced()),
        beside(NVIDIA, critical.nvidia(2), bulk.nvidia(2)),
        beside(DEFAULT, critical, bulk),
        Trial(SLICING, "critical alone", (Activity(critical.sliced(), 1, PERIOD),)),
        Trial(SLICING, "bulk alone", (Activity(bulk.sliced(), 1),)),
    ]
    return Round("latency", trials, seconds=0.6, repeats=5)


def overhead(table: str, group: WorkerGroup) -> Round:
    ways = {"pod": group.without_shim(), PLAIN: replace(group, share=PLAIN)}
    return Round(table, at_loads(ways, [8, 1]), seconds=0.3, repeats=8)


def caps() -> Round:
    """Only the advised ones: under most others cuBLAS gives wrong answers."""
    ways = {f"cap {cap}": WorkerGroup(RESNET, 8).capped(cap) for cap in (12, 25, 50, 100)}
    return Round("caps", at_loads(ways, [8, 4, 2, 1]))


def alone() -> Round:
    """Five processes of each kind, since their rates differ."""
    group = WorkerGroup(RESNET, 5)
    return Round(
        "alone", at_loads({DEFAULT: group, "cap 100": group.capped(100), SLICING: group.sliced()}, [1]), repeats=5
    )


def answers() -> list[Round]:
    """A cap changes which kernels NVIDIA's libraries choose. Each is tried alone, outside any pod."""
    tried = [6, 10, 12, 15, 20, 25, 27, 30, 33, 35, 40, 45, 50, 55, 60, 66, 70, 75, 80, 90, 100]
    works = {"resnet": RESNET, "batch 128": BULK, "encoder": Work("encoder"), "decoder": Work("decoder")}
    may_be_wrong = tuple(f"cap {cap}" for cap in tried if cap not in SAFE_CAPS)

    def trials(work: Work) -> list[Trial]:
        return at_loads({f"cap {cap}": WorkerGroup(work, 1, PLAIN).capped(cap) for cap in tried}, [1])

    return [Round(f"answers of {name}", trials(work), 0.05, 1, may_be_wrong) for name, work in works.items()]


def latency_sweep() -> Round:
    critical, bulk = WorkerGroup(RESNET, 1), WorkerGroup(BULK, 1)
    trials = [
        beside(f"cap 100, bulk cap {cap}{' low' * low}", critical.capped(100), bulk.capped(cap, low))
        for cap in (25, 50, 100)
        for low in (False, True)
    ]
    return Round("latency sweep", trials, seconds=0.6)


def other_settings() -> list[Round]:
    """In two rounds, since more connections leave room for fewer clients."""
    group = WorkerGroup(RESNET, 8)
    rounds = [
        {"low": group.with_env(**{PRIORITY: 1}), "1 connection": group.with_env(**{CONNECTIONS: 1})},
        {"4 connections": group.with_env(**{CONNECTIONS: 4})},
    ]
    return [Round("settings", at_loads({DEFAULT: group} | ways, [8])) for ways in rounds]


def tenants() -> list[Round]:
    """Only NVIDIA's policy depends on the number of tenants; for the others, those who are idle stand for absent.

    The workers are too many for one round, so each round has the default's to compare with.
    """
    group, counts = WorkerGroup(RESNET, 16), [1, 2, 4, 8, 16]
    policy = [at_loads({NVIDIA: WorkerGroup(RESNET, count).nvidia(count)}, [count])[0] for count in counts]
    return [
        Round("tenants", at_loads({DEFAULT: group, STREAMS: one_process(RESNET, 16)}, counts) + policy[:4]),
        Round("tenants", at_loads({DEFAULT: group, SLICING: group.sliced()}, counts)),
        Round("tenants", at_loads({DEFAULT: group}, [16]) + policy[4:]),
        Round("tenants", at_loads({DEFAULT: group, "cap 12": group.capped(12)}, [16])),
    ]


def density() -> list[Round]:
    """All pods are busy. Sixteen under NVIDIA's policy need a round of their own."""

    def against_nvidia(model: str, counts: list[int]) -> Round:
        group = WorkerGroup(Work(model), max(counts))
        ways = {count: {DEFAULT: group, NVIDIA: replace(group, count=count).nvidia(count)} for count in counts}
        return Round(f"density of {model}", [trial for count in counts for trial in at_loads(ways[count], [count])])

    group = WorkerGroup(RESNET, 16)
    slicing = Round("density", at_loads({DEFAULT: group, SLICING: group.sliced()}, [16]))
    return [*(against_nvidia(model, counts) for model in MODELS for counts in ([2, 4, 8], [16])), slicing]


def lean() -> list[Round]:
    """What the shim costs where it cannot help. Several processes of each kind, since their rates differ."""

    def alone(name: str, work: Work) -> list[Trial]:
        group = WorkerGroup(work, 4)
        return [
            Trial(way, name, (Activity(each, 1),)) for way, each in ((DEFAULT, group), (NO_SHIM, group.without_shim()))
        ]

    critical, bulk = WorkerGroup(RESNET, 3), WorkerGroup(BULK, 3)
    small = [trial for model in MODELS for trial in alone(model, Work(model))]
    large = [trial for name, work in LARGE.items() for trial in alone(name, work)]
    together = [beside(DEFAULT, critical, bulk), beside(NO_SHIM, critical.without_shim(), bulk.without_shim())]
    rounds = [(small, 0.15, 12), (large, 0.2, 4), (together, 0.5, 6)]
    return [Round("lean", trials, seconds, repeats) for trials, seconds, repeats in rounds]


def burst() -> list[Round]:
    """The neighbour is there in every trial. It counts as idle a second after its last request."""
    neighbour = WorkerGroup(RESNET, 1)

    def alone(name: str, way: str, group: WorkerGroup) -> Trial:
        return Trial(way, name, (Activity(neighbour, 0), Activity(group, 1)))

    idle = [
        alone(name, way, group)
        for name, work in LARGE.items()
        for way, group in ((BURST, WorkerGroup(work, 1, "burst")), (PRIVATE, WorkerGroup(work, 1).on_the_node()))
    ]
    bulk = WorkerGroup(BULK, 1)
    busy = [
        beside(BURST, neighbour, replace(bulk, share="burst")),
        beside(DEFAULT, neighbour, bulk),
        beside(BURST_76, neighbour, replace(bulk, share="burst-76")),
        beside(SLICING, neighbour.on_the_node(), bulk.on_the_node()),
        alone("bulk alone", PRIVATE, bulk.on_the_node()),
    ]
    watching = WorkerGroup(replace(BULK, watches_burst=True), 1, "burst")
    ending = Trial(BURST, "ending", (Activity(neighbour, 1, PERIOD, delay=0.15), Activity(watching, 1)))
    return [
        Round("burst", idle, seconds=0.3, pause=1.1),
        Round("burst", busy, seconds=0.6, repeats=4),
        Round("burst", [ending], seconds=0.3, repeats=5, pause=1.1),
    ]


def saturating() -> Round:
    group = WorkerGroup(BULK, 2)
    return Round("batch 128", at_loads({DEFAULT: group, NVIDIA: group.nvidia(2), SLICING: group.sliced()}, [2, 1]))


PARTS = {
    "throughput": [Round("resnet", at_loads(every_way(RESNET), [8, 1]), seconds=0.3, repeats=8)],
    "latency": [latency()],
    "overhead": [overhead("overhead", WorkerGroup(RESNET, 8))],
    "answers": answers(),
    "caps": [caps()],
    "alone": [alone()],
    "priorities": [latency_sweep()],
    "settings": other_settings(),
    "tenants": tenants(),
    "density": density(),
    "lean": lean(),
    "burst": burst(),
    "encoder": [Round("encoder", at_loads(every_way(Work("encoder")), [8, 1]))],
    "decoder": [Round("decoder", at_loads(every_way(Work("decoder")), [8, 1]))],
    "eager": [Round("eager", at_loads(every_way(EAGER), [8, 1]))],
    "batches": [saturating()],
}


def worker_numbers(round: Round, share: str) -> dict[WorkerGroup, range]:
    """Numbers a share's workers. Worker N goes to pod N modulo the number of pods."""
    found, first = {}, 0
    for group in round.groups:
        if group.share == share:
            found[group], first = range(first, first + group.count), first + group.count
    return found


def pods_needed(round: Round, share: str) -> int:
    """A share has room for two workers with small batches, or for one with large ones."""
    groups = worker_numbers(round, share)
    each = 1 if any(group.work.batch > 1 for group in groups) else 2
    return max([-(-sum(group.count for group in groups) // each), *(group.count for group in groups)])


def rehearsal(round: Round) -> Round:
    """Small enough for a CPU."""

    def shrink(activity: Activity) -> Activity:
        group = activity.group
        work = replace(group.work, batch=min(group.work.batch, 2))
        group = replace(group, work=work, count=1, streams=min(group.streams, 2))
        return Activity(group, min(activity.busy, group.streams), activity.period * 10)

    trials = [replace(trial, activities=tuple(map(shrink, trial.activities))) for trial in round.trials]
    return replace(round, trials=trials, seconds=0.1, repeats=1, pause=0)
