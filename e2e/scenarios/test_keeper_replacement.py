"""A keeper stays for as long as a pod needs it, and no longer."""

import pytest

from harness import condition, deployment, stays, wait_for

pytestmark = pytest.mark.cluster(exclusive=True)

COMPUTE = "gpu = Gpu(); gpu.compute(); report(**gpu.identify()); idle()"
NEW_PROCESS = "gpu = Gpu(); gpu.compute(); assert gpu.identify()['mps']"


def keepers(release):
    return [pod.name for pod in release.pods(named="keeper")]


def keeper_reason(node):
    return condition(node.gpu_node(), "KeeperUpToDate").get("reason")


def test_an_outdated_keeper_waits_for_its_last_client(ns, node, release):
    ns.share("s", memory="2Gi")
    client = ns.pod("client", COMPUTE, share="s").wait_ready()
    old = keepers(release)
    upgrade = ("upgrade", release.chart, "--reuse-values", "--set=keeper.requests.cpu=21m")

    release.helm(*upgrade)
    wait_for(lambda: keeper_reason(node) == "WaitingForPods", "the replacement to wait")
    release.helm("rollback")
    wait_for(lambda: keeper_reason(node) == "UpToDate", "the rollback to leave nothing to replace")
    release.helm(*upgrade)
    wait_for(lambda: keeper_reason(node) == "WaitingForPods", "the replacement to wait again")
    client.python(NEW_PROCESS)
    assert keepers(release) == old

    client.delete()
    wait_for(lambda: keeper_reason(node) == "UpToDate" and keepers(release) != old, "the new keeper")
    assert ns.pod("next", COMPUTE, share="s").report()["mps"]


def test_pods_that_the_kubelet_rejects_do_not_pile_up(ns):
    ns.share("huge", memory="100Gi")
    bare = ns.pod("bare", share="huge", nodeName="node-1")
    ns.create(deployment("stubborn", 1, share="huge", nodeName="node-1"))
    wait_for(lambda: len(ns.events("SuccessfulCreate")) >= 2, "a rejected pod to be replaced")
    ns.patch("Deployment", "stubborn", {"spec": {"replicas": 0}})
    wait_for(lambda: not ns.list("Pod", "app=stubborn"), "the rejected pods to be cleared away")
    assert bare.phase() == "Failed"


def test_the_keeper_outlives_the_nodes_label_until_its_last_client_has_left(api, ns, node, release):
    ns.share("s", memory="2Gi")
    client = ns.pod("client", COMPUTE, share="s").wait_ready()
    old = keepers(release)

    node.label({"gpushare.dev/enabled": None})
    wait_for(lambda: not release.list("Pod", "app.kubernetes.io/component=plugin"), "the plugin to go")
    stays(lambda: keepers(release) == old and api.exists("GpuNode", node.name), "the keeper stays")
    client.python(NEW_PROCESS)

    client.delete()
    wait_for(lambda: not keepers(release) and not api.exists("GpuNode", node.name), "the node to be released")
    assert "gpushare.dev/keeper" not in node.get()["metadata"]["labels"]
