"""Real pool libraries, servers and tools, with the simulated driver for CUDA."""

import contextlib
import os
import sys

import pytest
from sandbox import RESTARTED, eventually, our_lines, quiet

SQUARES = "[0, 1, 4, 9]"
POOLS = {
    "multiprocess": "import multiprocess; print(multiprocess.Pool(2).map(square, range(4)))",
    "multiprocess with a lambda": "import multiprocess; print(multiprocess.Pool(1).map(lambda x: square(x), range(4)))",
    "pathos": "from pathos.pools import ProcessPool; print(ProcessPool(2).map(square, range(4)))",
    "joblib": "from joblib import *; print(Parallel(2, 'multiprocessing')(delayed(square)(x) for x in range(4)))",
    "joblib with arguments on the GPU": """
class OnGpu:
    def __init__(self, x): self.x = x
    def __setstate__(self, state): self.x = gpu(state["x"])
def read(value): return value.x ** 2
from joblib import *; print(Parallel(2, 'multiprocessing')(delayed(read)(OnGpu(x)) for x in range(4)))""",
    "tqdm": "from tqdm.contrib.concurrent import process_map; print(process_map(square, range(4), disable=True))",
    "datasets": """
import datasets
datasets.disable_progress_bars()
rows = datasets.Dataset.from_dict({"x": list(range(4))})
print(list(rows.map(lambda row: {"y": square(row["x"])}, num_proc=2)["y"]))""",
}


@pytest.mark.parametrize("mode", ["auto", "strict"])
@pytest.mark.parametrize("pool", POOLS)
def test_a_pool_librarys_workers_use_the_gpu(own, pool, mode):
    program = f"def square(x): return gpu(x * x)\ngpu()\n{POOLS[pool]}"
    result = own.run(program, mode=mode, HOME=str(own.folder))
    assert quiet(result) == SQUARES
    assert result.stderr.count(RESTARTED) == 1


@pytest.mark.parametrize(
    ("use", "advice", "cure"),
    [
        (
            "import pebble\n    with pebble.ProcessPool(2%s) as pool: print(list(pool.map(square, range(4)).result()))",
            'context=multiprocessing.get_context("spawn")',
            ', context=mp.get_context("spawn")',
        ),
        (
            "import mpire\n    with mpire.WorkerPool(2%s) as pool: print(pool.map(square, range(4)))",
            'start_method="spawn"',
            ', start_method="spawn"',
        ),
    ],
    ids=["pebble", "mpire"],
)
def test_where_a_pool_is_not_repaired_the_advice_works(own, use, advice, cure):
    program = f"def square(x): return gpu(x * x)\nif __name__ == '__main__':\n    gpu()\n    {use}"
    failed = own.run(program % "")
    assert "CUDA error 3" in failed.stderr
    assert {advice in line for line in our_lines(failed.stderr)} == {True}
    assert own.output(program % cure) == SQUARES


@pytest.mark.parametrize("lazily", [False, True])
def test_uwsgi_is_told_of_lazy_apps_which_works(own, lazily):
    service = """
        import uwsgi
        gpu()
        def application(environment, respond): pass
        def check():
            try: outcome = gpu("done")
            except RuntimeError: outcome = "failed"
            open(f"{uwsgi.worker_id()}.{outcome}", "w").close()
        uwsgi.post_fork_hook = check() if uwsgi.worker_id() else check
    """
    own.write("service.py", service, prelude=True)
    uwsgi = os.path.join(os.path.dirname(sys.executable), "uwsgi")
    command = [uwsgi, "--master", "--processes=2", "--socket=./socket", "--module=service", *["--lazy-apps"] * lazily]
    log = own.folder / "log"
    with log.open("w") as output, own.started(*command, stdout=output, stderr=output):
        eventually(lambda: len(list(own.folder.glob("[12].*"))) == 2)
    assert {path.suffix for path in own.folder.glob("[12].*")} == {".done" if lazily else ".failed"}
    assert ["--lazy-apps" in line for line in our_lines(log.read_text())] == [True] * (not lazily)


@contextlib.contextmanager
def redis(own):
    server = os.path.join(os.path.dirname(sys.executable), "redis-server")
    with own.started(server, "--port", "0", "--unixsocket", "redis", "--logfile", "redis.log", mode=None):
        eventually((own.folder / "redis").exists)
        yield f"unix://{own.folder}/redis"


def test_rq_is_told_of_its_simple_worker_which_works(own):
    own.write("jobs.py", "gpu()\ndef work(): open(gpu('done'), 'w').close()", prelude=True)
    own.write("settings.py", "import jobs")
    with redis(own) as url:
        enqueue = f"import redis, rq; rq.Queue(connection=redis.from_url({url!r})).enqueue('jobs.work')"
        worker = [own.python, "-m", "rq.cli", "worker", "--burst", "--url", url, "--config", "settings"]
        own.output(enqueue)
        (line,) = our_lines(own.command(*worker).stderr)
        assert not (own.folder / "done").exists()
        own.output(enqueue)
        advice = line.partition("Run RQ with ")[2].partition(",")[0].split()
        assert our_lines(own.command(*worker, *advice).stderr) == []
        assert (own.folder / "done").exists()


SETTINGS = """
import cv2, numpy as np, pandas as pd, sklearn, structlog, torch, tqdm, yaml, zlib
np.seterr(all="raise"), np.set_printoptions(precision=2), pd.set_option("display.precision", 2), cv2.setNumThreads(1)
sklearn.set_config(transform_output="pandas"), tqdm.tqdm.pandas(disable=True)
yaml.add_constructor("!twice", lambda loader, node: 2 * node.value)
structlog.configure(processors=[structlog.processors.JSONRenderer()])
torch.use_deterministic_algorithms(True), torch.set_float32_matmul_precision("high")
def work(number):
    if zlib.adler32(bytes(number)) > 1: gpu()
    structlog.get_logger().info("worked")
    return (np.geterr(), str(np.array([1 / 3])), pd.get_option("display.precision"), cv2.getNumThreads(),
            sklearn.get_config(), pd.Series([1]).progress_apply(str).tolist(), yaml.load("!twice a", yaml.Loader),
            torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision())
if "alone" in sys.argv:
    print(work(0), work(0))
else:
    with mp.Pool(gpu(1)) as pool:
        print(pool.apply(work, [0]), pool.apply(work, [1]))
"""


def test_the_settings_of_common_libraries_hold_in_a_fork_and_after_a_restart(own):
    result = own.run(SETTINGS, mode="strict")
    assert quiet(result) == own.output(SETTINGS, "alone", mode=None)
    assert result.stderr.endswith("may differ from a fork's.\n")


def test_coverage_counts_none_of_our_code(own):
    own.write("small.py", "import ctypes\nimport multiprocessing\nmultiprocessing.Lock()\n")
    quiet(own.command(own.python, "-m", "coverage", "run", "small.py"))
    report = quiet(own.command(own.python, "-m", "coverage", "report"))
    assert report.splitlines()[-1].split() == ["TOTAL", "3", "0", "100%"]
