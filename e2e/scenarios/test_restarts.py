"""The kubelet, our own components and the chart restart under running pods, and a node comes back from a reboot."""

import fcntl
from pathlib import Path

import pytest

from harness import condition, deployment, stays, wait_for
from harness.tenants import assert_unharmed, pids, server, serving, wait_node_reason, wait_registered_again

pytestmark = pytest.mark.cluster(exclusive=True, slow=True, values={"operator.replicas": 2})


@pytest.fixture
def two(ns):
    ns.share("four", memory="4Gi", computeLimitPercent=25)
    pods = [server(ns, name, "four") for name in "ab"]
    assert [pod.wait_ready().report()["mps"] for pod in pods] == [True, True]
    return pods


def test_five_restarts_of_the_kubelet_go_unnoticed(two, ns, node):
    for _ in range(5):
        wait_registered_again(node, node.restart_kubelet)
    wait_for(lambda: node.allocatable() == 15, "the node to offer its GPU")
    assert server(ns, "third", "four").report()["mps"] is True
    assert_unharmed(*two)


def test_the_plugin_and_the_chart_are_replaced_under_load(two, ns, node, release):
    [keeper] = pids("gpushare-keeper")
    ready_since = [condition(pod.get(), "Ready")["lastTransitionTime"] for pod in two]
    for part in ("plugin", "operator", "scheduler"):
        for pod in release.pods(named=part):
            pod.delete(wait=False)
    # It is made while they are all coming back.
    third = wait_for(lambda: server(ns, "third", "four"), "the webhook")
    assert third.report()["mps"] is True

    node.image("local.test/gpushare:next", base=release.image, env={"RELEASE": "next"})
    release.upgrade({"image": {"repository": "local.test/gpushare", "tag": "next"}})
    assert release.pods(named="plugin")[0].spec["containers"][0]["image"].endswith(":next")
    wait_for(lambda: condition(node.gpu_node(), "KeeperUpToDate")["status"] == "False", "the keeper to be waiting")
    assert '"mps": true' in two[0].python("gpu = Gpu(); gpu.compute(); report(**gpu.identify())")

    release.helm("rollback")
    release.wait()
    wait_for(lambda: condition(node.gpu_node(), "KeeperUpToDate")["status"] == "True", "the keeper to be current")
    assert '"mps": true' in two[1].python("gpu = Gpu(); gpu.compute(); report(**gpu.identify())")
    assert_unharmed(*two, third)
    assert pids("gpushare-keeper") == [keeper]
    assert [condition(pod.get(), "Ready")["lastTransitionTime"] for pod in two] == ready_since


def test_a_rebooted_node_with_a_late_plugin_comes_back_unaided(ns, node):
    ns.share("four", memory="4Gi", computeLimitPercent=25)
    ns.create(deployment("model", 3, serving(), share="four"))
    first = ns.wait_ready(3)[0].report()

    node.control("power-off")
    assert list(Path("/var/lib/gpushare/mps").glob("*/client/control")), "the old MPS files are still there"
    # The plugin does not start serving until it has this lock.
    with open("/var/lib/gpushare/plugin.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        node.control("power-on")
        wait_for(lambda: pids("gpushare-plugin"), "the plugin's container")
        stays(lambda: not pids("python3"), "no tenant runs", seconds=30)

    def three_working():
        pods = ns.list("Pod")
        assert [pod["status"]["phase"] for pod in pods] == ["Running"] * 3
        return [pod.reports()[1] and pod.report() for pod in ns.wait_ready(3)]

    for seen in wait_for(three_working, "three pods, and no failed ones"):
        assert (seen["mps"], seen["multiprocessors"]) == (True, first["multiprocessors"])
        assert seen["free_mib"] < 4096
    wait_node_reason(node, "Serving")
