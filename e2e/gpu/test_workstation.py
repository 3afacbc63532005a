"""`gpushare run` on a real GPU: as an ordinary user, from the wheel, outside the checkout."""

import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest
from test_python import PRODUCER_WARNING, PROGRAMS, RESTARTED
from test_sharing import GRINDER, SECONDS, SHARE_MIB
from users import PYTHON, User, python

from harness import ROOT, run
from harness.machine import TOOLKIT

# With the chart, the GPU would have another MPS daemon.
pytestmark = pytest.mark.cluster(install=False, exclusive=True)

SEEDS = {
    "two_models.py": "exit codes [0, 0]",
    "loader_workers.py collate": "rows 64",
    "loader_workers.py model": "rows 64",
    "overlapping_kernels.py processes 4": " s\n",
    "overlapping_kernels.py threads 4": " s\n",
}


@pytest.fixture(scope="module")
def installed():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        wheels = ["--no-index", "--find-links", os.environ["GPUSHARE_WHEELS"]]
        run(sys.executable, "-m", "pip", "install", "--target", f"{name}/site", *wheels, "gpushare")
        os.symlink("site/bin/gpushare", f"{name}/gpushare")
        for programs in (ROOT / "e2e/programs", PROGRAMS / "seeds"):
            shutil.copytree(programs, name, dirs_exist_ok=True)
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def user(installed):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o1777)
        with User(4001, installed, Path(name)) as user:
            user.env = TOOLKIT | user.env | {"HOME": name, "USER": "tenant", "OMP_NUM_THREADS": "4"}
            yield user
        assert [path.name for path in Path("/dev/shm").iterdir() if path.stat().st_uid == user.uid] == []


def test_the_seed_programs_run_unmodified(user, installed, real, figures):
    if not real:
        pytest.skip("PyTorch needs a real driver")
    runs = {command: user.run("", [sys.executable, *command.split()], cwd=installed) for command in SEEDS}
    for command, expected in SEEDS.items():
        status, output, errors = runs[command].finish()
        assert status == 0 and expected in output and PRODUCER_WARNING not in errors, (command, output, errors)
        assert errors.count("gpushare: ") == errors.count(RESTARTED), errors
        figures(**{command: output.splitlines()[-1]})


def test_four_runs_do_three_times_the_work_and_get_no_more_than_their_share(user, figures, real):
    def grind(name, *prefix):
        stop = user.options["cwd"] / name
        env = {"ROUNDS": "2000000" if real else "20", "SHARE_MIB": str(SHARE_MIB)}
        four = [user.start(*prefix, *python(GRINDER.replace("/tmp/stop", str(stop))), env=env) for _ in range(4)]
        seen = [process.report() for process in four]
        began = time.time()
        time.sleep(SECONDS)
        stop.touch()
        results = [process.report() for process in four]
        assert [result["right"] for result in results] == [True] * 4
        assert [process.finish() for process in four] == [(0, "", "")] * 4
        return seen, sum(began <= end < began + SECONDS for result in results for end in result["ends"])

    seen_alone, in_turns = grind("in-turns")
    seen, together = grind("together", "gpushare", "run", f"--memory={SHARE_MIB}Mi", "--gpu=0", "--")
    figures(kernels_with_gpushare=together, kernels_without=in_turns, ratio=round(together / in_turns, 2))
    assert [(one["mps"], one["within_share"], one["beyond_share"]) for one in seen] == [(True, True, False)] * 4
    assert [one["mps"] for one in seen_alone] == [False] * 4
    assert not real or together >= 3 * in_turns


def test_twenty_runs_killed_in_mid_kernel_fail_no_request_of_a_neighbour(user, figures):
    neighbour = user.run("--gpu 0 --memory 2Gi", [PYTHON, "-m", "serve", "--kernel-seconds=0.01"])
    neighbour.report()
    neighbour.deadline.cancel()
    for kill in (os.kill, os.killpg) * 10:
        victim = user.run("--gpu 0 --memory 1Gi", python("Gpu().launch_long(1); report(); idle()"))
        victim.report()
        kill(victim.pid, signal.SIGKILL)
        victim.finish()
    user.wait_until_only(1, "gpu-supervisor")
    neighbour.terminate()
    status, output, errors = neighbour.finish()
    figures(neighbour=output.splitlines()[-1])
    assert (status, errors) == (0, "") and "failed" not in output
