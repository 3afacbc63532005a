"""The main job, on the oldest Kubernetes that the chart accepts and with Helm 3."""

import pytest

from harness import helm, kubectl, wait_for

pytestmark = pytest.mark.cluster(gpus="2x16", kubernetes="1.30", helm="3", exclusive=True)


def test_pods_share_a_gpu_beside_a_whole_one_and_hold_back_an_uninstall(api, ns, release):
    assert api.request("GET", "/version")["gitVersion"].startswith("v1.30.")
    assert helm("version", "--short").startswith("v3.")
    ns.share("pair", memory="4Gi")
    code = "gpu = Gpu(); gpu.compute(); report(**gpu.identify(), beyond=gpu.can_allocate(4200)); idle()"
    pods = [ns.pod("whole", code, main={"resources": {"limits": {"gpushare.dev/gpu": 1}}})]
    pods += [ns.pod(name, code, share="pair") for name in ("first", "second")]

    whole, first, second = (pod.report() for pod in pods)
    assert [(seen["mps"], seen["beyond"]) for seen in (whole, first, second)] == [(False, True), *[(True, False)] * 2]
    assert whole["uuid"] != first["uuid"] == second["uuid"]
    wait_for(lambda: ns.get("GpuShare", "pair")["status"]["runningPods"] == 2, "the share to count its pods")
    wait_for(lambda: kubectl("gpushare", "doctor"), "doctor to pass")
    assert f"{ns.name}/first" in release.helm("uninstall", fails=True)
