"""Placement under a long queue, and while its scheduler is killed, doubled or left out."""

import random
import time

import pytest

from harness import SCALE, StopWaiting, wait_for

pytestmark = pytest.mark.cluster("4x16", exclusive=True, slow=True)

SHOW = "report(**Gpu().identify())"


def test_queued_pods_get_their_planned_gpus_while_two_schedulers_race_and_are_killed(ns, release):
    # Scaled outside the chart, the replicas elect no leader: both place pods at once.
    release.patch("Deployment", "gpushare-scheduler", {"spec": {"replicas": 2}})
    release.wait_ready(2, named="scheduler")
    for gib in range(3, 12):
        ns.share(f"gib-{gib}", memory=f"{gib}Gi")
    sizes, pods = random.Random(4), []

    def queue(count):
        for gib in sizes.choices(range(3, 12), k=count * SCALE):
            pods.append(ns.pod(f"pod-{len(pods)}", SHOW, share=f"gib-{gib}"))

    def ended():
        statuses = {pod["metadata"]["name"]: pod["status"] for pod in ns.list("Pod")}
        if failed := {name: status.get("message") for name, status in statuses.items() if status["phase"] == "Failed"}:
            raise StopWaiting(f"pods failed: {failed}")
        return sum(status["phase"] == "Succeeded" for status in statuses.values())

    queue(20)
    kills = 0
    while (done := ended()) < len(pods):
        schedulers = release.wait_ready(2, named="scheduler")
        min(schedulers, key=lambda pod: pod.get()["metadata"]["creationTimestamp"]).delete(grace=0, wait=False)
        kills += 1
        time.sleep(2)
        wait_for(lambda: ended() > done, "another pod to end")
        # However quickly the pods end, some are still queued for a third kill.
        if kills < 3:
            queue(5)

    assert kills >= 3
    for pod in pods:
        assert pod.report()["uuid"] == pod.get()["metadata"]["annotations"]["gpushare.dev/planned-gpu"]
    release.patch("Deployment", "gpushare-scheduler", {"spec": {"replicas": 1}})


def test_a_standby_replica_takes_over(ns, release):
    release.upgrade({"scheduler": {"replicas": 2}}, "--force-conflicts")
    ns.share("small", memory="1Gi")

    def leader():
        holder = release.get("Lease", "gpushare-scheduler")["spec"]["holderIdentity"]
        return next((pod for pod in release.pods(named="scheduler") if holder.startswith(pod.name)), None)

    wait_for(leader, "a leader").delete()
    assert ns.pod("after", SHOW, share="small").report()["mps"]


def test_without_the_scheduler_pods_still_run(ns, release):
    release.upgrade({"scheduler": {"enabled": False}})
    wait_for(
        lambda: (
            ns.share("small", memory="4Gi")
            and ns.pod("p", share="small", dry_run=True).spec["schedulerName"] != "gpushare"
        )
    )
    pod = ns.pod("plain", SHOW, share="small")
    assert pod.report()["mps"]
    assert "gpushare.dev/planned-gpu" not in pod.get()["metadata"]["annotations"]
    ns.share("two-cards", memory="20Gi")
    spanning = ns.pod("spanning", SHOW, share="two-cards").wait_phase("Failed")
    assert "no single GPU of this node has 20 GiB free" in spanning.get()["status"]["message"]
