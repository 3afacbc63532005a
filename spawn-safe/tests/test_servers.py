"""The real gunicorn and Celery, which fork by themselves."""

import contextlib
import socket

import pytest
from sandbox import DEADLINE, RESTARTED, eventually, line_of, our_lines
from test_repairs import ASKS

SERVICE = """
def app(environment, respond):
    respond("200 OK", [])
    return [gpu(b"answer")]
"""
TASKS = """
import celery
folders = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), "queue")
app = celery.Celery("tasks", broker="filesystem://")
app.conf.broker_transport_options = {**folders, "polling_interval": 0.05}
@app.task
def work(name):
    outcome = "failed"
    try:
        outcome = gpu("done") if name.startswith("gpu") else "done"
    finally:
        open(f"{name}.{outcome}", "w").close()
"""


@contextlib.contextmanager
def gunicorn(own, workers):
    options = ["--preload", f"--workers={workers}", f"--timeout={DEADLINE}", "--bind=unix:socket"]
    command = [own.python, "-m", "gunicorn", *options, "service:app"]
    log = own.folder / "log"
    with log.open("w") as output, own.started(*command, variables={"HOME": str(own.folder)}, stderr=output):
        eventually(lambda: log.read_text().count("Booting worker") == workers)
        yield log


def request(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(DEADLINE)
        client.connect(str(path))
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return client.makefile("rb").read()


@pytest.mark.parametrize("at_import", ["available()", "gpu()"])
def test_gunicorn_with_preload(own, at_import):
    source = own.write("service.py", ASKS + at_import + SERVICE, prelude=True)
    with gunicorn(own, 2) as log:
        if at_import == "gpu()":
            (line,) = our_lines(log.read_text())
            assert line_of(source, "cuInit") in line
            assert "Remove --preload" in line
        else:
            assert all(request(own.folder / "socket").endswith(b"answer") for _ in range(10))
            assert our_lines(log.read_text()) == []


def test_a_gunicorn_worker_may_start_cuda_and_children_of_its_own(own):
    service = """
        def app(environment, respond):
            respond("200 OK", [])
            with mp.Pool(gpu(1)) as pool:
                answer = pool.map(gpu, [b"answer"])
                pool.close(), pool.join()
            return answer
    """
    own.write("service.py", service, prelude=True)
    with gunicorn(own, 1) as log:
        assert request(own.folder / "socket").endswith(b"answer")
        assert [RESTARTED in line for line in our_lines(log.read_text())] == [True]


@pytest.mark.parametrize(("at_import", "on_gpu"), [("available()", "done"), ("gpu()", "failed")])
def test_celery_with_prefork(own, at_import, on_gpu):
    source = own.write("tasks.py", ASKS + at_import + TASKS, prelude=True)
    (own.folder / "queue").mkdir()
    names = [f"{kind}{index}" for kind in ("gpu", "cpu") for index in range(4)]
    own.output(f"import tasks; [tasks.work.delay(name) for name in {names}]")
    options = ["--concurrency", "2", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    command = [own.python, "-m", "celery", "-A", "tasks", "worker", *options]
    log = own.folder / "log"
    with log.open("w") as output, own.started(*command, stdout=output, stderr=output):
        eventually(lambda: len(list(own.folder.glob("?pu?.*"))) == 8)
    outcomes = {path.stem: path.suffix[1:] for path in own.folder.glob("?pu?.*")}
    assert outcomes == {name: on_gpu if name.startswith("gpu") else "done" for name in names}
    said = our_lines(log.read_text())
    assert bool(said) == (on_gpu == "failed")
    assert all(line_of(source, "cuInit") in line and "--pool=threads" in line for line in said)
