"""`kubectl gpushare doctor` names the cause of each broken set-up, and no other."""

import json
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import deployment, kubectl, wait_for

pytestmark = pytest.mark.cluster(exclusive=True)


def diagnoses(causes, *arguments):
    """Waits until exactly these checks fail, for these reasons. Returns what is said of them."""
    __tracebackhide__ = True

    def named():
        done = subprocess.run(["kubectl-gpushare", "doctor", "-ojson", *arguments], capture_output=True, text=True)
        assert done.stdout, done.stderr
        failed = [finding for finding in json.loads(done.stdout)["findings"] if finding["status"] == "Failed"]
        assert {f"{finding['check']}/{finding['reason']}" for finding in failed} == set(causes.split()), failed
        assert done.returncode == (1 if causes else 0)
        return [f"{finding['message']} Cure: {finding['cure']}" for finding in failed] or ["healthy"]

    return " ".join(wait_for(named, f"doctor to find {causes or 'nothing'}"))


@pytest.fixture(autouse=True)
def healthy_before(api):
    diagnoses("")


@contextmanager
def changed(api, kind, name, broken, fixed, namespace=None):
    api.patch(kind, name, broken, namespace)
    try:
        yield
    finally:
        api.patch(kind, name, fixed, namespace)


def test_a_healthy_cluster_passes_every_check_and_nothing_is_created(api):
    lines = kubectl("gpushare", "doctor").splitlines()
    checks = "Operator Webhook Scheduler Nodes Plugin Driver OtherPlugin Mps Gpus Shares".split()
    assert [line.split()[:2] for line in lines[:-2]] == [["ok", check] for check in checks]
    assert api.list("Pod", "default") == []


def test_a_pod_or_a_share_that_is_set_up_wrongly(ns):
    here = ("-n", ns.name)
    ns.share("small", memory="2Gi")
    ns.pod("outside", "Gpu().compute(); idle()", share="small", env={"CUDA_MPS_PIPE_DIRECTORY": "/tmp"})
    greedy = "os.fork(); gpu = Gpu(); gpu.allocate(1200); idle()"
    ns.pod("greedy", greedy, share="small")
    ns.pod("lost", share="small", schedulerName="absent")
    ns.pod("late")
    assert "spec.template.metadata.labels" in diagnoses("Pod/NoShare", "late", *here)
    ns.patch("Pod", "late", {"metadata": {"labels": {"gpushare.dev/share": "small"}}})
    assert "create the pod again" in diagnoses("Pod/NotAdmitted", "late", *here)
    assert '"absent"' in diagnoses("Pod/NotScheduled", "lost", *here)
    assert "CUDA_MPS_PIPE_DIRECTORY" in diagnoses("Pod/OutsideMps", "outside", *here)
    wait_for(lambda: "memoryPerProcess" in kubectl("gpushare", "doctor", "greedy", *here, fails=True), "the overrun")

    ns.share("huge", memory="40Gi")
    ns.create(deployment("typo", 1, share="smal"))
    said = diagnoses("Shares/OutsideMps Shares/TooLarge Shares/PodsRefused", *here)
    assert "lower memory to 15Gi" in said and 'no GpuShare "smal"' in said


def test_another_plugin_is_in_the_way():
    path = Path("/var/lib/kubelet/device-plugins/nvidia-gpu.sock")
    with socket.socket(socket.AF_UNIX) as rival:
        rival.bind(str(path))
        rival.listen(1024)
        assert path.name in diagnoses("OtherPlugin/OtherPlugin")
    path.unlink()


def test_a_gpu_has_fallen_off_the_bus(node):
    node.gpu("lose")
    try:
        assert "GPU 0" in diagnoses("Gpus/GpuFailed")
    finally:
        node.gpu("restore")


def test_the_scheduler_is_scaled_to_zero_or_has_no_image(api, release):
    name = "gpushare-scheduler"
    spec = release.get("Deployment", name)["spec"]
    absent = json.loads(json.dumps(spec))
    absent["template"]["spec"]["containers"][1] |= {"image": "local.test/absent:1", "imagePullPolicy": "Never"}
    with changed(api, "Deployment", name, {"spec": {"replicas": 0}}, {"spec": spec}, release.name):
        assert f"kubectl scale deployment {name}" in diagnoses("Scheduler/ScaledToZero")
        release.patch("Deployment", name, {"spec": absent})
        assert "local.test/absent:1" in diagnoses("Scheduler/ErrImageNeverPull")


def test_the_webhook_is_out_of_reach_or_bypassed(api, release):
    kind, name = "MutatingWebhookConfiguration", "gpushare-operator"
    sound = {"webhooks": api.get(kind, name)["webhooks"]}
    misled = json.loads(json.dumps(sound))
    for webhook in misled["webhooks"]:
        webhook["clientConfig"]["service"]["name"] = "absent"
    with changed(api, kind, name, misled, sound):
        assert "webhook.port" in diagnoses("Webhook/Unreachable")
        api.patch(kind, name, {"webhooks": []})
        assert "helm upgrade" in diagnoses("Webhook/Bypassed")


def test_the_node_is_set_up_wrongly_in_one_way_after_another(api, node, release):
    """It leaves the cluster without the chart, so it comes last."""
    label = "gpushare.dev/enabled"
    node.label({label: None})
    assert f"kubectl label node NODE {label}=true" in diagnoses("Nodes/NotEnabled")
    node.label({label: "True"})
    assert '"True"' in diagnoses("Nodes/BadLabel")
    wait_for(lambda: not release.list("Pod", "app.kubernetes.io/component in (plugin, keeper)"), "the node to be left")

    def daemon_set(part, pod_spec):
        release.patch("DaemonSet", f"gpushare-{part}", {"spec": {"template": {"spec": pod_spec}}})

    daemon_set("keeper", {"nodeSelector": {"no": "where"}})
    node.label({label: "true"})
    assert "gpushare-keeper" in diagnoses("Mps/NoPod")

    [plugin] = release.get("DaemonSet", "gpushare-plugin")["spec"]["template"]["spec"]["containers"]
    daemon_set("plugin", {"containers": [{**plugin, "command": [*plugin["command"], "--driver-root=/nowhere"]}]})
    assert "/nowhere" in diagnoses("Driver/DriverMissing")

    api.patch("Namespace", release.name, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}})
    for pod in release.pods(named="plugin"):
        pod.delete()
    assert "violates PodSecurity" in diagnoses("Plugin/PodsRefused")

    release.delete("Deployment", "gpushare-operator")
    diagnoses("Operator/Missing Webhook/Unreachable Plugin/PodsRefused")
    release.delete("Deployment", "gpushare-scheduler")
    assert "helm install" in diagnoses("Chart/NotInstalled")
