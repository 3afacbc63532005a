"""The parts that compare no ways of sharing: what the shim costs, and how exact busy time is."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import geometric_mean, mean, median, stdev

from harness import Api, Namespace
from harness.prometheus import fetch
from results import Target

from .hosts import Address
from .plan import BUSY_TIME, EAGER, LEAN, WorkerGroup
from .workers import Bench, Worker, WorkerFailed

PARTS = ["start", "cpu", "busy"]
PODS, GENERATIONS = 6, 5
DUTY_CYCLES = [10, 50, 90]
PERIOD, SECONDS = 0.037, 12


def _ask(host: Address, function: str, *arguments: object) -> float:
    with closing(Worker(host, {"model": "resnet", "env": {}, "measure": function, "arguments": arguments})) as worker:
        return float(worker.receive()["value"])


def start(hosts: list[Address]) -> list[Target]:
    def load_ms(module: str, repeats: int) -> float:
        return median(_ask(hosts[0], "load_ms_after_importing", module) for _ in range(repeats))

    times = {"a small program": load_ms("sys", 9), "PyTorch": load_ms("torch", 5)}
    return [Target(f"ms that the shim adds to the start of CUDA in {name}", ms, most=1) for name, ms in times.items()]


def _eager_ratios(hosts: list[Address], bench: Bench) -> list[float]:
    """For each host, the speed of a process with the shim against that of one without."""
    with ExitStack() as stack:

        def start_worker(host: Address, switch: str) -> Worker:
            order = bench.order(WorkerGroup(EAGER, 1), {LEAN: switch, BUSY_TIME: switch})
            return stack.enter_context(closing(Worker(host, order | {"pinned": True})))

        pairs = [(start_worker(host, "on"), start_worker(host, "off")) for host in hosts]
        times: dict[Worker, list[float]] = {worker: [] for pair in pairs for worker in pair}
        for worker in times:
            worker.receive()
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            for worker in (worker for pair in pairs for worker in random.sample(pair, 2)):
                now = time.monotonic()
                worker.send_window(now, now + 0.01, period=0, streams=1, is_delayed=False)
                if (answer := worker.receive())["wrong"]:
                    raise WorkerFailed(answer["wrong"])
                times[worker] += [answered - began for _, began, answered in answer["requests"]]
    return [mean(times[off]) / mean(times[on]) for on, off in pairs]


def cpu(hosts: list[Address], bench: Bench) -> list[Target]:
    """Cores, processes and moments differ by more than the shim costs, so many processes take turns on one core."""
    ratios: list[float] = []
    for _ in range(GENERATIONS):
        ratios += _eager_ratios(hosts[:PODS], bench)
        # The shares have no room for the next processes until the keeper has let go of these.
        time.sleep(2)
    error = stdev(ratios) / len(ratios) ** 0.5
    what = f"a CPU-bound eager model, against without the shim (standard error {error:.3f})"
    return [Target(what, geometric_mean(ratios), least=0.98)]


def _busy_seconds(api: Api) -> list[float]:
    [plugin] = Namespace(api, "gpushare-system").pods("app.kubernetes.io/component=plugin")
    page = fetch(f"http://{plugin.get()['status']['podIP']}:8080/metrics")
    found = dict(re.findall(r'^gpushare_container_gpu_busy_seconds_total\{.*?pod="(.+?)".*\} (\S+)', page, re.M))
    return [float(found[f"default-{number}"]) for number in range(len(DUTY_CYCLES))]


def busy(api: Api, hosts: list[Address]) -> list[Target]:
    """Each kernel takes one thread of the GPU, so the pods run at once without delaying each other."""
    before = _busy_seconds(api)
    with ThreadPoolExecutor(len(DUTY_CYCLES)) as pool:
        real = list(
            pool.map(lambda host, percent: _ask(host, "duty_cycle", percent, PERIOD, SECONDS), hosts, DUTY_CYCLES)
        )
    errors = [abs(end - began - seconds) for began, end, seconds in zip(before, _busy_seconds(api), real, strict=True)]
    return [
        Target(f"points by which a duty cycle of {percent} % is off", 100 * error / SECONDS, most=5)
        for percent, error in zip(DUTY_CYCLES, errors, strict=True)
    ]
