"""Which GPU a pod gets, when it waits, and which pods are preempted for it."""

import os
import re
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import SCALE, condition, container, deployment, kubectl, stays, wait_for

pytestmark = pytest.mark.cluster("2x16:A10", exclusive=True)

SHOW = "report(**Gpu().identify(), limit=os.environ.get('CUDA_MPS_PINNED_DEVICE_MEM_LIMIT')); idle()"
WHOLE = {"resources": {"limits": {"gpushare.dev/gpu": 1}}}
U07_ROUNDS = int(os.environ.get("GPUSHARE_U07_ROUNDS", SCALE))


def plan(pod):
    return pod.get()["metadata"]["annotations"].get("gpushare.dev/planned-gpu")


def gpu_of(pod):
    """The one GPU that the container sees, which must be the planned one."""
    seen = pod.report()
    assert (seen["devices"], seen["uuid"]) == (1, plan(pod))
    return seen["uuid"]


def start(ns, share, *names, **options):
    return [ns.pod(name, SHOW, share=share, **options) for name in names]


def waits(pod, words):
    """The reason must reach both the pod's condition and its events."""
    wait_for(lambda: words in condition(pod.get(), "PodScheduled")["message"], f"{pod} to wait with {words!r}")
    wait_for(lambda: any(words in event["message"] for event in pod.events("FailedScheduling")), f"{pod}'s event")


def is_untouched(pod):
    return "deletionTimestamp" not in pod.get()["metadata"]


def status_of(ns, share, *words):
    def says():
        text = " ".join(ns.kubectl("describe", "gpushares", share).split())
        return all(word in text for word in words)

    wait_for(says, f"the status of {share} to say {words}")


@pytest.fixture
def high(api):
    metadata = {"name": "high"}
    api.apply({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": metadata, "value": 1000})
    return {"priorityClassName": "high"}


def test_a_pod_waits_for_room_on_one_gpu(ns):
    for name, memory in [("twelve", "12Gi"), ("eleven", "11Gi"), ("eight", "8Gi")]:
        ns.share(name, memory=memory)
    [large] = start(ns, "twelve", "large")
    gpu_of(large)
    assert large.report()["limit"] == "0=12288M"
    large.delete()

    first, second = start(ns, "eleven", "first", "second")
    assert gpu_of(first) != gpu_of(second)
    ns.create(deployment("eight", 1, SHOW, share="eight"))
    [waiter] = wait_for(lambda: ns.pods("app=eight"))
    waits(waiter, "no GPU has room for 8 GiB now")
    status_of(ns, "eight", waiter.name, "no GPU has room for 8 GiB now")
    freed = gpu_of(second)
    second.delete()
    assert gpu_of(waiter) == freed
    assert [pod.name for pod in ns.pods("app=eight")] == [waiter.name]


@pytest.mark.parametrize("order", ["whole a b", "a b whole"])
def test_a_card_is_whole_or_shared(ns, order):
    ns.share("small", memory="4Gi")
    options = {"whole": {"main": WHOLE}, "a": {"share": "small"}, "b": {"share": "small"}}
    pods = {name: ns.pod(name, SHOW, **options[name]) for name in order.split()}
    assert gpu_of(pods["a"]) == gpu_of(pods["b"]) != gpu_of(pods["whole"])
    assert (pods["whole"].report()["mps"], pods["whole"].report()["limit"]) == (False, None)
    fourth = ns.pod("fourth", SHOW, main=WHOLE)
    waits(fourth, "no room for 1 whole GPU")

    shared = gpu_of(pods["a"])
    pods["a"].delete(wait=False)
    pods["b"].delete(wait=False)
    assert gpu_of(fourth) == shared


def test_pods_created_at_once_get_their_own_size_and_card(ns, node):
    sizes = {"two": 2, "three": 3}
    for share, gib in sizes.items():
        ns.share(share, memory=f"{gib}Gi", placement="SameGpu")
    for _ in range(U07_ROUNDS):
        with ThreadPoolExecutor(8) as pool:
            made = {share: [pool.submit(start, ns, share, f"{share}-{n}") for n in range(4)] for share in sizes}
        for share, futures in made.items():
            pods = [future.result()[0] for future in futures]
            assert {pod.report()["limit"] for pod in pods} == {f"0={sizes[share] * 1024}M"}
            [uuid] = {gpu_of(pod) for pod in pods}
            status_of(ns, share, uuid, *(pod.name for pod in pods))
        ns.clear()


def test_spread_pods_each_reach_their_own_card_and_no_other(ns):
    ns.share("apart", memory="2Gi", placement="Spread", gpuModels=["a10"])
    pods = start(ns, "apart", "a", "b")
    assert gpu_of(pods[0]) != gpu_of(pods[1])
    cards = [pod.python("import glob; print(*glob.glob('/dev/nvidia[0-9]*'))").split() for pod in pods]
    assert sorted(cards) == [["/dev/nvidia0"], ["/dev/nvidia1"]]


def test_a_pods_shares_have_one_gpu_and_its_whole_gpu_is_another(ns):
    ns.share("pair", memory="3Gi", containers=["a", "b"])
    containers = [container(SHOW, "a"), container(SHOW, "whole", **WHOLE), container(SHOW, "b")]
    pod = ns.pod("mixed", share="pair", containers=containers)
    a, b, whole = (pod.report(container=name)["uuid"] for name in ("a", "b", "whole"))
    assert a == b != whole
    assert plan(pod) == f"{a},{whole}"


def test_a_pod_that_can_never_fit_is_told_the_cure(ns):
    ns.share("huge", memory="20Gi")
    ns.share("picky", memory="1Gi", gpuModels=["A100"])
    waits(ns.pod("huge", share="huge"), "no GPU is large enough for 20 GiB (the largest can give 15 GiB")
    waits(ns.pod("picky", share="picky"), "no GPU is of the model A100")
    status_of(ns, "huge", "the largest can give 15 GiB")


def test_isolation_keeps_a_gpu_within_the_namespaces_limit(ns, api):
    def limit(gpus):
        api.patch("Namespace", ns.name, {"metadata": {"labels": {"gpushare.dev/max-isolated-gpus": gpus}}})

    limit("1")
    ns.share("first", memory="1Gi", isolation="PerShare")
    ns.share("second", memory="1Gi", isolation="PerShare")
    ns.share("common", memory="1Gi")
    a, b = start(ns, "first", "a", "b")
    assert gpu_of(a) == gpu_of(b)
    [c] = start(ns, "second", "c")
    waits(c, "gpushare.dev/max-isolated-gpus")
    # No event here makes the scheduler retry, so only placement can have requeued the pod.
    limit("2")
    assert gpu_of(c) != gpu_of(a)
    waits(ns.pod("d", share="common"), "kept for other shares")


def test_the_mode_label_fixes_how_gpus_are_given(ns, node):
    ns.share("small", memory="1Gi")
    node.label({"gpushare.dev/mode": "whole"})
    try:
        wait_for(lambda: node.gpu_node()["status"]["fixedMode"] == "Whole")
        [pod] = start(ns, "small", "a")
        waits(pod, "gpushare.dev/mode allows no shares")
    finally:
        node.label({"gpushare.dev/mode": None})
    gpu_of(pod)


def test_preemption_evicts_only_what_makes_room_on_one_gpu(ns, high):
    # 9 + 3 GiB on one GPU and 9 on the other: the node has 9 GiB free, and no GPU has 8.
    ns.share("nine", memory="9Gi")
    ns.share("three", memory="3Gi")
    ns.share("eight", memory="8Gi")
    ns.create(deployment("guarded", 1, SHOW, share="nine"))
    [guarded] = ns.wait_ready(1, "app=guarded")
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    ns.create({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": budget})
    ns.create(deployment("batch", 1, SHOW, share="nine"))
    [victim] = ns.wait_ready(1, "app=batch")
    [small] = start(ns, "three", "small")
    gpu_of(small)
    freed = gpu_of(victim)

    [urgent] = start(ns, "eight", "urgent", **high)
    assert gpu_of(urgent) == freed
    victim.wait_event("Preempted")
    [replacement] = ns.pods("app=batch")
    waits(replacement, "no GPU has room")

    [blocked] = start(ns, "eight", "blocked", **high)
    waits(blocked, "no GPU has room")
    stays(lambda: is_untouched(guarded) and is_untouched(small), "pods whose end is forbidden or useless run on", 2)
    ns.delete("PodDisruptionBudget", "b")
    gpu_of(blocked)
    assert is_untouched(small)


def test_preemption_for_host_memory_makes_room_on_a_gpu_too(ns, node, high):
    kib = int(node.get()["status"]["allocatable"]["memory"].removesuffix("Ki"))
    most = {"resources": {"requests": {"memory": f"{kib * 6 // 10}Ki"}}}
    ns.share("full", memory="15Gi")
    hog = ns.pod("hog", main=most).wait_ready()
    pods = start(ns, "full", "a", "b")
    assert len({gpu_of(pod) for pod in pods}) == 2
    [urgent] = start(ns, "full", "urgent", main=most, **high)
    gpu_of(urgent)
    hog.wait_event("Preempted")
    assert len({pod.name for pod in ns.pods()} & {"a", "b"}) == 1


def test_a_pod_that_names_its_node_runs_and_is_counted(ns, node):
    ns.share("ten", memory="10Gi")
    [stray] = start(ns, "ten", "stray", nodeName=node.name)
    [placed] = start(ns, "ten", "placed")
    assert plan(stray) is None
    assert gpu_of(placed) != stray.report()["uuid"]


def test_only_the_scheduler_reaches_the_extender(ns, release):
    ns.share("huge", memory="20Gi")
    ns.pod("huge", share="huge").wait_unschedulable()
    [scheduler] = release.pods(named="scheduler")
    address = scheduler.get()["status"]["podIP"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address, 8888), timeout=30)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    expected = ['gpushare_placement_requests_total{verb="filter",result="refused"}', "placement_waiting_pods 1\n"]
    metrics = f"http://{address}:8080/metrics"
    wait_for(lambda: all(line in direct.open(metrics).read().decode() for line in expected), "the metrics")


@pytest.fixture
def second_node(api, node):
    """It stays, so the tests that use it come last."""
    if not api.exists("Node", "node-2"):
        node.add("24,48")
    return "node-2"


def test_cards_of_different_sizes_are_each_filled(ns, second_node):
    wait_for(lambda: re.search(r"\b23\W+47\b", kubectl("get", "gpunode", second_node)), "each card's free memory")
    ns.share("six", memory="6Gi")
    ns.create(deployment("six", 12, SHOW, share="six", nodeSelector={"kubernetes.io/hostname": second_node}))
    wait_for(lambda: sum("nodeName" in pod.spec for pod in ns.pods()) == 10, "ten pods to be bound")
    running = [pod for pod in ns.pods() if "nodeName" in pod.spec]
    cards = [gpu_of(pod) for pod in running]
    assert sorted(map(cards.count, set(cards))) == [3, 7]
    assert {pod.report()["limit"] for pod in running} == {"0=6144M"}
    left = [pod for pod in ns.pods() if "nodeName" not in pod.spec]
    assert len(left) == 2
    for pod in left:
        waits(pod, "no GPU has room for 6 GiB now")


def test_a_same_gpu_share_stays_on_its_card(ns, second_node):
    ns.share("together", memory="12Gi", placement="SameGpu")
    ns.create(deployment("together", 3, SHOW, share="together"))
    pods = ns.wait_ready(3)
    [card] = {gpu_of(pod) for pod in pods}
    pods[0].delete()
    assert {gpu_of(pod) for pod in ns.wait_ready(3)} == {card}

    ns.patch("Deployment", "together", {"spec": {"replicas": 5}})
    wait_for(lambda: len(ns.pods()) == 5)
    excess = [pod for pod in ns.pods() if "nodeName" not in pod.spec]
    assert len(excess) == 2
    for pod in excess:
        waits(pod, "the share's GPU is full")
    status_of(ns, "together", "the share's GPU is full")
