"""How long a node takes to serve again after its kubelet restarts, and a pod after its MPS server dies."""

import os
import signal
import time
from collections.abc import Callable

from harness import Namespace, Node, Object
from harness.tenants import assert_unharmed, pids, server, wait_registered_again, wait_serving_again
from results import Target

RESTARTS = 5


def _seconds(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return round(time.monotonic() - began, 1)


def measure(ns: Namespace) -> tuple[Object, list[Target]]:
    node = Node(ns.api)
    ns.share("small", memory="2Gi")
    pod = server(ns, "model", "small", "--stay-broken").wait_ready()
    pod.report(1)
    kubelet = [_seconds(lambda: wait_registered_again(node, node.restart_kubelet)) for _ in range(RESTARTS)]
    assert_unharmed(pod)

    for pid in pids("nvidia-cuda-mps-server"):
        os.kill(pid, signal.SIGKILL)
    fault = _seconds(lambda: wait_serving_again(pod))
    ns.clear()
    return {"kubelet_seconds": kubelet, "mps_server_seconds": fault}, [
        Target("from a kubelet's restart to the same devices, worst s", max(kubelet), most=10),
        Target("from an MPS server's death to serving again, s", fault, most=60),
    ]
