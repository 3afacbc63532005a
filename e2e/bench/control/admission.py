"""How long one replica of the webhook takes to answer, over TLS, at a steady rate."""

import base64
import http.client
import json
import ssl
import time
from collections.abc import Callable

from harness import Namespace, Object, Release
from results import Target, percentile

PER_SECOND, SECONDS = 200, 20


def _connect(release: Release) -> tuple[http.client.HTTPSConnection, str]:
    """Trusts what the API server trusts."""
    (webhooks,) = release.api.list("MutatingWebhookConfiguration")
    config = webhooks["webhooks"][0]["clientConfig"]
    tls = ssl.create_default_context(cadata=base64.b64decode(config["caBundle"]).decode())
    tls.check_hostname = False
    pod = release.pods(named="operator")[0]
    port = next(port["containerPort"] for port in pod.spec["containers"][0]["ports"] if port["name"] == "webhook")
    return http.client.HTTPSConnection(pod.get()["status"]["podIP"], port, context=tls), config["service"]["path"]


def _review(ns: Namespace) -> bytes:
    """Of a pod that the API server has filled in."""
    spec = ns.pod("model", dry_run=True, automountServiceAccountToken=True).spec
    metadata = {"name": "model", "namespace": ns.name, "labels": {"gpushare.dev/share": "small"}}
    request = {
        "uid": "1",
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "name": "model",
        "namespace": ns.name,
        "operation": "CREATE",
        "userInfo": {"username": "admin"},
        "object": {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec},
    }
    return json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}).encode()


def _timed(call: Callable[[], bool]) -> Object:
    waits, began = [], time.monotonic()
    for number in range(PER_SECOND * SECONDS):
        # Counted from when it was due, so that a slow answer also counts against those that queue behind it.
        due = began + number / PER_SECOND
        time.sleep(max(0, due - time.monotonic()))
        assert call()
        waits.append(1000 * (time.monotonic() - due))
    return {f"p{percent}_ms": percentile(waits, percent) for percent in (50, 99, 100)}


def measure(ns: Namespace) -> tuple[Object, list[Target]]:
    ns.share("small", memory="1Gi")
    (connection, path), review = _connect(Release(ns.api)), _review(ns)

    def ask() -> bytes:
        connection.request("POST", path, review, {"Content-Type": "application/json"})
        return connection.getresponse().read()

    first = ask()
    assert b"gpushare-sidecar" in base64.b64decode(json.loads(first)["response"]["patch"])
    # The first row shows how late this machine wakes a caller that asks nothing.
    facts = {"no request": _timed(lambda: True), "webhook": _timed(lambda: ask() == first)}
    return facts, [Target(f"admission at {PER_SECOND} a second, p99 in ms", facts["webhook"]["p99_ms"], most=5)]
