"""The webhook while it is down, while it renews its certificate and while it restarts."""

import base64
import http.client
import re
import ssl
import threading
from contextlib import contextmanager

import pytest

from harness import ApiError, Namespace, container, wait_for

pytestmark = pytest.mark.cluster(
    exclusive=True, values={"operator.replicas": 2, "webhook.certificateLifetimeSeconds": 30}
)


def trusted(api):
    """The CAs that the API server trusts."""
    webhook = api.get("MutatingWebhookConfiguration", "gpushare-operator")["webhooks"][0]
    return set(re.findall("-----BEGIN[^#]*?-----END", base64.b64decode(webhook["clientConfig"]["caBundle"]).decode()))


@contextmanager
def share_pods_are_admitted_throughout(ns):
    ns.share("s", memory="1Gi")
    done, outcomes = threading.Event(), []

    def create():
        while not done.wait(0.1):
            try:
                outcomes.append(ns.pod("trial", share="s", dry_run=True).spec["initContainers"][0]["name"])
            except Exception as error:
                outcomes.append(repr(error))

    creator = threading.Thread(target=create)
    creator.start()
    try:
        yield
    finally:
        done.set()
        creator.join()
    assert set(outcomes) == {"gpushare"}


def test_certificates_and_cas_are_renewed_with_no_failed_request(api, ns, release):
    operators = release.wait_ready(2, named="operator")
    with share_pods_are_admitted_throughout(ns):
        # A CA leaves the bundle when it expires, so by the end of this even its successor has been replaced.
        first = trusted(api)
        wait_for(lambda: not trusted(api) & first, "every CA to be replaced")
    assert len(trusted(api)) <= 4
    assert [pod.restarts() for pod in operators] == [0, 0]


def test_requests_beyond_the_limits_are_refused_before_they_are_read(api, release):
    address = release.wait_ready(2, named="operator")[0].get()["status"]["podIP"]
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE

    def announce(size):
        connection = http.client.HTTPSConnection(address, 10250, context=tls, timeout=60)
        connection.request("POST", "/pods", headers={"Content-Type": "application/json", "Content-Length": size})
        return connection

    assert announce((4 << 20) + 1).getresponse().status == 413
    # Eight fill the replica's 32 MiB, until they time out.
    unsent = [announce(4 << 20) for _ in range(9)]
    assert sorted(connection.getresponse().status for connection in unsent) == [408] * 8 + [429]


def test_a_rolling_upgrade_fails_no_request_and_brings_the_new_settings(api, ns, release):
    overhead = {"podFixed": {"memory": "10Mi"}}
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    api.create({**kind, "metadata": {"name": "nvidia"}, "handler": "runc", "overhead": overhead})
    old = {pod.name for pod in release.pods(named="operator")}
    values = {
        "workloads": {"runtimeClassName": "nvidia"},
        "sidecar": {"resources": {"limits": {"cpu": 0.2}}},
        "defaults": {"computeLimitPercent": 33},
    }
    with share_pods_are_admitted_throughout(ns):
        release.upgrade(values)
        wait_for(lambda: not old & {pod["metadata"]["name"] for pod in release.list("Pod")}, "the old replicas to go")

    main = container(resources={"limits": {"cpu": "1m"}})
    spec = ns.pod("trial", share="s", dry_run=True, containers=[main]).spec
    assert (spec["runtimeClassName"], spec["overhead"]) == ("nvidia", overhead["podFixed"])
    assert spec["initContainers"][0]["resources"]["limits"]["cpu"] == "200m"
    ns.share("doubtful", memory="1Gi")
    assert "of 33 (the default in the chart), cuBLAS can give wrong results" in api.warnings[-1]


def test_without_the_webhook_only_gpu_pods_are_refused(api, ns, release):
    ns.share("s", memory="1Gi")
    release.patch("Deployment", "gpushare-operator", {"spec": {"replicas": 0}})
    wait_for(lambda: not release.list("Pod", "app.kubernetes.io/component=operator"), "the operator to stop")

    ns.pod("plain", dry_run=True)
    for vital in (Namespace(api, "kube-system"), release):
        vital.pod("plain", dry_run=True)
        vital.pod("labelled", share="s", dry_run=True)
    with pytest.raises(ApiError, match="failed calling webhook"):
        ns.pod("sharing", share="s")

    release.patch("Deployment", "gpushare-operator", {"spec": {"replicas": 2}})
    wait_for(lambda: ns.pod("sharing", share="s"), "the webhook to answer again").wait_ready()
