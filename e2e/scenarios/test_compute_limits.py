"""A pod's compute cap is one under which cuBLAS is right on its GPU, or the pod is told that it is not."""

import pytest

from harness import condition, kubectl, wait_for

pytestmark = pytest.mark.cluster(gpus="16:L4,16:H100-HBM3,16:H100-PCIe,16:B200", exclusive=True)

CAP = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
LEAN = "GPUSHARE_LEAN_KERNELS"
IDENTIFY = "report(**Gpu().identify()); idle()"


def start(ns, name, model, pod=None, **share):
    """A pod in a share of its own name. `model` is a word that only one of the node's GPUs has."""
    ns.share(name, memory="2Gi", gpuModels=[model], **share)
    return ns.pod(name, IDENTIFY, share=name, **(pod or {}))


def entry(ns, name):
    return wait_for(lambda: ns.get("GpuShare", name)["status"]["pods"][0], f"{name} in its share's status")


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


def test_lean_kernels_are_on_unless_the_container_or_the_chart_turns_them_off(ns, release):
    def switch(name, **pod):
        return start(ns, name, "HBM3", pod=pod).wait_ready().exec("sh", "-c", f"echo ${LEAN}").strip()

    assert (switch("default"), switch("own", env={LEAN: "off"})) == ("on", "off")
    release.upgrade({"workloads": {"leanKernels": False}})
    assert (switch("chart"), switch("own-again", env={LEAN: "on"})) == ("off", "on")
