"""Pods share one GPU, each within its share."""

import time

import pytest

from harness import condition, pod_template, wait_for

IDENTIFY = "gpu = Gpu(); gpu.compute(); report(**gpu.identify()); idle()"
SERVE = "import serve; serve.main()"


def served(pod):
    return max(report.get("served", 0) for report in pod.reports())


@pytest.mark.namespace()
def test_pods_of_different_users_compute_at_the_same_time(ns):
    ns.share("small", memory="2Gi")
    pods = []
    for number, uid in enumerate((1000, 0, 2000, 1000)):
        pods.append(ns.pod(f"user-{number}", SERVE, share="small", uid=uid))
        assert (pods[-1].report()["uid"], pods[-1].report()["mps"]) == (uid, True)

    before = {pod: served(pod) for pod in pods}
    wait_for(lambda: all(served(pod) > count for pod, count in before.items()), "all four to serve more")
    assert not any("failed" in report for pod in pods for report in pod.reports())


def test_a_restricted_pod_computes_under_its_cap_with_no_added_rights(ns):
    ns.share("capped", memory="4Gi", computeLimitPercent=25)
    code = """
    gpu = Gpu()
    gpu.compute()
    report(**gpu.identify(), within=gpu.can_allocate(3 * 1024), beyond=gpu.can_allocate(1024))
    """
    rights = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}, "readOnlyRootFilesystem": True}
    pod = ns.pod("model", code, share="capped", uid=10001, main={"securityContext": rights})

    expected = {"uid": 10001, "devices": 1, "mps": True, "multiprocessors": 32, "within": True, "beyond": False}
    assert pod.report().items() >= expected.items()
    assert ns.api.warnings == []
    assert not {"hostIPC", "hostPID", "hostNetwork"} & pod.spec.keys()
    assert not any("hostPath" in volume for volume in pod.spec["volumes"])
    assert pod.spec["containers"][0]["securityContext"] == rights


def test_each_pod_has_shared_memory_of_its_own(ns):
    ns.share("loaders", memory="2Gi")
    code = """
    import multiprocessing, pathlib, shutil, socket

    batch = pathlib.Path("/dev/shm", socket.gethostname())
    worker = multiprocessing.Process(target=lambda: batch.write_bytes(b"x" * (200 << 20)))
    worker.start()
    worker.join()
    report(mps=Gpu().identify()["mps"], batch_mib=batch.read_bytes().count(b"x") >> 20)
    wait_for_file("/tmp/both-wrote")
    total, used, _ = shutil.disk_usage("/dev/shm")
    report(files=os.listdir("/dev/shm"), total_mib=total >> 20, used_mib=used >> 20)
    idle()
    """
    volume = {"name": "own", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}
    mount = {"name": "own", "mountPath": "/dev/shm"}
    plain = ns.pod("plain", code, share="loaders")
    own = ns.pod("own", code, share="loaders", volumes=[volume], main={"volumeMounts": [mount]})

    assert plain.report() == own.report() == {"mps": True, "batch_mib": 200}
    for pod in (plain, own):
        pod.touch("/tmp/both-wrote")
        assert (pod.report(1)["files"], pod.report(1)["used_mib"]) == ([pod.name], 200)
    assert own.report(1)["total_mib"] == 2048
    assert [found for found in own.spec["containers"][0]["volumeMounts"] if found["mountPath"] == "/dev/shm"] == [mount]


def test_a_cron_jobs_runs_finish_with_their_program_and_free_the_share(ns, node):
    ns.share("nightly", memory="15Gi")
    code = """
    gpu = Gpu()
    gpu.compute()
    report(**gpu.identify())
    wait_for_file("/tmp/finish")
    sys.exit(int(os.environ["STATUS"]))
    """

    def schedule(when, status):
        # With this grace, a sidecar that waited to be killed would outlast the test.
        template = pod_template(code, share="nightly", env={"STATUS": status}, terminationGracePeriodSeconds=900)
        job = {"spec": {"backoffLimit": 0, "template": template}}
        spec = {"schedule": when, "concurrencyPolicy": "Forbid", "jobTemplate": job}
        ns.apply({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "nightly"}, "spec": spec})

    def finish(pod, phase, status):
        assert pod.report()["mps"]
        pod.touch("/tmp/finish")
        assert pod.wait_phase(phase).status()["state"]["terminated"]["exitCode"] == status

    # A run that is overdue starts at once, which spares the test two minutes of waiting.
    schedule("0 0 1 1 *", 0)
    ns.patch("CronJob", "nightly/status", {"status": {"lastScheduleTime": "2020-01-01T00:00:00Z"}})
    [first] = wait_for(ns.pods, "the first run")
    schedule("* * * * *", 3)
    finish(first, "Succeeded", 0)

    [second] = wait_for(lambda: [pod for pod in ns.pods() if pod.name != first.name], "the second run")
    ns.patch("CronJob", "nightly", {"spec": {"suspend": True}})
    finish(second, "Failed", 3)
    wait_for(lambda: node.gpu_node()["status"]["gpus"][0]["freeGib"] == 15, "the share to be free")


def test_three_pods_fill_a_gpu_and_a_fourth_waits_and_then_runs(ns):
    ns.share("quarter", memory="4Gi")
    pods = [ns.pod(f"model-{number}", IDENTIFY, share="quarter") for number in range(3)]
    [gpu] = {pod.report()["uuid"] for pod in pods}

    fourth = ns.pod("fourth", IDENTIFY, share="quarter")
    assert "no GPU has room for 4 GiB" in fourth.wait_unschedulable()
    wait_for(lambda: [pod["name"] for pod in ns.get("GpuShare", "quarter")["status"]["waiting"]] == ["fourth"])
    assert condition(ns.get("GpuShare", "quarter"), "Ready")["status"] == "False"

    pods[0].delete()
    assert (fourth.report()["uuid"], fourth.report()["mps"]) == (gpu, True)
    wait_for(lambda: condition(ns.get("GpuShare", "quarter"), "Ready")["status"] == "True", "the share to be ready")


def test_kubectl_shows_each_pod_with_its_node_and_gpu(ns, node):
    ns.share("detectors", memory="3Gi")
    pods = [ns.pod(name, IDENTIFY, share="detectors") for name in ("faces", "plates")]
    [gpu] = {pod.report()["uuid"] for pod in pods}
    ns.wait_ready(2)
    wait_for(lambda: ns.get("GpuShare", "detectors")["status"]["runningPods"] == 2, "the status")
    ns.kubectl("wait", "gpushare/detectors", "--for=condition=Ready", "--timeout=2m")

    row = ns.kubectl("get", "gpushares", "--no-headers")
    assert row.split()[:3] == ["detectors", "3Gi", "True"]
    for word in ("faces", "plates", node.name):
        assert word in row
    for described in (ns.kubectl("describe", "gpushare", "detectors"), ns.kubectl("describe", "gpunode", node.name)):
        for word in ("faces", "plates", node.name, gpu, "Ready"):
            assert word in described
    assert gpu in pods[0].logs("gpushare")


def writes(api):
    """Counts of the requests that would change something, with or without effect; heartbeats aside."""
    lines = api.text("GET", "/metrics").splitlines()
    return {
        line
        for line in lines
        if line.startswith("apiserver_request_total{")
        and any(f'verb="{verb}"' in line for verb in ("POST", "PUT", "PATCH", "APPLY", "DELETE"))
        and not any(f'resource="{kind}"' in line for kind in ("leases", "tokenreviews", "subjectaccessreviews"))
    }


def test_an_idle_cluster_sees_no_writes(ns):
    ns.share("steady", memory="8Gi")
    # Its kernels are long, so its busy time does not depend on this machine's load.
    steady = "gpu = Gpu()\nwhile True: gpu.launch_long(2); gpu.synchronize()"
    ns.pod("running", steady, share="steady").wait_ready()
    ns.pod("waiting", share="steady").wait_unschedulable()

    # Longer than any period with which the plugin or the operator reports.
    quiet_seconds = 35
    last = {"counts": set(), "changed": set(), "at": 0}

    def quiet():
        if (counts := writes(ns.api)) != last["counts"]:
            last.update(counts=counts, changed=counts - last["counts"], at=time.monotonic())
        time.sleep(2)
        assert time.monotonic() - last["at"] > quiet_seconds + 2, f"the last writes were {last['changed']}"
        return True

    wait_for(quiet, f"{quiet_seconds} s without a write")
