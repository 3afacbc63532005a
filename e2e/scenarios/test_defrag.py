"""Free memory that is spread over several GPUs: the waiting pod's reason, and `kubectl gpushare defrag`."""

import json

import pytest

from harness import condition, deployment, kubectl, wait_for

pytestmark = pytest.mark.cluster("2x16", exclusive=True)


def gpu_of(pod):
    return pod.get()["metadata"]["annotations"]["gpushare.dev/planned-gpu"]


def reason(pod):
    return condition(pod.get(), "PodScheduled")["message"]


def defrag(*flags, fails=False):
    return kubectl("gpushare", "defrag", *flags, fails=fails)


def on_each_gpu(ns, first, second):
    """Fills the GPUs with pods of these GiB: a Deployment's on the first, and one with no controller on the second."""
    ns.share("filler", memory=f"{15 - sum(first)}Gi")
    filler = ns.pod("filler", share="filler").wait_ready()
    for number, gib in enumerate(first):
        ns.share(f"web-{number}", memory=f"{gib}Gi")
        ns.create(deployment(f"web-{number}", 1, share=f"web-{number}"))
    moving = ns.wait_ready(len(first), named="web")
    ns.share("bare", memory=f"{second}Gi")
    bare = ns.pod("bare", share="bare").wait_ready()
    filler.delete()
    assert gpu_of(bare) not in {gpu_of(pod) for pod in moving}
    return moving, bare


def test_the_pod_that_the_reason_names_is_moved_once_its_budget_allows(ns):
    [web], bare = on_each_gpu(ns, [6], 6)
    assert defrag() == "No pod is waiting for a GPU.\n"
    freed = gpu_of(web)
    ns.share("large", memory="12Gi")
    large = ns.pod("large", share="large")
    wait_for(lambda: f"moving pod {web.name} off GPU node-1/" in reason(large), "the reason to name the pod")
    assert "kubectl gpushare defrag" in reason(large)
    plan = json.loads(defrag("-o", "json"))["plan"]
    [move] = plan["moves"]
    assert (plan["pod"], move["pod"], move["gib"], [move["from"]]) == ("large", web.name, 6, plan["gpus"])
    assert web.name in defrag("-n", ns.name, "large")
    assert "ask a cluster administrator" in defrag("--as=nobody", fails=True)
    assert "no pod large is waiting" in defrag("large", fails=True)

    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "web-0"}}}
    ns.create({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": budget})
    wait_for(lambda: "defrag" not in reason(large), "the reason to drop the plan")
    assert "No plan for" in defrag("--apply", fails=True)
    assert [pod.name for pod in ns.pods()] == ["bare", "large", web.name]

    ns.delete("PodDisruptionBudget", "b")
    assert f"pod {ns.name}/large is running" in defrag("--apply", "--timeout=2m")
    [replacement] = ns.pods(named="web")
    assert (large.phase(), replacement.phase()) == ("Running", "Running")
    assert (gpu_of(large), gpu_of(replacement)) == (freed, gpu_of(bare))
    assert not [name for name in large.get()["metadata"]["annotations"] if "nominated" in name]


def test_two_pods_make_way_for_a_whole_gpu_and_neither_comes_back(ns):
    # The first GPU is the fuller, so each replacement would prefer it.
    moving, bare = on_each_gpu(ns, [4, 3], 2)
    freed = gpu_of(moving[0])
    whole = ns.pod("whole", main={"resources": {"limits": {"gpushare.dev/gpu": 1}}})
    wait_for(lambda: all(pod.name in reason(whole) for pod in moving), "the reason to name both pods")

    ns.share("web-1", memory="14Gi")
    assert "No plan for" in defrag(), "the replacement would be larger"
    ns.share("web-1", memory="3Gi")

    assert json.loads(defrag("--apply", "--timeout=2m", "-o", "json"))["applied"]
    assert (whole.phase(), gpu_of(whole)) == ("Running", freed)
    assert [gpu_of(pod) for pod in ns.wait_ready(2, named="web")] == [gpu_of(bare)] * 2


def test_a_pod_with_no_controller_is_not_moved(ns):
    ns.share("apart", memory="6Gi", placement="Spread")
    for name in ("a", "b"):
        ns.pod(name, share="apart").wait_ready()
    ns.share("large", memory="12Gi")
    ns.pod("large", share="large").wait_unschedulable()
    assert "has no controller to replace it" in defrag("--apply", fails=True)
    assert [pod.name for pod in ns.pods()] == ["a", "b", "large"]
