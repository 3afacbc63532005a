"""A local user with no privileges, and the processes that it starts."""

import json
import os
import signal
import subprocess
import textwrap
import threading
from pathlib import Path

from harness import wait_for
from harness.waiting import TIMEOUT

PYTHON = "/usr/bin/python3"
# The simulated driver's folder, or a real one's if it is not among the system's files.
DRIVER = Path("/run/nvidia/driver" if os.path.exists("/run/nvidia/driver") else "/usr/local/nvidia")


def python(code):
    """A command that runs `code`, with all of e2e/programs/snippet.py at hand."""
    return [PYTHON, "-u", "-c", f"from snippet import *\n{textwrap.dedent(code)}"]


class Process(subprocess.Popen):
    """It is killed at the tests' deadline, so that no read from it waits for ever."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.deadline = threading.Timer(TIMEOUT, self.kill)
        self.deadline.start()

    def report(self):
        """The next line that the program has passed to `report`."""
        line = self.stdout.readline()
        assert line, f"it exited with {self.wait()}: {self.stderr.read()}"
        return json.loads(line)

    def finish(self):
        """Its exit status, and the rest of its two outputs."""
        output, errors = self.communicate(timeout=TIMEOUT)
        return self.returncode, output, errors


class User:
    """At the end of a test, none of its processes may be left, nor gpushare's folder."""

    def __init__(self, uid, installed, tmp):
        self.uid, self.started = uid, []
        self.state = tmp / f"gpushare-{uid}"
        self.options = {"user": uid, "group": uid, "extra_groups": [], "cwd": tmp, "text": True}
        self.env = {
            "PATH": f"{installed}:{DRIVER}/bin:{os.defpath}",
            "LD_LIBRARY_PATH": f"{DRIVER}/lib64",
            "PYTHONPATH": str(installed),
            "GPUSHARE_TMPDIR": str(tmp),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.deadline.cancel()
            process.kill()
            process.wait()
        self.wait_until_nothing_is_left()

    def start(self, *command, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = pipes | {"start_new_session": True} | self.options | options
        self.started.append(Process([str(word) for word in command], env=self.env | (env or {}), **options))
        return self.started[-1]

    def run(self, flags, command, **options):
        return self.start("gpushare", "run", *flags.split(), "--", *command, **options)

    def view(self, name):
        _, output, errors = self.start("gpushare", name, "-o", "json").finish()
        assert errors == ""
        return json.loads(output)

    def processes(self):
        """The name of each of the user's living processes, by PID."""
        found = {}
        for status in Path("/proc").glob("[0-9]*/status"):
            try:
                fields = dict(line.split(":\t", 1) for line in status.read_text().splitlines() if ":\t" in line)
            except OSError:
                continue
            if int(fields["Uid"].split()[0]) == self.uid and not fields["State"].startswith("Z"):
                found[int(status.parent.name)] = fields["Name"]
        return found

    def named(self, name):
        return [pid for pid, own in self.processes().items() if own == name]

    def kill(self, name):
        [pid] = self.named(name)
        os.kill(pid, signal.SIGKILL)

    def wait_until_only(self, count, name):
        wait_for(lambda: len(self.named(name)) == count, f"{count} processes named {name}")

    def wait_until_nothing_is_left(self):
        def is_clean():
            assert (self.processes(), self.state.exists()) == ({}, False)
            return True

        wait_for(is_clean, "the user's processes and gpushare's folder to go")
