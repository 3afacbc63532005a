"""Starts and deletes pods, runs bad neighbours and kills gpushare's own components. `cargo xtask soak` runs it."""

import json
import os
import random
import re
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from bad_neighbours import KINDS, TURN_SECONDS, BadNeighbours

from harness import ApiError, deployment, kubectl, wait_for
from harness.tenants import descriptors, pids, serving, tenants, wait_node_reason

SIZES = [1, 2, 3, 5]
# Two of each size always fit on two GPUs of 23 GiB beside the allocator, however they are spread.
MAX_REPLICAS = 2
PROGRAMS = ["gpushare-keeper", "gpushare-plugin", "gpushare-operator"]


class Chaos:
    def __init__(self, ns, node, release, seed):
        self.ns, self.node, self.release = ns, node, release
        self.random = random.Random(seed)
        self.done = Counter()
        self.bad = BadNeighbours(ns, node, self.random)

    def scale(self):
        replicas = {"spec": {"replicas": self.random.randint(0, MAX_REPLICAS)}}
        self.ns.patch("Deployment", f"gib-{self.random.choice(SIZES)}", replicas)

    def delete_a_pod(self):
        self.random.choice(self.ns.pods(named="gib-")).delete(grace=self.random.choice([0, 1]), wait=False)

    def kill_a_container(self):
        os.kill(self.random.choice(self.ns.pods(named="gib-")).host_pid_now(), signal.SIGKILL)

    def empty_the_state_folder(self):
        for entry in Path("/var/lib/gpushare").iterdir():
            shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink(missing_ok=True)

    def delete_a_component(self):
        pod = self.random.choice(self.release.pods())
        pod.delete(wait=False)
        self.bad.timeline.append((time.time(), f"{pod.name} is deleted"))

    def kill_a_component(self):
        program = self.random.choice([*PROGRAMS, "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"])
        os.kill(self.random.choice(pids(program)), signal.SIGKILL)
        self.bad.timeline.append((time.time(), f"{program} is killed"))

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
            with suppress(ApiError):
                self.bad.step()
            time.sleep(self.random.uniform(0.5, 3))
        self.bad.stop()


def settle(ns, node, release):
    """Checks that every wanted pod serves, that both GPUs can be filled once the pods have gone, and the views.

    Returns our processes' footprints while no pod runs.
    """
    # The kubelet's own delay before it restarts a container that keeps being killed grows to five minutes.
    timeout = 420
    for size in SIZES:
        ns.patch("Deployment", f"gib-{size}", {"spec": {"replicas": MAX_REPLICAS}})

    def all_serve():
        assert len(ns.list("Pod")) == len(SIZES) * MAX_REPLICAS + 1
        assert all(pod.ready() and "failed" not in pod.reports()[-1] for pod in ns.pods())
        return {pod: tenant["mps"] for pod, tenant in tenants(node).items()} == {
            pod.name: "Attached" for pod in ns.pods()
        }

    wait_for(all_serve, "every pod to serve through MPS, and no failed one to be left", timeout)
    wait_for(lambda: all(pod.ready() for pod in release.pods()), "our own pods", timeout)
    for name in ["allocator", *(f"gib-{size}" for size in SIZES)]:
        ns.patch("Deployment", name, {"spec": {"replicas": 0}})
    fillers = [ns.pod(f"filler-{n}", "report(got=Gpu().can_allocate(22000)); idle()", share="all") for n in range(2)]
    assert [filler.report() for filler in fillers] == [{"got": True}] * 2
    for filler in fillers:
        filler.delete()
    wait_for(lambda: node.gpu_node()["status"]["summary"]["freeGib"] == "23,23", "all GPU memory to be free")
    wait_node_reason(node, "Serving")
    wait_for(lambda: descriptors(pids("gpushare-keeper")[0], "nvidia") == 0, "the keeper to close its descriptors")
    wait_for(lambda: len(pids("nvidia-cuda-mps-control")) == 2, "the extra MPS daemons to be stopped")
    findings = wait_for(lambda: json.loads(kubectl("gpushare", "doctor", "--output=json")), "doctor to pass")[
        "findings"
    ]
    harmless = {"RecentFaults", "ReplicasOnOneGpu"}
    assert {finding["reason"] for finding in findings if finding["status"] != "Ok"} <= harmless
    named = {event["involvedObject"]["name"] for event in ns.events("GpuQuarantined")}
    assert all(name.startswith("bad-faulter") for name in named), named
    idle = footprints()
    ns.patch("Deployment", "allocator", {"spec": {"replicas": 1}})
    ns.wait_ready(1, "app=allocator")
    return idle


def footprints():
    """The private memory in KiB and the descriptors of each of our processes."""

    def measure(pid):
        return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]), descriptors(pid)

    return {(program, pid): measure(pid) for program in PROGRAMS for pid in pids(program)}


def test_nothing_is_lost_stuck_or_growing(ns, node, release, pytestconfig):
    seconds = pytestconfig.getoption("minutes") * 60
    ns.share("all", memory="23Gi")
    for size in SIZES:
        ns.share(f"gib-{size}", memory=f"{size}Gi")
        ns.create(
            deployment(f"gib-{size}", 1, serving("--kernel-seconds=0.5", "--ignore-sigterm"), share=f"gib-{size}")
        )
    chaos = Chaos(ns, node, release, pytestconfig.getoption("seed"))
    to_pods = {chaos.scale: 12, chaos.delete_a_pod: 12, chaos.kill_a_container: 3}
    to_components = {
        chaos.delete_a_component: 3,
        chaos.kill_a_component: 1,
        chaos.restart_the_kubelet: 0.5,
        chaos.empty_the_state_folder: 0.3,
    }

    chaos.run(seconds * 0.5, to_pods | to_components)
    settle(ns, node, release)
    # A killed process forgets its leaks, so growth is measured while ours are left alive: after a warm-up, and again.
    chaos.run(seconds * 0.1, to_pods)
    before = settle(ns, node, release)
    chaos.run(seconds * 0.4, to_pods)
    after = settle(ns, node, release)

    print(f"\n{dict(chaos.done)}\n{dict(chaos.bad.seen)}")
    print(
        f"{len(chaos.bad.failed_at)} failed allocations, after {len(chaos.bad.overruns_began)} starts of an overrunner"
    )
    unexplained = chaos.bad.unexplained_failures()
    assert unexplained == [], chaos.bad.lead_up(unexplained)
    assert seconds < 3 * TURN_SECONDS * len(KINDS) or set(chaos.bad.seen) == set(KINDS)
    assert after.keys() == before.keys(), "one of our processes exited by itself"
    print(f"the latest came {chaos.bad.latest_failure():.0f} s after such a start")
    for process, (memory, opened) in before.items():
        print(f"{process}: {memory} -> {after[process][0]} KiB, {opened} -> {after[process][1]} descriptors")
    for process, (memory, opened) in before.items():
        # The slack is for the allocator's pools and for connections that come and go.
        assert after[process][0] <= memory * 1.25 + 512, process
        assert after[process][1] <= opened + 8, process
