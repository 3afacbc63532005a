"""Frameworks give right answers with lean kernels and busy time on, during a burst, and kept to a burst's limit.

test_compute_caps.py checks many more products, under every cap.
"""

import json
import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.cluster(exclusive=True)

PROGRAMS = Path(__file__).parent / "programs"
FILES = ["every_framework.py", "frameworks.py", "triton_kernel.py", "products.cu", "ordering.cu", "matrix_products.py"]
WITH_CUBLAS = ["eager", "graph", "profiled", "compiled", "jax", "cupy", "triton", "generation", "products.cu"]
EVERY = [*WITH_CUBLAS, "ordering.cu"]
TOLERANCE = 0.005


@pytest.fixture
def start(ns, machine_python, real):
    """start(name, arguments, env, **share) runs one of the programs in a share of its own."""
    if not real:
        pytest.skip("cuBLAS needs a real driver")
    files = ns.files("programs", {name: (PROGRAMS / name).read_text() for name in FILES})

    def make(name, arguments, env=None, memory="24Gi", **share):
        ns.share(name, memory=memory, **share)
        env = {
            "OMP_NUM_THREADS": 2,
            "PYTHONPATH": os.environ.get("GPUSHARE_POD_PYTHONPATH", ""),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            # Triton would ask ldconfig, and the image has no cache for it.
            "TRITON_LIBCUDA_PATH": "/usr/local/nvidia/lib64",
            **(env or {}),
        }
        code = f"os.chdir('/mnt'); os.execv(sys.executable, [sys.executable, *{arguments}])"
        main = {"volumeMounts": [{"name": "programs", "mountPath": "/mnt"}]}
        return machine_python(name, code, share=name, env=env, main=main, volumes=[files])

    return make


def check(pod, figures):
    """Returns the number of SMs that a kernel of ordering.cu ran on."""
    reports = pod.wait_phase("Succeeded").report()
    errors = {name: json.loads(report["output"]) for name, report in reports.items() if not report["code"]}
    figures(**{pod.name: {name: max(each) for name, each in errors.items()}})
    assert {name: report["errors"] for name, report in reports.items() if report["code"]} == {}
    assert all(error < TOLERANCE for each in errors.values() for error in each), errors
    assert not any(errors["products.cu"] + errors["ordering.cu"])
    assert [name for name, report in reports.items() if report["lean"]] == WITH_CUBLAS
    assert {target for report in reports.values() for target in report["lean"]} == {8, 16, 32}
    return max(map(int, reports["ordering.cu"]["errors"].split()))


def test_frameworks_are_right_during_a_burst(start, figures):
    """All of them are in one container, so that none is another's neighbour."""
    assert check(start("alone", ["every_framework.py", *EVERY], computeBurst=True), figures) == 132


def test_frameworks_are_right_by_default_and_within_a_bursts_limit(ns, start, figures):
    ns.share("neighbour", memory="1Gi")
    ns.pod("neighbour", "Gpu(); report(); idle()", share="neighbour", env={"GPUSHARE_BUSY_TIME": "off"}).report()
    default = start("default", ["every_framework.py", *EVERY])
    confined = start("confined", ["every_framework.py", *EVERY], computeBurst=True, computeLimitPercent=43)
    off = start("off", ["every_framework.py", "eager"], {"GPUSHARE_LEAN_KERNELS": "off"}, memory="4Gi")
    check(default, figures)
    assert check(confined, figures) == 56
    assert not confined.events("ComputeLimitExceeded")
    assert off.wait_phase("Succeeded").report()["eager"]["lean"] == []


def test_products_are_right_within_limits_that_would_be_wrong_as_caps(ns, start, figures):
    ns.share("neighbour", memory="1Gi")
    ns.pod("neighbour", "Gpu(); report(); idle()", share="neighbour", env={"GPUSHARE_BUSY_TIME": "off"}).report()
    limits = [1, 16, 20, 30, 43, 50, 60, 76, 85, 99]
    options = {"memory": "4Gi", "computeBurst": True}
    pods = [start(f"limit-{n}", ["matrix_products.py"], computeLimitPercent=n, **options) for n in limits]
    reports = {pod.name: pod.wait_phase("Succeeded").report() for pod in pods}
    figures(unconfined=[pod.name for pod in pods if pod.events("ComputeLimitExceeded")])
    assert {name: report["wrong"][:3] for name, report in reports.items() if report["wrong"]} == {}
    assert {report["multiprocessors"] for report in reports.values()} == {132}
