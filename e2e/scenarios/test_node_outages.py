"""A node goes on without the API server, its state folder or its plugin, and what it reports meanwhile is true."""

import json
import os
import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness import Api, condition, container, kubectl, run, wait_for
from harness.tenants import PLUGINS, assert_unharmed, gpu_status, pids, server, wait_node_reason

pytestmark = pytest.mark.cluster("2x16", exclusive=True, slow=True, values={"operator.replicas": 2})

STATE = Path("/var/lib/gpushare")
IDENTIFY = "report(**Gpu().identify())"

# In its first run it only waits. In later ones two workers take 3 GiB of a 2 GiB share.
GREEDY_AFTER_RESTART = """
import multiprocessing

def work():
    Gpu().allocate(1200)
    idle()

if os.path.exists("/work/ran"):
    workers = [multiprocessing.Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    while all(worker.is_alive() for worker in workers):
        time.sleep(0.1)
    report(exit_codes=sorted(str(worker.exitcode) for worker in workers))
open("/work/ran", "w").close()
report()
idle()
"""


@contextmanager
def api_server_unreachable():
    """Takes its address away, in the cluster's own network. Open connections fall silent, as in a partition."""
    config = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
    address = urlsplit(config["clusters"][0]["cluster"]["server"]).hostname
    run("ip", "address", "delete", f"{address}/32", "dev", "lo")
    try:
        yield
    finally:
        run("ip", "address", "add", f"{address}/32", "dev", "lo")


@contextmanager
def plugin_hung():
    [plugin] = pids("gpushare-plugin")
    os.kill(plugin, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(plugin, signal.SIGCONT)


def log_on_node(pod, name, restarts):
    files = Path("/var/log/pods").glob(f"{pod.namespace}_{pod.name}_*/{name}/{restarts}.log")
    return "".join(file.read_text() for file in files)


def test_an_unplanned_pod_whose_init_container_had_a_whole_gpu_costs_only_that_gpu(ns, node):
    build = container(IDENTIFY, "build", resources={"limits": {"gpushare.dev/gpu": 1}})
    unplanned = ns.pod("unplanned", nodeName=node.name, initContainers=[build]).wait_ready()
    held = unplanned.report(container="build")["uuid"]

    ns.share("two", memory="2Gi")
    assert ns.pod("next", IDENTIFY, share="two").report()["uuid"] != held
    wait_for(lambda: {gpu_status(node, n)["uuid"]: gpu_status(node, n)["mode"] for n in (0, 1)}[held] == "Whole")


def test_the_start_of_a_container_does_not_list_pods_past_the_cache(api, ns):
    def lists():
        pattern = r'^apiserver_request_total\{.*resource="pods",scope="cluster".*verb="LIST".*\} (\d+)'
        return sum(map(int, re.findall(pattern, api.text("GET", "/metrics"), re.M)))

    ns.share("two", memory="2Gi")
    before = lists()
    assert before > 0, "the pattern finds the metric"
    for pod in [ns.pod(f"pod-{n}", "report()", share="two") for n in range(4)]:
        pod.report()
    # On a busy machine a watch can lag, and then the plugin rightly asks.
    assert lists() - before < 4


def test_containers_restart_and_are_capped_while_the_api_server_is_unreachable(ns, node):
    ns.share("two", memory="2Gi", containers=["a", "b"])
    ns.share("plain", memory="2Gi")
    mounts = {name: [{"name": "work", "mountPath": "/work", "subPath": name}] for name in "ab"}
    containers = [container(GREEDY_AFTER_RESTART, name, volumeMounts=mounts[name]) for name in "ab"]
    volumes = [{"name": "work", "emptyDir": {}}]
    pod = ns.pod("pair", share="two", containers=containers, volumes=volumes, restartPolicy="Always")
    neighbour = server(ns, "neighbour", "plain", "--pause-seconds=0.2").wait_ready()
    assert [pod.wait_ready().report(container=name) for name in "ab"] == [{}, {}]
    first_runs = {name: pod.host_pid(name) for name in "ab"}

    def restarts_and_is_capped(name):
        os.kill(first_runs[name], signal.SIGKILL)
        wait_for(lambda: '["-9", "None"]' in log_on_node(pod, name, 1), f"{name} to restart and lose one worker")

    with api_server_unreachable():
        restarts_and_is_capped("a")
        old_sockets = set(PLUGINS.glob("gpushare-*.sock"))
        os.kill(pids("gpushare-plugin")[0], signal.SIGKILL)
        wait_for(lambda: len(set(PLUGINS.glob("gpushare-*.sock")) - old_sockets) == 3, "a new plugin to serve")
        restarts_and_is_capped("b")

    neighbour.api = Api()
    assert_unharmed(neighbour)
    assert server(ns, "after", "plain").report()["mps"] is True


def test_a_sidecar_is_restarted_if_the_folder_of_its_socket_is_deleted_while_it_is_unready(ns, node):
    ns.share("two", memory="2Gi")
    pod = ns.pod("idle", share="two").wait_ready()
    [copy] = (STATE / "spawn-safe").iterdir()
    files = set(copy.rglob("*"))
    index = wait_for(lambda: [n for n in (0, 1) if gpu_status(node, n).get("tenants")])[0]
    node.gpu("lose", index)
    wait_for(lambda: not pod.ready(), "the pod to turn unready")

    shutil.rmtree(STATE / "node")
    shutil.rmtree(STATE / "spawn-safe")
    node.gpu("restore", index)
    wait_for(lambda: pod.ready() and pod.restarts("gpushare") == 1, "a new sidecar to make it ready")
    wait_for(lambda: set(copy.rglob("*")) == files, "the spawn safety files")
    assert pod.restarts() == 0


def test_a_node_whose_plugin_hangs_stops_saying_ready_in_every_view(ns, node, release):
    ns.share("two", memory="2Gi")
    running = server(ns, "running", "two", "--pause-seconds=0.2").wait_ready()
    wait_for(lambda: condition(ns.get("GpuShare", "two"), "Ready")["reason"] == "PodsRunning", "the share to be well")
    metrics = f"/api/v1/namespaces/{release.name}/pods/{release.pods(named='operator')[0].name}:8080/proxy/metrics"

    with plugin_hung():
        wait_node_reason(node, "PluginGone")
        assert node.gpu_node()["status"]["summary"]["healthy"] == "?/2"
        waiting = ns.pod("waiting", IDENTIFY, share="two")
        waiting.wait_unschedulable()
        wait_for(lambda: condition(ns.get("GpuShare", "two"), "Ready")["reason"] == "PluginGone", "the share to follow")
        assert "Healthy" not in (top := kubectl("gpushare", "top", "-A")) and "health is unknown" in top
        assert "The device plugin does not run or does not answer" in kubectl("gpushare", "doctor", fails=True)
        wait_for(lambda: 'gpushare_node_plugin_gone{node="node-1"} 1' in ns.api.text("GET", metrics), "the metric")

    wait_node_reason(node, "Serving")
    assert node.gpu_node()["status"]["summary"]["healthy"] == "2/2"
    assert waiting.report()["mps"] is True
    assert_unharmed(running)
    assert running.events("GpuFailed") == []


def test_a_kubelet_that_restarts_before_the_plugin_fails_only_pods_with_a_gpu_container_that_is_not_running(ns, node):
    ns.share("two", memory="2Gi")
    ns.share("both", memory="2Gi", containers=["main", "done"])
    running = server(ns, "running", "two", "--pause-seconds=0.2")
    initializing = ns.pod("initializing", share="two", initContainers=[container("report(); idle()", "init")])
    backing_off = ns.pod("backing-off", "sys.exit(1)", share="two", restartPolicy="Always")
    half_done = ns.pod("half-done", share="both", containers=[container("report(); idle()"), container("", "done")])
    running.wait_ready()
    initializing.report(container="init")
    half_done.report()
    beside_the_finished = Path(f"/proc/{half_done.host_pid()}")
    wait_for(lambda: "terminated" in half_done.status("done")["state"], "one container to finish")
    wait_for(lambda: backing_off.restarts() and "running" not in backing_off.status()["state"], "the back-off")

    with plugin_hung():
        # The container in back-off may have just been started again.
        node.control("stop", "kubelet")
        wait_for(lambda: len(pids("python3")) == 3, "only the three containers that do not exit to run")
        node.control("start", "kubelet")
        for pod in (initializing, backing_off, half_done):
            wait_for(lambda pod=pod: pod.phase() in ("Failed", "Succeeded"), f"{pod} to be rejected")
            pod.wait_event("UnexpectedAdmissionError")
        # A rejection clears the containers' statuses, and the kubelet does not always write them again.
        wait_for(lambda: not beside_the_finished.exists(), "the running container to be stopped")
        assert [initializing.phase(), backing_off.phase()] == ["Failed", "Failed"]

    wait_for(lambda: node.allocatable() == 30, "the plugin to register")
    assert_unharmed(running)
