"""Measures how much later a command starts under `gpushare run`, while another run keeps the daemon warm."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from results import Results, Target, arguments

ROUNDS = 101
CLOCK = ["date", "+%s.%N"]


def times(command: list[str]) -> tuple[float, float]:
    """The ms until the command has started, and until it has been waited for."""
    began = time.time()
    started = float(subprocess.check_output(command))
    return 1000 * (started - began), 1000 * (time.time() - began)


def main() -> int:
    results = Results(arguments(__doc__, []), "workstation")
    run = [os.environ["GPUSHARE"], "run", "--memory=1Gi", "--"]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as os.environ["GPUSHARE_TMPDIR"]:
        began = time.time()
        with subprocess.Popen([*run, "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
            assert first.stdout and first.stdout.readline()
            results.facts["first run, ms"] = round(1000 * (time.time() - began))
            pairs = [(times(CLOCK), times(run + CLOCK)) for _ in range(ROUNDS)]
    start, whole = ([ours[at] - bare[at] for bare, ours in pairs] for at in (0, 1))
    results.facts["later, ms"] = {"slowest start": round(max(start), 1), "exit": round(statistics.median(whole), 1)}
    print(results.facts)
    results.targets.append(
        Target("ms by which a run starts later than the bare command", statistics.median(start), most=50)
    )
    return results.finish()


sys.exit(main())
