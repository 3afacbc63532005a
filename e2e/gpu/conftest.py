"""Scenarios for a real GPU, run by `cargo xtask gpu`. They have the fixtures of e2e/scenarios, and these."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness import MachinePython
from harness.fixtures import *  # noqa: F403
from harness.grouping import *  # noqa: F403

OUT = Path(os.environ.get("GPUSHARE_OUT", "."))


def _output(command):
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=30)
    return done.stdout.strip()


@pytest.fixture(scope="session")
def real():
    """False in a rehearsal against the simulated driver, which has no speed and cannot run a framework's kernels."""
    return os.environ.get("GPUSHARE_GPUS") == "real"


@pytest.fixture
def figures(request, real):
    """figures(name=value, ...) records measurements under the test's name in figures.json, at once."""

    def record(**measured):
        file = OUT / "figures.json"
        recorded = json.loads(file.read_text()) if file.exists() else {}
        query = "nvidia-smi --query-gpu=name,driver_version --format=csv,noheader"
        recorded["gpu"] = _output(query) if real else "simulated"
        recorded.setdefault(request.node.name, {}).update(measured)
        file.write_text(json.dumps(recorded, indent=2) + "\n")
        request.node.user_properties += measured.items()

    return record


@pytest.fixture
def machine_python(api, ns):
    """Makes pods that run this machine's Python, with its PyTorch and the rest: machine_python(name, code, ...)."""
    return MachinePython(ns)


def pytest_runtest_logreport(report):
    """Reports a failure at once, in a file too: a run that is cut off never reaches pytest's summary."""
    if report.when == "call" and report.user_properties:
        print(f"\n{dict(report.user_properties)}")
    if report.failed:
        print(f"\n{report.longreprtext[-1500:]}")
        probes = ["nvidia-smi", "ps -eo pid,uid,stat,args | cut -c-200", "dmesg | tail -n 20", "ls -l /dev/nvidia*"]
        sections = [*report.sections, *((probe, _output(probe)) for probe in probes)]
        with open(OUT / "failures.log", "a") as file:
            file.write(f"======== {report.nodeid}\n{report.longreprtext}\n")
            file.writelines(f"======== {title}\n{text}\n" for title, text in sections)
