"""The library of cuda-hook/: a process does as the node says, and goes on by itself if the node says nothing."""

import re
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from sandbox import BUILT

HOOK = BUILT / "libgpushare_cuda_hook.so"
# A timer keeps interrupting the wait, as a profiler's does.
START_CUDA = """
import ctypes, signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
libc = ctypes.CDLL(None)
libc.getenv.restype = ctypes.c_char_p
print(ctypes.CDLL("libcuda.so.1").cuInit(0), libc.getenv(b"CUDA_MPS_PIPE_DIRECTORY").decode())
signal.setitimer(signal.ITIMER_REAL, 0)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_INJECTION64_PATH", str(HOOK))
    monkeypatch.setenv("GPUSHARE_START_SOCKET", str(tmp_path / "s"))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", "/own")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return lambda: subprocess.Popen([sys.executable, "-c", START_CUDA], **pipes)


@pytest.fixture
def asking(start, tmp_path):
    @contextmanager
    def ask():
        with socket.socket(socket.AF_UNIX) as node:
            node.settimeout(60)
            node.bind(str(tmp_path / "s"))
            node.listen()
            with start() as process, node.accept()[0] as connection:
                yield process, connection

    return ask


def test_the_library_needs_only_glibc_2_17_and_exports_one_function():
    def read(option):
        return subprocess.check_output(["readelf", "--wide", option, HOOK], text=True)

    assert re.findall(r"NEEDED.*\[(.*)\]", read("--dynamic")) == ["libc.so.6"]
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", read("--dyn-syms"))) <= 17
    defined = [line for line in read("--dyn-syms").splitlines() if re.match(r" *\d+:", line) and " UND" not in line]
    assert [line.split()[-1] for line in defined] == ["InitializeInjection"]


def test_a_process_waits_for_as_long_as_the_node_says_so(asking):
    with asking() as (process, connection):
        for _ in range(10):
            connection.send(b"w")
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
        connection.send(b"g")
        assert process.communicate(timeout=60) == ("0 /own\n", "")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (b"wlthe reason\n", ("0 /run/gpushare/no-mps\n", "the reason\n")),
        (b"an answer of a later release", ("0 /own\n", "")),
        (b"", ("0 /own\n", "")),
    ],
)
def test_a_process_leaves_mps_only_when_told_to(asking, answer, expected):
    with asking() as (process, connection):
        connection.send(answer)
        assert process.communicate(timeout=60) == expected


def test_without_the_nodes_socket_a_process_starts_as_usual(start):
    assert start().communicate(timeout=60) == ("0 /own\n", "")


def test_a_process_asks_again_if_the_node_goes_away_and_gives_up_in_the_end(start, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSHARE_START_RETRY_SECONDS", "1")
    assert start().communicate(timeout=60) == ("0 /own\n", "")

    monkeypatch.setenv("GPUSHARE_START_RETRY_SECONDS", "600")
    with start() as process, socket.socket(socket.AF_UNIX) as node:
        node.settimeout(60)
        node.bind(str(tmp_path / "s"))
        node.listen()
        for answer in (b"", b"w", b"lback\n"):
            with node.accept()[0] as connection:
                connection.send(answer)
        assert process.communicate(timeout=60) == ("0 /run/gpushare/no-mps\n", "back\n")
