"""`--compute-burst` and busy time: the library of cuda-shim/ together with the node's side, in real processes."""

import os
import signal

from users import PYTHON, python

from harness import wait_for

ALL_SMS = 132
KERNEL = "marker.count(marker.kernel)"
GPU = "--gpu 0 --memory 2Gi"


class Tenant:
    """A run of e2e/programs/multiprocessors.py. Calling it with an expression gives the value."""

    def __init__(self, user, flags="", **env):
        self.run = user.run(f"{GPU} {flags}", [PYTHON, "-u", "-m", "multiprocessors"], env=env)
        self.identity = self.run.report()

    def __call__(self, expression):
        print(expression, file=self.run.stdin, flush=True)
        return self.run.report()["value"]

    def wait_until(self, sms):
        wait_for(lambda: self(KERNEL) == sms, f"a kernel to run on {sms} SMs")

    def wait_until_every_way_has(self, sms):
        def holds():
            counts = self("marker.counts()")
            assert set(counts.values()) == {sms}, counts
            return True

        wait_for(holds, f"every way of launching to run on {sms} SMs")

    def finish(self):
        """What gpushare has told it."""
        status, _, errors = self.run.finish()
        assert status == 0, errors
        return errors


def without_library(user):
    """A neighbour that counts as busy for as long as it lives."""
    return Tenant(user, GPUSHARE_BUSY_TIME="off")


def row(user, run):
    [found] = [row for row in user.view("top")["pods"] if row["pod"] == str(run.pid)]
    return found


def test_a_run_has_every_sm_while_its_neighbour_is_idle_and_its_limit_while_that_is_busy(user):
    bursting, neighbour = Tenant(user, "--compute-burst --compute-limit 76"), Tenant(user)
    assert (bursting.identity["multiprocessors"], neighbour.identity["multiprocessors"]) == (ALL_SMS, 66)
    assert (row(user, bursting.run)["computeLimitPercent"], row(user, bursting.run)["computeBurst"]) == (76, True)
    for _ in range(2):
        bursting.wait_until_every_way_has(ALL_SMS)
        # One launch, which outlasts the second after which a process with no work is idle.
        neighbour("marker.launch_long(3)")
        bursting.wait_until_every_way_has(100)
        neighbour("marker.synchronize()")
    assert (bursting.finish(), neighbour.finish()) == ("", "")


def test_a_neighbour_without_the_library_is_always_busy_and_two_runs_get_different_sms(user):
    neighbour = without_library(user)
    pair = [Tenant(user, "--compute-burst --compute-limit 25") for _ in range(2)]
    wait_for(lambda: row(user, neighbour.run)["busyPercent"] is None, "the neighbour's busy time to be unknown")
    first, second = (set(tenant("marker.used(marker.kernel)")) for tenant in pair)
    assert (len(first), len(second), first & second) == (32, 32, set())
    assert (neighbour.finish(), pair.pop().finish()) == ("", "")
    pair[0].wait_until(ALL_SMS)


def test_work_that_cannot_be_moved_runs_as_it_is_and_the_run_is_told(user):
    without_library(user)
    bursting = Tenant(user, "--compute-burst --compute-limit 13")
    assert bursting(KERNEL) == 16
    for way in [
        "marker.cooperative",
        "lambda: marker.extended(cooperative=True)",
        "lambda: marker.graph(marker.cooperative)",
        "marker.graph_with_allocation",
    ]:
        assert bursting(f"marker.count({way})") == ALL_SMS, way
    assert "could not be kept to its compute limit" in bursting.run.stderr.readline()
    assert (bursting(KERNEL), bursting.finish()) == (16, "")


def test_a_process_that_cannot_load_the_library_has_a_safe_plain_cap_and_is_told(user):
    capped = Tenant(user, "--compute-burst --compute-limit 76", CUDA_INJECTION64_PATH="")
    assert capped.identity["multiprocessors"] == 66
    assert "a process cannot burst" in capped.run.stderr.readline()
    wait_for(lambda: not row(user, capped.run)["computeBurst"], "top to show the plain cap")
    assert row(user, capped.run)["computeLimitPercent"] == 51


def test_a_burst_ends_while_the_node_does_not_answer(user):
    bursting = Tenant(user, "--compute-burst")
    bursting.wait_until(ALL_SMS)
    [daemon] = user.named("gpushare-daemon")
    os.kill(daemon, signal.SIGSTOP)
    try:
        bursting.wait_until(64)
    finally:
        os.kill(daemon, signal.SIGCONT)
    bursting.wait_until(ALL_SMS)


def test_during_a_burst_only_three_graph_launches_are_queued(user):
    code = """
        import ctypes, gpu, multiprocessors
        marker = multiprocessors.Marker()
        while marker.count(marker.kernel) < 132: pass
        graph = marker.capture(lambda: marker.launch_long(0.2, marker.stream))
        gpu.call("cuGraphInstantiateWithFlags", ctypes.byref(executable := ctypes.c_void_p()), graph, ctypes.c_uint64())
        gpu.call("cuEventCreate", ctypes.byref(event := ctypes.c_void_p()), 0)
        for launch in range(5):
            gpu.call("cuGraphLaunch", executable, marker.stream)
            if launch == 0: gpu.call("cuEventRecord", event, marker.stream)
        gpu.call("cuEventQuery", event)
    """
    assert user.run(f"{GPU} --compute-burst", python(code)).finish() == (0, "", "")


def test_captures_destroyed_streams_and_contexts_and_forks_work_as_without_the_library(user):
    code = """
        import ctypes, gpu, multiprocessors
        counts = set()
        for _ in range(2):
            marker = multiprocessors.Marker()
            for _ in range(3):
                # The stream has work when its capture begins, and when it is destroyed.
                marker.launch_long(0.1, marker.stream)
                counts.add(marker.count(lambda: marker.graph(lambda: (time.sleep(0.03), marker.kernel()))))
                marker.launch_long(0.1, marker.stream)
                gpu.call("cuStreamDestroy_v2", marker.stream)
                time.sleep(0.03)
                marker.prepare()
            if os.fork() == 0: sys.exit()
            assert os.wait()[1] == 0
            counts.add(marker.count(marker.kernel))
            gpu.call("cuDevicePrimaryCtxRelease_v2", 0)
            flags, active = ctypes.c_int(), ctypes.c_int()
            gpu.call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(flags), ctypes.byref(active))
            assert not active.value
        report(counts=sorted(counts))
    """
    without_library(user)
    runs = [
        user.run(f"{GPU} {flag}", python(code), env={"PYTHONWARNINGS": "ignore"}) for flag in ("--compute-burst", "")
    ]
    assert runs[0].report()["counts"] == [64]
    assert 0 not in runs[1].report()["counts"]
    assert [run.finish() for run in runs] == [(0, "", "")] * 2


def test_work_on_a_destroyed_stream_counts_and_a_capture_in_a_destroyed_context_does_not(user):
    bursting, neighbour = Tenant(user, "--compute-burst"), Tenant(user)
    neighbour("call('cuStreamBeginCapture_v2', marker.stream, 0), call('cuDevicePrimaryCtxRelease_v2', 0)")
    neighbour("marker.__init__(), marker.launch_long(3, marker.stream), call('cuStreamDestroy_v2', marker.stream)")
    bursting.wait_until(64)
    wait_for(lambda: row(user, neighbour.run)["busyPercent"] >= 15, "the work to count")
    bursting.wait_until(ALL_SMS)


def test_top_shows_a_run_that_has_work_as_busy_and_one_that_has_none_as_idle(user):
    busy, idle = Tenant(user), Tenant(user)
    busy("marker.launch_long(4)")
    wait_for(lambda: row(user, busy.run)["busyPercent"] >= 20, "the run to show as busy")
    assert row(user, idle.run)["busyPercent"] == 0
    busy("marker.synchronize()")


def test_a_long_kernel_counts_whatever_was_launched_just_before_it(user):
    short, long = "marker.launch_long(0.001, marker.stream)", "marker.launch_long(8, marker.stream)"
    programs = [
        f"{short}, {long}",
        f"{short}, __import__('time').sleep(0.2), {long}",
        f"marker.launch_long(0.001), {long}",
        f"{short}, marker.launch_long(8)",
        f"{short}, call('cuStreamDestroy_v2', marker.stream), marker.prepare(), {long}",
        "marker.launch_long(0), call('cuDevicePrimaryCtxRelease_v2', 0), marker.__init__(), marker.launch_long(8)",
    ]
    tenants = {program: Tenant(user) for program in programs}
    for program, tenant in tenants.items():
        tenant(program)
    for program, tenant in tenants.items():
        wait_for(lambda run=tenant.run: row(user, run)["busyPercent"] >= 20, f"{program} to count")
