"""A folder in which to run programs with and without spawn safety."""

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug"
DEADLINE = int(os.environ.get("GPUSHARE_TIMEOUT", 120))
LEAN_KERNELS = {"CUDA_INJECTION64_PATH": str(BUILT / "libgpushare_cuda_hook.so"), "GPUSHARE_LEAN_KERNELS": "on"}

RESTARTED = "was restarted in a new interpreter"
VERBOSE = re.compile(r"gpushare: (answered |sized |skipped |\S+ (is spawned|stays forked): ).*\n")
# What every program begins with. `gpu` does real work, and returns its argument.
PRELUDE = """\
import ctypes, multiprocessing as mp, os, sys
def gpu(value=None):
    driver, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    error = driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    error = error or driver.cuCtxSetCurrent(context) or driver.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(8))
    if error:
        raise RuntimeError(f"CUDA error {error}")
    return value
"""


def install(folder):
    """Lays out the folder as a pod has it, and returns the library."""
    built = BUILT / "libgpushare_preload.so"
    shutil.copytree(ROOT / "spawn-safe/python", folder / "python", ignore=shutil.ignore_patterns("__pycache__"))
    return Path(shutil.copy(built, folder))


@functools.lru_cache
def version_of(python):
    return tuple(map(int, subprocess.check_output([python, "-c", "import sys; print(*sys.version_info[:2])"]).split()))


class Sandbox:
    def __init__(self, python, library, folder):
        self.python, self.library, self.folder = python, library, folder
        self.version = version_of(python)

    def write(self, name, text, prelude=False):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PRELUDE * prelude + textwrap.dedent(text))
        return path

    def environment(self, mode="auto", **variables):
        """A mode of None is a container without gpushare's library."""
        inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        ours = {"LD_PRELOAD": str(self.library), "GPUSHARE_PYTHON_SPAWN": mode} if mode else {}
        return {**inherited, **ours, **variables}

    @contextlib.contextmanager
    def started(self, *command, mode="auto", variables=None, **options):
        environment = self.environment(mode, **(variables or {}))
        with subprocess.Popen(
            command, cwd=self.folder, env=environment, text=True, start_new_session=True, **options
        ) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def command(self, *command, mode="auto", stdin="", hooks_may_fail=False, **variables):
        """A hook that raises is silent for users, but shows in the verbose log. Here it fails the test."""
        wants_log = "GPUSHARE_PYTHON_VERBOSE" in variables
        variables["GPUSHARE_PYTHON_VERBOSE"] = "1"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.started(*command, mode=mode, variables=variables, **pipes) as process:
            output, errors = process.communicate(stdin, DEADLINE)
        assert hooks_may_fail or "gpushare: skipped" not in errors, errors
        errors = errors if wants_log else VERBOSE.sub("", errors)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def run(self, program, *arguments, **options):
        self.write("app.py", program, prelude=True)
        return self.command(self.python, "app.py", *arguments, **options)

    def output(self, program, *arguments, **options):
        return quiet(self.run(program, *arguments, **options))


def with_lean_kernels(box, *command, gpus="16:H200", **variables):
    """The output of a command that runs on simulated GPUs of its own, with the CUDA hook and the shim."""
    variables = {"SIMULATED_GPU": str(BUILT / "simulated-gpu"), **LEAN_KERNELS, **variables}
    return quiet(box.command(ROOT / "e2e/simulated-driver/with-gpus", "--gpus", gpus, *command, **variables))


def quiet(result):
    """The output of a run that succeeded with nothing on standard error but the news of a restart."""
    errors = [line for line in result.stderr.splitlines() if RESTARTED not in line]
    assert (result.returncode, errors) == (0, []), result.stdout + result.stderr
    return result.stdout.strip()


def eventually(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def our_lines(text):
    return [line for line in text.splitlines() if line.startswith("gpushare: ")]


def line_of(path, text):
    """As our messages name a place."""
    number = next(number for number, line in enumerate(path.read_text().splitlines(), 1) if text in line)
    return f"{path.name}:{number}"
