"""Nodes whose driver is old or not fully loaded, and what the plugin does for SELinux and the Topology Manager."""

import gzip
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from harness import condition, kubectl, wait_for
from harness.tenants import CHECKPOINT, pids, wait_node_reason

pytestmark = pytest.mark.cluster(gpus="180:B200", exclusive=True, values={"plugin.reportNuma": True})

DRIVER = Path("/run/nvidia/driver")
WHOLE = {"resources": {"limits": {"gpushare.dev/gpu": 1}}}
IDENTIFY = "report(**Gpu().identify()); idle()"


def restart(release, *parts):
    """Returns the new pods."""
    old = [release.pods(named=part)[0] for part in parts]
    for pod in old:
        pod.delete(wait=False)
    names = {pod.name for pod in old}
    return [
        wait_for(lambda p=part: [pod for pod in release.pods(named=p) if pod.name not in names])[0] for part in parts
    ]


def test_doctor_warns_of_blackwells_faults(node):
    assert "CUDA 13.2" in wait_node_reason(node, "KnownFaults", "Sharing")
    assert "B200 is a Blackwell GPU" in kubectl("gpushare", "doctor")


def test_a_whole_gpu_has_a_numa_node_only_on_a_node_without_shares(ns, node):
    def numa_node(name):
        pod = ns.pod(name, main=WHOLE).wait_ready()
        entries = json.loads(CHECKPOINT.read_text())["Data"]["PodDeviceEntries"]
        [found] = next(entry for entry in entries if entry["PodUID"] == pod.created["metadata"]["uid"])["DeviceIDs"]
        pod.delete(grace=1)
        return found

    assert numa_node("mixed") == "-1"
    node.label({"gpushare.dev/mode": "whole"})
    wait_for(lambda: node.allocatable() == 0, "shares to be withdrawn")
    assert numa_node("whole-only") == "0"
    node.label({"gpushare.dev/mode": None})


def test_a_starting_plugin_loads_nvidia_uvm_and_labels_its_folders_for_selinux(ns, node, release):
    state = Path("/var/lib/gpushare")
    os.setxattr(state, "security.selinux", b"system_u:object_r:var_lib_t:s0\0")
    Path("/dev/nvidia-uvm").unlink()
    restart(release, "plugin")
    assert "no /dev/nvidia-uvm" in wait_node_reason(node, "DriverMissing")

    draft = DRIVER / "bin/draft"
    draft.write_text('#!/bin/sh\n[ "$*" = "-u -c 0" ] && mknod -m 666 /dev/nvidia-uvm c 1 3\n')
    draft.chmod(0o755)
    draft.rename(DRIVER / "bin/nvidia-modprobe")
    ns.share("two", memory="2Gi")
    pod = ns.pod("after", IDENTIFY, share="two")
    assert pod.report()["mps"] and pod.exec("ls", "/dev/nvidia-uvm")

    mounted = [*state.glob("mps/*/client/control"), state / "node", *state.glob("spawn-safe/*/*")]
    labels = {os.getxattr(path, "security.selinux") for path in [state, *mounted]}
    assert labels == {b"system_u:object_r:container_file_t:s0\0"}


@pytest.mark.parametrize("debian", ["bookworm", "trixie"])
def test_an_old_driver_is_named_by_its_version_and_its_gpus_are_offered_whole(ns, node, release, debian):
    """With Debian's real MPS programs, of the drivers 535 and 550."""
    package = Path(os.environ["GPUSHARE_OLD_MPS"], debian)
    if not package.exists():
        pytest.skip("only Debian packages the MPS programs of these drivers")
    changelog = gzip.decompress((package / "usr/share/doc/nvidia-cuda-mps/changelog.Debian.gz").read_bytes())
    version = re.search(r"\(([\d.]+)-", changelog.decode())[1]
    for program in package.glob("usr/*bin/nvidia-cuda-mps-*"):
        (DRIVER / "bin" / program.name).unlink()
        shutil.copy(program, DRIVER / "bin")
    (DRIVER / "version").write_text(version)
    keeper, _ = restart(release, "keeper", "plugin")

    too_old = f"NVIDIA driver {version} is too old for shares"
    keeper.wait_log(too_old)
    wait_for(lambda: too_old in condition(node.gpu_node(), "Sharing")["message"], "the GpuNode to say so")
    wait_node_reason(node, "Serving")
    wait_for(lambda: too_old in kubectl("gpushare", "doctor", fails=True), "doctor to say so")

    ns.share("two", memory="2Gi")
    assert "too old for shares" in ns.pod("shared", share="two").wait_unschedulable()
    assert ns.pod("whole", IDENTIFY, main=WHOLE).report()["mps"] is False
    wait_for(lambda: node.allocatable() == 0, "the node to offer no shares")
    assert pids("nvidia-cuda-mps-control") == []
