"""Unmodified PyTorch, Numba, CuPy and JAX programs that fork around CUDA, in share pods. They are in programs/."""

import json
import os
import re
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
PRODUCER_WARNING = "Producer process has been terminated"
TABLE = "[[0, 0], [1, 2], [2, 4], [3, 6]]"
RESTARTED = "was restarted in a new interpreter"
EXPLAINED = "gpushare: CUDA was started at /mnt/"
BAD_FORK = "Cannot re-initialize CUDA in forked subprocess"

# Runs its commands one after another, and reports on each.
RUNNER = """
    import subprocess
    for command in json.loads(os.environ["COMMANDS"]):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([sys.executable, *command.split()], cwd="/mnt", **options)
        report(command=command, code=done.returncode, output=done.stdout[-6000:])
"""

# One pod for each dictionary: its commands, and what each must print. Together they keep under MPS's 48 contexts.
WORK = [
    {"two_models.py": "exit codes [0, 0]"},
    {"cuda_dataset.py": "same True\nbytes held 0"},
    {"loader_workers.py collate": "rows 64", "loader_workers.py plain": "rows 64"},
    {"loader_workers.py model": "rows 64", "pool.py torch works": TABLE},
    {"tensor_tasks.py": "[1.0, 3.0, 5.0, 7.0]\nMiB held 0", "pool.py torch asks": TABLE},
    {"pool.py numba works": TABLE, "pool.py cupy works": TABLE, "pool.py jax works": TABLE},
    {f"raw_fork.py {framework} asks": "[3, 6]" for framework in ("torch", "numba", "cupy")},
    {f"raw_fork.py {framework} works": EXPLAINED for framework in ("torch", "numba", "cupy")},
    {f"sizing.py {framework}": '"value": 1.0, "refused": true' for framework in ("jax", "cupy", "torch")},
]
# Each prints PASS. Those that begin with `works` also pass without us, and must stay plain forks.
CASES = sorted(path.name for path in (PROGRAMS / "cases").glob("*.py"))
LATE = [f"late_need.py {kind}" for kind in ("torch", "cupy", "numba", "loader", "server", "view", "datasets")]
FAIL_WITH_NEVER = [
    {"two_models.py": "exit codes [1, 1]"},
    {"loader_workers.py collate": BAD_FORK, "pool.py torch asks": BAD_FORK, "cuda_dataset.py": "initialization error"},
    {"pool.py numba works": "CUDA initialized before forking", "pool.py cupy works": "initialization error"},
]


@pytest.fixture
def start(ns, machine_python, real):
    """start(name, share, commands) makes a pod, and returns a function that waits for its reports, by command."""
    if not real:
        pytest.skip("the frameworks need a real driver")
    files = ns.files("programs", {path.name: path.read_text() for path in PROGRAMS.rglob("*.py")})
    ns.share("auto", memory="4Gi")
    ns.share("strict", memory="4Gi", pythonSpawn="Strict")
    ns.share("never", memory="4Gi", pythonSpawn="Never")

    def make(name, share, commands):
        env = {"COMMANDS": json.dumps(list(commands)), "OMP_NUM_THREADS": 2, "PYTHONUNBUFFERED": 1}
        env["PYTHONPATH"] = os.environ.get("GPUSHARE_POD_PYTHONPATH", "")
        main = {"volumeMounts": [{"name": "programs", "mountPath": "/mnt"}]}
        pod = machine_python(name, RUNNER, share=share, env=env, main=main, volumes=[files])
        return lambda: {each["command"]: each for each in pod.wait_phase("Succeeded").reports()}

    return make


def seconds(report):
    assert report["code"] == 0, report["output"]
    return float(re.search(r"([\d.]+) s$", report["output"], re.MULTILINE)[1])


def test_programs_work_with_auto_and_fail_with_never(start, figures):
    plans = [*(("auto", plan) for plan in WORK), *(("never", plan) for plan in FAIL_WITH_NEVER)]
    pods = [start(f"{share}-{index}", share, plan) for index, (share, plan) in enumerate(plans)]
    racing = start("racing", "never", ["overlapping_kernels.py threads 4"])
    wrong, limits = [], {}
    for (share, plan), reports in zip(plans, pods, strict=True):
        for command, report in reports().items():
            output = report["output"]
            as_expected = plan[command] in output and (report["code"] == 0) == (share == "auto")
            complaints = output.count("gpushare: ") - output.count(RESTARTED)
            noisy = PRODUCER_WARNING in output or complaints != (plan[command] == EXPLAINED)
            if not as_expected or noisy:
                wrong.append(f"{command} with {share} ended with {report['code']}:\n{output}")
            elif command in ("sizing.py jax", "sizing.py cupy"):
                limits[command.split()[1]] = int(re.search(r'"limit_mib": (\d+)', output)[1])
    # Whether the threads lose their race is chance, so it is only recorded.
    figures(limits_mib=limits, threads_fail_with_never=all(report["code"] for report in racing().values()))
    assert not wrong, "\n".join(wrong)
    assert all(3200 < limit <= 4096 - 640 for limit in limits.values())


@pytest.mark.parametrize("share", ["auto", "strict"])
def test_children_get_right_answers_and_only_those_that_need_the_gpu_are_restarted(start, share):
    """It needs multiprocess, datasets and transformers: in the machine's Python, or on GPUSHARE_POD_PYTHONPATH."""
    commands = [*CASES, *LATE, *["late_need.py jax"] * (share == "auto")]
    pods = [start(f"case-{index}", share, [command]) for index, command in enumerate(commands)]
    wrong = []
    for command, report in (item for reports in pods for item in reports().items()):
        output = report["output"]
        stays_a_fork = command.startswith(("works", "fails_capability", "fails_garbage"))
        if (
            report["code"]
            or "PASS" not in output
            or PRODUCER_WARNING in output
            or (RESTARTED in output) == stays_a_fork
        ):
            wrong.append(f"{command} ended with {report['code']}:\n{output}")
    assert not wrong, "\n".join(wrong)


def test_four_processes_or_threads_take_little_longer_than_one(start, figures):
    commands = [f"overlapping_kernels.py {kind}" for kind in ("processes 1", "processes 4", "threads 4")]
    one, processes, threads = map(seconds, start("overlap", "auto", commands)().values())
    figures(one=one, four_processes=processes, four_threads=threads)
    assert max(processes, threads) <= 1.3 * one


def test_workers_for_the_cpu_see_the_same_and_take_as_long(start, figures):
    times = {"auto": [], "never": []}
    for turn, share in enumerate(["auto", "never", "never", "auto"]):
        report = start(f"{share}-{turn}", share, ["cpu_dataset.py"])()["cpu_dataset.py"]
        assert "[30.0, 110.0]" in report["output"]
        times[share].append(seconds(report))
    figures(**times)
    assert min(times["auto"]) <= 1.1 * min(times["never"])
