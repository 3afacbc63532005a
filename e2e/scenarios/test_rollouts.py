"""A bad upgrade stops at its first node, and no upgrade or rollback hands out a GPU that is held."""

import pytest

from harness import condition, stays, wait_for

pytestmark = pytest.mark.cluster(exclusive=True, slow=True)

HOLD = "report(**Gpu().identify()); idle()"


def daemons(release):
    """The name of each plugin and keeper, and its node."""
    pods = release.pods("app.kubernetes.io/component in (plugin, keeper)")
    return {(pod.name, pod.spec.get("nodeName")) for pod in pods}


def reasons(api, kind):
    return sorted(condition(gpu_node, kind).get("reason", "") for gpu_node in api.list("GpuNode"))


def wait_both_serve(api):
    def serve():
        assert (reasons(api, "Ready"), reasons(api, "KeeperUpToDate")) == (["Serving"] * 2, ["UpToDate"] * 2)
        return True

    wait_for(serve, "both nodes to serve with the chart's keeper")


def test_a_gpu_that_is_held_when_its_resource_is_renamed_is_not_handed_out_again(ns, node, release):
    def whole(name, resource):
        return ns.pod(name, HOLD, main={"resources": {"limits": {resource: 1}}})

    release.upgrade({"wholeGpuResource": "nvidia.com/gpu"})
    holder = whole("holder", "nvidia.com/gpu")
    uuid = holder.report()["uuid"]
    release.helm("rollback")
    release.wait()

    wait_for(lambda: node.gpu_node()["status"]["gpus"][0]["tenants"][0]["formerResource"] == "nvidia.com/gpu")
    ns.share("two", memory="2Gi")
    second, shared = whole("second", "gpushare.dev/gpu"), ns.pod("shared", share="two")
    assert all(pod.wait_unschedulable() for pod in (second, shared))
    wait_for(lambda: node.allocatable("gpushare.dev/gpu") == 0, "the node to offer no whole GPU")
    shared.delete()
    holder.delete()
    assert second.report()["uuid"] == uuid


@pytest.fixture
def two_nodes(api, node):
    if len(api.list("Node")) == 1:
        node.add()
    wait_both_serve(api)


# The first never starts. The second runs, and never serves. The third changes only the keeper, which fits no node.
@pytest.mark.parametrize("mistake", ["image.tag=typo", "driver.root=/typo", "keeper.requests.cpu=9999"])
@pytest.mark.usefixtures("two_nodes")
def test_a_bad_upgrade_costs_one_node_and_its_rollback_brings_that_back(api, release, mistake):
    before = daemons(release)
    release.helm("upgrade", release.chart, "--reuse-values", f"--set={mistake}")

    def one_node_is_affected():
        affected = {node for _, node in before - daemons(release)}
        return len(affected) == 1 and reasons(api, "Ready").count("Serving") == 1

    wait_for(lambda: one_node_is_affected() and "WaitingForRollout" in reasons(api, "KeeperUpToDate"), "the rollout")
    # Longer than a new plugin or keeper must have been ready before the next is replaced.
    stays(one_node_is_affected, "the other node keeps its plugin and its keeper", seconds=8)

    release.helm("rollback")
    wait_both_serve(api)


@pytest.mark.usefixtures("two_nodes")
def test_a_good_keeper_reaches_every_node_in_turn(api, release):
    old = {pod.name for pod in release.pods(named="keeper")}
    release.helm("upgrade", release.chart, "--reuse-values", "--set=keeper.requests.cpu=21m")
    fewest = 2

    def replaced():
        nonlocal fewest
        ready = {pod.name for pod in release.pods(named="keeper") if pod.ready()}
        fewest = min(fewest, len(ready))
        return len(ready - old) == 2

    wait_for(replaced, "both keepers to be new")
    assert fewest >= 1
