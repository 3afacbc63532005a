"""Installing with Helm or from rendered manifests, and removing."""

import json

import pytest

from harness import ROOT, kubectl, run, wait_for

pytestmark = pytest.mark.cluster(install=False, exclusive=True, slow=True)

COMPUTE = "gpu = Gpu(); gpu.compute(); report(**gpu.identify()); idle()"
KINDS = (
    "all,configmaps,secrets,leases,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,gpunodes,"
    "poddisruptionbudgets,mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies,"
    "validatingadmissionpolicybindings"
)


def install(release):
    release.helm("install", release.chart, "--create-namespace", "--wait")


def leftovers(release):
    names = release.kubectl("get", KINDS, "--output=name").split()
    return [name for name in names if "gpushare" in name]


def mps_processes():
    return [line for line in run("ps", "-A", "-o", "args").splitlines() if "nvidia-cuda-mps" in line]


def two_plain_processes(node):
    """Both on the GPU at once, on the node itself."""
    start = "from gpu import Gpu, report; gpu = Gpu(); gpu.compute(); report(**gpu.identify())"
    first = f"{start}; import subprocess; subprocess.run(['python3', '-c', {start!r}], check=True)"
    paths = ["LD_LIBRARY_PATH=/run/nvidia/driver/lib64", f"PYTHONPATH={ROOT / 'e2e/programs'}"]
    return map(json.loads, node.run("env", *paths, "python3", "-c", first).splitlines())


def test_an_uninstall_waits_for_share_pods_and_leaves_nothing(api, ns, node, release):
    install(release)
    ns.share("s", memory="2Gi")
    pod = ns.pod("client", COMPUTE, share="s")
    assert pod.report()["mps"] and mps_processes()

    refusal = release.helm("uninstall", fails=True)
    assert f"{ns.name}/client" in refusal and "uninstall.force=true" in refusal
    assert json.loads(release.helm("status", "--output=json"))["info"]["status"] == "deployed"
    pod.python("Gpu().compute()")

    pod.delete()
    release.helm("uninstall")
    assert mps_processes() == []
    assert [seen["mps"] for seen in two_plain_processes(node)] == [False, False]
    wait_for(lambda: leftovers(release) == [], "the release's objects to go")
    assert "gpushare.dev/keeper" not in node.get()["metadata"]["labels"]
    assert "finalizers" not in ns.get("GpuShare", "s")["metadata"]
    api.delete("Namespace", ns.name)
    wait_for(lambda: not api.exists("Namespace", ns.name), "the share's namespace to go")


def test_a_new_install_works_and_can_be_removed_by_force(ns, release):
    install(release)
    ns.share("s", memory="2Gi")
    assert ns.pod("client", COMPUTE, share="s").report()["mps"]
    release.upgrade({"uninstall": {"force": True}})
    release.helm("uninstall")
    wait_for(lambda: leftovers(release) == [], "the release's objects to go")


def test_rendered_manifests_are_the_same_each_time_and_do_not_drift(api, ns, release):
    assert release.helm("template", release.chart) == release.helm("template", release.chart)
    # GitOps tools keep Helm's hooks apart.
    version = api.request("GET", "/version")["gitVersion"]
    rendered = release.helm("template", release.chart, "--no-hooks", f"--kube-version={version}")
    api.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": release.name}})
    kubectl("apply", "--server-side", "--filename=-", input=rendered)
    release.wait()
    ns.share("s", memory="2Gi")
    assert ns.pod("first", COMPUTE, share="s").report()["mps"]

    assert kubectl("diff", "--server-side", "--filename=-", input=rendered) == ""

    kubectl("apply", "--server-side", "--filename=-", input=rendered)
    assert ns.pod("second", COMPUTE, share="s").report()["mps"]
