"""Does to a node what NVIDIA's GPU Operator 26.7 does when its driver pod restarts, and when it upgrades the driver."""

import re
from pathlib import Path

import pytest

from harness import ROOT, kubectl, wait_for
from harness.tenants import assert_unharmed, pids, server, wait_node_reason

pytestmark = pytest.mark.cluster(gpus="2x16", install=False, exclusive=True)

CLIENT = "nvidia.com/gpu.deploy.client"
DRIVER = Path("/run/nvidia/driver")


@pytest.fixture(autouse=True)
def managed(node, release):
    node.label({CLIENT: "true"})
    if not any(CLIENT in pod.spec.get("nodeSelector", {}) for pod in release.pods()):
        release.upgrade({"driver": {"gpuOperator": True}, "operator": {"replicas": 1}})


def pause_clients(node, release):
    """The driver pod's first step, whether or not it goes on to replace the driver."""
    node.label({CLIENT: "paused-for-driver-upgrade"})
    wait_for(lambda: not any(CLIENT in pod.spec.get("nodeSelector", {}) for pod in release.pods()), "clients to leave")


def test_a_restart_of_the_driver_pod_breaks_no_share_pod(ns, node, release):
    ns.share("two", memory="2Gi")
    pod = server(ns, "running", "two").wait_ready()
    assert_unharmed(pod)

    # The driver's files go with its pod. Before 26.7 the plugin is still there to see it.
    files = [*DRIVER.glob("lib64/lib*.so.*.*"), *DRIVER.glob("bin/nvidia-*")]
    hidden = {file: file.rename(file.with_name(f"hidden-{file.name}")) for file in files}
    assert "driver pod" in wait_node_reason(node, "CannotInjectDriver")
    assert_unharmed(pod)
    pause_clients(node, release)
    assert_unharmed(pod)

    for file, moved in hidden.items():
        moved.rename(file)
    node.label({CLIENT: "true"})
    assert server(ns, "later", "two").report()["mps"] is True
    assert_unharmed(pod)
    assert pod.ready()


def test_an_upgrade_evicts_the_gpu_pods_and_then_nothing_holds_the_driver(ns, node, release):
    def uses_a_gpu(pod):
        resources = [container.get("resources", {}) for container in pod.spec["containers"]]
        names = [name for own in resources for kind in ("limits", "requests") for name in own.get(kind, {})]
        return any(name.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) for name in names)

    ns.share("two", memory="2Gi")
    server(ns, "shared", "two").report()
    ns.pod("whole", main={"resources": {"limits": {"gpushare.dev/gpu": 1}}}).wait_ready()
    ns.pod("bystander")

    evicted = [pod for pod in ns.pods() if uses_a_gpu(pod)]
    assert {pod.name for pod in evicted} == {"shared", "whole"}
    for pod in evicted:
        ns.patch("Pod", pod.name, {"metadata": {"labels": {"uses-a-gpu": "true"}}})
    # It evicts with the code of `kubectl drain`, whose flag for emptyDir volumes is one of its values.
    drain = ["drain", node.name, "--pod-selector=uses-a-gpu", "--force", "--grace-period=1"]
    assert "local storage" in kubectl(*drain, fails=True)
    [recipe] = re.findall(r"deleteEmptyDir: (\w+)", (ROOT / "docs/install.md").read_text())
    kubectl(*drain, f"--delete-emptydir-data={recipe}")
    assert [pod.name for pod in ns.pods()] == ["bystander"]
    pause_clients(node, release)
    programs = ["gpushare-plugin", "gpushare-keeper", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"]
    wait_for(lambda: not any(map(pids, programs)), "the driver to be free")

    node.label({CLIENT: "true"})
    kubectl("uncordon", node.name)
    assert server(ns, "after", "two").report()["mps"] is True
