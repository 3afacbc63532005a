"""What the API server and the webhook make of shares and pods. Most pods here are dry runs."""

import pytest

from harness import container, refusal, wait_for

MEMORY = "gpushare.dev/memory-gib"


def asking(resources):
    return {"resources": {"limits": resources}}


def qos(ns, **options):
    """The QoS class that a share pod would have, and its sidecar's resources."""
    pod = ns.pod("trial", share="s", dry_run=True, **options)
    return pod.created["status"]["qosClass"], pod.spec["initContainers"][0]["resources"]


def limit_range(**item):
    spec = {"limits": [{"type": "Container", **item}]}
    return {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "bounds"}, "spec": spec}


def test_the_api_server_refuses_a_bad_share_and_names_the_field(ns):
    for spec, *words in [
        ({}, "spec.memory", "Required"),
        *[({"memory": bad}, "spec.memory", "write 8Gi") for bad in (0, "0", "0Gi", 8, "8", "8GB", "8gi", "-1Gi")],
        ({"memory": "8Gi", "computeLimitPercent": 101}, "spec.computeLimitPercent", "100"),
        ({"memory": "8Gi", "computeLimitPercent": 0}, "spec.computeLimitPercent", "1"),
        ({"memory": "8G", "memoryPerProcess": "8Gi"}, "spec.memoryPerProcess", "lower it or raise memory"),
        ({"memory": "8Gi", "shmSize": "1GB"}, "spec.shmSize", "write 8Gi"),
        ({"memory": "8Gi", "placement": "pack"}, "spec.placement", "Pack"),
    ]:
        message = refusal(ns.share, "bad", **spec)
        assert all(word in message for word in words), (spec, message)
    assert "at most 63 characters" in refusal(ns.share, "x" * 64, memory="8Gi")


def test_a_share_of_any_good_size_serves_a_pod_made_the_next_instant(ns):
    for index, (memory, gib) in enumerate([("8Gi", "8"), ("8G", "8"), ("1536Mi", "2"), ("1.5Gi", "2")]):
        ns.share(f"s{index}", memory=memory)
        pod = ns.pod("trial", share=f"s{index}", dry_run=True)
        assert pod.spec["containers"][0]["resources"]["limits"] == {MEMORY: gib}
    assert ns.api.warnings == []


def test_a_cap_under_which_cublas_goes_wrong_gets_a_warning(ns):
    def warns(percent):
        ns.api.warnings.clear()
        ns.share(f"cap-{percent}", memory="1Gi", computeLimitPercent=percent)
        return any(f"of {percent}, cuBLAS can give wrong results" in warning for warning in ns.api.warnings)

    wait_for(lambda: warns(30), "the API server to have loaded the policy")
    assert [cap for cap in (12, 13, 14, 25, 46, 47, 50, 89, 90, 100) if warns(cap)] == [14, 46, 89]


def test_each_refusal_names_its_cause_and_cure(ns):
    ns.share("s", memory="2Gi")
    ns.share("for-model", memory="2Gi", containers=["model"])
    for options, cause, cure in [
        ({"share": "absent"}, 'no GpuShare "absent"', "create it"),
        ({"share": "../s"}, 'no GpuShare "../s"', "correct the pod's label"),
        ({"share": "for-model"}, 'container "model", but the pod has only ["main"]', "spec.containers"),
        (
            {"main": asking({MEMORY: 2}), "initContainers": [container(name="warm", **asking({MEMORY: 1}))]},
            'init container "warm"',
            "give both the larger amount",
        ),
        ({"share": "s", "main": asking({"gpushare.dev/gpu": 1})}, "both a GPU share and", "remove gpushare.dev/gpu"),
        ({"share": "s", "main": asking({"nvidia.com/gpu": 1})}, "both a GPU share and", "remove nvidia.com/gpu"),
        ({"share": "s", "main": asking({MEMORY: 3})}, "gives it 2", "remove that resource"),
        ({"main": asking({MEMORY: "8Gi"})}, "counts whole GiB", "such as 8"),
        ({"share": "s", "main": {"name": "gpushare"}}, "needed for gpushare's sidecar", "rename"),
        ({"main": asking({"gpushare.dev/sidecar": 1})}, "only for the sidecar", "remove that resource"),
        ({"share": "s", "annotations": {"gpushare.dev/admitted": "{}"}}, "does not match", "remove the annotation"),
    ]:
        message = refusal(ns.pod, "bad", dry_run=True, **options)
        assert cause in message and cure in message, (options, message)


def test_a_direct_request_gets_the_defaults_and_a_whole_gpu_only_the_scheduler(ns):
    direct = ns.pod("direct", dry_run=True, main=asking({MEMORY: 3})).spec
    whole = ns.pod("whole", dry_run=True, main=asking({"gpushare.dev/gpu": 1})).spec
    plain = ns.pod("plain", dry_run=True).spec
    assert [pod["schedulerName"] for pod in (direct, whole, plain)] == ["gpushare", "gpushare", "default-scheduler"]
    assert [len(pod.get("initContainers", [])) for pod in (direct, whole, plain)] == [1, 0, 0]


@pytest.mark.parametrize("bounds", [None, {"min": {"cpu": "200m", "memory": "100Mi"}, "max": {"cpu": "1"}}])
def test_a_guaranteed_pod_passes_its_quota_and_stays_guaranteed(ns, bounds):
    hard = {
        "requests.cpu": "1",
        "limits.cpu": "1",
        "requests.memory": "1Gi",
        "limits.memory": "1Gi",
        f"requests.{MEMORY}": "3",
    }
    ns.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "quota"}, "spec": {"hard": hard}})
    if bounds:
        ns.create(limit_range(**bounds))
    ns.share("s", memory="2Gi")
    ns.share("over", memory="4Gi")
    main = asking({"cpu": "250m", "memory": "256Mi"})

    over = {"share": "over", "main": main, "dry_run": True}
    wait_for(lambda: "exceeded quota" in refusal(ns.pod, "over", **over), "the quota to refuse a larger share")
    found, sidecar = qos(ns, main=main)
    amounts = bounds["min"] if bounds else {"cpu": "100m", "memory": "64Mi"}
    assert found == "Guaranteed"
    assert sidecar["requests"] == sidecar["limits"] == {**amounts, "gpushare.dev/sidecar": "1"}


def test_every_qos_class_is_kept(ns):
    ns.share("s", memory="2Gi")
    burstable = {"resources": {"requests": {"cpu": "100m"}}}
    budget = {"limits": {"cpu": "50m", "memory": "32Mi"}}
    assert qos(ns)[0] == "BestEffort"
    found, sidecar = qos(ns, main=burstable)
    assert (found, sidecar["limits"]) == ("Burstable", {"memory": "64Mi", "gpushare.dev/sidecar": "1"})
    # Before Kubernetes 1.34, a pod cannot have resources of its own.
    if ns.api.request("GET", "/version")["gitVersion"] >= "v1.34":
        assert qos(ns, resources=budget)[0] == "Guaranteed"
    assert qos(ns, main={"resources": budget})[0] == "Guaranteed"

    ns.create(limit_range(default={"cpu": "1", "memory": "1Gi"}, maxLimitRequestRatio={"cpu": "2", "memory": "3"}))
    main = {"resources": {"requests": {"cpu": "600m"}}}
    wait_for(lambda: qos(ns, main=main)[1]["requests"]["cpu"] == "50m", "the sidecar to fit the ratio")


def test_a_copy_of_an_admitted_pod_is_admitted_as_it_is_until_its_share_changes(ns):
    ns.share("s", memory="2Gi", computeLimitPercent=30)
    first = ns.pod("first", share="s", dry_run=True).created
    annotations = first["metadata"]["annotations"]
    metadata = {
        "name": "copy",
        "labels": first["metadata"]["labels"],
        "annotations": {**annotations, "gpushare.dev/planned-gpu": "GPU-of-the-first"},
    }
    copy = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": first["spec"]}
    second = ns.create(copy, dry_run=True)
    assert (second["spec"], second["metadata"]["annotations"]) == (first["spec"], annotations)

    ns.share("s", memory="2Gi", computeLimitPercent=60)
    cap = "gpushare.dev/compute-limit-percent"
    wait_for(lambda: ns.pod("new", share="s", dry_run=True).created["metadata"]["annotations"][cap] == "51", "the edit")
    assert "rather than from a copy" in wait_for(lambda: refusal(ns.create, copy, dry_run=True), "a refusal")


def test_the_record_and_the_plan_cannot_be_changed(ns):
    ns.share("s", memory="2Gi")
    ns.pod("held", share="s", schedulingGates=[{"name": "example.com/hold"}])
    planned = [("planned-gpu", "GPU-1"), ("nominated-node", "node-1"), ("compute-limit-percent", "43")]
    planned += [("nominated-gpus", "GPU-1@now")]
    for name, value in [("admitted", "{}"), ("admitted", None), *planned]:
        change = {"metadata": {"annotations": {f"gpushare.dev/{name}": value}}}
        assert f"gpushare.dev/{name} is written by gpushare" in refusal(ns.patch, "Pod", "held", change)
    ns.patch("Pod", "held", {"metadata": {"annotations": {"note": "mine"}, "labels": {"gpushare.dev/share": None}}})


def test_who_may_edit_a_namespace_may_edit_its_shares(ns):
    for role in ("view", "edit"):
        ns.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")

    def may(user, verb, resource="gpushares.gpushare.dev"):
        group = {"namespace": ns.name, "verb": verb, "group": "gpushare.dev", "resource": resource.split(".")[0]}
        spec = {"user": user, "resourceAttributes": group}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "metadata": {}, "spec": spec}
        return ns.api.create(review)["status"]["allowed"]

    wait_for(lambda: may("view", "list") and may("edit", "create"), "the roles to be bound")
    assert not may("view", "create")
