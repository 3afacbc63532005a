"""A fault on one GPU is recovered from and reported, and reaches no other GPU."""

import os
import signal
from pathlib import Path

import pytest

from harness import wait_for
from harness.tenants import (
    assert_unharmed,
    gpu_status,
    pids,
    server,
    serving,
    wait_health,
    wait_seen,
    wait_serving_again,
)

pytestmark = pytest.mark.cluster(gpus="2x16", exclusive=True)


@pytest.fixture
def two_gpus(ns, node):
    """Pod b, which hangs once it is broken, and pod c on the other GPU; and the index of b's GPU."""
    ns.share("near", memory="2Gi", placement="SameGpu")
    ns.share("far", memory="15Gi")
    b, c = server(ns, "b", "near", "--stay-broken"), server(ns, "c", "far")
    assert b.report()["uuid"] != c.report()["uuid"]
    index = [gpu_status(node, n)["uuid"] for n in (0, 1)].index(b.report()["uuid"])
    wait_seen(node, b)
    wait_for(lambda: gpu_status(node, index)["contexts"] == 1, "the context of b to be counted")
    return b, c, index


def mps_process(program, uuid):
    [pid] = [pid for pid in pids(program) if f"DEVICES={uuid}" in Path(f"/proc/{pid}/environ").read_text()]
    return pid


def node_event(api, reason, about):
    def messages():
        events = api.list("Event", "default", fields=f"involvedObject.kind=GpuNode,reason={reason}")
        return [event["message"] for event in events if about in event["message"]]

    return wait_for(messages, f"{reason} on the GpuNode")[0]


def test_an_illegal_access_restarts_the_pods_of_that_gpu_alone(two_gpus, api, ns, node, new_namespace):
    b, c, index = two_gpus
    uuid = b.report()["uuid"]
    code = "gpu = Gpu(); wait_for_file('/tmp/go')\ntry: gpu.illegal_access()\nfinally: idle()"
    other = new_namespace()
    other.share("elsewhere", memory="2Gi")
    a = other.pod("a", code, share="elsewhere")
    wait_seen(node, a)
    wait_for(lambda: gpu_status(node, index)["contexts"] == 2, "the context of a to be counted")
    a.touch("/tmp/go")

    wait_serving_again(b)
    a.wait_phase("Failed")
    everyone = node_event(api, "GpuFault", f"{ns.name}/b")
    assert uuid in everyone and f"{other.name}/a" in everyone and f"{ns.name}/c" not in everyone
    own = b.wait_event("GpuFault")["message"]
    assert uuid in own and other.name not in own
    b.wait_log("GpuFault: On GPU", "gpushare")
    assert_unharmed(c)
    assert c.events("GpuFault") == []


@pytest.mark.parametrize("program", ["nvidia-cuda-mps-server", "nvidia-cuda-mps-control"])
def test_the_death_of_a_gpus_mps_restarts_its_pods_alone(two_gpus, program):
    b, c, _ = two_gpus
    uuid = b.report()["uuid"]
    os.kill(mps_process(program, uuid), signal.SIGKILL)

    wait_serving_again(b)
    assert b.report()["mps"] is True
    assert uuid in b.wait_event("GpuFault")["message"]
    assert_unharmed(c)


def test_the_keepers_death_restarts_a_container_whose_main_process_outlives_its_worker(ns, node):
    ns.share("small", memory="2Gi")
    code = f"""
        if os.fork() == 0:
            {serving()}
        idle()
    """
    pod = ns.pod("supervisor", code, share="small", restartPolicy="Always")
    pod.report()
    wait_seen(node, pod)
    wait_for(lambda: sum(gpu_status(node, n)["contexts"] for n in (0, 1)) == 1, "the worker's context to be counted")
    os.kill(pids("gpushare-keeper")[0], signal.SIGKILL)
    wait_serving_again(pod)
    assert pod.report()["mps"] is True


@pytest.mark.parametrize("failure", ["lose", "xid"])
def test_a_hardware_error_takes_a_gpu_out_of_service_until_it_recovers(two_gpus, api, ns, node, release, failure):
    b, c, index = two_gpus
    # Neither starts CUDA, so only their sidecars can turn them unready. The second's is probed by a command.
    ports = [{}, {"ports": [{"containerPort": 26583}]}]
    idlers = [ns.pod(f"idle-{n}", share="near", main=main) for n, main in enumerate(ports)]
    assert ["exec" in pod.wait_ready().spec["initContainers"][0]["readinessProbe"] for pod in idlers] == [False, True]
    node.gpu(failure, index)

    wait_health(node, "Failed", index)
    wait_for(lambda: not any(pod.ready() for pod in (b, *idlers)), "the GPU's pods to turn unready")
    wait_for(lambda: node.allocatable() == 15, "the node to offer one GPU")
    assert "out of service" in node_event(api, "GpuFailed", f"{ns.name}/b")
    late = ns.pod("late", "report(**Gpu().identify())", share="near")
    late.wait_unschedulable()
    if failure == "lose":
        release.pods(named="plugin")[0].delete()
        idlers[0].wait_log("(?s)is away.*NVML cannot read it", "gpushare")
        wait_for(lambda: not any(pod.ready() for pod in idlers), "the pods to be unready under a new plugin too")

    node.gpu("restore", index)
    assert late.report()["mps"] is True
    wait_serving_again(b)
    wait_for(lambda: all(pod.ready() for pod in idlers), "the idle pods to be ready again")
    wait_for(lambda: node.allocatable() == 30, "the node to offer both GPUs")
    assert_unharmed(c)
