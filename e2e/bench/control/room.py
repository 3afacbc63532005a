"""From there being room on a full node to the first line of the pod that waited for it."""

import time
from itertools import count

from harness import Namespace, Node, Object
from results import Target

from .start import COMMAND, first_line

ROUNDS = 6


def measure(ns: Namespace) -> tuple[Object, list[Target]]:
    """The pods make no CUDA context, so their room is free when they exit, with nothing left for the keeper to hold."""
    gpus = Node(ns.api).gpu_node()["status"]["gpus"]
    ns.share("card", memory=f"{Node(ns.api).allocatable() // len(gpus)}Gi")
    pods = (ns.pod(f"card-{number}", "", share="card", main={"command": COMMAND}) for number in count())
    running = [next(pods).wait_ready() for _ in gpus]
    seconds: dict[str, list[float]] = {"deleted": [], "forced": []}
    for number in range(ROUNDS):
        for way, grace in (("deleted", None), ("forced", 0)):
            waiter = next(pods)
            waiter.wait_unschedulable()
            # The scheduler backs off by the second, and the kubelet relists once a second, so vary the phase.
            time.sleep(number * (1 + 1 / ROUNDS))
            asked = time.time()
            running.pop(0).delete(grace, wait=False)
            seconds[way].append(round(first_line(waiter) - asked, 2))
            running.append(waiter.wait_ready())
    ns.clear()
    worst = max(map(max, seconds.values()))
    return {"seconds": seconds}, [Target("from deleting a pod to the start of one that waited, worst s", worst, most=5)]
