"""The resident memory of the node's programs, with two busy pods on each of its GPUs."""

from harness import Namespace, Node, Object
from processes import peak_mib
from results import Target

BUSY = """
gpu = Gpu()
report()
while True:
    gpu.compute()
    time.sleep(0.5)
"""


def measure(ns: Namespace) -> tuple[Object, list[Target]]:
    gpus = len(Node(ns.api).gpu_node()["status"]["gpus"])
    ns.share("half", memory="32Gi")
    pods = [ns.pod(f"half-{number}", BUSY, share="half") for number in range(2 * gpus)]
    for pod in pods:
        pod.report()
        pod.wait_ready()
    sidecar, plugin = peak_mib("gpushare-sidecar", "run"), peak_mib("gpushare-plugin", "run")
    facts = {"gpus": gpus, "sidecar_mib": sidecar, "plugin_mib": plugin, "keeper_mib": peak_mib("gpushare-keeper")}
    ns.clear()
    return facts, [Target("sidecar, MiB", sidecar, most=4), Target(f"plugin with {gpus} GPUs, MiB", plugin, most=40)]
