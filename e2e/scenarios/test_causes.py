"""A team with `edit` in one namespace learns why its pods wait or are refused, and how much room it has."""

import json
import re

import pytest

from harness import condition, container, deployment, kubectl, pod_template, stays, wait_for

pytestmark = pytest.mark.cluster(gpus="16:A10,48:A40", exclusive=True)

MEMORY = "requests.gpushare.dev/memory-gib"
ISOLATED = "gpushare.dev/max-isolated-gpus"
NO_SURGE = '{"spec": {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}}'


class Team:
    """A namespace, as a user sees it who has one of Kubernetes' own roles there and nothing else."""

    def __init__(self, ns, role="edit"):
        self.ns, self.user = ns, f"--as={role}-user"
        ns.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}-user")
        wait_for(lambda: self.kubectl("auth", "can-i", "list", "gpushares"), "the role to hold")

    def kubectl(self, *arguments, input=""):
        return kubectl(*arguments, "-n", self.ns.name, self.user, input=input)

    def apply(self, *objects):
        self.kubectl("apply", "-f-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def top(self):
        return json.loads(self.kubectl("gpushare", "top", "-ojson"))


def ready_says(ns, share, reason):
    """Waits for that reason of the share's condition Ready, and returns its message."""

    def check():
        ready = condition(ns.get("GpuShare", share), "Ready")
        assert ready["reason"] == reason, ready
        assert (ready["status"] == "True") == (reason in ("NoPods", "PodsRunning"))
        return ready["message"]

    return wait_for(check, f"{share} to be {reason}")


def wait_room(ns, share, largest_gib, pods):
    def check():
        status = ns.get("GpuShare", share)["status"]
        assert (status["largestFreeGib"], status["roomForPods"]) == (largest_gib, pods), status
        return status

    return wait_for(check, f"the room of {share}")


def set_quota(ns, gib, labels=None):
    metadata = {"name": "gpus", "labels": labels or {}}
    ns.apply({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": {MEMORY: str(gib)}}})
    wait_for(lambda: ns.get("ResourceQuota", "gpus")["status"]["hard"][MEMORY] == str(gib), "the quota to hold")


def test_a_quota_is_shown_and_is_named_when_it_refuses_pods_or_stops_a_rolling_update(ns, release):
    team = Team(ns)
    set_quota(ns, 6, {ISOLATED: "1"})
    ns.share("small", memory="4Gi")
    assert wait_room(ns, "small", 47, 1)["quota"] == {"name": "gpus", "usedGib": 0, "hardGib": 6}

    team.apply(deployment("web", 2, share="small"))
    message = ready_says(ns, "small", "QuotaExceeded")
    assert "Deployment web" in message and f"the quota gpus has 4 of 6 {MEMORY}" in message
    shown = Team(ns, "view").kubectl("gpushare", "top")
    for row in (
        r"Deployment/web +small +QuotaExceeded: ",
        r"small +4Gi +47Gi +0 \(quota\) +QuotaExceeded",
        rf"gpus +{MEMORY} +4 +6",
        rf"gpus +{ISOLATED} +0 +1",
    ):
        assert re.search(f"^{row}", shown, re.MULTILINE), shown
    team.kubectl("scale", "deployment/web", "--replicas=1")
    ready_says(ns, "small", "PodsRunning")

    team.kubectl("rollout", "restart", "deployment/web")
    message = ready_says(ns, "small", "RolloutStuck")
    assert "the quota gpus has 4 of 6" in message and "maxSurge: 0" in message

    # A new leader finds the cause again from what the API server stores.
    ns.api.delete("Event", None, ns.name)
    kubectl("delete", "pods", "-n", release.name, "-l", "app.kubernetes.io/component=operator")
    release.wait()
    ns.patch("GpuShare", "small/status", {"status": None})
    assert ready_says(ns, "small", "RolloutStuck") == message

    set_quota(ns, 8)
    ready_says(ns, "small", "PodsRunning")


def test_a_rolling_update_on_full_gpus_names_max_surge_and_that_cures_it(ns):
    team = Team(ns)
    ns.share("half", memory="8Gi", gpuModels=["A10"])
    team.apply(deployment("web", 1, share="half"))
    [old] = ns.wait_ready(1)
    team.kubectl("rollout", "restart", "deployment/web")
    assert "has room for another 8 GiB: set maxSurge: 0" in ready_says(ns, "half", "RolloutStuck")
    [waiting] = team.top()["waiting"]
    assert "8 GiB" in waiting["message"] and not re.search("nodes are available|claims|preemption", waiting["message"])

    team.kubectl("patch", "deployment/web", "--patch", NO_SURGE)
    wait_for(lambda: [pod for pod in ns.pods() if pod.name != old.name and pod.ready()], "the new pod")
    ready_says(ns, "half", "PodsRunning")
    assert team.top()["blockedWorkloads"] == []


def test_a_workload_of_any_kind_whose_pods_are_refused_makes_its_share_not_ready(ns):
    team = Team(ns)
    ns.share("named", memory="1Gi", containers=["model"])
    for name in ("daemons", "replicas", "nightly", "bystander"):
        ns.share(name, memory="1Gi")

    def of_kind(kind, name, **options):
        workload = {**deployment(name, 1, **options), "kind": kind}
        del workload["spec"]["replicas"]
        return workload

    job = {"spec": {"template": pod_template(share="nightly", serviceAccountName="absent")}}
    cron = {"schedule": "@yearly", "jobTemplate": job}
    team.apply(
        of_kind("StatefulSet", "db", share="named"),
        of_kind("DaemonSet", "agent", share="daemons", uid=0),
        of_kind("ReplicaSet", "bare", share="replicas", uid=0),
        of_kind("StatefulSet", "no-gpu", uid=0),
        {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "report"}, "spec": cron},
    )
    team.kubectl("create", "job", "report-1", "--from=cronjob/report")
    for share, pattern in (
        ("named", 'StatefulSet db: .* the container "model"'),
        ("daemons", "DaemonSet agent: its pods are refused: violates PodSecurity"),
        ("replicas", "ReplicaSet bare: its pods are refused: violates PodSecurity"),
        ("nightly", 'Job report-1: .* serviceaccount "absent" not found'),
    ):
        assert re.match(pattern, ready_says(ns, share, "PodsRefused"))
    ready_says(ns, "bystander", "NoPods")
    assert {row["name"] for row in team.top()["blockedWorkloads"]} == {"db", "agent", "bare", "report-1"}

    def version():
        return ns.get("GpuShare", "nightly")["metadata"]["resourceVersion"]

    before = version()
    stays(lambda: version() == before, "the controller's retries do not rewrite the share", seconds=2)

    ns.share("named", memory="1Gi")
    team.kubectl("delete", "daemonset/agent", "cronjob/report")
    team.kubectl("scale", "replicaset/bare", "--replicas=0")
    for share in ("daemons", "replicas", "nightly"):
        ready_says(ns, share, "NoPods")
    wait_for(lambda: condition(ns.get("GpuShare", "named"), "Ready")["status"] == "True", "the corrected share")


def test_gpu_models_is_named_when_it_rules_out_the_only_gpu_that_is_large_enough(ns):
    ns.share("large", memory="20Gi", gpuModels=["A10"])
    message = ready_says(ns, "large", "TooLarge")
    assert re.search(r'add "[^"]*A40[^"]*" to gpuModels, or lower memory to 15Gi', message)
    assert message in Team(ns).kubectl("gpushare", "top")


def test_gpus_that_are_kept_or_cordoned_are_no_room_and_top_says_who_keeps_them(ns, new_namespace, api, node, request):
    def set_gpus(*gpus):
        api.patch("GpuNode", node.name, {"spec": {"gpus": gpus}})

    def gpu_line(index):
        lines = kubectl("gpushare", "top", "-n", ns.name).splitlines()
        return next(line for line in lines if line.startswith(f"{node.name}/{index}"))

    request.addfinalizer(set_gpus)
    request.addfinalizer(lambda: kubectl("uncordon", node.name))
    other = new_namespace()
    ns.share("ours", memory="8Gi")
    other.share("alone", memory="1Gi", isolation="PerShare", gpuModels=["A40"])
    other.pod("keeper", share="alone")
    wait_room(ns, "ours", 15, 1)
    assert wait_room(other, "alone", 46, 20)["isolatedGpus"] == {"used": 1}
    wait_for(lambda: re.search(rf"-{{40}} +0/47Gi .* isolated by {other.name}/alone$", gpu_line(1)), "top to say who")
    kept = json.loads(kubectl("gpushare", "top", "-A", "-ojson"))["gpus"][1]
    assert (kept["availableGib"], kept["keptFor"]["namespace"]) == (0, other.name)

    kubectl("cordon", node.name)
    wait_room(other, "alone", 0, 0)
    kubectl("uncordon", node.name)

    set_gpus({"index": 0, "cordoned": True}, {"index": 1, "reservedFor": other.name})
    assert other.name not in ready_says(ns, "ours", "GpusReserved")
    wait_room(ns, "ours", 0, 0)
    wait_for(lambda: gpu_line(0).endswith("cordoned"), "the cordon in top")
    set_gpus({"index": 0, "drain": True}, {"index": 1, "cordoned": True})
    ready_says(ns, "ours", "GpusCordoned")
    wait_for(lambda: gpu_line(0).endswith("draining"), "the drain in top")

    ns.pod("bypass", share="ours", nodeName=node.name)
    wait_for(lambda: ns.get("GpuShare", "ours")["status"]["waiting"][0]["reason"] == "GpuNotAllowed", "the blocked pod")


def test_a_pod_whose_init_container_uses_the_share_is_shown_once_and_does_not_wait(ns):
    team = Team(ns)
    ns.share("built", memory="4Gi", containers=["build", "main"], gpuModels=["A10"])
    pod = ns.pod("model", share="built", initContainers=[container("wait_for_file('/tmp/go')", name="build")])

    def shown():
        reports = team.top(), json.loads(kubectl("gpushare", "top", "-n", ns.name, "-ojson"))
        return [[row["container"] for row in report["pods"]] + report["waiting"] for report in reports]

    ready_says(ns, "built", "PodsRunning")
    wait_for(lambda: shown() == [["build"], ["build"]], "the init container in top")
    wait_room(ns, "built", 11, 2)
    pod.touch("/tmp/go", "build")
    wait_for(lambda: shown() == [["main"], ["main"]], "the main container in top")
