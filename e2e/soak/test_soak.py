"""Starts and deletes pods, and kills gpushare's own components, at random. `cargo xtask soak` runs it."""

import os
import random
import re
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from harness import ApiError, deployment, wait_for
from harness.tenants import descriptors, host_pid, pids, serving, wait_node_reason

SIZES = [1, 2, 3, 5]
# Two of each size always fit on two GPUs of 15 GiB, however they are spread.
MAX_REPLICAS = 2
PROGRAMS = ["gpushare-keeper", "gpushare-plugin", "gpushare-operator"]


class Chaos:
    def __init__(self, ns, node, release, seed):
        self.ns, self.node, self.release = ns, node, release
        self.random = random.Random(seed)
        self.done = Counter()

    def scale(self):
        replicas = {"spec": {"replicas": self.random.randint(0, MAX_REPLICAS)}}
        self.ns.patch("Deployment", f"gib-{self.random.choice(SIZES)}", replicas)

    def delete_a_pod(self):
        self.random.choice(self.ns.pods()).delete(grace=self.random.choice([0, 1]), wait=False)

    def kill_a_container(self):
        os.kill(host_pid(self.random.choice(self.ns.pods())), signal.SIGKILL)

    def fault_a_gpu(self):
        self.node.gpu("fault", self.random.randrange(2))

    def delete_a_component(self):
        self.random.choice(self.release.pods()).delete(wait=False)

    def kill_a_component(self):
        program = self.random.choice([*PROGRAMS, "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"])
        os.kill(self.random.choice(pids(program)), signal.SIGKILL)

    def restart_the_kubelet(self):
        self.node.restart_kubelet()

    def run(self, seconds, weights):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            [action] = self.random.choices(list(weights), list(weights.values()))
            # Its target may be gone, or not have started yet.
            with suppress(ApiError, LookupError, ProcessLookupError, StopIteration):
                action()
                self.done[action.__name__] += 1
            time.sleep(self.random.uniform(0.5, 3))


def settle(ns, node, release):
    """Checks that every wanted pod serves, and that both GPUs can be filled once the pods have gone."""
    # The kubelet's own delay before it restarts a container that keeps being killed grows to five minutes.
    timeout = 420
    for size in SIZES:
        ns.patch("Deployment", f"gib-{size}", {"spec": {"replicas": MAX_REPLICAS}})

    def all_serve():
        assert len(ns.list("Pod")) == len(SIZES) * MAX_REPLICAS
        return all(pod.ready() and pod.reports()[0]["mps"] and "failed" not in pod.reports()[-1] for pod in ns.pods())

    wait_for(all_serve, "every pod to serve through MPS, and no failed one to be left", timeout)
    wait_for(lambda: all(pod.ready() for pod in release.pods()), "our own pods", timeout)
    for size in SIZES:
        ns.patch("Deployment", f"gib-{size}", {"spec": {"replicas": 0}})
    fillers = [ns.pod(f"filler-{n}", "report(got=Gpu().can_allocate(14000)); idle()", share="all") for n in range(2)]
    assert [filler.report() for filler in fillers] == [{"got": True}] * 2
    for filler in fillers:
        filler.delete()
    wait_for(lambda: node.gpu_node()["status"]["summary"]["freeGib"] == "15,15", "all GPU memory to be free")
    wait_node_reason(node, "Serving")
    wait_for(lambda: descriptors(pids("gpushare-keeper")[0], "/dev/nvidia") == 0, "the keeper to close its descriptors")


def footprints():
    """The private memory in KiB and the descriptors of each of our processes."""

    def measure(pid):
        return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]), descriptors(pid)

    return {(program, pid): measure(pid) for program in PROGRAMS for pid in pids(program)}


def test_nothing_is_lost_stuck_or_growing(ns, node, release, pytestconfig):
    seconds = pytestconfig.getoption("minutes") * 60
    ns.share("all", memory="15Gi")
    for size in SIZES:
        ns.share(f"gib-{size}", memory=f"{size}Gi")
        ns.create(
            deployment(f"gib-{size}", 1, serving("--kernel-seconds=0.5", "--ignore-sigterm"), share=f"gib-{size}")
        )
    chaos = Chaos(ns, node, release, pytestconfig.getoption("seed"))
    to_pods = {chaos.scale: 12, chaos.delete_a_pod: 12, chaos.kill_a_container: 3, chaos.fault_a_gpu: 1}
    to_components = {chaos.delete_a_component: 3, chaos.kill_a_component: 1, chaos.restart_the_kubelet: 0.5}

    chaos.run(seconds * 0.5, to_pods | to_components)
    settle(ns, node, release)
    # A killed process forgets its leaks, so growth is measured while ours are left alive: after a warm-up, and again.
    chaos.run(seconds * 0.1, to_pods)
    settle(ns, node, release)
    before = footprints()
    chaos.run(seconds * 0.4, to_pods)
    settle(ns, node, release)
    after = footprints()

    print(f"\n{dict(chaos.done)}")
    assert after.keys() == before.keys(), "one of our processes exited by itself"
    for process, (memory, opened) in before.items():
        print(f"{process}: {memory} -> {after[process][0]} KiB, {opened} -> {after[process][1]} descriptors")
    for process, (memory, opened) in before.items():
        # The slack is for the allocator's pools and for connections that come and go.
        assert after[process][0] <= memory * 1.25 + 512, process
        assert after[process][1] <= opened + 8, process
