"""Pods leave a GPU that stays failed, and the GPU stays in every view until it is back or removed."""

import re

import pytest

from harness import deployment, kubectl, stays, wait_for
from harness.tenants import gpu_status, serving, wait_health, wait_node_reason

pytestmark = pytest.mark.cluster("3x16", exclusive=True, values={"eviction.afterSeconds": 4})

SERVE = serving("--pause-seconds=0.2", "--stay-broken")


def index_of(node, pod):
    return [gpu["uuid"] for gpu in node.gpu_node()["status"]["gpus"]].index(pod.report()["uuid"])


def metrics(release, part):
    [pod, *_] = release.pods(named=part)
    return release.api.text("GET", f"/api/v1/namespaces/{release.name}/pods/{pod.name}:8080/proxy/metrics")


def serving_elsewhere(ns, label, count, uuid):
    def moved():
        pods = ns.pods(label)
        return len(pods) == count and all(pod.ready() and pod.reports()[0]["uuid"] != uuid for pod in pods)

    wait_for(moved, "the pods to serve on another GPU")


def test_no_pod_is_evicted_while_most_gpus_are_failed(ns, node, release):
    ns.share("two", memory="2Gi")
    ns.create(deployment("model", 1, SERVE, share="two"))
    [pod] = ns.wait_ready(1)
    index, uuid = index_of(node, pod), pod.report()["uuid"]
    other = (index + 1) % 3
    for lost in (other, index):
        node.gpu("lose", lost)

    assert "eviction.maxFailedPercent" in pod.wait_event("GpuEvictionSkipped")["message"]
    wait_for(lambda: "gpushare_eviction_paused 1" in metrics(release, "operator"), "the metric")
    stays(lambda: [found.name for found in ns.pods()] == [pod.name], "the pod stays", seconds=2)

    node.gpu("restore", other)
    serving_elsewhere(ns, "app=model", 1, uuid)
    node.gpu("restore", index)
    wait_health(node, "Healthy", index)


def test_a_deployment_leaves_a_lost_gpu_which_stays_failed_until_it_is_removed(api, ns, node, release):
    ns.share("two", memory="2Gi")
    ns.create(deployment("model", 2, SERVE, share="two"))
    # With both pods unready this is not met, and the Eviction API refuses each.
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "model"}}}
    ns.create({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "model"}, "spec": budget})
    bare = ns.pod("bare", SERVE, share="two")
    replicas = ns.wait_ready(2, "app=model")
    [uuid] = {pod.report()["uuid"] for pod in (bare, *replicas)}
    index = index_of(node, bare)

    node.gpu("lose", index)
    serving_elsewhere(ns, "app=model", 2, uuid)
    assert all(uuid in pod.wait_event("GpuEvicted")["message"] for pod in replicas)
    assert "no controller would replace it" in bare.wait_event("GpuEvictionSkipped")["message"]
    bare.delete()

    release.pods(named="plugin")[0].delete()
    release.wait_ready(1, named="plugin")
    wait_for(lambda: "Failed: NVML cannot find it" in kubectl("gpushare", "top", "-A"), "the new plugin's report")
    assert wait_node_reason(node, "Serving") == "2 of 3 GPUs are healthy."
    assert (gpu_status(node, index)["uuid"], gpu_status(node, index)["health"]) == (uuid, "Failed")
    [healthy] = re.findall(rf"^gpushare_gpu_healthy.*{uuid}.* (\S+)$", metrics(release, "plugin"), re.M)
    assert float(healthy) == 0
    cure = f"gpushare.dev/removed-gpus={uuid}"
    assert cure in "".join(kubectl("gpushare", "doctor", fails=True).split())

    kubectl("annotate", "node", node.name, cure)
    wait_for(lambda: node.gpu_node()["status"]["summary"]["healthy"] == "2/2", "the GPU to be forgotten")
    assert uuid not in metrics(release, "plugin")
    node.gpu("restore", index)
    wait_for(lambda: node.gpu_node()["status"]["summary"]["healthy"] == "3/3", "a GPU that works to be used anyway")
