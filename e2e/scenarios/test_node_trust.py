"""What the plugin lets callers do, and how it yields to another device plugin."""

import socket
from pathlib import Path

import pytest

from harness import Api, ApiError, container, wait_for
from harness.tenants import pids, server, wait_node_reason

pytestmark = pytest.mark.cluster(exclusive=True)

CALLER = """
import socket

def connect():
    caller = socket.socket(socket.AF_UNIX)
    caller.connect("/proc/%s/root/run/gpushare/node/plugin.sock" % sidecar)
    return caller

def receive(caller):
    try:
        return caller.recv(65536).decode()
    except ConnectionError:
        return ""

commands = {pid: open(f"/proc/{pid}/cmdline").read() for pid in sorted(filter(str.isdigit, os.listdir("/proc")))}
sidecar = next(pid for pid, command in commands.items() if command.endswith("sidecar\\0run\\0"))
heard = receive(connect())
speaker = connect()
receive(speaker)
speaker.send(b"tell me about the others")
hung_up = receive(speaker) == ""
callers = [connect() for _ in range(100)]
report(heard=heard, hung_up=hung_up, answered=sum(bool(receive(caller)) for caller in callers))
idle()
"""


def test_the_nodes_socket_tells_a_pod_of_itself_alone_and_limits_it(ns):
    ns.share("secret", memory="3Gi", containers=["hidden"])
    ns.share("two", memory="2Gi")
    ns.pod("neighbour", share="secret", containers=[container(name="hidden")]).wait_ready()
    # The pod reaches the socket as its own sidecar does: the same user, in one process namespace.
    seen = ns.pod("caller", CALLER, share="two", uid=65532, shareProcessNamespace=True).report()

    assert "container main" in seen["heard"] and "2 GiB" in seen["heard"]
    assert "hidden" not in seen["heard"] and "3 GiB" not in seen["heard"]
    assert seen["hung_up"]
    assert 1 <= seen["answered"] <= 8
    assert server(ns, "next", "two").report()["mps"] is True


def test_a_plugin_can_write_only_its_own_gpunode(api):
    [plugin] = pids("gpushare-plugin")
    as_plugin = Api(Path(f"/proc/{plugin}/root/var/run/secrets/kubernetes.io/serviceaccount/token").read_text())
    other = {"apiVersion": "gpushare.dev/v1alpha1", "kind": "GpuNode", "metadata": {"name": "other"}, "spec": {}}
    change = {"status": {"driverVersion": "0"}}

    with pytest.raises(ApiError, match="only the GpuNode of its own node"):
        as_plugin.create(other)
    as_plugin.patch("GpuNode", "node-1/status", change)
    wait_for(lambda: api.get("GpuNode", "node-1")["status"]["driverVersion"] != "0", "the plugin to put it right")


def test_no_gpu_is_offered_while_another_plugin_hands_them_out(node):
    with socket.socket(socket.AF_UNIX) as rival:
        rival.bind("/var/lib/kubelet/device-plugins/nvidia-gpu.sock")
        rival.listen(4096)
        assert "nvidia-gpu.sock" in wait_node_reason(node, "OtherPlugin")
        wait_for(lambda: node.allocatable() == node.allocatable("gpushare.dev/gpu") == 0, "no GPU to be offered")
    wait_node_reason(node, "Serving")
    wait_for(lambda: node.allocatable() == 15, "the GPU to be offered again")
