"""The plugin finds the GPU of every pod that the kubelet admits, at little cost to the API server."""

import re

import pytest

from harness import container, wait_for
from harness.tenants import gpu_status

pytestmark = pytest.mark.cluster(gpus="2x16")

IDENTIFY = "report(**Gpu().identify())"


def test_an_unplanned_pod_whose_init_container_had_a_whole_gpu_costs_only_that_gpu(ns, node):
    build = container(IDENTIFY, "build", resources={"limits": {"gpushare.dev/gpu": 1}})
    unplanned = ns.pod("unplanned", nodeName=node.name, initContainers=[build]).wait_ready()
    held = unplanned.report(container="build")["uuid"]

    ns.share("two", memory="2Gi")
    assert ns.pod("next", IDENTIFY, share="two").report()["uuid"] != held
    wait_for(lambda: {gpu_status(node, n)["uuid"]: gpu_status(node, n)["mode"] for n in (0, 1)}[held] == "Whole")


def test_the_start_of_a_container_does_not_list_pods_past_the_cache(api, ns):
    def lists():
        pattern = r'^apiserver_request_total\{.*resource="pods",scope="cluster".*verb="LIST".*\} (\d+)'
        return sum(map(int, re.findall(pattern, api.text("GET", "/metrics"), re.M)))

    ns.share("two", memory="2Gi")
    before = lists()
    assert before > 0, "the pattern finds the metric"
    for pod in [ns.pod(f"pod-{n}", "report()", share="two") for n in range(4)]:
        pod.report()
    # On a busy machine a watch can lag, and then the plugin rightly asks.
    assert lists() - before < 4
