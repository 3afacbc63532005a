"""Every file of examples/ is admitted, however it was saved."""

import codecs
import json

import pytest

from harness import ROOT, ApiError, manifests

EXAMPLES = ROOT / "examples"
MEMORY = "gpushare.dev/memory-gib"
BASELINE = {"pod-security.kubernetes.io/enforce": "baseline"}

# For each file, the containers that get GPU memory in each pod that it makes.
EXPECTED = {
    "two-models.yaml": [{"model": "2"}, {"model": "2"}],
    "latency-and-batch.yaml": [{"model": "2"}, {"model": "4"}],
    "vllm.yaml": [{"vllm": "10"}],
    "triton.yaml": [{"triton": "4"}],
    "operators/kserve.yaml": [{"kserve-container": "3"}],
    "operators/ray-serve.yaml": [{}, {"ray-worker": "4"}],
    "quota.yaml": [],
}
RESTRICTED = ["two-models.yaml", "latency-and-batch.yaml"]


def kserve_pods(service):
    """KServe makes the model its container, and may put its agent beside it."""
    predictor = service["spec"]["predictor"]
    model = {field: value for field, value in predictor["model"].items() if field != "modelFormat"}
    containers = [{"name": "agent", "image": "kserve/agent"}, {"name": "kserve-container", **model}]
    return [{"metadata": {"labels": predictor["labels"]}, "spec": {"containers": containers}}]


def ray_pods(service):
    """KubeRay gives each pod a /dev/shm of its own, and has a worker wait for the head in an init container."""
    cluster = service["spec"]["rayClusterConfig"]
    pods = [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    for pod in pods:
        pod["spec"]["volumes"].append({"name": "shared-mem", "emptyDir": {"medium": "Memory"}})
        pod["spec"]["containers"][0]["volumeMounts"].append({"name": "shared-mem", "mountPath": "/dev/shm"})
    for worker in pods[1:]:
        worker["spec"]["initContainers"] = [{**worker["spec"]["containers"][0], "name": "wait-gcs-ready"}]
    return pods


CUSTOM = {"InferenceService": kserve_pods, "RayService": ray_pods}


def admit(ns, resource):
    """Returns the pods that the resource would make, as admitted. Only a share is really created."""
    if resource["kind"] in CUSTOM:
        templates = CUSTOM[resource["kind"]](resource)
    else:
        ns.create(resource, dry_run=resource["kind"] != "GpuShare")
        templates = [resource["spec"]["template"]] if resource["kind"] in ("Deployment", "Job") else []
    pods = [
        {"metadata": {**template.get("metadata", {}), "name": "pod"}, "spec": template["spec"]}
        for template in templates
    ]
    return [ns.create({"apiVersion": "v1", "kind": "Pod", **pod}, dry_run=True) for pod in pods]


def memory_of(pod):
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    return {c["name"]: gib for c in containers if (gib := c["resources"].get("limits", {}).get(MEMORY))}


def test_every_example_is_admitted_with_the_memory_that_it_asks_for(new_namespace, api):
    restricted, baseline = new_namespace(), new_namespace(BASELINE)
    admitted = {}
    # test_chart.py has those that install gpushare itself.
    for file in sorted(set(EXAMPLES.rglob("*.yaml")) - set(EXAMPLES.glob("gitops/*"))):
        name, resources = str(file.relative_to(EXAMPLES)), manifests(file.read_text())
        ns = restricted if name in RESTRICTED else baseline
        admitted[name] = [memory_of(pod) for resource in resources for pod in admit(ns, resource)]
        for program, source in (item for resource in resources for item in resource.get("data", {}).items()):
            compile(source, program, "exec")
        assert f"({name})" in (EXAMPLES / "README.md").read_text()
    assert admitted == EXPECTED
    assert api.warnings == []


def test_the_quota_counts_shares_and_whole_gpus(ns):
    ns.kubectl("apply", "-f", EXAMPLES / "quota.yaml")
    ns.wait_quota("gpus")
    for resource, allowed in ((MEMORY, 24), ("gpushare.dev/gpu", 1), ("nvidia.com/gpu", 0)):
        ns.pod("fits", dry_run=True, main={"resources": {"limits": {resource: allowed}}})
        with pytest.raises(ApiError, match="exceeded quota: gpus"):
            ns.pod("over", dry_run=True, main={"resources": {"limits": {resource: allowed + 1}}})


def test_an_example_saved_another_way_means_the_same_or_says_what_is_wrong(ns, tmp_path):
    def applied(content, fails=False):
        (tmp_path / "saved.yaml").write_bytes(content)
        shown = '-ojsonpath={.spec.memory} {.spec.template} {.data}{"\\n"}'
        return ns.kubectl("create", "--dry-run=server", "-f", tmp_path / "saved.yaml", shown, fails=fails)

    text = (EXAMPLES / "two-models.yaml").read_text()
    expected = applied(text.encode())
    assert expected.startswith("2Gi") and "serve.py" in expected
    for content in (
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        text.encode("utf-16"),
        f"---\n{text}---\n# nothing\n---\n".encode(),
        json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests(text)}).encode(),
    ):
        assert applied(content) == expected
    for right, wrong, advice in (
        ("memory: 2Gi #", "memory: 2GB #", "write 8Gi"),
        ("SameGpu", "sameGPU", '"SameGpu"'),
        ("placement:", "Placement:", 'unknown field "spec.Placement"'),
    ):
        assert advice in applied(text.replace(right, wrong).encode(), fails=True)
