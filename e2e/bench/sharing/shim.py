"""The parts that compare no ways of sharing: what the shim adds to a start, and how exact busy time is."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

from harness import Api, Namespace
from harness.prometheus import fetch
from results import Target

from .hosts import Address
from .workers import Worker

PARTS = ["start", "busy"]
DUTY_CYCLES = [10, 50, 90]
PERIOD, SECONDS = 0.037, 12


def _ask(host: Address, function: str, *arguments: object) -> float:
    with closing(Worker(host, {"model": "resnet", "env": {}, "measure": function, "arguments": arguments})) as worker:
        return float(worker.receive()["value"])


def start(hosts: list[Address]) -> list[Target]:
    def load_ms(module: str, repeats: int) -> float:
        return median(_ask(hosts[0], "load_ms_after_importing", module) for _ in range(repeats))

    times = {"a small program": load_ms("sys", 9), "PyTorch": load_ms("torch", 3)}
    return [Target(f"ms that the shim adds to the start of CUDA in {name}", ms, most=1) for name, ms in times.items()]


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
