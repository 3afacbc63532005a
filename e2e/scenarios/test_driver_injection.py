"""The driver reaches a container on each kind of node, and the container sees its own GPU and no other."""

import json
import shutil
from pathlib import Path

import pytest

from harness import ROOT, container, helm, kubectl, run, wait_for
from harness.tenants import wait_node_reason

pytestmark = [
    pytest.mark.cluster(gpus="2x16", exclusive=True, slow=True),
    pytest.mark.namespace(),
]

STAND_IN = ROOT / "e2e/simulated-driver/nvidia_runtime.py"
DRIVER, SPECS, TOOLKIT = Path("/run/nvidia/driver"), Path("/run/cdi"), Path("/var/lib/toolkit")
CONTAINERD = Path("/var/lib/node/containerd.conf")
OPERATORS_SETTINGS = """
[nvidia-container-runtime]
mode = "cdi"
modes.cdi.default-kind = "management.nvidia.com/gpu"
"""
LOOK = """
import ctypes, glob
try:
    ctypes.CDLL("libcuda.so.1")
except OSError:
    report(nodes=len(glob.glob("/dev/nvidia[0-9]*")))
else:
    report(nodes=len(glob.glob("/dev/nvidia[0-9]*")), **Gpu().identify())
idle()
"""


@pytest.fixture
def set_up(node, release):
    """Gives the node a driver, a toolkit and CDI specs as a platform does, and the chart these values."""

    def install_toolkit(settings, is_default):
        # The GPU Operator's layout: a wrapper that points the runtime at the settings beside it.
        config, wrapper = TOOLKIT / ".config/nvidia-container-runtime/config.toml", TOOLKIT / "nvidia-container-runtime"
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(settings)
        wrapper.write_text(f'#!/bin/sh\nXDG_CONFIG_HOME={TOOLKIT}/.config exec {STAND_IN} "$@"\n')
        wrapper.chmod(0o755)
        table = '\n[plugins."io.containerd.grpc.v1.cri".containerd]'
        default = "nvidia" if is_default else "runc"
        text = f'{CONTAINERD.read_text().partition(table)[0]}{table}\ndefault_runtime_name = "{default}"\n'
        for name, program in (("runc", "runc"), ("nvidia", wrapper)):
            text += f'runtimes.{name}.runtime_type = "io.containerd.runc.v2"\n'
            text += f'runtimes.{name}.options.BinaryName = "{program}"\n'
        if text != CONTAINERD.read_text():
            CONTAINERD.write_text(text)
            node.control("restart", "containerd")

    def set_up(own_folder=False, settings="", is_default=False, spec=None, injection="Auto", runtime_class=""):
        install_toolkit(settings, is_default)
        for old in SPECS.iterdir():
            old.unlink()
        if spec:
            (SPECS / "nvidia.json").write_text(run(STAND_IN, spec))
        # A driver's folder that has a usr holds a whole system, as the GPU Operator's and a node's own root do.
        if own_folder == (DRIVER / "usr").exists():
            shutil.rmtree(DRIVER / "usr") if own_folder else (DRIVER / "usr").mkdir()
            release.pods(named="plugin")[0].delete()
            release.wait()
        values = {"driver": {"injection": injection}, "workloads": {"runtimeClassName": runtime_class}}
        in_force = json.loads(helm("get", "values", "gpushare", f"--namespace={release.name}", "--all", "-ojson"))
        if any(in_force[part][key] != value for part in values for key, value in values[part].items()):
            release.upgrade(values)

    runtime_class = {"kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}
    node.api.apply({"apiVersion": "node.k8s.io/v1", **runtime_class})
    return set_up


def assert_each_sees_its_own_gpu(ns, node, method, env=None, mounts=(), volumes=()):
    wait_for(lambda: node.gpu_node()["status"]["injection"] == method, f"the plugin to choose {method}")
    # CUDA images ask for every GPU.
    image = node.image(f"local.test/cuda:{ns.name}", env={"NVIDIA_VISIBLE_DEVICES": "all", **(env or {})})
    fields = {"image": image, "volumeMounts": [*mounts]}
    ns.share("large", memory="12Gi")
    containers = [container(LOOK, name, **fields) for name in ("main", "proxy")]
    shared = ns.pod("shared", share="large", containers=containers, volumes=[*volumes])
    whole = ns.pod("whole", LOOK, main={**fields, "resources": {"limits": {"gpushare.dev/gpu": 1}}}, volumes=[*volumes])

    assert shared.report().items() >= {"nodes": 1, "devices": 1, "mps": True}.items()
    assert whole.report().items() >= {"nodes": 1, "devices": 1, "mps": False}.items()
    assert shared.report(container="proxy") == {"nodes": 0}
    gpus = {gpu["uuid"] for gpu in node.gpu_node()["status"]["gpus"]}
    assert {shared.report()["uuid"], whole.report()["uuid"]} == gpus


def test_on_gke_the_drivers_own_folder_is_mounted(ns, node, set_up):
    set_up(own_folder=True)
    assert_each_sees_its_own_gpu(ns, node, "Mounts")


def test_on_k3s_with_a_cdi_spec_that_is_used(ns, node, set_up):
    set_up(spec="--cdi-spec")
    assert_each_sees_its_own_gpu(ns, node, "CDI")


def test_on_k3s_with_no_cdi_spec_the_drivers_files_are_mounted_where_any_image_finds_them(ns, node, set_up):
    set_up()
    # The simulated libraries reach their kernel driver through a socket in ../lib64, and real ones through /dev.
    volumes = [{"name": "kernel", "hostPath": {"path": f"{DRIVER}/lib64/simulated-gpu.sock"}}]
    mounts = [{"name": "kernel", "mountPath": "/usr/lib/lib64/simulated-gpu.sock"}]
    assert_each_sees_its_own_gpu(ns, node, "Mounts", {"LD_LIBRARY_PATH": ""}, mounts, volumes)


def test_under_a_new_gpu_operator_the_driver_comes_from_its_management_spec_and_the_gpus_do_not(ns, node, set_up):
    """Pods get no runtime class, so this is also its NRI mode, which has none."""
    set_up(settings=OPERATORS_SETTINGS, spec="--management-spec")
    wait_for((SPECS / "gpushare.json").exists, "gpushare's own spec")
    assert_each_sees_its_own_gpu(ns, node, "CDI")


def test_on_eks_and_under_an_old_gpu_operator_the_default_runtime_is_used(ns, node, set_up):
    set_up(settings='nvidia-container-runtime.mode = "legacy"', is_default=True)
    assert_each_sees_its_own_gpu(ns, node, "Runtime")


def test_a_new_gpu_operators_runtime_refuses_a_bare_uuid_so_it_is_asked_to_generate_the_device(ns, node, set_up):
    set_up(settings=OPERATORS_SETTINGS, spec="--management-spec", runtime_class="nvidia")
    uuid = node.gpu_node()["status"]["gpus"][0]["uuid"]
    bare = ns.pod("bare", env={"NVIDIA_VISIBLE_DEVICES": uuid}, runtimeClassName="nvidia")

    assert_each_sees_its_own_gpu(ns, node, "Runtime")
    assert {pod.spec["runtimeClassName"] for pod in ns.pods()} == {"nvidia"}
    assert "unresolvable CDI devices" in bare.wait_phase("Failed").status()["state"]["terminated"]["message"]


def test_a_cdi_spec_that_the_runtime_would_refuse_is_not_used(node, set_up):
    set_up(spec="--cdi-spec")
    spec = (SPECS / "nvidia.json").read_text()

    def wait_method(method):
        wait_for(lambda: node.gpu_node()["status"]["injection"] == method, f"the plugin to choose {method}")

    for file, text in [("nvidia.yaml", spec), ("nvidia.json", spec.replace("nvidia-uvm-tools", "nvidia-modeset"))]:
        wait_method("CDI")
        (SPECS / file).write_text(text)
        wait_method("Mounts")
        (SPECS / file).unlink()
        (SPECS / "nvidia.json").write_text(spec)


def test_a_node_is_not_ready_while_the_chosen_method_cannot_work(ns, node, set_up):
    set_up(spec="--cdi-spec", injection="CDI", runtime_class="nvidia")
    spec = (SPECS / "nvidia.json").read_text()
    (SPECS / "nvidia.json").write_text(spec.replace(f'"{DRIVER}"', '"/run/nvidia/an-earlier-driver"'))

    assert "an-earlier-driver" in wait_node_reason(node, "CannotInjectDriver")
    wait_for(lambda: "nvidia-ctk cdi generate" in kubectl("gpushare", "doctor", fails=True), "doctor to give the cure")
    ns.share("two", memory="2Gi")
    pod = ns.pod("patient", LOOK, share="two")
    pod.wait_unschedulable()

    (SPECS / "nvidia.json").write_text(spec)
    assert pod.report()["mps"]
