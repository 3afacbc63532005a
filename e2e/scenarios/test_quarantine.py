"""A pod that keeps faulting its GPU is found and kept apart, and a node heals when its state folder is emptied."""

import shutil
from pathlib import Path

import pytest

from harness import deployment, kubectl, wait_for
from harness.neighbours import ECHO, wait_contained
from harness.tenants import pids, server, serving, tenants, wait_node_reason, wait_serving_again

pytestmark = pytest.mark.cluster(gpus="2x16", exclusive=True, slow=True)


def test_the_pod_that_keeps_faulting_is_named_and_the_others_serve_together_again(ns, node, release):
    ns.share("two", memory="2Gi")
    ns.share("all", memory="15Gi")
    others = [ns.pod(f"other-{n}", f"time.sleep(1); {serving()}", share="two", restartPolicy="Always") for n in (1, 2)]
    [uuid] = {pod.report()["uuid"] for pod in others}
    ns.create(deployment("bad", 1, "neighbours.fault_after(3)", share="two"))
    [culprit] = wait_for(lambda: ns.pods("app=bad"))

    assert "the cause is not known" in others[0].wait_event("GpuFaultsRepeated")["message"]
    wait_for(lambda: "looking for the pod that faults it" in ns.kubectl("gpushare", "top"), "top to say so")
    assert "keeps faulting" in kubectl("gpushare", "doctor", fails=True)
    assert ns.pod("newcomer", ECHO, share="two").report()["uuid"] != uuid

    culprit.wait_event("GpuQuarantined")
    release.pods(named="plugin")[0].delete()
    wait_contained(node, culprit, others)
    wait_for(lambda: len(pids("nvidia-cuda-mps-control")) == 3, "one daemon for each GPU, and the culprit's")
    assert "Quarantined" in ns.kubectl("gpushare", "top")

    # Its replacement has to go to the other GPU, where nothing is known of it.
    restarts = [pod.restarts() for pod in others]
    ns.share("rest", memory="9Gi")
    assert ns.pod("filler", f"{ECHO}; idle()", share="rest").report()["uuid"] == uuid
    elsewhere = server(ns, "elsewhere", "two")
    assert elsewhere.report()["uuid"] != uuid
    culprit.delete(wait=False)
    [replacement] = wait_for(lambda: ns.pods("app=bad"))
    replacement.wait_event("GpuQuarantined")
    wait_for(lambda: replacement.restarts() > 0, "the replacement to fault")
    assert tenants(node)[replacement.name]["quarantine"] == "Quarantined"
    assert [pod.restarts() for pod in (*others, elsewhere)] == [*restarts, 0]
    ns.delete("Deployment", "bad")


def test_a_node_heals_when_its_state_folder_is_emptied(ns, node, release):
    ns.share("two", memory="2Gi")
    busy = server(ns, "busy", "two")
    busy.report()
    later = f"print('started', flush=True); wait_for_file('/state/go'); {ECHO}; idle()"
    state = {
        "volumes": [{"name": "state", "emptyDir": {}}],
        "main": {"volumeMounts": [{"name": "state", "mountPath": "/state"}]},
    }
    idle = ns.pod("idle", later, share="two", restartPolicy="Always", **state)
    idle.wait_log("started")
    ours = {pod.name for pod in release.pods()}

    for entry in Path("/var/lib/gpushare").iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    wait_serving_again(busy)
    assert busy.report()["mps"]
    wait_node_reason(node, "Serving")
    assert ns.pod("new", ECHO, share="two").report()["mps"]
    idle.touch("/state/go")
    idle.wait_event("GpuMountsDeleted")
    wait_for(lambda: idle.restarts() > 0 and idle.reports()[0]["mps"] and idle.ready(), "the idle pod to have MPS")
    assert {pod.name for pod in release.pods()} == ours
