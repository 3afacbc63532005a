"""A node goes on without the API server, its state folder or its plugin, and what it reports meanwhile is true."""

import fcntl
import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness import Api, container, run, wait_for
from harness.tenants import PLUGINS, assert_unharmed, host_pid, pids, server, wait_node_reason

pytestmark = pytest.mark.cluster(exclusive=True, slow=True)

STATE = Path("/var/lib/gpushare")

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
def plugin_down():
    """Kills the plugin, and keeps the next one from serving: it waits for this lock."""
    os.kill(pids("gpushare-plugin")[0], signal.SIGKILL)
    with open(STATE / "plugin.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
def fresh_plugin(node, release):
    """The kubelet restarts a container at once only the first time."""
    [plugin] = release.pods(named="plugin")
    if plugin.restarts():
        plugin.delete()
        release.wait_ready(1, named="plugin")
    wait_node_reason(node, "Serving")


def log_on_node(pod, name, restarts):
    files = Path("/var/log/pods").glob(f"{pod.namespace}_{pod.name}_*/{name}/{restarts}.log")
    return "".join(file.read_text() for file in files)


def test_containers_restart_and_are_capped_while_the_api_server_is_unreachable(ns, node):
    ns.share("two", memory="2Gi", containers=["a", "b"])
    ns.share("plain", memory="2Gi")
    mounts = {name: [{"name": "work", "mountPath": "/work", "subPath": name}] for name in "ab"}
    containers = [container(GREEDY_AFTER_RESTART, name, volumeMounts=mounts[name]) for name in "ab"]
    volumes = [{"name": "work", "emptyDir": {}}]
    pod = ns.pod("pair", share="two", containers=containers, volumes=volumes, restartPolicy="Always")
    neighbour = server(ns, "neighbour", "plain", "--pause-seconds=0.2").wait_ready()
    assert [pod.wait_ready().report(container=name) for name in "ab"] == [{}, {}]
    first_runs = {name: host_pid(pod, name) for name in "ab"}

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
    node.gpu("lose")
    wait_for(lambda: not pod.ready(), "the pod to turn unready")

    shutil.rmtree(STATE / "node")
    shutil.rmtree(STATE / "spawn-safe")
    node.gpu("restore")
    wait_for(lambda: pod.ready() and pod.restarts("gpushare") == 1, "a new sidecar to make it ready")
    wait_for(lambda: set(copy.rglob("*")) == files, "the spawn safety files")
    assert pod.restarts() == 0
