"""What an administrator does to a node, and to the installed chart."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from .api import Api, Object
from .namespace import Namespace
from .pods import WORKLOAD
from .tools import helm, run


class Node:
    def __init__(self, api: Api, name: str = "node-1") -> None:
        self.api = api
        self.name = name

    def get(self) -> Object:
        return self.api.get("Node", self.name)

    def gpu_node(self) -> Object:
        return self.api.get("GpuNode", self.name)

    def allocatable(self, resource: str = "gpushare.dev/memory-gib") -> int:
        amount: str = self.get()["status"]["allocatable"].get(resource, "0")
        return int(amount.replace("k", "000"))

    def label(self, labels: dict[str, str | None]) -> None:
        """None removes a label."""
        self.api.patch("Node", self.name, {"metadata": {"labels": labels}})

    def run(self, *command: object, fails: bool = False) -> str:
        """Runs a command on the node, as root."""
        return run(*([] if self.name == "node-1" else ["local-cluster", "on", self.name]), *command, fails=fails)

    def control(self, *action: object) -> str:
        """Does what `local-cluster --help` lists: "stop", "kubelet"; "power-off"; "power-on"."""
        return self.run("local-cluster", *action)

    def restart_kubelet(self) -> None:
        self.control("restart", "kubelet")

    def reboot(self) -> None:
        self.control("reboot")

    def gpu(self, action: str, index: int = 0) -> None:
        """Makes a simulated GPU "fault", "lose" its bus, or "restore" it."""
        self.run("simulated-gpu", action, index)

    def log(self, service: str) -> str:
        """The log of "kubelet", "containerd", "simulated-gpu" or a part of the control plane."""
        return self.run("cat", f"/var/log/{service}.log")

    def image(self, name: str, base: str = WORKLOAD, files: Path | None = None, env: Object | None = None) -> str:
        """Gives the node an image: `base`, with the folder `files` over its root and more variables."""
        variables = [f"--env={variable}={value}" for variable, value in (env or {}).items()]
        self.control("image", name, f"--from={base}", *([f"--files={files}"] if files else []), *variables)
        return name

    def add(self, gpus: str = "16") -> "Node":
        """Starts another node, which stays until the cluster ends: mark the scenario exclusive."""
        return Node(self.api, self.control("add-node", f"--gpus={gpus}").strip())


class Release(Namespace):
    """The chart's release, and its namespace."""

    def __init__(self, api: Api) -> None:
        super().__init__(api, "gpushare-system")
        self.chart = Path(os.environ["GPUSHARE_CHART"])
        self.image = os.environ["GPUSHARE_IMAGE"]

    def helm(self, action: str, *arguments: object, fails: bool = False) -> str:
        """Runs `helm ACTION gpushare ...` in the release's namespace."""
        return helm(action, "gpushare", *arguments, f"--namespace={self.name}", fails=fails)

    def upgrade(self, values: dict[str, Any] | None = None, *flags: str) -> str:
        """Installs or upgrades, adding `values` to those in force, and waits for the rollout."""
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(values or {}, file)
            file.flush()
            always = ["--install", "--create-namespace", "--reuse-values", f"--values={file.name}"]
            output = self.helm("upgrade", self.chart, *always, *flags)
        self.wait()
        return output

    def wait(self) -> None:
        """Waits until the chart's pods are ready, the first node offers its GPUs and the webhook answers."""
        run("local-cluster", "wait")
