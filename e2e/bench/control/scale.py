"""The operator with 1,000 and with 10,000 share pods: its memory, and its work for one pod's change.

The pods and their nodes exist only in the API. Their reports are copies of those of a pod and a node that really run.
"""

import time
from concurrent.futures import ThreadPoolExecutor

from harness import Namespace, Node, Object, pod_template, wait_for
from processes import cpu_seconds, peak_mib
from results import Target

SIZES = [1000, 10000]
SHARES, PODS_PER_NODE = 10, 40
CHANGES, CHANGES_PER_SECOND = 400, 50
PROGRAMS = {"operator": ("gpushare-operator", "serve"), "placement": ("gpushare-operator", "placement")}


def _ready_status() -> Object:
    """A node's status. Kubernetes would rewrite the pods of a node that has been silent for five minutes."""
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now}]}


class FakeNodes:
    def __init__(self, ns: Namespace, shares: int = SHARES, pods_per_node: int = PODS_PER_NODE) -> None:
        self.ns, self.size, self._shares, self._pods_per_node = ns, 0, shares, pods_per_node
        self._gpus: dict[str, list[Object]] = {}
        for share in range(shares):
            ns.share(f"share-{share}", memory="8Gi")
        pod = ns.pod("pattern", share="share-0").wait_ready()
        self._pod_status = pod.get()["status"]

        def tenant() -> Object:
            self._node_status: Object = Node(ns.api).gpu_node()["status"]
            tenants = [tenant for gpu in self._node_status["gpus"] for tenant in gpu.get("tenants", [])]
            return next((tenant for tenant in tenants if tenant["pod"] == pod.name), {})

        self._tenant = wait_for(tenant, "the node's report of the pod")
        pod.delete()

    def _name(self, node: int) -> str:
        return f"{self.ns.name}-{node}"

    def _add_node(self, first: int) -> None:
        api, name = self.ns.api, self._name(first // self._pods_per_node)
        api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": _ready_status()})
        gpus = [
            gpu | {"uuid": f"{gpu['uuid'][:-5]}{first:05}", "mode": "Shared", "tenants": []}
            for gpu in self._node_status["gpus"]
        ]
        for number in range(first, first + self._pods_per_node):
            pod, share = f"pod-{number}", f"share-{number % self._shares}"
            template = pod_template(share=share, nodeName=name, tolerations=[{"operator": "Exists"}])
            template["metadata"]["name"] = pod
            uid = self.ns.create({"apiVersion": "v1", "kind": "Pod", **template})["metadata"]["uid"]
            self.set_running(number, True)
            gpus[number % len(gpus)]["tenants"].append(self._tenant | {"pod": pod, "podUid": uid, "share": share})
        api.create({"apiVersion": "gpushare.dev/v1alpha1", "kind": "GpuNode", "metadata": {"name": name}, "spec": {}})
        api.patch("GpuNode", f"{name}/status", {"status": self._node_status | {"gpus": gpus}})
        self._gpus[name] = gpus

    def set_usage(self, node: int, used_mib: int) -> None:
        gpus = self._gpus[self._name(node)]
        for gpu in gpus:
            gpu["tenants"] = [tenant | {"usedMib": used_mib, "peakMib": used_mib} for tenant in gpu["tenants"]]
        self.ns.api.patch("GpuNode", f"{self._name(node)}/status", {"status": {"gpus": gpus}})

    def grow(self, size: int) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._add_node, range(self.size, size, self._pods_per_node)))
        for node in range(size // self._pods_per_node):
            self.ns.api.patch("Node", f"{self._name(node)}/status", {"status": _ready_status()})
        self.size = size
        self.wait_for_running(size)

    def set_running(self, number: int, running: bool) -> None:
        (main,) = self._pod_status["containerStatuses"]
        crashed = {"ready": False, "started": False, "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
        status = self._pod_status | {"containerStatuses": [main if running else main | crashed]}
        self.ns.patch("Pod", f"pod-{number}/status", {"status": status})

    def wait_for_running(self, count: int) -> None:
        def counted() -> bool:
            return sum(int(share["status"]["runningPods"]) for share in self.ns.list("GpuShare")) == count

        wait_for(counted, f"the shares to count {count} running pods")


def _cost(nodes: FakeNodes) -> Object:
    """Pods crash at a steady rate. The time is that of all replicas, until the statuses report the last crash."""
    before, began = {name: cpu_seconds(*command) for name, command in PROGRAMS.items()}, time.monotonic()
    for number in range(CHANGES):
        time.sleep(max(0, began + number / CHANGES_PER_SECOND - time.monotonic()))
        nodes.set_running(number, False)
    nodes.wait_for_running(nodes.size - CHANGES)
    facts: Object = {"seconds": round(time.monotonic() - began, 1)}
    for name, command in PROGRAMS.items():
        facts[f"{name}_ms_per_change"] = round(1000 * (cpu_seconds(*command) - before[name]) / CHANGES, 3)
        facts[f"{name}_mib"] = peak_mib(*command)
    for number in range(CHANGES):
        nodes.set_running(number, True)
    return facts


def measure(ns: Namespace) -> tuple[Object, list[Target]]:
    nodes, facts = FakeNodes(ns), {}
    for size in SIZES:
        nodes.grow(size)
        facts[str(size)] = _cost(nodes)
    few, many = facts.values()
    growth = many["operator_ms_per_change"] / few["operator_ms_per_change"]
    return facts, [
        Target(f"operator with {SIZES[1]} share pods, MiB", many["operator_mib"], most=150),
        # The margin is for noise.
        Target(f"its work for one pod's change, {SIZES[1]} pods against {SIZES[0]}", growth, most=1.25),
    ]
