"""How much the library and the package add to the start of a program: startup_benchmark.py LIBRARY PYTHON...

`cargo xtask bench spawn-safe` runs it, on the folder that a pod has. Starts with and without them take turns, and the
medians of their CPU time are compared. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import os
import statistics
import sys

ROUNDS = 100
PYTHON_TARGET_MS = 5
OTHER_TARGET_MS = 1


def milliseconds(command: list[str], environment: dict[str, str]) -> float:
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, environment), 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return (usage.ru_utime + usage.ru_stime) * 1000


def meets(target: float, command: list[str], library: str) -> bool:
    # In a pod the package's folder is read-only.
    plain = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    ours = {**plain, "LD_PRELOAD": library, "GPUSHARE_PYTHON_SPAWN": "auto"}
    rounds = [(milliseconds(command, plain), milliseconds(command, ours)) for _ in range(ROUNDS)]
    without, with_us = map(statistics.median, zip(*rounds))
    print(f"{command[0]}: {without:.2f} ms without, {with_us:.2f} ms with: {with_us - without:+.2f} (target {target})")
    return bool(with_us - without <= target)


def main() -> None:
    library, *pythons = sys.argv[1:]
    met = [meets(OTHER_TARGET_MS, ["true"], library)]
    met += [meets(PYTHON_TARGET_MS, [python, "-c", ""], library) for python in pythons]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
