"""Checks of how a bad pod is contained, which run both against the simulated driver and on a real GPU."""

from collections.abc import Sequence

from .api import Object
from .namespace import Namespace
from .node import Node
from .pods import Pod
from .tenants import gpu_status, tenants
from .tools import kubectl
from .waiting import wait_for

ECHO = "gpu = Gpu(); gpu.compute(); report(**gpu.identify())"


def with_newer_libcuda(snippet: str) -> str:
    """A snippet that runs this one with a libcuda that is newer than the driver."""
    code = f"import sys; sys.path.append('/programs'); from snippet import *\n{snippet}"
    return f"import newer_libcuda; newer_libcuda.run(sys.executable, '-uc', {code!r})"


def failures(pod: Pod) -> list[Object]:
    return [report for report in pod.reports() if "failed" in report]


def allocator(ns: Namespace, node: Node, leaving_gib: int) -> Pod:
    """A pod that has all of the GPU but so much, and keeps taking and freeing all but 2 GiB of its share."""
    gib = gpu_status(node)["shareableGib"] - leaving_gib
    ns.share("rest", memory=f"{gib}Gi")
    pod = ns.pod("allocator", f"neighbours.allocate_and_free({gib * 1024 - 2240})", share="rest")
    assert pod.report() == {"tried": 1}
    return pod


def check_short_processes(ns: Namespace, node: Node, count: int) -> Object:
    neighbour = allocator(ns, node, leaving_gib=5)
    ns.share("four", memory="4Gi")
    pod = ns.pod("short", f"neighbours.short_processes({count})", share="four")
    wait_for(lambda: pod.phase() == "Succeeded" or failures(neighbour), "the processes to have run", 60 + 7 * count)
    assert (failures(neighbour), failures(pod), pod.report()["failures"]) == ([], [], 0)
    assert pod.events("GpuMemoryExceeded") == []
    return {**pod.report(), "neighbours_allocations": neighbour.reports()[-1]["tried"]}


def is_serving(pod: Pod) -> bool:
    """Whether a pod that reports as e2e/programs/serve.py does is serving through MPS in its present run."""
    reports = pod.reports()
    return pod.ready() and reports[0]["mps"] and "served" in reports[-1] and "failed" not in reports[-1]


def wait_contained(node: Node, culprit: Pod, others: Sequence[Pod]) -> None:
    """Waits until the culprit is named and the others serve on one MPS server again, after three restarts at most."""
    wait_for(lambda: culprit.events("GpuQuarantined"), "the culprit to be named", 240)

    def rejoined() -> bool:
        assert {name: t["quarantine"] for name, t in tenants(node).items() if "quarantine" in t} == {
            culprit.name: "Quarantined"
        }
        return all(is_serving(pod) for pod in others)

    wait_for(rejoined, "the others to serve together", 90 * len(others))
    assert [pod for pod in others if pod.restarts() > 3 or pod.events("GpuQuarantined")] == []
    said = kubectl("gpushare", "doctor", fails=True)
    assert f"{culprit.namespace}/{culprit.name}" in said and not any(pod.name in said for pod in others)
