"""Upgrades a running release 0.1 to this checkout, and rolls back. `cargo xtask test upgrade` runs it.

With GPUSHARE_RECORD_RELEASE=1 it also rewrites release-0.1/, which e2e/scenarios/test_compatibility.py reads.
"""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import ApiError, condition, container, kubectl, run, wait_for
from harness.compatibility import (
    EVERY_FIELD,
    RECORDED,
    assert_keeps_old_names,
    chart_values,
    cli_names,
    lost,
    public_names,
    recorded,
    recorded_names,
    start_sample_pods,
)
from harness.tenants import assert_unharmed, pids, server, serving, wait_node_reason, wait_serving_again

pytestmark = pytest.mark.cluster("4x16", install=False, exclusive=True)

OLD_IMAGE = "gpushare:0.1.0"
TENANT_FIELDS = ("container", "share", "limitGib", "computeLimitPercent")
SLOW = "--pause-seconds=0.2"


@pytest.fixture
def old_release():
    return Path(os.environ["GPUSHARE_OLD_RELEASE"])


def record(running, ns, node, release, cli):
    def stored(resource):
        metadata = {key: resource["metadata"].get(key, {}) for key in ("name", "labels", "annotations")}
        return {key: value for key, value in resource.items() if key != "metadata"} | {"metadata": metadata}

    pod = stored(running.get())
    del pod["status"]
    objects = {
        "values": chart_values(release),
        "share-running": stored(ns.get("GpuShare", "every-field")),
        "share-waiting": stored(ns.get("GpuShare", "too-large")),
        "gpunode": stored(node.gpu_node()),
        "pod": pod,
    }
    for name, value in objects.items():
        (RECORDED / f"{name}.json").write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")
    (RECORDED / "names.txt").write_text("\n".join(sorted(public_names(running, ns, node, release, cli))) + "\n")


def images(release):
    """The image that each component runs."""
    return {
        pod.created["metadata"]["labels"]["app.kubernetes.io/component"]: container["image"]
        for pod in release.pods()
        for container in pod.spec["containers"]
        if "kube-scheduler" not in container["image"]
    }


def stored_objects(ns, node, pods):
    """What neither an upgrade nor a rollback may change."""
    tenants = [(gpu, tenant) for gpu in node.gpu_node()["status"]["gpus"] for tenant in gpu.get("tenants", [])]
    return {
        "shares": {
            share["metadata"]["name"]: {"spec": share["spec"], "generation": share["metadata"]["generation"]}
            for share in ns.list("GpuShare")
        },
        "pods": {
            found["metadata"]["uid"]: {key: found["metadata"].get(key, {}) for key in ("labels", "annotations")}
            | {"spec": found["spec"], "ready since": condition(found, "Ready")["lastTransitionTime"]}
            for found in (pod.get() for pod in pods)
        },
        "tenants": {
            tenant["podUid"]: {key: tenant.get(key) for key in TENANT_FIELDS} | {"gpu": gpu["uuid"]}
            for gpu, tenant in tenants
        },
    }


def assert_whole(before, ns, node, pods):
    def whole():
        assert lost(before, stored_objects(ns, node, pods)) == []
        assert [share["status"]["outdatedPods"] for share in ns.list("GpuShare")] == [0, 0, 0]
        return True

    wait_for(whole, "the stored objects to be as before")


def kill_and_wait_for_restart(pod):
    """The pod has kernels in flight, so its neighbours survive only if the plugin and the keeper work together."""
    first = pod.report()
    os.kill(pod.host_pid(), signal.SIGKILL)
    wait_serving_again(pod)
    again = pod.report()
    assert (again["mps"], again["uuid"], again["multiprocessors"]) == (True, first["uuid"], first["multiprocessors"])
    assert again["free_mib"] < 2048


def start_with_newer_fields(team, node):
    team.share("isolated", memory="1Gi", isolation="PerNamespace", pythonSpawn="Strict")
    team.share("built", memory="1Gi", containers=["build", "main"])
    pods = [
        server(team, "isolated", "isolated", SLOW).wait_ready(),
        server(team, "built", "built", SLOW, initContainers=[container("Gpu()", name="build")]).wait_ready(),
    ]
    for index in (0, 1):
        kubectl("gpushare", "cordon", f"{node.name}/{index}")
    kubectl("gpushare", "reserve", f"{node.name}/2", "--for", team.name)
    wait_for(lambda: "0=cordoned,1=cordoned,2=" in node.gpu_node()["status"]["summary"]["kept"], "the settings")
    return pods


def assert_newer_fields_after_rollback(team, node, pods):
    """As docs/operations.md has it."""
    assert node.gpu_node()["spec"] == {}
    assert team.get("GpuShare", "isolated")["spec"]["isolation"] == "PerNamespace"
    for share, options in [("isolated", {}), ("built", {"initContainers": [container(name="build")]})]:
        with pytest.raises(ApiError, match="denied the request"):
            team.pod("new", share=share, dry_run=True, **options)
    team.share("isolated", memory="1Gi", isolation="PerShare", pythonSpawn="Auto")
    wait_for(lambda: team.pod("new", share="isolated", dry_run=True), "the corrected share to take pods")
    assert_unharmed(*pods)


def test_pods_and_stored_objects_survive_an_upgrade_from_0_1_and_a_rollback(
    old_release, ns, new_namespace, node, release
):
    new_chart, old_chart, old_cli = release.chart, old_release / "chart", str(old_release / "kubectl-gpushare")
    assert release.image != OLD_IMAGE, "give the chart a new appVersion"

    # Release 0.1, with every kind of GPU pod.
    run("ctr", "images", "import", old_release / "image.tar")
    release.chart = old_chart
    release.upgrade()
    running = start_sample_pods(ns)
    if os.environ.get("GPUSHARE_RECORD_RELEASE"):
        record(running, ns, node, release, old_cli)
    assert chart_values(release) == recorded("values")
    [version] = ns.api.get("CustomResourceDefinition", "gpushares.gpushare.dev")["spec"]["versions"]
    assert version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"].keys() == EVERY_FIELD.keys()
    assert_keeps_old_names(running, ns, node, release, cli=old_cli)

    ns.share("plain", memory="2Gi")
    old_victim = server(ns, "old-victim", "plain", "--kernel-seconds=1")
    neighbour = server(ns, "neighbour", "plain")
    direct = server(ns, "direct", None, SLOW, main={"resources": {"limits": {"gpushare.dev/memory-gib": 2}}})
    whole = ns.pod("whole", serving(SLOW), main={"resources": {"limits": {"gpushare.dev/gpu": 1}}})
    bystanders = [running, neighbour, direct, whole]
    assert [pod.wait_ready().report()["mps"] for pod in [*bystanders, old_victim]] == [True, True, True, False, True]
    assert neighbour.report()["uuid"] == old_victim.report()["uuid"]
    wait_for(lambda: len(stored_objects(ns, node, bystanders)["tenants"]) == 5, "the GpuNode to list every pod")
    before, keeper = stored_objects(ns, node, bystanders), pids("gpushare-keeper")
    assert set(images(release).values()) == {OLD_IMAGE}

    # The upgrade replaces all but the keeper, which waits for its clients.
    release.chart = new_chart
    release.upgrade()
    assert images(release) == dict.fromkeys(("operator", "scheduler", "plugin"), release.image) | {"keeper": OLD_IMAGE}
    wait_node_reason(node, "Serving")
    wait_node_reason(node, "WaitingForPods", "KeeperUpToDate")
    assert_unharmed(*bystanders, old_victim)
    assert_whole(before, ns, node, bystanders)

    kill_and_wait_for_restart(old_victim)
    new_victim = server(ns, "new-victim", "plain", "--kernel-seconds=1").wait_ready()
    assert new_victim.spec["initContainers"][0]["image"] == release.image
    assert (new_victim.report()["mps"], new_victim.report()["uuid"]) == (True, neighbour.report()["uuid"])
    assert_keeps_old_names(running, ns, node, release)
    old_cli_names = {name for name in recorded_names() if name.startswith(("top ", "doctor "))}
    assert old_cli_names - set(cli_names(ns, old_cli)) == set()

    # Fields and values that 0.1 does not know.
    team = new_namespace()
    newer = start_with_newer_fields(team, node)

    # After the rollback, the old plugin serves the pods of both releases.
    with ThreadPoolExecutor() as background:
        rollback = background.submit(release.helm, "rollback")
        # The new plugin closes its node first, although the old CRD refuses some of its fields.
        wait_node_reason(node, "Stopping")
        rollback.result()
    release.chart = old_chart
    release.wait()
    assert set(images(release).values()) == {OLD_IMAGE}
    wait_node_reason(node, "Serving")
    wait_node_reason(node, "UpToDate", "KeeperUpToDate")
    assert_unharmed(*bystanders, new_victim, *newer)
    assert_whole(before, ns, node, bystanders)
    assert_newer_fields_after_rollback(team, node, newer)

    kill_and_wait_for_restart(new_victim)
    assert server(ns, "after", "plain", SLOW).report()["mps"] is True
    assert_unharmed(*bystanders)
    assert old_victim.restarts() == 1
    assert pids("gpushare-keeper") == keeper
