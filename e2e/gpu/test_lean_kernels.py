"""With lean kernels, frameworks give right answers. test_compute_caps.py checks many more products, under every cap."""

import json
import os
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
FRAMEWORKS = ["eager", "graph", "compiled", "jax", "cupy", "triton", "generation"]
COMMANDS = {name: f"$PYTHON /mnt/frameworks.py {name}" for name in FRAMEWORKS} | {
    "cpp": "/usr/local/cuda/bin/nvcc /mnt/products.cu -o /tmp/products $LINK && /tmp/products"
}
# cuBLASLt's own log shows which calls had the target.
RUNNER = """
    import glob, pathlib, subprocess, nvidia.cu13
    folder = f"{nvidia.cu13.__path__[0]}/lib"
    link = f"-L{folder} -l:libcublas.so.13 -l:libcublasLt.so.13 -Xlinker -rpath={folder}"
    log = {"CUBLASLT_LOG_LEVEL": "2", "CUBLASLT_LOG_FILE": "/tmp/cublas-%i.log"}
    env = os.environ | log | {"PYTHON": sys.executable, "LINK": link}
    done = subprocess.run(os.environ["COMMAND"], shell=True, env=env, capture_output=True, text=True)
    lean = sum(pathlib.Path(file).read_text().count("smCountTarget=16") for file in glob.glob("/tmp/cublas-*.log"))
    report(code=done.returncode, output=done.stdout, errors=done.stderr[-1500:], lean=lean)
"""
TOLERANCE = 0.005


def test_frameworks_are_right_with_lean_kernels_and_the_switch_turns_them_off(ns, machine_python, real, figures):
    if not real:
        pytest.skip("cuBLAS needs a real driver")
    names = ["frameworks.py", "triton_kernel.py", "products.cu"]
    files = ns.files("programs", {name: (PROGRAMS / name).read_text() for name in names})
    ns.share("small", memory="4Gi")

    def start(name, command, **env):
        env |= {"COMMAND": command, "OMP_NUM_THREADS": 2, "PYTHONPATH": os.environ.get("GPUSHARE_POD_PYTHONPATH", "")}
        # Triton would ask ldconfig, and the image has no cache for it.
        env["TRITON_LIBCUDA_PATH"] = "/usr/local/nvidia/lib64"
        main = {"volumeMounts": [{"name": "programs", "mountPath": "/mnt"}]}
        return machine_python(name, RUNNER, share="small", env=env, main=main, volumes=[files])

    pods = {name: start(name, command) for name, command in COMMANDS.items()}
    pods["off"] = start("off", COMMANDS["eager"], GPUSHARE_LEAN_KERNELS="off")
    reports = {name: pod.wait_phase("Succeeded").report() for name, pod in pods.items()}
    errors = {name: json.loads(report["output"]) for name, report in reports.items() if not report["code"]}
    lean = {name: report["lean"] for name, report in reports.items()}
    figures(lean_calls=lean, worst_error={name: max(each) for name, each in errors.items()})

    assert {name: report["errors"] for name, report in reports.items() if report["code"]} == {}
    assert all(error < TOLERANCE for each in errors.values() for error in each), errors
    assert not any(errors["cpp"])
    assert {name for name, calls in lean.items() if not calls} == {"off"}
