"""A pod's compute cap is one under which cuBLAS is right on its GPU, or the pod is told that it is not."""

import json

import pytest

from harness import condition, kubectl, wait_for

pytestmark = pytest.mark.cluster(gpus="16:L4,16:H100-HBM3,16:H100-PCIe,16:B200", exclusive=True)

CAP = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
LEAN = "GPUSHARE_LEAN_KERNELS"
BUSY_TIME = "GPUSHARE_BUSY_TIME"
IDENTIFY = "report(**Gpu().identify()); idle()"
COUNT_SMS = """
    from multiprocessors import Marker
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    marker, last = Marker(), None
    while True:
        if last != (last := marker.count(marker.kernel)): report(sms=last)
        time.sleep(0.1)
"""
WORK_ON_DEMAND = """
    gpu = Gpu(); report(); wait_for_file("/tmp/work")
    while not os.path.exists("/tmp/stop"): gpu.launch_long(0.2); gpu.synchronize()
    idle()
"""


def start(ns, name, model, pod=None, **share):
    """A pod in a share of its own name. `model` is a word that only one of the node's GPUs has."""
    ns.share(name, memory="2Gi", gpuModels=[model], **share)
    return ns.pod(name, IDENTIFY, share=name, **(pod or {}))


def entry(ns, name):
    return wait_for(lambda: ns.get("GpuShare", name)["status"]["pods"][0], f"{name} in its share's status")


def row(ns, name):
    rows = json.loads(kubectl("gpushare", "top", "-n", ns.name, "-o", "json"))["pods"]
    return next(row for row in rows if row["pod"] == name)


def test_the_gpunode_has_each_cards_compute_capability_and_multiprocessors(node):
    seen = [(gpu["computeCapability"], gpu["multiprocessors"]) for gpu in node.gpu_node()["status"]["gpus"]]
    assert seen == [("8.9", 58), ("9.0", 132), ("9.0", 114), ("10.0", 148)]


def test_a_cap_is_lowered_on_an_h100_and_kept_on_an_older_card(ns):
    lowered = start(ns, "lowered", "HBM3", computeLimitPercent=43, pythonSpawn="Never")
    kept = start(ns, "kept", "L4", computeLimitPercent=43)
    assert (lowered.report()["multiprocessors"], kept.report()["multiprocessors"]) == (34, 24)

    why = "the share's 43 % would make cuBLAS give wrong results on this GPU"
    expected = {"computeLimitPercent": 27, "computeLimitSafety": "Safe", "computeLimitMessage": why}
    assert expected.items() <= entry(ns, "lowered").items()
    wait_for(lambda: condition(ns.get("GpuShare", "lowered"), "Ready")["status"] == "True", "the share to be ready")
    assert f"compute cap 27 % ({why})" in lowered.logs("gpushare")
    assert entry(ns, "kept")["computeLimitPercent"] == 43 and "computeLimitMessage" not in entry(ns, "kept")


def test_a_pod_that_bypasses_placement_gets_a_cap_that_is_safe_on_any_card(ns):
    pod = start(ns, "pinned", "L4", pod={"nodeName": "node-1"}, computeLimitPercent=89)
    pod.wait_ready()
    assert pod.exec("sh", "-c", f"echo ${CAP}").strip() == "51"
    assert entry(ns, "pinned")["computeLimitPercent"] == 51


def test_an_untested_card_has_no_cap_by_default_and_warns_of_one_that_is_set(ns):
    pods = [start(ns, "pcie", "PCIe"), start(ns, "b200", "B200"), start(ns, "set", "B200", computeLimitPercent=50)]
    assert [pod.report()["multiprocessors"] for pod in pods] == [114, 148, 74]
    for name in ("pcie", "b200"):
        assert entry(ns, name)["computeLimitPercent"] == 100
        assert "default of 50 % is untested on this GPU" in entry(ns, name)["computeLimitMessage"]
    assert "cap of 50 % is untested" in pods[2].wait_event("UntestedComputeLimit")["message"]
    assert entry(ns, "set")["computeLimitSafety"] == "Untested"
    assert not pods[0].events("UntestedComputeLimit")


def test_a_running_pod_with_an_unsafe_cap_is_flagged(ns):
    """Release 0.1 wrote the share's cap into the pod's env, as this pod does itself."""
    pod = start(ns, "old", "HBM3", pod={"env": {CAP: 43}}, computeLimitPercent=43)
    assert pod.report()["multiprocessors"] == 56
    assert "replace the pod" in pod.wait_event("UnsafeComputeLimit")["message"]
    wait_for(lambda: "43 % makes cuBLAS give wrong results" in entry(ns, "old")["problem"], "the share to say so")
    ready = condition(ns.get("GpuShare", "old"), "Ready")
    assert (ready["status"], ready["reason"]) == ("False", "UnsafeComputeLimit")
    pod.wait_log("43 % makes cuBLAS give wrong results", "gpushare")
    assert "UnsafeComputeLimit" in kubectl("gpushare", "doctor", "old", "-n", ns.name, "-o", "json", fails=True)


def test_a_pod_bursts_while_its_neighbour_is_idle_and_the_plugin_is_there(ns, api, release):
    def wait_for_sms(count):
        wait_for(lambda: pod.reports()[-1] == {"sms": count}, f"kernels to run on {count} SMs")

    ns.share("burst", memory="2Gi", gpuModels=["HBM3"], computeBurst=True, computeLimitPercent=76)
    assert api.warnings == []
    ns.share("plain", memory="2Gi", gpuModels=["HBM3"])
    pod, neighbour = ns.pod("burst", COUNT_SMS, share="burst"), ns.pod("neighbour", WORK_ON_DEMAND, share="plain")
    pod.report(), neighbour.report()
    wait_for_sms(132)
    neighbour.touch("/tmp/work")
    wait_for_sms(100)
    wait_for(lambda: row(ns, "neighbour")["busyPercent"] >= 20, "top to show the neighbour as busy")
    neighbour.touch("/tmp/stop")
    wait_for_sms(132)

    expected = {"computeLimitPercent": 76, "computeBurst": True, "computeLimitSafety": "Safe"}
    assert expected.items() <= entry(ns, "burst").items()
    assert "compute cap 76 % while a neighbour is busy" in pod.logs("gpushare")
    assert "76%+burst" in kubectl("gpushare", "top", "-n", ns.name)

    seen = len(pod.reports())
    release.pods("app.kubernetes.io/component=plugin")[0].delete()
    wait_for(lambda: pod.reports()[seen:][:2] == [{"sms": 100}, {"sms": 132}], "the burst to end and begin again")
    assert not pod.events("ComputeBurstUnavailable") and not pod.events("ComputeLimitExceeded")


def test_a_pod_that_cannot_burst_has_a_safe_cap_and_is_told(ns):
    options = {"computeBurst": True, "computeLimitPercent": 76}
    pod = start(ns, "capped", "HBM3", pod={"env": {"CUDA_INJECTION64_PATH": ""}}, **options)
    assert pod.report()["multiprocessors"] == 66
    assert "has a plain compute cap" in pod.wait_event("ComputeBurstUnavailable")["message"]
    wait_for(lambda: entry(ns, "capped")["computeLimitPercent"] == 51, "the share to show the plain cap")
    assert not {"computeBurst", "busyPercent"} & set(entry(ns, "capped"))


def test_lean_kernels_and_busy_time_are_on_unless_the_container_or_the_chart_turns_them_off(ns, release):
    def switches(name, **pod):
        return start(ns, name, "HBM3", pod=pod).wait_ready().exec("sh", "-c", f"echo ${LEAN} ${BUSY_TIME}").strip()

    assert (switches("default"), switches("own", env={LEAN: "off"})) == ("on on", "off on")
    release.upgrade({"workloads": {"leanKernels": False, "busyTime": False}})
    assert (switches("chart"), switches("own-again", env={BUSY_TIME: "on"})) == ("off off", "off on")
