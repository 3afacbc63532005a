"""On a real GPU, one bad pod does not keep the others down."""

import os
import statistics
import time

import pytest

from harness import ROOT, wait_for
from harness.neighbours import ECHO, check_short_processes, is_serving, wait_contained, with_newer_libcuda
from harness.tenants import assert_unharmed, server, serving

# The hold only sets how long each of the short processes waits.
pytestmark = pytest.mark.cluster(values={"keeper.holdSeconds": 1}, exclusive=True)

PROGRAMS = [ROOT / "e2e/bench/programs/models.py", ROOT / "e2e/gpu/programs/resnet_server.py"]
MODEL = """
import torch
x = torch.randint(-2, 3, (512, 512)).float()
report(right=torch.equal((x.cuda() @ x.cuda()).cpu(), x @ x), **Gpu().identify())
"""


def test_sixty_short_processes_fail_no_allocation_of_their_own_or_a_neighbours(ns, node, figures, real):
    figures(**check_short_processes(ns, node, count=60 if real else 3))


@pytest.mark.parametrize("hook", [True, False], ids=["with_the_hook", "without_it"])
def test_a_newer_libcuda_runs_or_is_told_why_not_and_its_neighbours_start(ns, machine_python, figures, real, hook):
    if real and "NEWER_LIBCUDA" not in os.environ:
        pytest.skip("NEWER_LIBCUDA must name a folder under /opt with a forward-compatible libcuda")
    ns.share("two", memory="2Gi")
    neighbour = server(ns, "neighbour", "two")
    neighbour.report()
    work = MODEL if real and hook else f"report(began=time.time()); {ECHO}"
    code = with_newer_libcuda(f"{work}\nwait_for_file('/tmp/go'); Gpu().allocate(3000); idle()")
    env = {"NEWER_LIBCUDA": os.environ.get("NEWER_LIBCUDA", "")} | ({} if hook else {"CUDA_INJECTION64_PATH": ""})
    newer = (machine_python if real else ns.pod)("newer", code, share="two", env=env)

    if hook:
        ran = newer.report(0 if real else 1)
        assert (ran["mps"], ran.get("right", True)) == (False, True)
        newer.touch("/tmp/go")
        newer.wait_phase("Failed").wait_event("GpuMemoryExceeded")
    else:
        began = newer.report()["began"]
        newer.wait_event("GpuLibcudaTooNew")
        figures(killed_and_told_after=round(time.time() - began, 1))
        newer.wait_phase("Failed")
    figures(event=newer.wait_event("GpuLibcudaTooNew")["message"])
    assert ns.pod("later", ECHO, share="two").report()["mps"]
    assert_unharmed(neighbour)


def throughput(pods):
    """Requests a second of all pods together, each from its next four reports."""
    counts = [len(pod.reports()) for pod in pods]
    rates = [
        [pod.report(count + n).get("rate", 0) for n in range(1, 5)] for pod, count in zip(pods, counts, strict=True)
    ]
    return round(sum(map(statistics.mean, rates)))


@pytest.mark.parametrize("age", ["newest", "oldest"])
def test_seven_models_serve_again_beside_a_pod_that_keeps_faulting(ns, node, machine_python, figures, real, age):
    ns.share("four", memory="4Gi" if real else "1Gi")
    files = ns.files("programs", {file.name: file.read_text() for file in PROGRAMS})
    mount = {"volumeMounts": [{"name": "programs", "mountPath": "/app"}]}

    def start_model(name):
        if not real:
            return ns.pod(name, serving(), share="four", restartPolicy="Always")
        code = "sys.path.append('/app'); import resnet_server; resnet_server.main()"
        options = {"env": {"OMP_NUM_THREADS": 1}, "volumes": [files], "main": mount, "restartPolicy": "Always"}
        return machine_python(name, code, share="four", **options)

    def start_culprit():
        # Its first run has a context from the start, and waits for the test. Each later one faults after 3 s.
        code = """
            if not os.path.exists("/state/armed"):
                Gpu()
                report()
                wait_for_file("/state/armed")
            neighbours.fault_after(3)
        """
        state = {
            "volumes": [{"name": "state", "emptyDir": {}}],
            "main": {"volumeMounts": [{"name": "state", "mountPath": "/state"}]},
        }
        pod = ns.pod("culprit", code, share="four", restartPolicy="Always", **state)
        pod.report()
        return pod

    culprit = start_culprit() if age == "oldest" else None
    models = [start_model(f"model-{n}") for n in range(7 if real else 2)]
    wait_for(lambda: all(is_serving(pod) for pod in models), "the models to serve", 200)
    culprit = culprit or start_culprit()
    figures(throughput_before=throughput(models))

    began = time.time()
    culprit.touch("/state/armed")
    wait_for(lambda: culprit.events("GpuQuarantined"), "the culprit to be named", 200)
    figures(named_after=round(time.time() - began))
    wait_contained(node, culprit, models)
    figures(together_after=round(time.time() - began), restarts=[pod.restarts() for pod in models])
    figures(throughput_afterwards=throughput(models))
    assert max(pod.restarts() for pod in models) <= 3
