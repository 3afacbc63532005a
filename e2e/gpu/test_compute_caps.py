"""Whatever cap a share asks for, cuBLAS gives its pods right answers."""

from pathlib import Path

import pytest

from harness import wait_for

CAP = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
PROGRAM = Path(__file__).parent / "programs/matrix_products.py"
RUN = "import runpy; runpy.run_path('/mnt/matrix_products.py', run_name='__main__')"
# The program needs 1.7 GiB beside its context. Placement holds back the pods for which the card has no room yet.
MEMORY = "3Gi"


@pytest.fixture
def multiprocessors(node):
    [gpu] = node.gpu_node()["status"]["gpus"]
    if (gpu["computeCapability"], gpu["multiprocessors"]) != ("9.0", 132):
        pytest.skip("caps are known to be safe only on an H100 SXM or H200")
    return gpu["multiprocessors"]


@pytest.fixture
def start(ns, machine_python, real):
    """start(name, cap, env) runs the program in a share with that cap."""
    if not real:
        pytest.skip("cuBLAS needs a real driver")
    files = ns.files("programs", {PROGRAM.name: PROGRAM.read_text()})

    def make(name, cap, env=None):
        ns.share(name, memory=MEMORY, computeLimitPercent=cap)
        main = {"volumeMounts": [{"name": "programs", "mountPath": "/mnt"}]}
        env = {"OMP_NUM_THREADS": 1, **(env or {})}
        return machine_python(name, RUN, share=name, env=env, main=main, volumes=[files])

    return make


def test_products_are_right_under_every_cap_that_a_share_can_ask_for(start, multiprocessors, figures):
    # Caps that would give the same number of multiprocessors are tried once.
    asked = {max(8, multiprocessors // 2 * cap // 100 * 2): cap for cap in range(1, 101)}
    pods = {count: start(f"cap-{cap}", cap) for count, cap in asked.items()}
    reports = {count: pod.wait_phase("Succeeded").report() for count, pod in pods.items()}
    given = {count: report["multiprocessors"] for count, report in reports.items()}
    figures(pods=len(pods), products=reports[multiprocessors]["products"], multiprocessors=sorted(set(given.values())))

    assert {asked[count]: report["wrong"][:3] for count, report in reports.items() if report["wrong"]} == {}
    assert all(given[count] <= count for count in asked), given
    assert (given[56], given[116], given[multiprocessors]) == (34, 66, multiprocessors)


def test_the_program_catches_a_cap_of_43_that_a_pod_sets_itself(start, multiprocessors, figures):
    pod = start("unsafe", 43, env={CAP: 43})
    report = pod.wait_phase("Succeeded").report()
    figures(wrong=len(report["wrong"]), products=report["products"])
    assert report["multiprocessors"] == 56
    assert report["wrong"], "this cuBLAS is right under a cap of 43"
    wait_for(lambda: pod.events("UnsafeComputeLimit"), "the pod's warning")
