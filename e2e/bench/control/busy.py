"""1,000 GpuNodes and 1,000 shares whose usage never stops changing: the writes that this causes, and how soon a
waiting pod shows in its share's status.

One node is real. The others exist only in the API, and write their usage at the interval that the real node's plugin
has chosen for this cluster. The writes are counted by the API server.
"""

import re
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import Api, Namespace, Node, Object, Release, wait_for
from results import Target

from .scale import FakeNodes

NODES, SHARES, PODS_PER_NODE = 1000, 1000, 3
WARM_UP_SECONDS, SECONDS, WAITING_PODS = 20, 120, 20
CHANGING = """
gpu = Gpu()
while True:
    held = []
    for _ in range(97):
        held.append(gpu.allocate(64))
        time.sleep(0.3)
    for address in held:
        gpu.free(address)
"""


def _writes(api: Api) -> Counter[str]:
    """So far, by resource."""
    counts: Counter[str] = Counter()
    for labels, count in re.findall(r"^apiserver_request_total\{(.*)\} (\S+)$", api.text("GET", "/metrics"), re.M):
        label = dict(re.findall(r'(\w+)="([^"]*)"', labels))
        if label["group"] == "gpushare.dev" and label["verb"] not in ("GET", "LIST", "WATCH"):
            counts[label["resource"]] += int(float(count))
    return counts


def _write_usage(nodes: FakeNodes, interval: float, stop: threading.Event) -> None:
    began, turn = time.monotonic(), 0
    with ThreadPoolExecutor(8) as pool:
        while not stop.wait(max(0, began + turn * interval / NODES - time.monotonic())):
            pool.submit(nodes.set_usage, turn % NODES, 1024 + 32 * (turn // NODES))
            turn += 1


def _seconds_until_shown(ns: Namespace, number: int) -> float:
    share = f"share-{number * SHARES // WAITING_PODS}"
    ns.pod(f"waiting-{number}", share=share, nodeSelector={"no-node": "has-this"})
    began = time.monotonic()
    wait_for(lambda: ns.get("GpuShare", share)["status"]["waitingPods"] == 1, "the waiting pod")
    return time.monotonic() - began


def measure(ns: Namespace) -> tuple[Object, list[Target]]:
    nodes, real = FakeNodes(ns, SHARES, PODS_PER_NODE), Node(ns.api)
    nodes.grow(NODES * PODS_PER_NODE)
    # A running plugin counts the nodes only every ten minutes.
    Release(ns.api).pods(named="plugin")[0].delete()
    interval = wait_for(lambda: real.gpu_node()["status"]["slowUsage"]["intervalSeconds"], "the plugin's interval")
    ns.pod("real", f"import time\n{CHANGING}", share="share-0").wait_ready()

    stop = threading.Event()
    writer = threading.Thread(target=_write_usage, args=(nodes, interval, stop))
    writer.start()
    try:
        time.sleep(WARM_UP_SECONDS)
        before, began, versions = _writes(ns.api), time.monotonic(), set()
        while time.monotonic() - began < SECONDS:
            versions.add(real.gpu_node()["metadata"]["resourceVersion"])
            time.sleep(1)
        writes, seconds = _writes(ns.api) - before, time.monotonic() - began
        delays = [_seconds_until_shown(ns, number) for number in range(WAITING_PODS)]
    finally:
        stop.set()
        writer.join()

    real_writes = len(versions) - 1
    facts = {
        "usage_interval_seconds": interval,
        "writes_per_second": {resource: round(count / seconds, 1) for resource, count in writes.items()},
        "real_nodes_writes": real_writes,
        "waiting_pod_seconds": {"median": round(statistics.median(delays), 2), "most": round(max(delays), 2)},
    }
    return facts, [
        Target("writes a second when only usage changes", writes.total() / seconds, most=25),
        # This shows that the nodes were busy.
        Target("of those, by the nodes", writes["gpunodes"] / seconds, least=0.9 * NODES / interval),
        Target(f"the real node's writes in {SECONDS} s", real_writes, most=SECONDS // interval + 1),
        Target("seconds until a waiting pod shows in its share's status", max(delays), most=2),
    ]
