"""Wrappers for the three interfaces of a driver: CUDA processes, the MPS daemon and NVML."""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
TIMEOUT_SECONDS = 30
PIDFD_GETFD = 438


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


@dataclass(frozen=True)
class Error:
    code: int


class Client:
    """A process of remote.py. Calling it with an expression gives the value, or an Error."""

    def __init__(self, environment):
        environment = environment | {"PYTHONPATH": str(HERE.parent / "programs"), "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-S", HERE / "remote.py"]
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.pid = self.process.pid

    def __call__(self, expression):
        self.send(expression)
        return self.receive()

    def send(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def answers_within(self, seconds):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def receive(self):
        assert self.answers_within(TIMEOUT_SECONDS), "the client hangs"
        answer = json.loads(self.process.stdout.readline())
        return Error(answer["error"]) if "error" in answer else answer["value"]

    def start(self):
        identity = self("start()")
        assert not isinstance(identity, Error), identity
        return identity

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def descriptors_held(self):
        """Holds copies of the client's /dev/nvidia* descriptors, as the keeper does."""
        with contextlib.ExitStack() as held:
            process = os.pidfd_open(self.pid)
            held.callback(os.close, process)
            for link in Path(f"/proc/{self.pid}/fd").iterdir():
                if os.readlink(link).startswith("/dev/nvidia"):
                    copy = ctypes.CDLL(None).syscall(PIDFD_GETFD, process, int(link.name), 0)
                    assert copy >= 0
                    held.callback(os.close, copy)
            yield


class Daemon:
    """An MPS control daemon on a pipe folder of its own."""

    def __init__(self, environment, folder, options):
        self.folder = folder
        self.environment = environment | {"CUDA_MPS_PIPE_DIRECTORY": str(folder), "CUDA_MPS_LOG_DIRECTORY": str(folder)}
        self._log = folder / "output"
        with self._log.open("w") as log:
            command = ["nvidia-cuda-mps-control", "-f", *options]
            self.process = subprocess.Popen(command, env=self.environment, stdout=log, start_new_session=True)
        eventually(lambda: (folder / "control").exists() and self.run("get_server_list").returncode == 0)

    def run(self, command, folder=None):
        environment = self.environment | {"CUDA_MPS_PIPE_DIRECTORY": str(folder or self.folder)}
        return subprocess.run(
            ["nvidia-cuda-mps-control"],
            input=command + "\n",
            env=environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )

    def ask(self, command):
        return self.run(command).stdout.strip()

    def server(self):
        return int(self.ask("get_server_list"))

    def status(self):
        return self.ask(f"get_server_status {self.server()}")

    def clients(self):
        return {int(pid) for pid in self.ask(f"get_client_list {self.server()}").split()}

    def log(self):
        return self._log.read_text()

    def stop(self):
        """Kills the daemon and its server, which shares its process group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class _Process(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_uint64), ("instances", ctypes.c_uint * 2))


class _Event(ctypes.Structure):
    _fields_ = (
        ("device", ctypes.c_void_p),
        ("kind", ctypes.c_uint64),
        ("xid", ctypes.c_uint64),
        ("instances", ctypes.c_uint * 2),
    )


class Nvml:
    """NVML, about one GPU."""

    XID_CRITICAL_ERROR = 8
    TIMEOUT = 10

    def __init__(self, root, index=0):
        self.library = ctypes.CDLL(str(root / "lib64/libnvidia-ml.so.1"))
        self.device = ctypes.c_void_p()
        self.call("nvmlInit_v2")
        self.call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(self.device))

    def call(self, function, *arguments):
        assert getattr(self.library, function)(*arguments) == 0, function

    def text(self, function):
        text = ctypes.create_string_buffer(96)
        self.call(function, self.device, text, len(text))
        return text.value.decode()

    def number(self, function):
        number = ctypes.c_uint()
        code = getattr(self.library, function)(self.device, ctypes.byref(number))
        return Error(code) if code else number.value

    def memory_mib(self):
        """Total, reserved, free and used."""
        memory = (ctypes.c_uint64 * 5)(2 << 24 | 40)
        self.call("nvmlDeviceGetMemoryInfo_v2", self.device, memory)
        return [value >> 20 for value in memory[1:]]

    def processes(self, kind="Compute"):
        """MiB by PID; the other kind is MPSCompute."""
        processes, count = (_Process * 128)(), ctypes.c_uint(128)
        self.call(f"nvmlDeviceGet{kind}RunningProcesses_v3", self.device, ctypes.byref(count), processes)
        return {process.pid: process.bytes >> 20 for process in processes[: count.value]}

    @contextlib.contextmanager
    def xids(self):
        """Gives a function that waits so many seconds for the next Xid."""
        events, event = ctypes.c_void_p(), _Event()
        self.call("nvmlEventSetCreate", ctypes.byref(events))
        self.call("nvmlDeviceRegisterEvents", self.device, ctypes.c_uint64(self.XID_CRITICAL_ERROR), events)

        def wait(seconds=TIMEOUT_SECONDS):
            code = self.library.nvmlEventSetWait_v2(events, ctypes.byref(event), int(seconds * 1000))
            assert code in (0, self.TIMEOUT)
            return None if code else event.xid

        yield wait
        self.call("nvmlEventSetFree", events)
