"""Measures inference in pods on a real GPU, each way of sharing in turn."""

import os
import sys
import time
import traceback

from harness import Api, Namespace, Node
from harness.diagnosis import describe
from processes import peak_mib
from results import Results, arguments

from . import charts, figures, hosts, plan, shim
from .workers import Bench, WorkerFailed


def measure(bench: Bench, rounds: list[plan.Round], results: Results, real: bool) -> None:
    rows = results.facts["rows"] = []
    for number, round in enumerate(rounds):
        if not results.has_time_for(round.table):
            continue
        began = time.monotonic()
        try:
            measured = bench.run(round)
        except (WorkerFailed, OSError) as failure:
            results.fail(round.table, str(failure))
            continue
        print(f"{round.table} took {time.monotonic() - began:.0f} s")
        if wrong := [line for row in measured if row["way"] not in round.may_be_wrong for line in figures.wrongs(row)]:
            results.fail(round.table, "\n".join(["wrong answers", *dict.fromkeys(wrong)]))
        if real:
            rows += [{"round": number, **row} for row in measured]
            print("\n".join(map(figures.describe, measured)))
            results.targets = list(figures.targets(rows))
        results.save()


def main() -> int:
    options = arguments(__doc__, [*shim.PARTS, *plan.PARTS])
    real = os.environ["GPUSHARE_GPUS"] == "real"
    rounds = [round if real else plan.rehearsal(round) for part in options.parts for round in plan.PARTS.get(part, [])]
    results = Results(options, "gpu")
    api = Api()
    ns = Namespace.make(api, "bench")
    pods = {share: max((plan.pods_needed(round, share) for round in rounds), default=0) for share in plan.SHARES}
    # A rehearsal puts all of a share's workers into one pod.
    pods, memory = (pods, None) if real else ({share: min(count, 1) for share, count in pods.items()}, "8Gi")
    pods["default"] = max(pods["default"], shim.PODS if real and "cpu" in options.parts else len(shim.DUTY_CYCLES))
    try:
        with hosts.started(ns, pods, memory) as addresses:
            print(f"{len(ns.pods())} pods are ready after {results.elapsed():.0f} s")
            bench = Bench(addresses, "cuda" if real else "cpu")
            driver = Node(api).gpu_node()["status"].get("driverVersion")
            results.facts.update(gpu=bench.default["name"], driver=driver, torch=bench.default["torch"])
            own = shim.start(addresses["default"]) if "start" in options.parts else []
            own += shim.cpu(addresses["default"], bench) if "cpu" in options.parts else []
            own += shim.busy(api, addresses["default"]) if "busy" in options.parts else []
            print(*own, sep="\n")
            measure(bench, rounds, results, real)
            results.targets += own if real else []
            charts.draw(results.facts, options.out)
            results.facts["plugin_mib"] = peak_mib("gpushare-plugin", "run")
    except Exception:
        results.fail("setting up", traceback.format_exc())
    if results.failures:
        (options.out / "failures.log").write_text(describe(api, [ns.name]))
    return results.finish()


sys.exit(main())
