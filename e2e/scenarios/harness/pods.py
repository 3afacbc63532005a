"""Pods that run a Python snippet: their manifests, and a handle on one that exists."""

import json
import re
import textwrap
from pathlib import Path
from typing import Any

from .api import Api, ApiError, Object, condition
from .tools import kubectl, run
from .waiting import StopWaiting, wait_for

WORKLOAD = "local.test/workload:latest"


def _python(code: str) -> list[str]:
    start = "import sys; sys.path.append('/programs'); from snippet import *"
    return ["python3", "-u", "-c", f"{start}\n{textwrap.dedent(code)}"]


def container(code: str = "idle()", name: str = "main", env: Object | None = None, **fields: Any) -> Object:
    """A restricted container that runs `code`, with all of e2e/programs/snippet.py at hand."""
    return {
        "name": name,
        "image": WORKLOAD,
        "imagePullPolicy": "IfNotPresent",
        "command": [word.replace("$", "$$") for word in _python(code)],
        "env": [{"name": name, "value": str(value)} for name, value in (env or {}).items()],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        **fields,
    }


def pod_template(
    code: str = "idle()",
    share: str | None = None,
    uid: int = 1000,
    env: Object | None = None,
    labels: Object | None = None,
    annotations: Object | None = None,
    main: Object | None = None,
    **spec: Any,
) -> Object:
    """A pod's metadata and spec. `main` holds fields of its one container, and `spec` those of the pod."""
    return {
        "metadata": {
            "labels": {**({"gpushare.dev/share": share} if share else {}), **(labels or {})},
            "annotations": annotations or {},
        },
        "spec": {
            "containers": [{**container(code, env=env), **(main or {})}],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 2,
            "automountServiceAccountToken": False,
            "securityContext": {
                "runAsUser": uid,
                "runAsNonRoot": uid != 0,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            **spec,
        },
    }


def deployment(name: str, replicas: int, code: str = "idle()", **options: Any) -> Object:
    """A Deployment whose pods have the label app=NAME. The options are those of `pod_template`."""
    template = pod_template(code, restartPolicy="Always", **options)
    template["metadata"]["labels"]["app"] = name
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


class Pod:
    """Where a method takes a container, the default is the pod's first."""

    def __init__(self, api: Api, created: Object) -> None:
        self.api = api
        self.name: str = created["metadata"]["name"]
        self.namespace: str = created["metadata"]["namespace"]
        self.created = created
        self.spec: Object = created["spec"]
        """As admitted."""
        self._first: str = self.spec["containers"][0]["name"]

    def __repr__(self) -> str:
        return f"pod {self.name}"

    def get(self) -> Object:
        return self.api.get("Pod", self.name, self.namespace)

    def phase(self) -> str:
        return str(self.get()["status"]["phase"])

    def ready(self) -> bool:
        return condition(self.get(), "Ready").get("status") == "True"

    def status(self, container: str | None = None) -> Object:
        """A container's status, or an empty one."""
        status = self.get()["status"]
        statuses = status.get("containerStatuses", []) + status.get("initContainerStatuses", [])
        return next((found for found in statuses if found["name"] == (container or self._first)), {})

    def restarts(self, container: str | None = None) -> int:
        return int(self.status(container).get("restartCount", 0))

    def events(self, reason: str | None = None) -> list[Object]:
        found = self.api.list(
            "Event", self.namespace, fields=f"involvedObject.kind=Pod,involvedObject.name={self.name}"
        )
        return [event for event in found if reason in (None, event["reason"])]

    def logs(self, container: str | None = None, previous: bool = False) -> str:
        """Empty until the container has started."""
        path = self.api.path("Pod", f"{self.name}/log", self.namespace)
        try:
            return self.api.text("GET", path, container=container or self._first, previous=previous or None)
        except ApiError as error:
            if error.code != 400:
                raise
            return ""

    def reports(self, container: str | None = None) -> list[Object]:
        """All that the snippet has passed to `report` so far."""
        return [json.loads(line) for line in self.logs(container).splitlines() if re.fullmatch(r'\{(".*)?\}', line)]

    def _wait(self, check: Any, what: str) -> Any:
        __tracebackhide__ = True

        def unless_finished() -> Any:
            status = self.get()["status"]
            if not (value := check()) and status["phase"] in ("Succeeded", "Failed"):
                end = f"{status['phase']} {status.get('reason', '')} {status.get('message', '')}".strip()
                raise StopWaiting(f"{self} finished ({end}) before {what}:\n{self.logs()}")
            return value

        return wait_for(unless_finished, f"{what} ({self})")

    def wait_ready(self) -> "Pod":
        self._wait(self.ready, "it was ready")
        return self

    def wait_phase(self, phase: str) -> "Pod":
        self._wait(lambda: self.phase() == phase, f"it was {phase}")
        return self

    def wait_log(self, pattern: str, container: str | None = None) -> re.Match[str]:
        match: re.Match[str] = self._wait(lambda: re.search(pattern, self.logs(container)), f"it logged {pattern!r}")
        return match

    def wait_event(self, reason: str, saying: str = "") -> Object:
        def matching() -> list[Object]:
            return [event for event in self.events(reason) if saying in event["message"]]

        return wait_for(matching, f"the event {reason} on {self}" + (f" to say {saying!r}" if saying else ""))[-1]

    def wait_unschedulable(self) -> str:
        """Waits until a scheduler has found no node for the pod, and returns its reason."""
        self._wait(lambda: condition(self.get(), "PodScheduled").get("status") == "False", "it was unschedulable")
        return str(condition(self.get(), "PodScheduled").get("message"))

    def report(self, index: int = 0, container: str | None = None) -> Object:
        """Waits for the snippet's first call of `report`, or for a later one."""
        first: Object = self._wait(lambda: self.reports(container)[index:], f"its report {index}")[0]
        return first

    def output(self) -> str:
        """Waits for the pod to succeed, and returns its log."""
        return self.wait_phase("Succeeded").logs()

    def exec(self, *command: str, container: str | None = None, fails: bool = False) -> str:
        return kubectl(
            "exec", "-n", self.namespace, self.name, "-c", container or self._first, "--", *command, fails=fails
        )

    def python(self, code: str, container: str | None = None, fails: bool = False) -> str:
        """Runs another snippet in the container, and returns its output."""
        return self.exec(*_python(code), container=container, fails=fails)

    def host_pid_now(self, container: str | None = None) -> int:
        """The PID, on the first node, of the container's first process. It is an error if that does not run."""
        task = self.status(container)["containerID"].partition("://")[2]
        rows = (line.split() for line in run("ctr", "--namespace=k8s.io", "tasks", "list").splitlines())
        return {row[0]: int(row[1]) for row in rows if row[2] == "RUNNING"}[task]

    def host_pid(self, container: str | None = None) -> int:
        """As `host_pid_now`, once the container runs."""
        # A container can write its log before the kubelet has written its status.
        return wait_for(lambda: self.host_pid_now(container), f"a running container in the status of {self}")

    def touch(self, path: str, container: str | None = None) -> None:
        """Lets a snippet that is in `wait_for_file` go on. An exec would fail if the container then exited first."""
        Path(f"/proc/{self.host_pid(container)}/root{path}").touch()

    def delete(self, grace: int | None = None, wait: bool = True) -> None:
        uid = self.get()["metadata"]["uid"]
        self.api.delete("Pod", self.name, self.namespace, grace)
        if wait:
            same_name = f"metadata.name={self.name}"
            wait_for(
                lambda: all(
                    pod["metadata"]["uid"] != uid for pod in self.api.list("Pod", self.namespace, fields=same_name)
                ),
                f"{self} to go",
            )
