"""One GPU at a time, isolation by namespace, init containers, and whole GPUs by model (U53 to U56)."""

import json
import re
import urllib.request

import pytest

from harness import ROOT, condition, container, deployment, kubectl, stays, wait_for

# The simulated NVL cards are bridged in pairs, 0 with 1 and 2 with 3.
pytestmark = pytest.mark.cluster("16:H100 NVL,16:L4,2x16:H100 NVL", exclusive=True, slow=True)

MEMORY = "gpushare.dev/memory-gib"
SHOW = "report(**Gpu().identify()); idle()"
BYPASS = {"nodeName": "node-1"}


def whole(count=1):
    return {"main": {"resources": {"limits": {"gpushare.dev/gpu": count}}}}


def gpus(node):
    return node.gpu_node()["status"]["gpus"]


def indexes(node, pod):
    """The GPUs that the kubelet gave the pod."""
    uid = pod.created["metadata"]["uid"]
    return wait_for(
        lambda: [gpu["index"] for gpu in gpus(node) if any(t["podUid"] == uid for t in gpu.get("tenants", []))],
        f"the GpuNode to list {pod}",
    )


def waits(pod, words):
    wait_for(lambda: words in condition(pod.get(), "PodScheduled")["message"], f"{pod} to wait with {words!r}")


def is_blocked(pod, words):
    assert words in pod.wait_event("GpuUnavailable")["message"]
    stays(lambda: "containerID" not in pod.status(), f"{pod} does not start")


def set_gpus(node, action, *numbers):
    for number in numbers:
        kubectl("gpushare", action, f"{node.name}/{number}")
    closed = action == "cordon"
    wait_for(lambda: all(gpus(node)[n].get("cordoned", False) == closed for n in numbers), "the plugin to see it")


def metrics(release):
    [plugin] = release.pods(named="gpushare-plugin")
    with urllib.request.urlopen(f"http://{plugin.get()['status']['podIP']}:8080/metrics") as response:
        return response.read().decode()


def as_team(ns):
    """Gives a user Kubernetes' role `admin` in the namespace, and returns kubectl's flag for that user."""
    ns.kubectl("create", "rolebinding", "team", "--clusterrole=admin", f"--user={ns.name}")
    wait_for(lambda: ns.kubectl("auth", "can-i", "create", "gpushares", f"--as={ns.name}"), "the team's rights")
    return f"--as={ns.name}"


@pytest.fixture(autouse=True)
def empty_and_open(api, node):
    api.patch("GpuNode", node.name, {"spec": {"gpus": None}})
    wait_for(lambda: not any(gpu.keys() & {"tenants", "cordoned", "keptFor"} for gpu in gpus(node)), "empty GPUs")


def test_a_cordon_holds_for_every_kind_of_pod_and_lets_running_ones_restart(ns, node, release):
    ns.share("small", memory="2Gi")
    resident = ns.pod("resident", "wait_for_file('/tmp/exit')", share="small", restartPolicy="Always", **BYPASS)
    [home] = indexes(node, resident.wait_ready())
    others = [index for index in range(4) if index != home]
    set_gpus(node, "cordon", home, *others[1:])
    assert indexes(node, ns.pod("placed", share="small").wait_ready()) == others[:1]
    assert indexes(node, ns.pod("bypassing", share="small", **BYPASS).wait_ready()) == others[:1]

    set_gpus(node, "cordon", others[0])
    [plugin] = release.pods(named="gpushare-plugin")
    plugin.delete()
    release.wait_ready(1, named="gpushare-plugin")
    waiting = ns.pod("waiting", **whole())
    waits(waiting, "a GPU with room is cordoned")
    blocked = []
    for name, options in [("share", {"share": "small"}), ("whole", whole())]:
        blocked.append(ns.pod(name, **options, **BYPASS))
        is_blocked(blocked[-1], "is cordoned")
    assert len(re.findall(r"^gpushare_gpu_cordoned{.*} 1", metrics(release), re.MULTILINE)) == 4
    resident.touch("/tmp/exit")
    wait_for(lambda: resident.restarts() == 1 and resident.ready(), "a container to restart on its cordoned GPU")

    set_gpus(node, "uncordon", 0, 1, 2, 3)
    for pod in [waiting, *blocked]:
        pod.wait_ready()


def test_a_drain_keeps_to_disruption_budgets_and_leaves_a_pod_with_no_controller(ns, node):
    ns.share("small", memory="2Gi")
    bare = ns.pod("bare", share="small")
    [home] = indexes(node, bare)
    ns.create(deployment("web", 2, share="small"))
    before = ns.wait_ready(2, "app=web")
    assert [indexes(node, pod) for pod in before] == [[home], [home]]
    ns.kubectl("create", "poddisruptionbudget", "web", "--selector=app=web", "--min-available=2")
    wait_for(lambda: ns.get("PodDisruptionBudget", "web")["status"]["currentHealthy"] == 2, "the budget's status")

    ns.api.patch("GpuNode", node.name, {"spec": {"gpus": [{"index": home, "drain": True}]}})
    assert "no controller" in bare.wait_event("GpuEvictionSkipped")["message"]
    for pod in before:
        assert "PodDisruptionBudget" in pod.wait_event("GpuEvictionSkipped")["message"]
    assert {pod.name for pod in ns.pods("app=web")} == {pod.name for pod in before}

    ns.patch("PodDisruptionBudget", "web", {"spec": {"minAvailable": 1}})

    def has_moved():
        replicas = [pod for pod in ns.list("Pod", "app=web") if "deletionTimestamp" not in pod["metadata"]]
        if not any(condition(pod, "Ready").get("status") == "True" for pod in replicas):
            pytest.fail("no replica was ready")
        return [tenant["pod"] for tenant in gpus(node)[home]["tenants"]] == ["bare"]

    wait_for(has_moved, "the replicas to leave one at a time")
    kubectl("gpushare", "drain", f"{node.name}/{home}", "--force")
    assert "tenants" not in gpus(node)[home]
    assert all(indexes(node, pod) != [home] for pod in ns.wait_ready(2, "app=web"))


def test_a_drain_does_not_wait_for_a_replacement_that_is_blocked_on_the_gpu(ns, node):
    ns.share("small", memory="2Gi")
    ns.create(deployment("pinned", 1, share="small", **BYPASS))
    [pod] = ns.wait_ready(1, "app=pinned")
    set_gpus(node, "cordon", 0, 1, 2, 3)
    pod.delete()
    [blocked] = wait_for(lambda: [new for new in ns.pods() if new.name != pod.name], "its replacement")
    blocked.wait_event("GpuUnavailable")
    [home] = indexes(node, blocked)
    assert "stays, and cannot start" in kubectl("gpushare", "drain", f"{node.name}/{home}", "--timeout=20s")


def test_a_gpu_node_without_its_node_has_no_gpus_and_is_not_called_drained(api, node):
    later = {"metadata": {"name": "later"}, "spec": {"gpus": [{"index": 0, "cordoned": True}]}}
    api.create({"apiVersion": "gpushare.dev/v1alpha1", "kind": "GpuNode", **later})
    try:
        for action, index in [("drain", 0), ("cordon", 1)]:
            assert "no device plugin reports" in kubectl("gpushare", action, f"later/{index}", fails=True)
        left_behind = json.dumps({"status": node.gpu_node()["status"]})
        kubectl("patch", "gpunode", "later", "--subresource=status", "--type=merge", "-p", left_behind)
        wait_for(lambda: "status" not in api.get("GpuNode", "later"), "the operator to remove the status")
    finally:
        kubectl("delete", "gpunode", "later")


def test_a_reserved_gpu_takes_only_its_team_and_no_team_can_reserve_one(new_namespace, node, release):
    ours, theirs = new_namespace(), new_namespace()
    team = as_team(ours)
    assert "administrator" in kubectl("gpushare", "reserve", "node-1/1", "--for", ours.name, team, fails=True)
    assert "Forbidden" in kubectl("patch", "gpunode", "node-1", "--type=merge", '-p={"spec":{}}', team, fails=True)
    kubectl("gpushare", "reserve", "node-1/1", "--for", ours.name)
    wait_for(lambda: gpus(node)[1]["keptFor"] == {"namespace": ours.name, "by": "Reservation"}, "the reservation")
    assert f'gpushare_gpu_kept{{namespace="{ours.name}",share="",by="Reservation"' in metrics(release)
    for ns in (ours, theirs):
        ns.share("small", memory="2Gi")
    assert indexes(node, theirs.pod("first", share="small")) != [1]
    assert indexes(node, ours.pod("first", share="small")) == [1]

    theirs.share("picky", memory="2Gi", gpuModels=["L4"])
    waits(theirs.pod("picky", share="picky"), "reserved for another namespace")
    ours.clear()
    wait_for(lambda: "tenants" not in gpus(node)[1], "the reserved GPU to be empty")
    is_blocked(theirs.pod("greedy", **whole(3), **BYPASS), "reserved for another namespace")


def test_isolation_by_namespace_holds_against_bypassing_pods_and_the_example_quota_limits_it(new_namespace, node):
    ours, theirs = new_namespace(), new_namespace()
    ours.kubectl("apply", "-f", ROOT / "examples/quota.yaml")
    ours.wait_quota("gpus")
    lift = ["label", "quota/gpus", "gpushare.dev/max-isolated-gpus-"]
    assert "Forbidden" in ours.kubectl(*lift, as_team(ours), fails=True)
    for name in ("a", "b"):
        ours.share(name, memory="1Gi", isolation="PerNamespace")
    [kept] = indexes(node, ours.pod("a", share="a"))
    assert indexes(node, ours.pod("b", share="b")) == [kept]
    assert gpus(node)[kept]["keptFor"] == {"namespace": ours.name, "by": "Isolation"}
    ours.share("alone", memory="1Gi", isolation="PerShare")
    waits(ours.pod("alone", share="alone"), "isolation would keep more GPUs")

    theirs.share("large", memory="10Gi")
    assert indexes(node, theirs.pod("bypassing", share="large", **BYPASS)) != [kept]
    for name in ("second", "third"):
        assert indexes(node, theirs.pod(name, share="large")) != [kept]
    waits(theirs.pod("fourth", share="large"), "by their isolation")
    is_blocked(theirs.pod("intruder", share="large", **BYPASS), "isolation")
    assert indexes(node, ours.pod("c", share="a").wait_ready()) == [kept]


BUILD = """
for _ in range(2):
    if os.fork() == 0:
        Gpu().allocate(4096)
        idle()
report(killed=os.wait()[1], **Gpu().identify())
wait_for_file("/tmp/go")
"""


def test_an_init_container_uses_the_pods_share_and_books_no_more(ns, node):
    ns.kubectl("create", "quota", "gpus", f"--hard=requests.{MEMORY}=6")
    ns.wait_quota("gpus")
    ns.share("engine", memory="6Gi", containers=["build", "main"])
    options = {"share": "engine", "initContainers": [container(BUILD, name="build")]}
    ns.pod("bare", dry_run=True, **options)
    assert any("no controller would replace it" in warning for warning in ns.api.warnings)
    ns.api.warnings.clear()
    ns.create(deployment("model", 1, SHOW, **options))
    assert ns.api.warnings == []

    [pod] = wait_for(ns.pods, "the pod")
    built = pod.report(container="build")
    assert (built["killed"], built["mps"]) == (9, True)
    assert "Container build used" in pod.wait_event("GpuMemoryExceeded")["message"]
    [index] = indexes(node, pod)

    def held():
        gpu = gpus(node)[index]
        return [tenant["container"] for tenant in gpu["tenants"]], gpu["freeGib"]

    assert held() == (["build"], 9)
    pod.touch("/tmp/go", "build")
    assert [pod.report()[key] for key in ("uuid", "mps")] == [built["uuid"], True]
    wait_for(lambda: held() == (["main"], 9), "the share to pass on")
    wait_for(lambda: gpus(node)[index]["tenants"][0]["peakMib"] > 4096, "the init container's peak to count")
    assert ns.get("ResourceQuota", "gpus")["status"]["used"] == {f"requests.{MEMORY}": "6"}
    wait_for(lambda: condition(ns.get("GpuShare", "engine"), "Ready")["reason"] == "PodsRunning", "the share's status")


def test_whole_gpus_are_of_one_model_joined_by_nvlink_and_can_be_named(ns, node):
    models = {"model.gpushare.dev/NVIDIA-H100-NVL": "3", "model.gpushare.dev/NVIDIA-L4": "1"}
    wait_for(lambda: models.items() <= node.get()["metadata"]["labels"].items(), "the node to name its models")
    waits(ns.pod("four", **whole(4)), "too few GPUs are of one model")
    for name, options in [("placed", {}), ("bypassing", BYPASS)]:
        pair = ns.pod(name, **whole(2), **options)
        assert indexes(node, pair.wait_ready()) == [2, 3]
        pair.delete()
    assert indexes(node, ns.pod("named", **whole(), annotations={"gpushare.dev/gpu-models": "l4"})) == [1]


def test_settings_outlast_disabling_the_node_for_a_driver_upgrade(node, release):
    set_gpus(node, "cordon", 2)
    node.label({"gpushare.dev/enabled": None})
    wait_for(lambda: "status" not in node.gpu_node(), "the operator to release the node")
    wait_for(lambda: not any("model." in label for label in node.get()["metadata"]["labels"]), "the labels to go")
    node.label({"gpushare.dev/enabled": "true"})
    release.wait()
    wait_for(lambda: node.gpu_node()["status"]["summary"]["kept"] == "2=cordoned", "the cordon to be in force")
