"""A namespace, and short ways to make things in it."""

from typing import Any

from .api import Api, Object, condition
from .pods import Pod, pod_template
from .tools import kubectl
from .waiting import wait_for

RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


class Namespace:
    def __init__(self, api: Api, name: str) -> None:
        self.api = api
        self.name = name

    @staticmethod
    def make(api: Api, name: str, labels: dict[str, str] = RESTRICTED) -> "Namespace":
        api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        wait_for(lambda: api.exists("ServiceAccount", "default", name), "the namespace's service account")
        return Namespace(api, name)

    def create(self, resource: Object, dry_run: bool = False) -> Object:
        return self.api.create(resource, self.name, dry_run)

    def apply(self, resource: Object) -> Object:
        return self.api.apply(resource, self.name)

    def get(self, kind: str, name: str) -> Object:
        return self.api.get(kind, name, self.name)

    def patch(self, kind: str, name: str, changes: Object) -> Object:
        return self.api.patch(kind, name, changes, self.name)

    def delete(self, kind: str, name: str) -> None:
        self.api.delete(kind, name, self.name)

    def clear(self) -> None:
        """Deletes every pod, and waits until they have gone."""
        self.api.delete("Pod", None, self.name)
        wait_for(lambda: not self.list("Pod"), f"the pods of {self.name} to go")

    def kubectl(self, *arguments: object, input: str = "", fails: bool = False) -> str:
        return kubectl(*arguments[:1], f"--namespace={self.name}", *arguments[1:], input=input, fails=fails)

    def share(self, name: str, **spec: Any) -> Object:
        """Creates or changes a GpuShare."""
        metadata = {"name": name}
        return self.apply(
            {"apiVersion": "gpushare.dev/v1alpha1", "kind": "GpuShare", "metadata": metadata, "spec": spec}
        )

    def pod(self, name: str, code: str = "idle()", dry_run: bool = False, **options: Any) -> Pod:
        """Creates a pod. The options are those of `pod_template`."""
        template = pod_template(code, **options)
        template["metadata"]["name"] = name
        return Pod(self.api, self.create({"apiVersion": "v1", "kind": "Pod", **template}, dry_run))

    def files(self, name: str, files: dict[str, str]) -> Object:
        """Stores files as a ConfigMap, and returns the volume that holds them."""
        self.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": files})
        return {"name": name, "configMap": {"name": name}}

    def pods(self, labels: str | None = None, named: str = "") -> list[Pod]:
        """The pods that match the selector, have `named` in their names and are not being deleted."""
        found = self.api.list("Pod", self.name, labels)
        alive = (pod for pod in found if "deletionTimestamp" not in pod["metadata"])
        return [Pod(self.api, pod) for pod in alive if named in pod["metadata"]["name"]]

    def wait_ready(self, count: int, labels: str | None = None, named: str = "") -> list[Pod]:
        """Waits until exactly `count` such pods are ready, and returns them."""

        def ready() -> list[Pod]:
            pods = [
                Pod(self.api, pod)
                for pod in self.api.list("Pod", self.name, labels)
                if named in pod["metadata"]["name"]
                and "deletionTimestamp" not in pod["metadata"]
                and condition(pod, "Ready").get("status") == "True"
            ]
            assert len(pods) == count, f"{len(pods)} are"
            return pods

        return wait_for(ready, f"{count} ready pods in {self.name}")

    def wait_quota(self, name: str) -> None:
        """Waits until a new ResourceQuota has been counted. Before that it limits nothing."""
        wait_for(lambda: self.get("ResourceQuota", name)["status"]["used"], f"the quota {name} to be counted")

    def events(self, reason: str | None = None) -> list[Object]:
        return self.api.list("Event", self.name, fields=f"reason={reason}" if reason else None)

    def list(self, kind: str, labels: str | None = None) -> list[Object]:
        return self.api.list(kind, self.name, labels)
