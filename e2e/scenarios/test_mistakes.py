"""Mistakes get a warning at `kubectl apply`, and `doctor` names them, for a team with `edit` in one namespace."""

import json
import shutil
import subprocess

import pytest

from harness import container, deployment, kubectl, pod_template, wait_for

pytestmark = pytest.mark.cluster(gpus="2x16", exclusive=True)

LABEL, MEMORY = "gpushare.dev/share", "gpushare.dev/memory-gib"
KINDS = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob")


class Team:
    """Ada, who may edit one namespace and nothing else."""

    def __init__(self, ns):
        self.flags = ("--as=ada", f"--namespace={ns.name}")
        ns.kubectl("create", "rolebinding", "ada", "--clusterrole=edit", "--user=ada")
        wait_for(lambda: kubectl("auth", "can-i", "create", "gpushares", *self.flags), "the role to hold")

    def apply(self, *objects):
        return apply(objects, *self.flags)

    def doctor(self, *arguments):
        return doctor(*arguments, *self.flags)


@pytest.fixture
def ada(ns):
    return Team(ns)


def apply(objects, *flags):
    """The warnings of a `kubectl apply` that must succeed."""
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    done = subprocess.run(["kubectl", "apply", "--filename=-", *flags], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr.splitlines()


def doctor(*arguments):
    """Each finding that is not skipped, as one line: status, reason, message and cure."""
    done = subprocess.run(["kubectl-gpushare", "doctor", "-ojson", *arguments], capture_output=True, text=True)
    assert done.stdout, done.stderr
    findings = [finding for finding in json.loads(done.stdout)["findings"] if finding["status"] != "Skipped"]
    assert done.returncode == any(finding["status"] == "Failed" for finding in findings)
    return [" ".join(filter(None, map(finding.get, ("status", "reason", "message", "cure")))) for finding in findings]


def says(lines, *words):
    assert any(all(word in line for word in words) for line in lines), f"no line has {words}: {lines}"
    return True


def troubles(lines):
    return [line for line in lines if not line.startswith("Ok")]


def share(name, **spec):
    return {"apiVersion": "gpushare.dev/v1alpha1", "kind": "GpuShare", "metadata": {"name": name}, "spec": spec}


def quota(name, hard):
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": hard}}


def asking(resource, amount=1):
    return {"resources": {"limits": {resource: amount}}}


def workload(kind, name, own_labels=None, **options):
    """A workload of one pod. A CronJob does not run for months."""
    metadata = {"name": name, "labels": own_labels or {}}
    if kind == "Pod":
        template = pod_template(**options)
        return {"apiVersion": "v1", "kind": kind, **template, "metadata": {**template["metadata"], "name": name}}
    if kind.endswith("Job"):
        spec = {"template": pod_template(**options)}
        spec = {"schedule": "0 0 29 2 *", "jobTemplate": {"spec": spec}} if kind == "CronJob" else spec
        return {"apiVersion": "batch/v1", "kind": kind, "metadata": metadata, "spec": spec}
    spec = deployment(name, 1, **options)["spec"]
    del spec["replicas"]
    spec |= {"serviceName": name} if kind == "StatefulSet" else {}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}


def test_every_kind_is_warned_of_every_mistake_and_of_nothing_else(ns, ada):
    ns.share("small", memory="2Gi")
    ns.share("big", memory="8Gi")
    wait_for(lambda: ns.get("GpuShare", "big")["status"], "the operator to know of both shares")

    def warnings(kind, **options):
        ns.api.warnings.clear()
        ns.create(workload(kind, "trial", **options), dry_run=True)
        return ns.api.warnings

    for kind in (*KINDS, "Pod"):
        for options in (
            {},
            {"share": "small", "own_labels": {LABEL: "small"}, "env": {"CUDA_VISIBLE_DEVICES": 0}},
            {"main": asking(MEMORY, 2)},
            {"main": asking("gpushare.dev/gpu"), "env": {"CUDA_VISIBLE_DEVICES": 0}},
        ):
            assert warnings(kind, **options) == [], (kind, options)
        mistakes = [
            ({"main": asking("nvidia.com/gpu")}, "no node offers", "write gpushare.dev/gpu"),
            ({"main": asking("gpushare.dev/memory", "4Gi")}, "there is no resource", f"write {MEMORY}"),
            ({"share": "small", "env": {"CUDA_VISIBLE_DEVICES": 1}}, "CUDA_VISIBLE_DEVICES", "remove the variable"),
            ({"annotations": {LABEL: "small"}}, "is an annotation", "metadata.labels"),
            ({"labels": {"gpushare.io/shares": "small"}}, "is unknown", f"write {LABEL}"),
        ]
        only_in_templates = [
            ({"own_labels": {LABEL: "small"}}, f"is on the {kind}", "spec.template.metadata.labels"),
            ({"share": "Small"}, "no GpuShare", r"it has \"small\", \"big\""),
            ({"share": "small", "main": asking("gpushare.dev/gpu")}, "will be refused", "remove gpushare.dev/gpu"),
        ]
        for options, *words in mistakes + (only_in_templates if kind != "Pod" else []):
            [warning] = warnings(kind, **options)
            says([warning], *words)
    bare = json.dumps(workload("Pod", "bare", share="smal"))
    assert '(it has "small", "big")' in kubectl("apply", "--filename=-", *ada.flags, input=bare, fails=True)


def test_one_file_may_have_the_share_before_or_after_its_workload(ada):
    assert ada.apply(share("first", memory="1Gi"), workload("Deployment", "after", share="first")) == []
    [warning] = ada.apply(workload("Deployment", "before", share="last"), share("last", memory="1Gi"))
    assert "refused until it has" in warning
    wait_for(lambda: says(ada.doctor(), "2 found, and none is in trouble"), "both to run")


def test_doctor_names_the_mistake_in_every_kind_of_workload(ns, ada):
    ns.share("small", memory="2Gi")
    # It also refuses the pod by which doctor asks which resources are offered.
    ns.create(quota("gpus", {"requests.nvidia.com/gpu": "0"}))
    ns.wait_quota("gpus")
    mistaken = [
        workload("Deployment", "outside", own_labels={LABEL: "small"}),
        workload("Deployment", "nvidia", main=asking("nvidia.com/gpu")),
        workload("CronJob", "nvidia", main=asking("nvidia.com/gpu")),
        workload("CronJob", "both", share="small", main=asking("gpushare.dev/gpu")),
        workload("Pod", "misspelt", main=asking("gpushare.dev/memory", 4)),
        workload("Pod", "hidden", share="small", env={"CUDA_VISIBLE_DEVICES": 1}),
        *[workload(kind, "typo", share="smal") for kind in KINDS],
    ]
    ada.apply(*mistaken)
    expected = [
        ("Deployment", "outside", "LabelMisplaced", "under spec.template.metadata.labels"),
        ("Deployment", "nvidia", "ResourceNotOffered", "write gpushare.dev/gpu"),
        ("CronJob", "nvidia", "ResourceNotOffered", "write gpushare.dev/gpu"),
        ("CronJob", "both", "PodsRefused", "remove gpushare.dev/gpu"),
        ("Pod", "misspelt", "UnknownResource", f"write {MEMORY}"),
        ("Pod", "hidden", "GpuHidden", "remove the variable"),
        *[(kind, "typo", "ShareNotFound" if kind == "CronJob" else "PodsRefused", '"small"') for kind in KINDS],
    ]

    def all_named(lines):
        assert not any("none is in trouble" in line for line in lines)
        return all(says(lines, f"Failed {why} {kind} {ns.name}/{name}:", cure) for kind, name, why, cure in expected)

    wait_for(lambda: all_named(ada.doctor()), "doctor to name each")
    all_named(doctor("--all-namespaces"))
    for kind, name, reason, cure in expected:
        says(ada.doctor(f"{kind.lower()}/{name}"), reason, cure)
    for words in (["deploy/typo"], ["deployment", "typo"], ["deployment.apps/typo"], ["sts", "typo"], ["cj/typo"]):
        [line] = troubles(ada.doctor(*words))
        assert 'no GpuShare "smal"' in line
    assert "has no Deployment absent" in kubectl("gpushare", "doctor", "deploy/absent", *ada.flags, fails=True)

    # The events of the refusals stay for an hour.
    for kind, name, *_ in expected:
        ns.delete(kind, name)
    ada.apply(workload("StatefulSet", "mended", share="smal"))
    wait_for(lambda: says(ada.doctor(), "PodsRefused StatefulSet"), "its pod to be refused")
    ada.apply(workload("StatefulSet", "mended", share="small"))
    wait_for(lambda: says(ada.doctor("sts/mended"), "mended-0: container main"), "its pod to run")
    wait_for(lambda: says(ada.doctor(), "none is in trouble"), "doctor to find nothing")


def test_a_custom_workload_whose_pods_are_refused_is_named_until_it_is_deleted(api, ns, ada):
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
    names = {"kind": "Trainer", "plural": "trainers"}
    spec = {"group": "example.com", "scope": "Namespaced", "names": names, "versions": [version]}
    metadata = {"name": "trainers.example.com"}
    api.create(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": metadata,
            "spec": spec,
        }
    )
    kind = {"apiVersion": "example.com/v1", "kind": "Trainer"}
    trainer = wait_for(lambda: ns.create({**kind, "metadata": {"name": "llm"}}), "the kind to be served")

    # What its controller would do.
    refusal = kubectl("create", "-f-", *ada.flags, input=json.dumps(workload("Pod", "llm", share="smal")), fails=True)
    involved = {**kind, "name": "llm", "namespace": ns.name, "uid": trainer["metadata"]["uid"]}
    event = {"type": "Warning", "reason": "FailedCreatePod", "message": refusal, "involvedObject": involved}
    ns.create({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "llm"}, **event})
    for lines in (ada.doctor(), ada.doctor("trainers/llm"), doctor("-n", ns.name)):
        says(lines, f"Failed PodsRefused Trainer {ns.name}/llm", 'no GpuShare "smal" (it has none)')
    ns.delete("Trainer", "llm")
    says(doctor("-n", ns.name), "none is in trouble")


def test_sizes_and_quotas_that_do_not_mean_what_they_say(ns, ada):
    shares = [share("unit", memory="8M"), share("process", memory="4Gi", memoryPerProcess="200Mi")]
    quotas = [quota("bytes", {f"requests.{MEMORY}": "4Gi"}), quota("bare", {MEMORY: "6"})]
    right = quota("right", {f"requests.{MEMORY}": "2000", "requests.gpushare.dev/gpu": "0"})
    warnings = ada.apply(*shares) + apply([*quotas, right], "-n", ns.name)
    findings = wait_for(lambda: len(found := troubles(ada.doctor())) == 4 and found, "the shares' statuses")
    assert len(warnings) == 4
    for lines in (warnings, findings):
        says(lines, "memory: 8M", "write 8Gi")
        says(lines, "memoryPerProcess: 200Mi", "write 1Gi or more")
        says(lines, '"4Gi" allows 4294967296 GiB', f'write requests.{MEMORY}: "4"')
        says(lines, "limits nothing", f'write requests.{MEMORY}: "6"')


def test_a_container_that_runs_out_of_cuda_memory_is_not_called_well_sized(ns, ada):
    ns.share("small", memory="2Gi")
    torch = "CUDA out of memory. Tried to allocate 2.50 GiB."
    quiet = f"open('/dev/termination-log', 'w').write({torch!r}); sys.exit(1)"
    ada.apply(
        workload("Deployment", "greedy", code="gpu = Gpu(); gpu.allocate(900); gpu.allocate(3000)", share="small"),
        workload("Pod", "quiet", code=quiet, share="small", restartPolicy="Always"),
        workload("Pod", "buggy", code="Gpu(); raise KeyError", share="small", restartPolicy="Always"),
    )

    def named():
        lines = ada.doctor()
        says(lines, "Failed CudaOutOfMemory Deployment", "share of 2 GiB", "CUDA error 2", "memory to 3Gi")
        says(lines, "Failed CudaOutOfMemory Pod", torch, "memory to 5Gi")
        says(ada.doctor("buggy"), "CrashLoopBackOff")
        assert not any("CudaOutOfMemory" in line and "buggy" in line for line in lines)
        lines = ada.doctor("deploy/greedy")
        assert not any(line.startswith("Ok") and "peak" in line for line in lines), lines
        return says(lines, "Failed CudaOutOfMemory")

    wait_for(named, "doctor to name both")

    def suggested():
        rows = json.loads(kubectl("gpushare", "top", "-n", ns.name, "-ojson"))["pods"]
        sizes = {row["pod"].split("-")[0]: row["suggestedGib"] for row in rows}
        assert (sizes["greedy"], sizes["quiet"]) == (3, 5) and sizes["buggy"] in (None, 1)
        return "quiet (main) ran out of CUDA memory" in kubectl("gpushare", "top", *ada.flags)

    wait_for(suggested, "top to suggest larger shares")


def test_replicas_on_one_gpu_and_a_rollout_that_the_quota_stops(api, ns, ada, node):
    ada.apply(share("packed", memory="2Gi"), share("spread", memory="2Gi", placement="Spread"))
    for name in ("packed", "spread"):
        ada.apply(deployment(name, 2, share=name))
        ns.wait_ready(2, f"app={name}")

    def only_packed(lines):
        assert len(troubles(lines)) == 1, lines
        return says(lines, f"Warning ReplicasOnOneGpu Deployment {ns.name}/packed", "placement: Spread")

    wait_for(lambda: only_packed(ada.doctor()), "the shares to be ready")
    only_packed(doctor("-n", ns.name))

    used = ns.pods("app=packed")[0].get()["metadata"]["annotations"]["gpushare.dev/planned-gpu"]
    [other] = [gpu["index"] for gpu in node.gpu_node()["status"]["gpus"] if gpu["uuid"] != used]
    api.patch("GpuNode", node.name, {"spec": {"gpus": [{"index": other, "cordoned": True, "reservedFor": "others"}]}})
    try:
        lines = doctor("-n", ns.name)
        says(lines, f"Ok node-1: GPU {other} is cordoned")
        says(lines, f"Ok node-1: GPU {other} is reserved for the namespace others")
        assert troubles(lines) == []

        api.patch("GpuNode", node.name, {"spec": {"gpus": [{"index": index, "cordoned": True} for index in (0, 1)]}})
        wait_for(lambda: all(gpu["cordoned"] for gpu in node.gpu_node()["status"]["gpus"]), "the plugin to know")
        bypassing = ns.pod("bypassing", share="packed", nodeName=node.name)
        wait_for(lambda: says(ada.doctor("bypassing"), "Failed Blocked", "cordoned"), "the pod to be blocked")
        says(doctor("-n", ns.name), f"Warning Blocked node-1: pod {ns.name}/bypassing")
        bypassing.delete(grace=0)
    finally:
        api.patch("GpuNode", node.name, {"spec": {"gpus": None}})

    ns.create(quota("gpus", {f"requests.{MEMORY}": "8"}))
    ns.wait_quota("gpus")
    ada.apply(deployment("spread", 2, share="spread", containers=[container(env={"VERSION": 2})]))
    wait_for(lambda: says(ada.doctor("deploy/spread"), "PodsRefused", "exceeded quota", "maxSurge: 0"), "the cause")


def test_kubectl_completes_kinds_and_their_names(ns, tmp_path, monkeypatch):
    (tmp_path / "kubectl_complete-gpushare").symlink_to(shutil.which("kubectl-gpushare"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    ns.create(deployment("model", 0, main=asking(MEMORY)))
    ns.create(deployment("database", 0))
    for typed, offered in (
        (["dep"], ["deployment/", ":6"]),
        (["deploy/"], ["deploy/model", ":4"]),
        (["deployment", ""], ["model", ":4"]),
    ):
        assert kubectl("__complete", "gpushare", "doctor", "-n", ns.name, *typed).split() == offered


def test_only_objects_that_concern_gpus_reach_the_operator_and_none_needs_it(api, ns, ada, release):
    """It leaves the cluster without an operator, so it comes last."""

    def calls():
        lines = api.text("GET", "/metrics").splitlines()
        counts = [line for line in lines if line.startswith("apiserver_admission_webhook_request_total")]
        return sum(float(line.split()[-1]) for line in counts if "-mistakes.gpushare.dev" in line)

    ns.share("small", memory="2Gi")
    before = calls()
    for kind in (*KINDS, "Pod"):
        ns.create(workload(kind, "plain", main=asking("example.com/fpga")), dry_run=True)
    ns.create(workload("Pod", "right", share="small"), dry_run=True)
    ns.create(quota("plain", {"requests.cpu": "1"}), dry_run=True)
    assert calls() == before
    ns.create(workload("Job", "gpu", share="small"), dry_run=True)
    assert calls() == before + 1

    release.patch("Deployment", "gpushare-operator", {"spec": {"replicas": 0}})
    wait_for(lambda: not release.list("Pod", "app.kubernetes.io/component=operator"), "the operator to stop")
    mistaken = [workload(kind, "typo", share="smal") for kind in ("Deployment", "CronJob")]
    assert (
        ada.apply(share("unit", memory="8M"), workload("Pod", "nvidia", main=asking("nvidia.com/gpu")), *mistaken) == []
    )
    assert apply([quota("bare", {MEMORY: "6"})], "-n", ns.name) == []
    says(ada.doctor(), "ShareNotFound CronJob")
    wait_for(lambda: says(ada.doctor(), "/nvidia:", "does not hand out nvidia.com/gpu"), "the pod to be unschedulable")
