"""A small client of the API server. A request costs a hundredth of the CPU that starting kubectl does."""

import http.client
import json
import os
import ssl
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

Object = dict[str, Any]


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message


def refusal(attempt: Callable[..., object], *arguments: Any, **options: Any) -> str:
    """The API server's reason for refusing a request. One that it accepts fails the test."""
    __tracebackhide__ = True
    try:
        attempt(*arguments, **options)
    except ApiError as error:
        return error.message
    raise AssertionError("the API server accepted the request")


def condition(resource: Object, kind: str) -> Object:
    """The status condition of that type, or an empty one."""
    return next((c for c in resource.get("status", {}).get("conditions", []) if c["type"] == kind), {})


class Api:
    """Acts as the administrator, or with a `token` as its owner. Kinds are written as in a manifest: "Pod"."""

    def __init__(self, token: str | None = None) -> None:
        config = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
        cluster = config["clusters"][0]["cluster"]
        self._host = urlsplit(cluster["server"]).netloc
        self._tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
        self._token = token or config["users"][0]["user"]["token"]
        self._thread = threading.local()
        self._kinds: dict[str, tuple[str, str, bool]] = {}
        self.warnings: list[str] = []
        """Every warning that the API server has sent, as kubectl would have printed them."""

    def text(self, method: str, path: str, body: object = None, headers: Object | None = None, **query: object) -> str:
        if not hasattr(self._thread, "connection"):
            self._thread.connection = http.client.HTTPSConnection(self._host, context=self._tls, timeout=90)
        connection: http.client.HTTPSConnection = self._thread.connection
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json", **(headers or {})}
        url = f"{path}?{urlencode({name: value for name, value in query.items() if value is not None})}"
        for last_try in (False, True):
            try:
                connection.request(method, url, None if body is None else json.dumps(body), headers)
                response = connection.getresponse()
                break
            except (ConnectionError, ssl.SSLEOFError):
                # The server closes a connection that has been idle.
                connection.close()
                if last_try:
                    raise
        text = response.read().decode(errors="replace")
        self.warnings += response.headers.get_all("Warning", [])
        if response.status >= 400:
            raise ApiError(response.status, json.loads(text).get("message", text) if text.startswith("{") else text)
        return text

    def request(
        self, method: str, path: str, body: object = None, headers: Object | None = None, **query: Any
    ) -> Object:
        answer: Object = json.loads(self.text(method, path, body, headers, **query))
        return answer

    def path(self, kind: str, name: str | None = None, namespace: str | None = None) -> str:
        if kind not in self._kinds:
            self._discover()
        prefix, plural, namespaced = self._kinds[kind]
        scope = f"/namespaces/{namespace}" if namespace and namespaced else ""
        return f"{prefix}{scope}/{plural}" + (f"/{name}" if name else "")

    def _discover(self) -> None:
        accept = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"}
        for root in ("/api", "/apis"):
            for group in self.request("GET", root, headers=accept)["items"]:
                version = group["versions"][0]
                prefix = "/".join(filter(None, [root, group["metadata"].get("name"), version["version"]]))
                for resource in version.get("resources", []):
                    found = (prefix, resource["resource"], resource["scope"] == "Namespaced")
                    self._kinds.setdefault(resource["responseKind"]["kind"], found)

    def get(self, kind: str, name: str, namespace: str | None = None) -> Object:
        return self.request("GET", self.path(kind, name, namespace))

    def exists(self, kind: str, name: str, namespace: str | None = None) -> bool:
        return bool(self.list(kind, namespace, fields=f"metadata.name={name}"))

    def list(
        self, kind: str, namespace: str | None = None, labels: str | None = None, fields: str | None = None
    ) -> list[Object]:
        return [
            *self.request("GET", self.path(kind, None, namespace), labelSelector=labels, fieldSelector=fields)["items"]
        ]

    def create(self, resource: Object, namespace: str | None = None, dry_run: bool = False) -> Object:
        path = self.path(resource["kind"], None, resource["metadata"].get("namespace", namespace))
        return self.request("POST", path, resource, dryRun="All" if dry_run else None, fieldValidation="Strict")

    def apply(self, resource: Object, namespace: str | None = None) -> Object:
        metadata = resource["metadata"]
        path = self.path(resource["kind"], metadata["name"], metadata.get("namespace", namespace))
        kind = {"Content-Type": "application/apply-patch+yaml"}
        return self.request("PATCH", path, resource, kind, fieldManager="scenario", force="true")

    def patch(self, kind: str, name: str, changes: Object, namespace: str | None = None) -> Object:
        """A merge patch. For a subresource, name it too: "node-1/status"."""
        merge = {"Content-Type": "application/merge-patch+json"}
        return self.request("PATCH", self.path(kind, name, namespace), changes, merge)

    def delete(self, kind: str, name: str | None, namespace: str | None = None, grace: int | None = None) -> None:
        """Asks for the deletion and does not wait for it. With no name, deletes all of that kind."""
        try:
            path = self.path(kind, name, namespace)
            self.text("DELETE", path, gracePeriodSeconds=grace, propagationPolicy="Background")
        except ApiError as error:
            if error.code != 404:
                raise
