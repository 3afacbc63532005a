"""However a pod is stopped, its neighbours keep working."""

import os
import signal

import pytest

from harness import SCALE, wait_for
from harness.tenants import (
    assert_unharmed,
    descriptors,
    gpu_status,
    pids,
    server,
    serving,
    wait_node_reason,
)

pytestmark = pytest.mark.cluster(exclusive=True, slow=True)

IGNORES_SIGTERM = ("--kernel-seconds=1", "--ignore-sigterm")


def wait_all_released(node):
    wait_for(lambda: "tenants" not in gpu_status(node), "the GPU to have no tenants")
    [keeper] = pids("gpushare-keeper")
    wait_for(lambda: descriptors(keeper, "nvidia") == 0, "the keeper to let go of every descriptor")


def test_deleting_a_pod_with_long_kernels_again_and_again_harms_no_one(ns, node):
    ns.share("one", memory="1Gi")
    neighbour = server(ns, "b", "one")
    neighbour.report()
    for batch in range(2 * SCALE):
        victims = [server(ns, f"a-{batch}-{n}", "one", *IGNORES_SIGTERM) for n in range(5)]
        for victim in victims:
            victim.report()
        for victim in victims:
            victim.delete(grace=5, wait=False)
    wait_for(lambda: len(ns.list("Pod")) == 1, "the deleted pods to go")
    assert_unharmed(neighbour)
    neighbour.delete()
    wait_all_released(node)
    ns.share("all", memory="15Gi")
    assert ns.pod("after", "report(got=Gpu().can_allocate(14000))", share="all").report() == {"got": True}


def test_a_kill_for_host_memory_or_a_forced_delete_harms_no_one(ns):
    ns.share("one", memory="1Gi")
    neighbour = server(ns, "b", "one")
    forced = server(ns, "forced", "one", *IGNORES_SIGTERM)
    code = "gpu = Gpu(); report(); wait_for_file('/tmp/go'); gpu.launch_long(3); hoard = b'x' * (1 << 30)"
    hog = ns.pod("hog", code, share="one", main={"resources": {"limits": {"memory": "96Mi"}}})
    for pod in (neighbour, forced, hog):
        pod.report()

    hog.touch("/tmp/go")
    forced_pid = forced.host_pid()
    forced.delete(grace=0)
    assert hog.wait_phase("Failed").status()["state"]["terminated"]["exitCode"] == 137
    wait_for(lambda: not os.path.exists(f"/proc/{forced_pid}"), "the kubelet to kill the deleted pod")
    assert_unharmed(neighbour)


def test_memory_held_for_a_killed_pod_does_not_fail_its_replacement(ns):
    ns.share("all", memory="15Gi")
    # In pages of 4 KiB, its host memory makes its exit outlast the time between two checks of a waiting container.
    code = "weights = b'x' * (3 << 30); " + serving("--allocate-mib=14000", *IGNORES_SIGTERM)
    pod = ns.pod("big", code, share="all", restartPolicy="Always")
    pod.report()
    os.kill(pod.host_pid(), signal.SIGKILL)
    wait_for(lambda: pod.restarts() == 1 and pod.reports()[1], "it to serve again")
    pod.delete(grace=0)
    successor = server(ns, "successor", "all", "--allocate-mib=14000")
    assert_unharmed(successor)


def test_without_holding_the_same_kill_breaks_the_neighbour(ns, node, release):
    assert "5 s" in wait_node_reason(node, "Holding", "KillProtection")
    release.upgrade({"keeper": {"holdSeconds": 0}})
    wait_node_reason(node, "TurnedOff", "KillProtection")
    ns.share("one", memory="1Gi")
    neighbour = server(ns, "b", "one", restartPolicy="Never")
    victim = ns.pod("a", "gpu = Gpu(); gpu.launch_long(600); report(); idle()", share="one")
    neighbour.report()
    victim.report()
    os.kill(victim.host_pid(), signal.SIGKILL)
    neighbour.wait_phase("Failed").wait_event("GpuFault")
