"""Pods that serve checked GPU requests, and what the node says of them."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .api import Object, condition
from .namespace import Namespace
from .node import Node
from .pods import Pod
from .waiting import wait_for

PLUGINS = Path("/var/lib/kubelet/device-plugins")
CHECKPOINT = PLUGINS / "kubelet_internal_checkpoint"


def serving(*flags: str) -> str:
    """A snippet that runs e2e/programs/serve.py with these flags."""
    return f"import serve; sys.argv[1:] = {list(flags)!r}; serve.main()"


def server(ns: Namespace, name: str, share: str, *flags: str, **options: Any) -> Pod:
    """Creates a pod that serves, and is restarted if it exits."""
    return ns.pod(name, serving(*flags), share=share, **{"restartPolicy": "Always", **options})


def assert_unharmed(*pods: Pod) -> None:
    """Each serves more requests from now on, and has never failed one or been restarted."""
    __tracebackhide__ = True
    # A kubelet that has just restarted has no logs until it has listed its pods.
    counts = wait_for(lambda: [len(pod.reports()) for pod in pods], "the pods' logs")
    for pod, count in zip(pods, counts, strict=True):
        pod.report(count + 1)
        assert [report for report in pod.reports() if "failed" in report] == []
        assert (pod.restarts(), pod.restarts("gpushare")) == (0, 0)


def wait_serving_again(pod: Pod) -> None:
    wait_for(lambda: pod.restarts() > 0 and "running" in pod.status()["state"], f"{pod} to be restarted")
    wait_for(lambda: "failed" not in (last := pod.reports()[-1]) and last["served"] and pod.ready(), f"{pod} to serve")


def gpu_status(node: Node, index: int = 0) -> Object:
    status: Object = node.gpu_node()["status"]["gpus"][index]
    return status


def tenants(node: Node) -> dict[str, Object]:
    return {tenant["pod"]: tenant for gpu in node.gpu_node()["status"]["gpus"] for tenant in gpu.get("tenants", [])}


def wait_seen(node: Node, pod: Pod) -> None:
    """Waits until the plugin knows of a CUDA process in the pod."""

    def has_process() -> bool:
        tenant = tenants(node)[pod.name]
        return bool(tenant["podUid"] == pod.created["metadata"]["uid"] and tenant["processes"])

    wait_for(has_process, f"the plugin to have seen {pod}")


def wait_health(node: Node, health: str, index: int = 0) -> None:
    wait_for(lambda: gpu_status(node, index)["health"] == health, f"GPU {index} to be {health}")


def wait_node_reason(node: Node, reason: str, kind: str = "Ready") -> str:
    """Waits until the GpuNode's condition has that reason, and returns its message."""
    found = wait_for(lambda: (now := condition(node.gpu_node(), kind))["reason"] == reason and now, f"{kind}: {reason}")
    return str(found["message"])


def wait_registered_again(node: Node, disturb: Callable[[], None]) -> None:
    """Waits until the plugin has new sockets, and the kubelet has from them the devices that it had before."""

    def sockets() -> set[Path]:
        return set(PLUGINS.glob("gpushare-*.sock"))

    def devices() -> tuple[dict[str, list[str]], int]:
        checkpoint = json.loads(CHECKPOINT.read_text())
        return {name: sorted(ids) for name, ids in checkpoint["Data"]["RegisteredDevices"].items()}, node.allocatable()

    old_sockets, old_devices, written = sockets(), devices(), CHECKPOINT.stat().st_mtime
    disturb()
    wait_for(lambda: len(sockets() - old_sockets) == 3, "the plugin to serve again")
    wait_node_reason(node, "Serving")
    wait_for(lambda: CHECKPOINT.stat().st_mtime > written and devices() == old_devices, "the same devices")


def pids(program: str) -> list[int]:
    """The processes that run `program`. The cluster has PIDs of its own, so no process outside it is among them."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if Path((folder / "cmdline").read_text(errors="replace").split("\0")[0]).name == program:
                found.append(int(folder.name))
    return found


def descriptors(pid: int, named: str = "") -> int:
    """How many of a process's open descriptors lead to a file whose name starts so.

    A path would not do: it loses its /dev once the container that had that mount is gone.
    """
    count = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += link.readlink().name.startswith(named)
    return count
