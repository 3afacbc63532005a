"""A container keeps no more than its share, however it goes about it, and is never silently outside MPS."""

import json

from harness import wait_for
from harness.tenants import assert_unharmed, gpu_status, server

THREE_WORKERS = """
import multiprocessing

def work():
    Gpu().allocate(3 * 1024)
    idle()

workers = [multiprocessing.Process(target=work) for _ in range(3)]
for worker in workers:
    worker.start()
while sum(worker.is_alive() for worker in workers) > 1:
    time.sleep(0.1)
report(exit_codes=[worker.exitcode for worker in workers])
idle()
"""


RETRYING = """
wait_for_file("/tmp/go")
gpu = Gpu()
while not gpu.can_allocate(3 * 1024):
    time.sleep(0.1)
report()
idle()
"""


def test_three_processes_cannot_keep_three_shares(ns, node):
    ns.share("four", memory="4Gi")
    # With c, the card has no room for b beside all three of a's processes.
    ns.pod("c", "Gpu().allocate(3 * 1024); report(); idle()", share="four").report()
    modest = ns.pod("b", RETRYING, share="four")
    greedy = ns.pod("a", THREE_WORKERS, share="four")

    assert sorted(greedy.report()["exit_codes"], key=str) == [-9, -9, None]
    assert "over its limit of 4096 MiB" in greedy.wait_event("GpuMemoryExceeded")["message"]
    greedy.wait_log(r"GpuMemoryExceeded: Container main used \d+ MiB", "gpushare")
    modest.wait_ready().touch("/tmp/go")
    modest.report()
    assert modest.events("GpuMemoryExceeded") == []
    wait_for(lambda: [3072 < t["usedMib"] <= 4096 for t in gpu_status(node)["tenants"]] == [True] * 3, "their use")


def test_memory_that_a_killed_worker_leaves_to_its_child_is_still_the_containers(ns):
    ns.share("two", memory="2Gi")
    code = """
        if os.fork() == 0:
            del os.environ["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"]
            gpu = Gpu()
            if os.fork() != 0:
                gpu.allocate(3 * 1024)
        idle()
    """
    pod = ns.pod("leaky", code, share="two").wait_phase("Failed")
    pod.wait_event("GpuMemoryExceeded", "ended 1 of its 1 CUDA processes")
    pod.wait_event("GpuMemoryExceeded", "forked children lived on")


def test_a_process_that_drops_its_limit_is_killed_in_mid_kernel_and_its_neighbour_is_not(ns):
    ns.share("two", memory="2Gi")
    neighbour = server(ns, "neighbour", "two")
    neighbour.report()
    code = """
        del os.environ["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"]
        gpu = Gpu()
        gpu.allocate(5 * 1024)
        while True:
            gpu.launch_long(1)
            gpu.synchronize()
    """
    cheat = ns.pod("cheat", code, share="two").wait_phase("Failed")
    assert "over its limit of 2048 MiB" in cheat.wait_event("GpuMemoryExceeded")["message"]
    assert_unharmed(neighbour)


def test_a_process_outside_mps_is_reported_and_still_capped(ns):
    ns.share("two", memory="2Gi")
    code = "gpu = Gpu(); report(**gpu.identify()); wait_for_file('/tmp/go'); gpu.allocate(3 * 1024); idle()"
    stray = ns.pod("stray", code, share="two", env={"CUDA_MPS_PIPE_DIRECTORY": "/tmp/nowhere"})

    assert stray.report()["mps"] is False
    assert "outside MPS" in stray.wait_event("GpuProcessOutsideMps")["message"]
    wait_for(lambda: '"Outside"' in json.dumps(ns.get("GpuShare", "two")["status"]), "the share's status to say so")
    stray.touch("/tmp/go")
    stray.wait_phase("Failed").wait_event("GpuMemoryExceeded")


def test_a_process_that_fills_its_share_exactly_is_left_alone(ns, node):
    ns.share("two", memory="2Gi")
    full = ns.pod("full", "gpu = Gpu()\nwhile gpu.can_allocate(2): pass\nreport()\nidle()", share="two")
    full.wait_ready().report()
    wait_for(lambda: gpu_status(node)["tenants"][0]["usedMib"] == 2048, "the plugin to have seen it full")
    assert (full.phase(), full.events("GpuMemoryExceeded")) == ("Running", [])


def test_repeated_overruns_are_counted_in_one_event(ns):
    ns.share("two", memory="2Gi")
    code = """
        del os.environ["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"]
        for mib in range(2100, 3000, 10):
            if os.fork() == 0:
                Gpu().allocate(mib)
                idle()
            os.wait()
    """
    pod = ns.pod("supervisor", code, share="two")

    def kills():
        return [event for event in pod.events("GpuMemoryExceeded") if event["action"] == "KillProcesses"]

    wait_for(lambda: kills()[0]["series"]["count"] >= 2, "the event to have repeated")
    assert len(kills()) == 1
