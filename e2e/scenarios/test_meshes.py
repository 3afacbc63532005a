"""Share pods beside a service mesh whose webhook runs before or after ours."""

import base64
import http.server
import json
import ssl
import threading

import pytest

from harness import ApiError, container, run, wait_for

REPORT = "report(env=sorted(os.environ), ours=os.path.exists('/run/gpushare/mps')); idle()"
COMPUTE = "gpu = Gpu(); gpu.compute(); report(**gpu.identify()); idle()"


class Injector(http.server.BaseHTTPRequestHandler):
    """Puts a proxy first in the list that the pod's label `mesh` names, or gives the pod a share's label."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
        pod = request["object"]
        place, proxy = pod["metadata"]["labels"]["mesh"], container(REPORT, name="istio-proxy")
        if place == "label":
            patch = {"path": "/metadata/labels/gpushare.dev~1share", "value": "s"}
        else:
            native = {"restartPolicy": "Always"} if place == "initContainers" else {}
            patch = {"path": f"/spec/{place}", "value": [proxy | native, *pod["spec"].get(place, [])]}
        encoded = base64.b64encode(json.dumps([{"op": "add", **patch}]).encode()).decode()
        response = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch", "patch": encoded}
        body = json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def mesh(api, node, ns, tmp_path):
    """The mesh, twice: webhooks run in the order of their names. A pod's label `order` picks one."""
    address, key, certificate = node.get()["status"]["addresses"][0]["address"], tmp_path / "key", tmp_path / "crt"
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mesh -keyout {key}"
    run("openssl", *request.split(), "-out", certificate, "-addext", f"subjectAltName=IP:{address}")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server = http.server.ThreadingHTTPServer((address, 0), Injector)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    names = {"before": "a-mesh", "after": "z-mesh"}
    bundle = base64.b64encode(certificate.read_bytes()).decode()
    for order, name in names.items():
        webhook = {
            "name": "mesh.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": f"https://{address}:{server.server_port}", "caBundle": bundle},
            "objectSelector": {"matchLabels": {"order": order}},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        api.create({**kind, "metadata": {"name": name}, "webhooks": [webhook]})
    trial = {"order": "after", "mesh": "containers"}
    wait_for(lambda: len(ns.pod("trial", labels=trial, dry_run=True).spec["containers"]) == 2, "the mesh")
    yield
    for name in names.values():
        api.delete("MutatingWebhookConfiguration", name)
    server.shutdown()


def test_only_the_gpu_container_gets_the_gpu_in_every_order(ns, mesh):
    ns.share("s", memory="2Gi")
    pods = [ns.pod("listed", share="s", containers=[container(REPORT, name="istio-proxy"), container(COMPUTE)])]
    for order in ("before", "after"):
        for place in ("containers", "initContainers"):
            labels = {"order": order, "mesh": place}
            pods.append(ns.pod(f"{order}-{place.lower()}", COMPUTE, share="s", labels=labels))

    for pod in pods:
        assert pod.wait_ready().report(container="main")["mps"], pod
        seen = pod.report(container="istio-proxy")
        assert not seen["ours"] and not [name for name in seen["env"] if name.startswith(("CUDA_", "GPUSHARE_"))], pod
        [proxy] = [c for c in pod.spec["containers"] + pod.spec["initContainers"] if c["name"] == "istio-proxy"]
        assert proxy["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}] and "volumeMounts" not in proxy


def test_a_pod_that_a_later_webhook_puts_in_a_share_is_refused_and_not_skipped(ns, mesh):
    ns.share("s", memory="2Gi")
    with pytest.raises(ApiError, match="put the label in the pod's own manifest"):
        ns.pod("late", labels={"order": "after", "mesh": "label"}, dry_run=True)
