"""Runs one bad neighbour after another beside a pod that only wants its share, and keeps the record of both."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections import Counter

from harness import ROOT, deployment
from harness.neighbours import ECHO, with_newer_libcuda
from harness.tenants import pids

MIB = 6000
TURN_SECONDS = 45
# The time in which a running plugin stops an overrunner.
OVERRUN_SECONDS = 15
RUN_NEWER = with_newer_libcuda(f"{ECHO}; idle()")
PODS = {
    "short-processes": (f"neighbours.short_processes(1000, {MIB})", {}),
    "overrunner": (f"neighbours.overrun({MIB})", {}),
    "faulter": ("neighbours.fault_after(3)", {}),
    "sixty-processes": ("neighbours.many_contexts(60)", {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": 10}),
    "newer-libcuda": (RUN_NEWER, {}),
    "newer-libcuda-without-hook": (RUN_NEWER, {"CUDA_INJECTION64_PATH": ""}),
}
KINDS = [*PODS, "program-on-the-node", "lost-gpu"]


class BadNeighbours:
    def __init__(self, ns, node, random):
        self.ns, self.node = ns, node
        self.kinds = itertools.cycle(random.sample(KINDS, len(KINDS)))
        self.turn_ends, self.kind, self.undo = 0, None, lambda: None
        self.seen, self.timeline = Counter(), []
        self.overruns_began, self.failed_at = set(), set()
        self.plugin, self.plugin_seen_at, self.plugin_outages = min(pids("gpushare-plugin")), time.time(), []
        ns.share("pair", memory="7Gi", placement="SameGpu")
        ns.create(deployment("allocator", 1, f"neighbours.allocate_and_free({MIB})", share="pair"))

    def step(self):
        self.watch_plugin()
        self.read_logs()
        if time.monotonic() >= self.turn_ends:
            self.stop()
            self.kind, self.turn_ends = next(self.kinds), time.monotonic() + TURN_SECONDS
            self.undo = self.start(self.kind)
            self.timeline.append((time.time(), f"the turn of {self.kind}"))

    def stop(self):
        self.read_logs()
        if self.kind and (self.kind not in PODS or any(pod.status().get("containerID") for pod in self.bad_pods())):
            self.seen[self.kind] += 1
        self.undo()
        self.turn_ends, self.kind, self.undo = 0, None, lambda: None

    def watch_plugin(self):
        # Its health checks are children that run the same program.
        if running := pids("gpushare-plugin"):
            if self.plugin not in running:
                self.plugin = min(running)
                self.plugin_outages.append((self.plugin_seen_at, time.time()))
                self.timeline.append((time.time(), "a new plugin runs"))
            self.plugin_seen_at = time.time()

    def bad_pods(self):
        return self.ns.pods(f"app=bad-{self.kind}")

    def start(self, kind):
        """Returns the function that ends its turn."""
        if kind == "lost-gpu":
            self.node.gpu("lose", 0)
            return lambda: self.node.gpu("restore", 0)
        if kind == "program-on-the-node":
            env = {
                **os.environ,
                "LD_LIBRARY_PATH": "/run/nvidia/driver/lib64",
                "PYTHONPATH": str(ROOT / "e2e/programs"),
            }
            code = "import gpu; gpu.Gpu().allocate(2500); input()"
            process = subprocess.Popen([sys.executable, "-c", code], env=env, stdin=subprocess.PIPE)
            return lambda: process.communicate(b"\n")
        code, env = PODS[kind]
        self.ns.create(deployment(f"bad-{kind}", 1, code, share="pair", env=env))
        return lambda: self.ns.delete("Deployment", f"bad-{kind}")

    def read_logs(self):
        for pod in self.ns.pods("app in (allocator, bad-overrunner)"):
            lines = (pod.logs() + pod.logs(previous=True)).splitlines()
            for report in (json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")):
                if "began" in report:
                    self.overruns_began.add(report["began"])
                elif report.get("code") == 2 and pod.name.startswith("allocator"):
                    self.failed_at.add(report["at"])

    def lead_up(self, times):
        """What happened in the minute before each of these times."""
        overruns = [(at, "an overrunner's start") for at in self.overruns_began]
        happened = [(at, what) for at, what in self.timeline + overruns if any(0 <= t - at <= 60 for t in times)]
        failures = {(round(at), "FAILED ALLOCATIONS") for at in times}
        return "\n".join(f"{time.ctime(at)} {what}" for at, what in sorted({*happened, *failures}))

    def stop_deadline(self, start):
        """When an overrunner must have been stopped. If the plugin dies before then, the time starts with the next."""
        deadline = start + OVERRUN_SECONDS
        for gone, back in self.plugin_outages:
            if gone <= deadline and back >= start:
                deadline = back + OVERRUN_SECONDS
        return deadline

    def unexplained_failures(self):
        """The times at which the allocator was refused memory, other than before an overrunner had to be stopped."""
        spans = [(start, self.stop_deadline(start)) for start in self.overruns_began]
        return sorted(at for at in self.failed_at if not any(start <= at <= end for start, end in spans))

    def latest_failure(self):
        """The most seconds from an overrunner's start to a failed allocation."""
        return max((min(at - s for s in self.overruns_began if s <= at) for at in self.failed_at), default=0)
