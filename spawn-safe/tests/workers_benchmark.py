"""What spawn safety costs CPU workers after CUDA has started: workers_benchmark.py LIBRARY [CASE...]

It needs a CUDA driver, real or simulated, and PyTorch. Runs under `Auto` and `Never` take turns, and the best
of each are compared. Exits with 1 if a ratio is over the target.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

from sandbox import PRELUDE

ROUNDS = int(os.environ.get("GPUSHARE_ROUNDS", 7))
TARGET = 1.1
WORK = """
import time, zlib
from concurrent.futures import ProcessPoolExecutor
def square(x): return x * x
def branching(x): return gpu(x) if zlib.adler32(b"") == 0 else x * x
def pool(task):
    with mp.Pool(2) as workers:
        workers.map(task, range(20_000), 1)
def executor(task):
    with ProcessPoolExecutor(2) as workers:
        list(workers.map(task, range(5_000)))
def loader(task, epochs, rows):
    class Rows(torch.utils.data.Dataset):
        def __len__(self): return rows
        def __getitem__(self, index): return torch.tensor([task(index)])
    for _ in range(epochs):
        list(torch.utils.data.DataLoader(Rows(), batch_size=4, num_workers=2))
if "loader" in sys.argv[1]:
    import torch
gpu()
began = time.perf_counter()
eval(sys.argv[1])
print(time.perf_counter() - began)
"""
CASES = {
    "pool": "pool(square)",
    "pool-with-branch": "pool(branching)",
    "executor": "executor(square)",
    "executor-with-branch": "executor(branching)",
    "loader": "loader(square, 20, 8)",
    "loader-with-branch": "loader(branching, 20, 8)",
    "long-loader-with-branch": "loader(branching, 1, 4000)",
}


def seconds(program: str, library: str, mode: str, call: str) -> float:
    environment = {**os.environ, "LD_PRELOAD": library, "GPUSHARE_PYTHON_SPAWN": mode}
    return float(subprocess.check_output([sys.executable, program, call], env=environment))


def main() -> None:
    library, *names = sys.argv[1:]
    ratios = []
    with tempfile.NamedTemporaryFile("w", suffix=".py") as program:
        program.write(PRELUDE + WORK)
        program.flush()
        for name in names or CASES:
            turns = [
                [seconds(program.name, library, mode, CASES[name]) for mode in ("never", "auto")] for _ in range(ROUNDS)
            ]
            never, auto = map(min, zip(*turns))
            ratios.append(auto / never)
            print(
                f"{name}: {never:.3f} s under Never, {auto:.3f} s under Auto: {ratios[-1]:.2f} (target {TARGET})",
                flush=True,
            )
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
