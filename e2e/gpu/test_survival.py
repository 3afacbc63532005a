"""On a real GPU, no pod's death and no restart of ours breaks a neighbour, and a fault heals by itself."""

import ctypes
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from harness import wait_for
from harness.tenants import (
    assert_unharmed,
    descriptors,
    gpu_status,
    pids,
    server,
    wait_node_reason,
    wait_serving_again,
)

pytestmark = pytest.mark.cluster(exclusive=True)

# Reports as e2e/programs/serve.py does. Sums of small integers are exact in any order, so answers must be equal.
MATRIX_PRODUCTS = """
began = time.time()
import torch

a, b = (torch.randint(-2, 3, (2048, 2048)).float() for _ in range(2))
expected = (a @ b).cuda()
a, b = a.cuda(), b.cuda()
served = reported_at = 0
try:
    while True:
        assert all(torch.equal(product, expected) for product in [a @ b for _ in range(8)]), "a wrong answer"
        served += 1
        if served == 1:
            report(began=began, serving=time.time(), **Gpu().identify())
        elif time.time() - reported_at > 0.5:
            report(served=served)
            reported_at = time.time()
except Exception as error:
    report(served=served, failed=str(error)[:200])
    signal.pause()
"""

# One-second kernels that write to memory all the while, with the next always queued behind the one that runs.
LONG_KERNELS = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
gpu = Gpu()
gpu.launch_long(1)
report(**gpu.identify())
while True:
    gpu.launch_long(1)
    gpu.synchronize()
    gpu.launch_long(1)
"""


@pytest.fixture
def neighbour(ns, machine_python, real):
    ns.share("neighbour", memory="4Gi")
    if real:
        pod = machine_python("neighbour", MATRIX_PRODUCTS, share="neighbour", restartPolicy="Always")
    else:
        pod = server(ns, "neighbour", "neighbour", "--stay-broken")
    assert pod.report()["mps"]
    return pod


def start_and_stop(ns, name, how):
    """Starts a pod with long kernels in flight, and stops it in one of three ways."""
    victim = ns.pod(name, LONG_KERNELS, share="victims")
    assert victim.report()["mps"]
    pid = wait_for(lambda: victim.status()["started"] and victim.host_pid())
    if how == "sigkill":
        os.kill(pid, signal.SIGKILL)
    else:
        victim.delete(grace={"delete": 1, "force": 0}[how], wait=False)
    wait_for(lambda: not os.path.exists(f"/proc/{pid}"), f"{victim} to die")
    ns.delete("Pod", name)


def test_a_hundred_deaths_and_an_upgrade_fail_no_request_and_one_death_does_without_holding(
    ns, node, release, neighbour, figures, real
):
    ns.share("victims", memory="1Gi")
    ways = [["delete", "force", "sigkill"][n % 3] for n in range(100 if real else 6)]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda n: start_and_stop(ns, f"victim-{n}", ways[n]), range(len(ways))))
    wait_for(lambda: gpu_status(node)["contexts"] == 1, "the victims to be gone")
    [keeper] = pids("gpushare-keeper")
    own = descriptors(neighbour.host_pid(), "nvidia")
    wait_for(lambda: descriptors(keeper, "nvidia") == own, "the keeper to hold the neighbour's descriptors alone")
    assert_unharmed(neighbour)
    figures(deaths={way: ways.count(way) for way in ways}, served_meanwhile=neighbour.reports()[-1]["served"], failed=0)

    # The new image restarts the plugin, the operator and the scheduler.
    node.image("local.test/gpushare:next", base=release.image, env={"RELEASE": "next"})
    release.upgrade({"image": {"repository": "local.test/gpushare", "tag": "next"}, "keeper": {"holdSeconds": 0}})
    wait_node_reason(node, "TurnedOff", "KillProtection")
    assert_unharmed(neighbour)
    figures(served_by_the_end_of_the_upgrade=neighbour.reports()[-1]["served"])

    try:
        for deaths in range(1, 6):
            start_and_stop(ns, f"unheld-{deaths}", "sigkill")
            try:
                wait_for(lambda: neighbour.events("GpuFault"), seconds=4)
            except AssertionError:
                continue
            figures(deaths_until_broken_without_holding=deaths)
            break
        else:
            pytest.fail("the neighbour survives without holding too, so this test proves nothing")
    finally:
        release.helm("rollback")
        release.wait()


def test_a_neighbour_serves_again_within_15_seconds_of_an_illegal_address(ns, node, neighbour, figures, real):
    wait_node_reason(node, "Holding", "KillProtection")
    ns.share("faulty", memory="1Gi")
    code = "gpu = Gpu(); wait_for_file('/tmp/go')\ntry: gpu.illegal_access()\nfinally: idle()"
    culprit = ns.pod("culprit", code, share="faulty").wait_ready()
    wait_for(lambda: gpu_status(node)["contexts"] == 2, "the plugin to have seen both")
    faulted = time.time()
    culprit.touch("/tmp/go")

    wait_serving_again(neighbour)
    assert neighbour.report()["uuid"] in neighbour.wait_event("GpuFault")["message"]
    if real:
        again = neighbour.report()
        figures(
            restarted_after=round(again["began"] - faulted, 1), own_start=round(again["serving"] - again["began"], 1)
        )
        assert again["began"] - faulted <= 15


# One worker stays. Each of the others takes the container over its share, and has seconds of work queued when it does.
GREEDY = """
import multiprocessing, torch

def work(kind):
    gpu = Gpu()
    if kind == "matrix products":
        a = torch.randn(8192, 8192, device="cuda")
        for _ in range(200):
            a @ a
    gpu.launch_long(4)
    gpu.allocate(2048 if kind == "stays" else 2560)
    while True:
        gpu.launch_long(4)
        gpu.synchronize()

report()
wait_for_file("/tmp/go")
stays = multiprocessing.Process(target=work, args=("stays",), daemon=True)
stays.start()
time.sleep(2)
for kind in json.loads(os.environ["KINDS"]):
    worker = multiprocessing.Process(target=work, args=(kind,))
    worker.start()
    worker.join()
    time.sleep(1.5)
report(first_is_alive=stays.is_alive())
idle()
"""


def seconds_above(mib, until):
    """The length of each stretch in which the card's used memory was more than `mib` above what it is now."""
    nvml, device, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)) == 0
    samples = []
    while not until.done():
        assert nvml.nvmlDeviceGetMemoryInfo(device, memory) == 0
        samples.append((time.monotonic(), memory[2] >> 20))
        time.sleep(0.02)
    stretches = (list(each) for over, each in groupby(samples, lambda at: at[1] > samples[0][1] + mib) if over)
    return [round(stretch[-1][0] - stretch[0][0], 2) for stretch in stretches]


def test_a_container_over_its_share_is_cut_back_within_2_seconds(ns, neighbour, machine_python, figures, real):
    if not real:
        pytest.skip("the simulated driver has no speed")
    ns.share("four", memory="4Gi")
    # A third overrun would stop the whole container, so each pod has two.
    kinds, stretches = ["long kernels", "matrix products"], []
    pods = [machine_python(f"a-{n}", GREEDY, share="four", env={"KINDS": json.dumps(kinds)}) for n in range(4)]
    for greedy in pods:
        greedy.report()
        with ThreadPoolExecutor() as pool:
            done = pool.submit(lambda pod: (pod.touch("/tmp/go"), pod.report(1))[1], greedy)
            stretches += seconds_above(4096, until=done)
        assert done.result() == {"first_is_alive": True}
    figures(seconds_over=stretches, event=pods[0].wait_event("GpuMemoryExceeded")["message"])
    assert ns.pod("b", "report(got=Gpu().can_allocate(3 * 1024))", share="four").report() == {"got": True}
    assert_unharmed(neighbour)
    assert len(stretches) == len(kinds) * len(pods) and max(stretches) <= 2
