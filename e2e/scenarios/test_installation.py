"""Installing with Helm or from rendered manifests, and removing."""

import json

import pytest

from harness import ROOT, ApiError, helm, kubectl, manifests, run, wait_for

pytestmark = pytest.mark.cluster(install=False, exclusive=True, slow=True)

COMPUTE = "gpu = Gpu(); gpu.compute(); report(**gpu.identify()); idle()"
KINDS = (
    "all,configmaps,secrets,leases,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,gpunodes,"
    "poddisruptionbudgets,mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies,"
    "validatingadmissionpolicybindings"
)


def install(release, *flags):
    release.helm("install", release.chart, "--create-namespace", "--wait", *flags)


def kustomize(folder, monkeypatch):
    """Helm's flag for passing the chart through kustomize, as Flux does. Helm 4 passes the hooks too."""
    (folder / "kustomization.yaml").write_text("{resources: [rendered.yaml], labels: [pairs: {kustomized: x}]}")
    script = folder / "kustomize/run"
    script.parent.mkdir()
    script.write_text(f"#!/bin/sh\ncat >{folder}/rendered.yaml && kubectl kustomize {folder}\n")
    script.chmod(0o755)
    if helm("version", "--short").startswith("v3"):
        return f"--post-renderer={script}"
    plugin = {"apiVersion": "v1", "name": "kustomize", "version": "1.0.0", "type": "postrenderer/v1"}
    runtime = {"runtime": "subprocess", "runtimeConfig": {"platformCommand": [{"command": str(script)}]}}
    (script.parent / "plugin.yaml").write_text(json.dumps(plugin | runtime))
    monkeypatch.setenv("HELM_PLUGINS", str(folder))
    return "--post-renderer=kustomize"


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


def test_an_uninstall_waits_for_share_pods_and_leaves_nothing(api, ns, node, release, tmp_path, monkeypatch):
    install(release, kustomize(tmp_path, monkeypatch))
    assert "kustomized" in release.get("Deployment", "gpushare-operator")["metadata"]["labels"]
    ns.share("s", memory="2Gi")
    pod = ns.pod("client", COMPUTE, share="s")
    assert pod.report()["mps"] and mps_processes()

    refusal = release.helm("uninstall", fails=True)
    assert f"{ns.name}/client" in refusal and "uninstall.force=true" in refusal
    assert json.loads(release.helm("status", "--output=json"))["info"]["status"] == "deployed"
    # Argo CD does not delete the operator's ConfigMap, but tries to create the hook.
    [hook] = manifests(release.helm("template", release.chart, "--show-only=templates/uninstall-check.yaml"))
    with pytest.raises(ApiError, match=f"{ns.name}/client"):
        api.create(hook)
    pod.python("Gpu().compute()")

    drain = ["drain", node.name, "--dry-run=server", "--force", "--pod-selector=gpushare.dev/share"]
    assert "--delete-emptydir-data" in kubectl(*drain, "--ignore-daemonsets", fails=True)
    kubectl(*drain, "--ignore-daemonsets", "--delete-emptydir-data")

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


def test_rendered_manifests_do_not_drift_and_can_be_removed_safely(api, ns, node, release):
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

    # The steps of docs/gitops.md.
    check = ["delete", "configmap", "gpushare-uninstall-check", "--dry-run=server"]
    assert f"{ns.name}/first" in release.kubectl(*check, fails=True)
    ns.clear()
    wait_for(lambda: release.kubectl(*check), "the check to pass")
    kubectl("delete", "--filename=-", "--selector=app.kubernetes.io/name=gpushare", input=rendered)
    clean_up = release.helm("template", release.chart, "--show-only=templates/clean-up.yaml")
    kubectl("apply", "--filename=-", input=clean_up)
    release.kubectl("wait", "job/gpushare-clean-up", "--for=condition=Complete", "--timeout=3m")
    kubectl("delete", "--filename=-", input=clean_up)
    wait_for(lambda: leftovers(release) == [], "the release's objects to go")
    assert "gpushare.dev/keeper" not in node.get()["metadata"]["labels"] and mps_processes() == []
    assert ns.get("GpuShare", "s")["spec"]["memory"] == "2Gi"


def test_kubectl_delete_prints_no_refusal_that_it_would_then_ignore(api, ns, release):
    rendered = release.helm("template", release.chart, f"--kube-version={api.request('GET', '/version')['gitVersion']}")
    api.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": release.name}})
    kubectl("apply", "--server-side", "--filename=-", input=rendered)
    release.wait()
    ns.share("s", memory="2Gi")
    assert ns.pod("client", COMPUTE, share="s").report()["mps"]
    check = ["delete", "configmap", "gpushare-uninstall-check", "--dry-run=server"]
    assert f"{ns.name}/client" in release.kubectl(*check, fails=True)
    kubectl("apply", "--server-side", "--filename=-", input=rendered)

    # In whichever order a tool lists the objects, the hook is the only one that the webhook could refuse.
    hook = [found for found in manifests(rendered) if found["metadata"]["name"] == "gpushare-uninstall-check"]
    kubectl("delete", "--filename=-", input=json.dumps(*hook))
    kubectl("delete", "--filename=-", "--ignore-not-found", "--wait=false", input=rendered)
