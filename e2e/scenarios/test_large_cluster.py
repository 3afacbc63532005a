"""With many GPU nodes, usage figures are stored seldom, and everything else is as quick as in a small cluster."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import kubectl, wait_for
from harness.tenants import gpu_status

pytestmark = pytest.mark.cluster(exclusive=True)

GROWING = """
gpu = Gpu()
for step in range(1, 4):
    gpu.allocate(512)
    report(step=step)
    wait_for_file(f"/tmp/{step}")
idle()
"""


def test_top_is_live_while_the_gpunode_is_written_only_for_news(ns, node, api, release):
    def add(number):
        name = {"name": f"absent-{number}"}
        api.create({"apiVersion": "gpushare.dev/v1alpha1", "kind": "GpuNode", "metadata": name, "spec": {}})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(399)))
    release.pods(named="plugin")[0].delete()
    wait_for(lambda: node.gpu_node()["status"]["slowUsage"]["intervalSeconds"] == 40, "the plugin to count the nodes")

    def top(*flags):
        return json.loads(kubectl("gpushare", "top", "-ojson", "-n", ns.name, *flags))

    ns.share("four", memory="4Gi")
    pod = ns.pod("growing", GROWING, share="four").wait_ready()
    wait_for(lambda: ns.get("GpuShare", "four")["status"]["runningPods"] == 1, "the share to count the pod")
    pod.report()
    behind = 0
    for step in range(1, 4):
        wait_for(lambda least=512 * step: top()["pods"][0]["usedMib"] >= least, "top to follow")
        behind += gpu_status(node)["tenants"][0]["usedMib"] < 512 * step
        pod.touch(f"/tmp/{step}")
    [only_note] = top()["notes"]
    assert behind > 0 and only_note.startswith("absent-0 and 398 more take no pods")

    kubectl("create", "clusterrolebinding", "reader", "--clusterrole=gpushare-view", "--user=reader")
    wait_for(lambda: "up to 40 s old" in " ".join(top("--as=reader")["notes"]), "a user without pods/proxy to be told")
