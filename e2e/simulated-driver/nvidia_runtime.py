#!/usr/bin/env python3
"""Stands in for NVIDIA's container toolkit 1.20, for the simulated driver in its usual folder.

As a container runtime it gives a container the GPUs in its NVIDIA_VISIBLE_DEVICES, and hands over to runc. It reads
the real one's config.toml, and refuses the names that the real one refuses in the configured mode.

With --cdi-spec it prints the spec of `nvidia-ctk cdi generate`, and with --management-spec the GPU Operator's.
"""

import json
import os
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


def resolve(names: list[str], runtime: Object) -> list[Object]:
    """The CDI edits for these devices. Exits as the real runtime does if it cannot find one."""
    mode, cdi = runtime.get("mode", "auto"), runtime.get("modes", {}).get("cdi", {})
    if mode == "legacy" and (unknown := [name for name in names if name not in gpus()]):
        refuse(f"nvidia-container-cli: device error: {unknown[0]}: unknown device")
    default_kind = cdi.get("default-kind", "nvidia.com/gpu") if mode == "cdi" else GENERATED_KIND
    names = [name if "=" in name else f"{default_kind}={name}" for name in names]
    generated = [name.startswith(f"{GENERATED_KIND}=") for name in names]
    if all(generated):
        specs = [cdi_spec(GENERATED_KIND, gpus(), COMMON_NODES)]
    elif any(generated):
        refuse("a CDI device with the vendor runtime.nvidia.com cannot be requested with other CDI devices")
    else:
        folders = cdi.get("spec-dirs", ["/etc/cdi", "/var/run/cdi"])
        specs = [json.loads(file.read_text()) for folder in folders for file in Path(folder).glob("*.json")]
    known = {
        f"{spec['kind']}={device['name']}": [device["containerEdits"], spec.get("containerEdits", {})]
        for spec in specs
        for device in spec["devices"]
    }
    if unknown := [name for name in names if name not in known]:
        refuse(f"failed to inject CDI devices: unresolvable CDI devices {', '.join(unknown)}")
    return [edits for name in names for edits in known[name]]


def inject(config: Object) -> None:
    environment = dict(entry.split("=", 1) for entry in config["process"].get("env", []))
    wanted, toolkit = environment.get(VARIABLE, ""), settings()
    is_privileged = "CAP_SYS_ADMIN" in config["process"].get("capabilities", {}).get("bounding", [])
    is_trusted = is_privileged or toolkit.get("accept-nvidia-visible-devices-envvar-when-unprivileged", True)
    if wanted in ("", "void") or not is_trusted:
        return
    edits = resolve(wanted.split(","), toolkit.get("nvidia-container-runtime", {}))
    for node in {node["path"] for edit in edits for node in edit.get("deviceNodes", [])}:
        number = os.stat(node).st_rdev
        device = {"path": node, "type": "c", "major": os.major(number), "minor": os.minor(number), "fileMode": 0o666}
        config["linux"].setdefault("devices", []).append(device)
    for target, mount in {mount["containerPath"]: mount for edit in edits for mount in edit.get("mounts", [])}.items():
        config["mounts"].append({"source": mount["hostPath"], "destination": target, "options": mount["options"]})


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
