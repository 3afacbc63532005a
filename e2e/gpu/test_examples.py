"""The PyTorch examples serve on a real GPU. The machine's PyTorch stands in for their image."""

import json
import sys
import time
import urllib.request

import pytest

from harness import ROOT, manifests, wait_for

FILES = ["two-models.yaml", "latency-and-batch.yaml"]
IMAGE = b"P6 16 16 255\n" + bytes(range(256)) * 3
# There is no network to download weights from, and GPU time is expensive.
CHANGES = {"WEIGHTS": "", "RUN_SECONDS": 4}


def start(ns, machine_python):
    """Creates the examples' shares and programs, and the pod of each workload."""
    resources = [resource for file in FILES for resource in manifests((ROOT / "examples" / file).read_text())]
    workloads = [resource for resource in resources if resource["kind"] in ("Deployment", "Job")]
    for resource in resources:
        if resource not in workloads:
            ns.create(resource)
    pods = {}
    for workload in workloads:
        name, template = workload["metadata"]["name"], workload["spec"]["template"]
        [main] = template["spec"].pop("containers")
        del main["image"]
        main["command"][0] = sys.executable
        env = {variable["name"]: CHANGES.get(variable["name"], variable["value"]) for variable in main.pop("env")}
        pods[name] = machine_python(name, env=env, main=main, labels=template["metadata"]["labels"], **template["spec"])
    return pods


def ask(address, body=None):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, body, timeout=30) as response:
        return json.load(response)


def test_the_pytorch_examples_serve_side_by_side(ns, node, machine_python, real, figures):
    if not real:
        pytest.skip("the simulated driver cannot run PyTorch's kernels")
    began = time.monotonic()
    pods = start(ns, machine_python)
    job = pods.pop("embed")
    urls = {name: f"http://{pod.wait_ready().get()['status']['podIP']}:8000" for name, pod in pods.items()}
    job.wait_log(r"\d+ images")

    ranks = [ask(urls["ranker"]) for _ in range(50)]
    assert len({rank["best"] for rank in ranks}) == 1
    for name, model in (("resnet", "resnet50"), ("mobilenet", "mobilenet_v3_large")):
        first, second = ask(urls[name], IMAGE), ask(urls[name], IMAGE)
        assert first["model"] == model and 0 < first["score"] <= 1 and second["label"] == first["label"]

    def attached():
        [gpu] = [gpu for gpu in node.gpu_node()["status"]["gpus"] if gpu.get("tenants")]
        tenants = {tenant["pod"]: tenant for tenant in gpu["tenants"]}
        return all(tenants[name]["mps"] == "Attached" for name in pods) and tenants

    tenants = wait_for(attached, "the three services on one GPU, through MPS")
    images = int(job.output().split()[-2])
    assert images > 64 and not ns.events("GpuMemoryExceeded")
    peaks = {name: tenant["peakMib"] for name, tenant in tenants.items()}
    figures(seconds=round(time.monotonic() - began), batch_images=images, peak_mib=peaks)
