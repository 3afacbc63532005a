"""What a GpuShare says of its pods, and what editing or deleting it does to them."""

from harness import condition, refusal, stays, wait_for

HOLD = "gpu = Gpu(); gpu.allocate(1024); gpu.compute(); report(**gpu.identify()); idle()"


def status_when(ns, name, check, what):
    return wait_for(lambda: check(status := ns.get("GpuShare", name)["status"]) and status, what)


def readiness(ns, name):
    return condition(ns.get("GpuShare", name), "Ready")


def test_describe_names_each_pod_with_its_gpu_or_with_why_it_waits(ns):
    ns.share("big", memory="8Gi", computeLimitPercent=30)
    uuid = ns.pod("runner", HOLD, share="big").report()["uuid"]
    ns.pod("waiter", share="big")

    status = status_when(
        ns,
        "big",
        lambda s: s["pods"][0]["usedMib"] >= 1024 and s["waiting"][0]["reason"] == "Unschedulable",
        "both pods",
    )
    cause = status["waiting"][0]["message"]
    assert cause.startswith("no GPU has room for 8 GiB") and "preemption" not in cause and "claims" not in cause
    [entry] = status["pods"]
    expected = {"name": "runner", "node": "node-1", "limitGib": 8, "computeLimitPercent": 27, "mps": "Attached"}
    assert expected.items() <= entry.items() and entry["peakMib"] >= entry["usedMib"]
    assert entry["gpu"] == uuid
    assert (status["largestFreeGib"], status["largestPossibleGib"]) == (7, 15)
    assert readiness(ns, "big")["reason"] == "PodsWaiting"
    described = ns.kubectl("describe", "gpushare", "big")
    assert all(word in described for word in ("runner", "waiter", uuid))
    assert "runner (node-1/gpu0)" in ns.kubectl("get", "gpushares")

    ns.delete("Pod", "waiter")
    wait_for(lambda: readiness(ns, "big")["status"] == "True", "the share to be ready")
    version = ns.get("GpuShare", "big")["metadata"]["resourceVersion"]
    stays(lambda: ns.get("GpuShare", "big")["metadata"]["resourceVersion"] == version, "an idle share is not written")


def test_a_share_that_no_gpu_could_serve_says_so_before_it_has_pods(ns):
    ns.share("fits", memory="15Gi")
    ns.share("huge", memory="16Gi")
    ns.share("exotic", memory="1Gi", gpuModels=["B9000"])
    wait_for(lambda: readiness(ns, "fits")["status"] == "True", "the share that fits")
    wait_for(lambda: "lower memory to 15Gi" in readiness(ns, "huge")["message"], "the largest size")
    wait_for(lambda: readiness(ns, "exotic")["reason"] == "NoSuchModel", "the missing model")


def test_editing_or_deleting_a_share_never_touches_a_running_pod(ns):
    ns.share("s", memory="2Gi")
    old = ns.pod("old", HOLD, share="s").wait_ready()
    ns.patch("Pod", "old", {"metadata": {"labels": {"gpushare.dev/share": "another"}}})
    ns.share("s", memory="3Gi")
    status_when(ns, "s", lambda s: s["observedGeneration"] == 2 and s["outdatedPods"] == 1, "the outdated pod")
    ns.pod("new", share="s")
    status = status_when(ns, "s", lambda s: s["runningPods"] == 2, "both pods")
    assert [(pod["name"], pod["limitGib"], "outdated" in pod) for pod in status["pods"]] == [
        ("new", 3, False),
        ("old", 2, True),
    ]

    ns.delete("GpuShare", "s")
    [warning] = ns.api.warnings
    assert "in use by 2 pod(s)" in warning
    assert "no GpuShare" in wait_for(lambda: refusal(ns.pod, "late", share="s", dry_run=True), "a refusal")
    old.python("Gpu().compute()")
    assert old.ready() and old.restarts() == 0
