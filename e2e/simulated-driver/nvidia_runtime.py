#!/usr/bin/env python3
"""Stands in for NVIDIA's container toolkit 1.20, for the simulated driver in its usual folder.

As a container runtime it gives a container the GPUs that it asks for, and hands over to runc. It reads the real one's
config.toml, and refuses the names that the real one refuses in the configured mode. The README says where they differ.

With --cdi-spec it prints the spec of `nvidia-ctk cdi generate`, and with --management-spec the GPU Operator's.
"""

import json
import os
import re
import sys
import uuid
from pathlib import Path
from typing import Any, NoReturn

import tomllib

Object = dict[str, Any]

DRIVER = Path("/run/nvidia/driver")
DRIVER_MOUNT = {"hostPath": str(DRIVER), "containerPath": "/usr/local/nvidia", "options": ["rbind", "ro"]}
COMMON_NODES = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]
GENERATED_KIND = "runtime.nvidia.com/gpu"
VARIABLE = "NVIDIA_VISIBLE_DEVICES"
REQUEST_FOLDER = "/var/run/nvidia-container-devices/"
SPEC_FIELDS = {"cdiVersion", "kind", "annotations", "devices", "containerEdits"}
SPEC_VERSIONS = {"0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0"}


def gpus() -> dict[str, list[str]]:
    """The device nodes behind each name of GPUs: an index, a UUID, or all."""
    cards = json.loads((DRIVER / "cards.json").read_text())
    names = {"all": [f"/dev/nvidia{card['minor']}" for card in cards]}
    for index, card in enumerate(cards):
        names[str(index)] = names[f"GPU-{uuid.UUID(bytes=bytes(card['uuid']))}"] = [names["all"][index]]
    return names


def cdi_spec(kind: str, devices: dict[str, list[str]], common_nodes: list[str]) -> Object:
    def edits(nodes: list[str]) -> Object:
        return {"deviceNodes": [{"path": node} for node in nodes]} if nodes else {}

    return {
        "cdiVersion": "0.5.0",
        "kind": kind,
        "devices": [{"name": name, "containerEdits": edits(nodes)} for name, nodes in devices.items()],
        "containerEdits": {**edits(common_nodes), "env": [f"{VARIABLE}=void"], "mounts": [DRIVER_MOUNT]},
    }


def settings() -> Object:
    file = Path(os.environ.get("XDG_CONFIG_HOME", "/etc"), "nvidia-container-runtime/config.toml")
    return tomllib.loads(file.read_text()) if file.exists() else {}


def refuse(message: str) -> NoReturn:
    """containerd reads a runtime's error from the file that it names in --log."""
    if "--log" in sys.argv:
        Path(sys.argv[sys.argv.index("--log") + 1]).write_text(json.dumps({"level": "error", "msg": message}))
    sys.exit(message)


def requested(config: Object, toolkit: Object, annotation_prefixes: list[str]) -> list[str]:
    """The devices that a container asks for. Annotations override mounts, and mounts override the variable."""
    annotations = sorted(config.get("annotations", {}).items())
    if lists := [value for key, value in annotations if key.startswith(tuple(annotation_prefixes))]:
        return ",".join(lists).split(",")

    targets = [mount["destination"] for mount in config["mounts"] if mount.get("source") == "/dev/null"]
    mounted = [target.removeprefix(REQUEST_FOLDER) for target in targets if target.startswith(REQUEST_FOLDER)]
    if mounted and toolkit.get("accept-nvidia-visible-devices-as-volume-mounts", False):
        return [re.sub(r"^cdi/([^/]+/[^/=]+)[/=]", r"\1=", name) for name in mounted]

    is_privileged = "CAP_SYS_ADMIN" in config["process"].get("capabilities", {}).get("bounding", [])
    if not is_privileged and not toolkit.get("accept-nvidia-visible-devices-envvar-when-unprivileged", True):
        return []
    environment = dict(entry.split("=", 1) for entry in config["process"].get("env", []))
    is_old_cuda_image = environment.get("CUDA_VERSION") and not environment.get("NVIDIA_REQUIRE_CUDA")
    names = environment.get(VARIABLE, "all" if is_old_cuda_image else "").replace(",", " ").split()
    if "void" in names:
        return []
    return next(([name] for name in names if name in ("all", "none")), names)


def read_spec(file: Path) -> Object | None:
    """None for a file that the real runtime leaves out, as it does without a word."""
    try:
        spec = json.loads(file.read_text())
    except ValueError:
        return None
    is_known = spec.keys() <= SPEC_FIELDS and spec["cdiVersion"] in SPEC_VERSIONS
    return spec if is_known and all(device["containerEdits"] for device in spec["devices"]) else None


def devices_of(spec: Object) -> dict[str, list[Object]]:
    common = spec.get("containerEdits", {})
    return {f"{spec['kind']}={device['name']}": [device["containerEdits"], common] for device in spec["devices"]}


def installed_devices(folders: list[str]) -> dict[str, list[Object]]:
    """A later folder overrides an earlier one. A device that two specs of one folder define cannot be used at all."""
    devices: dict[str, list[Object]] = {}
    conflicts: set[str] = set()
    for folder in folders:
        files = [file for file in Path(folder).glob("*") if file.suffix in (".json", ".yaml")]
        in_folder: dict[str, list[Object]] = {}
        for found in map(devices_of, filter(None, map(read_spec, files))):
            conflicts |= found.keys() & in_folder.keys()
            in_folder |= found
        devices |= in_folder
    return {name: edits for name, edits in devices.items() if name not in conflicts}


def generate(names: list[str], unknown_message: str) -> list[Object]:
    """The edits for GPUs that are looked up in the driver, and not in a spec. The name `none` is the driver alone."""
    known = {**gpus(), "none": []}
    if unknown := [name for name in names if name not in known]:
        refuse(unknown_message.format(unknown[0]))
    spec = cdi_spec(GENERATED_KIND, {name: known[name] for name in names}, COMMON_NODES)
    return [edit for edits in devices_of(spec).values() for edit in edits]


def resolve(names: list[str], mode: str, cdi: Object) -> list[Object]:
    """The CDI edits for these devices. Exits as the real runtime does if it cannot find one."""
    if mode == "legacy":
        # There a hook does the work, and it cannot change the container's environment.
        edits = generate(names, "nvidia-container-cli: device error: {}: unknown device")
        return [{**edit, "env": []} for edit in edits]
    default_kind = cdi.get("default-kind", "nvidia.com/gpu") if mode == "cdi" else GENERATED_KIND
    names = [name if "=" in name else f"{default_kind}={name}" for name in names]
    generated = [name.partition("=")[2] for name in names if name.startswith(f"{GENERATED_KIND}=")]
    if len(generated) == len(names):
        return generate(generated, "failed to generate CDI spec: the driver has no GPU {}")
    if generated:
        refuse("a CDI device with the vendor runtime.nvidia.com cannot be requested with other CDI devices")
    known = installed_devices(cdi.get("spec-dirs", ["/etc/cdi", "/var/run/cdi"]))
    if unknown := [name for name in names if name not in known]:
        refuse(f"failed to inject CDI devices: unresolvable CDI devices {', '.join(unknown)}")
    return [edits for name in names for edits in known[name]]


def apply(edits: list[Object], config: Object) -> None:
    for node in {node["path"] for edit in edits for node in edit.get("deviceNodes", [])}:
        if not Path(node).exists():
            refuse(f"failed to inject CDI devices: the node has no {node}")
        number = os.stat(node).st_rdev
        device = {"path": node, "type": "c", "major": os.major(number), "minor": os.minor(number), "fileMode": 0o666}
        config["linux"].setdefault("devices", []).append(device)
    for target, mount in {mount["containerPath"]: mount for edit in edits for mount in edit.get("mounts", [])}.items():
        config["mounts"].append({"source": mount["hostPath"], "destination": target, "options": mount["options"]})
    entries = config["process"].get("env", []) + [entry for edit in edits for entry in edit.get("env", [])]
    config["process"]["env"] = list({entry.partition("=")[0]: entry for entry in entries}.values())


def inject(config: Object) -> None:
    toolkit = settings()
    runtime = toolkit.get("nvidia-container-runtime", {})
    mode, cdi = runtime.get("mode", "auto"), runtime.get("modes", {}).get("cdi", {})
    if mode not in ("auto", "jit-cdi", "cdi", "legacy"):
        refuse(f"invalid mode {mode!r}")
    annotation_prefixes = cdi.get("annotation-prefixes", ["cdi.k8s.io/"]) if mode in ("auto", "cdi") else []
    if names := requested(config, toolkit, annotation_prefixes):
        apply(resolve(names, mode, cdi), config)


if __name__ == "__main__":
    arguments = sys.argv[1:]
    if arguments == ["--cdi-spec"]:
        print(json.dumps(cdi_spec("nvidia.com/gpu", gpus(), COMMON_NODES)))
    elif arguments == ["--management-spec"]:
        print(json.dumps(cdi_spec("management.nvidia.com/gpu", {"all": gpus()["all"] + COMMON_NODES}, [])))
    else:
        if "--bundle" in arguments:
            config_file = Path(arguments[arguments.index("--bundle") + 1], "config.json")
            container = json.loads(config_file.read_text())
            inject(container)
            config_file.write_text(json.dumps(container))
        os.execvp("runc", ["runc", *arguments])
