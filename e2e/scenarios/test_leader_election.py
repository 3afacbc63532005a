"""One replica of the operator runs the controllers, and another takes over from it."""

from datetime import datetime, timezone

import pytest

from harness import condition, wait_for
from harness.prometheus import fetch

pytestmark = pytest.mark.cluster(exclusive=True, values={"operator.replicas": 2})

LEASE = "gpushare-operator"


def leaders(release):
    def leads(pod):
        return "\ngpushare_operator_leading 1" in fetch(f"http://{pod.get()['status']['podIP']}:8080/metrics")

    return [pod.name for pod in release.pods(named="operator") if leads(pod)]


def wait_leader(release):
    """Waits until the Lease's holder, and no other replica, leads."""

    def agreed():
        holder = release.get("Lease", LEASE)["spec"]["holderIdentity"]
        return leaders(release) == [holder] and holder

    return wait_for(agreed, "one leader")


def wait_status_written(ns):
    ns.share("s", memory="1Gi")
    wait_for(lambda: condition(ns.get("GpuShare", "s"), "Ready")["reason"] == "NoPods", "the share's status")


def test_another_replica_takes_over_from_a_leader_that_is_deleted(ns, release):
    first = wait_leader(release)
    release.delete("Pod", first)
    assert wait_leader(release) != first
    wait_status_written(ns)


def test_a_leader_yields_to_another_holder_until_that_stops_renewing(ns, release):
    wait_leader(release)
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    release.patch("Lease", LEASE, {"spec": {"holderIdentity": "another-replica", "renewTime": now}})
    wait_for(lambda: not leaders(release), "the leader to step down")
    wait_leader(release)
    wait_status_written(ns)


def test_a_deleted_lease_is_made_again(ns, release):
    wait_leader(release)
    release.delete("Lease", LEASE)
    wait_leader(release)
    wait_status_written(ns)
