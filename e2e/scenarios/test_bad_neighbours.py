"""A pod within its share gets its memory and a context, whatever its neighbours go on doing."""

import os
import subprocess
import sys

import pytest

from harness import ROOT, kubectl, wait_for
from harness.neighbours import ECHO, allocator, check_short_processes, failures, with_newer_libcuda
from harness.tenants import assert_unharmed, gpu_status, server

pytestmark = pytest.mark.cluster(values={"keeper.holdSeconds": 2}, exclusive=True, slow=True)


def test_the_memory_of_processes_that_have_exited_never_comes_out_of_a_neighbours_share(ns, node):
    check_short_processes(ns, node, count=5)


def test_held_memory_does_not_add_up_while_the_plugin_is_away(ns, node, release):
    neighbour = allocator(ns, node, leaving_gib=5)
    ns.share("four", memory="4Gi")
    pod = ns.pod("short", "wait_for_file('/tmp/go'); neighbours.short_processes(4); idle()", share="four").wait_ready()
    node.label({"gpushare.dev/enabled": None})
    try:
        wait_for(lambda: not release.pods(named="plugin"), "the plugin to leave")
        pod.touch("/tmp/go")
        assert (pod.report().get("failures"), failures(neighbour)) == (0, [])
    finally:
        node.label({"gpushare.dev/enabled": "true"})
        release.wait()


def test_a_container_that_keeps_overrunning_is_stopped_and_backs_off_and_its_neighbour_is_told(ns, node):
    neighbour = allocator(ns, node, leaving_gib=5)
    ns.share("four", memory="4Gi")
    offender = ns.pod("offender", "neighbours.overrun()", share="four", restartPolicy="Always")

    wait_for(lambda: offender.events("BackOff"), "the kubelet to back off")
    offender.wait_event("GpuMemoryExceeded", "again and again")
    assert "went over its share" in neighbour.wait_event("GpuMemoryTaken")["message"]
    assert (neighbour.restarts(), neighbour.events("GpuMemoryExceeded")) == (0, [])


def test_a_pod_with_sixty_processes_leaves_a_context_for_a_placed_neighbour(ns, node):
    ns.share("small", memory="1Gi")
    ns.share("many", memory="8Gi", computeLimitPercent=10)
    neighbour = ns.pod("neighbour", f"wait_for_file('/tmp/go'); {ECHO}; idle()", share="small").wait_ready()
    greedy = ns.pod("greedy", "neighbours.many_contexts(60)", share="many")

    wait_for(lambda: {"ended": 13} in greedy.reports(), "the processes that are too many to end")
    assert "of the 48 MPS contexts" in greedy.wait_event("GpuContextsExceeded")["message"]
    neighbour.touch("/tmp/go")
    assert neighbour.report()["mps"]
    wait_for(lambda: gpu_status(node)["contexts"] == 48, "the GPU to be full")
    assert f"47 are those of {ns.name}/greedy" in kubectl("gpushare", "doctor")
    assert "48/48" in ns.kubectl("gpushare", "top")
    wait_for(lambda: "MPS contexts" in ns.kubectl("gpushare", "doctor", "greedy", fails=True), "doctor to name it")


def test_an_image_with_a_newer_libcuda_runs_within_its_memory_and_is_told(ns):
    ns.share("two", memory="2Gi")
    code = f"{ECHO}; wait_for_file('/tmp/go'); gpu.allocate(3000); idle()"
    newer = ns.pod("newer", with_newer_libcuda(code), share="two")

    assert newer.report()["mps"] is False
    assert "libcuda 595.45.04 is newer than the driver" in newer.logs()
    assert "It runs without MPS" in newer.wait_event("GpuLibcudaTooNew")["message"]
    assert ns.pod("neighbour", ECHO, share="two").report()["mps"]
    newer.touch("/tmp/go")
    newer.wait_phase("Failed").wait_event("GpuMemoryExceeded")


def test_a_process_that_hangs_the_daemon_is_killed_and_told_and_its_neighbours_go_on(ns):
    ns.share("two", memory="2Gi")
    neighbour = server(ns, "neighbour", "two")
    neighbour.report()
    # Without the hook, as in a pod that release 0.1 started.
    newer = ns.pod("newer", with_newer_libcuda(ECHO), share="two", env={"CUDA_INJECTION64_PATH": ""})

    message = newer.wait_phase("Failed").wait_event("GpuLibcudaTooNew")["message"]
    assert "gpushare killed it" in message and "/usr/local/cuda/compat" in message
    assert ns.pod("later", ECHO, share="two").report()["mps"]
    assert_unharmed(neighbour)


def test_memory_that_a_program_on_the_node_holds_is_left_out_of_placement_and_shown(ns, node):
    ns.share("four", memory="4Gi")
    driver = {**os.environ, "LD_LIBRARY_PATH": "/run/nvidia/driver/lib64", "PYTHONPATH": str(ROOT / "e2e/programs")}
    code = "import gpu; gpu.Gpu().allocate(13500); input()"
    with subprocess.Popen([sys.executable, "-c", code], env=driver, stdin=subprocess.PIPE) as outsider:
        wait_for(lambda: gpu_status(node)["freeGib"] == 2, "the GpuNode to leave that memory out")
        assert "has lost 13 GiB" in kubectl("gpushare", "doctor")
        pod = ns.pod("pod", "report(got=Gpu().can_allocate(3500))", share="four")
        assert "processes that have no share" in pod.wait_unschedulable()
        assert "outside shares" in ns.kubectl("gpushare", "top")
        outsider.communicate(b"\n")
    assert pod.report() == {"got": True}
