"""Lists the public names of the installed release, and reads what release 0.1 was recorded to have.

A name is one line of text, such as `metric gpushare_gpu_healthy{node}` or `top .pods[].usedMib: int`. A later release
may add lines, but must keep every line of `e2e/upgrade/release-0.1/names.txt`.
"""

import json
import re
import subprocess
from collections.abc import Iterator
from typing import Any

from .api import Object
from .namespace import Namespace
from .node import Node, Release
from .pods import Pod
from .prometheus import fetch
from .tenants import server
from .tools import ROOT, helm, manifests, run
from .waiting import wait_for

RECORDED = ROOT / "e2e/upgrade/release-0.1"

EVERY_FIELD: Object = {
    "memory": "4Gi",
    "memoryPerProcess": "2Gi",
    "computeLimitPercent": 25,
    "computePriority": "Low",
    "placement": "SameGpu",
    "isolation": "PerShare",
    "gpuModels": ["NVIDIA"],
    "containers": ["main"],
    "pythonSpawn": "Always",
    "shmSize": "1Gi",
}
"""The spec of a share that sets every field of release 0.1."""

COMMANDS = {
    "operator": ["gpushare-operator serve", "gpushare-operator placement", "gpushare-operator clean-up"],
    "plugin": ["gpushare-plugin run", "gpushare-keeper"],
}


def recorded(name: str) -> Object:
    stored: Object = json.loads((RECORDED / f"{name}.json").read_text())
    return stored


def leaves(value: Any, path: str = "", indexed: bool = False) -> Iterator[tuple[str, Any]]:
    """Each scalar of a JSON value, with its path. Unless `indexed`, the items of a list have the same path."""
    if isinstance(value, dict) and value:
        for key, child in value.items():
            yield from leaves(child, f"{path}.{key}", indexed)
    elif isinstance(value, list) and value:
        for index, child in enumerate(value):
            yield from leaves(child, f"{path}[{index if indexed else ''}]", indexed)
    else:
        yield path, value


def lost(old: Object, new: Object) -> list[tuple[str, Any]]:
    """The fields of `old` that `new` lacks, or in which it differs."""
    kept = dict(leaves(new, indexed=True))
    return [(path, value) for path, value in leaves(old, indexed=True) if path not in kept or kept[path] != value]


def chart_values(release: Release) -> Object:
    """The defaults of the release's chart."""
    [values] = manifests(helm("show", "values", release.chart) + "\napiVersion: a/v1\nkind: Values\n")
    return {key: value for key, value in values.items() if key not in ("apiVersion", "kind", "metadata")}


def start_sample_pods(ns: Namespace) -> Pod:
    """Starts a pod that runs and one that waits, so that every view has rows. Returns the running one."""
    ns.share("every-field", **EVERY_FIELD)
    ns.share("too-large", memory="500Gi")
    running = server(ns, "running", "every-field", "--allocate-mib=256", "--pause-seconds=0.2")
    ns.pod("waiting", share="too-large").wait_unschedulable()
    running.wait_ready().report()

    def reported() -> bool:
        [entry] = ns.get("GpuShare", "every-field")["status"]["pods"]
        [waiting] = ns.get("GpuShare", "too-large")["status"]["waiting"]
        return bool(entry["usedMib"] >= 256 and waiting["reason"] == "Unschedulable")

    wait_for(reported, "the shares to report both pods")
    return running


def _fields(subject: str, value: Any) -> Iterator[str]:
    for path, leaf in leaves(value):
        if leaf not in (None, [], {}):
            yield f"{subject} {path}: {type(leaf).__name__}"


def _schema(subject: str, schema: Object) -> Iterator[str]:
    yield subject
    yield from (f"{subject} = {word}" for word in schema.get("enum", []) if word)
    for name, field in schema.get("properties", {}).items():
        yield from _schema(f"{subject}.{name}", field)
    if "items" in schema:
        yield from _schema(f"{subject}[]", schema["items"])


def _api_objects(ns: Namespace, node: Node) -> Iterator[str]:
    for plural in ("gpushares", "gpunodes"):
        for version in ns.api.get("CustomResourceDefinition", f"{plural}.gpushare.dev")["spec"]["versions"]:
            subject = f"crd {plural}/{version['name']}"
            yield from _schema(subject, version["schema"]["openAPIV3Schema"])
            yield from (f"{subject} column {column['name']}" for column in version["additionalPrinterColumns"])
    for resource in [node.gpu_node(), *ns.list("GpuShare")]:
        kind = resource.get("kind", "GpuShare")
        yield from _fields(f"{kind} status", resource["status"])
        yield from (f"{kind} condition {condition['type']}" for condition in resource["status"]["conditions"])
    found = node.get()
    yield from (f"node label {name}" for name in found["metadata"]["labels"] if "gpushare" in name)
    yield from (f"node resource {name}" for name in found["status"]["capacity"] if "gpushare" in name)


def _pod(pod: Pod) -> Iterator[str]:
    found = pod.get()
    # Only a pod that had to wait has this one.
    annotations = found["metadata"]["annotations"].keys() - {"gpushare.dev/retried-at"}
    yield from (f"pod annotation {name}" for name in annotations)
    yield from _fields("pod record", json.loads(found["metadata"]["annotations"]["gpushare.dev/admitted"]))
    yield f"pod scheduler {found['spec']['schedulerName']}"
    for container in found["spec"]["initContainers"] + found["spec"]["containers"]:
        yield from (f"container {container['name']} resource {name}" for name in container["resources"]["limits"])
    variables = re.findall(r"^(?:CUDA|NVIDIA|GPUSHARE)_\w+", pod.exec("env"), re.M)
    yield from (f"container variable {name}" for name in variables)
    mounts = re.findall(r" (/run/gpushare/\S+|/dev/shm|/etc/ld.so.preload) ", pod.exec("cat", "/proc/mounts"))
    yield from (f"container mount {path}" for path in mounts)


def _chart(release: Release) -> Iterator[str]:
    yield from (f"value {path}" for path, _ in leaves(chart_values(release)))
    for kind in ("Deployment", "DaemonSet"):
        for found in release.list(kind):
            subject = f"{kind} {found['metadata']['name']}"
            yield from (f"{subject} label {name}" for name in found["metadata"]["labels"])
            yield from (f"{subject} selects {k}={v}" for k, v in found["spec"]["selector"]["matchLabels"].items())


def _metrics(release: Release) -> Iterator[str]:
    for pod in release.pods("app.kubernetes.io/component != keeper"):
        page = fetch(f"http://{pod.get()['status']['podIP']}:8080/metrics")
        for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", page, re.M):
            yield f"metric {name}: {kind}"
            samples = "".join(re.findall(rf"^{name}(?:_total|_bucket)?(\{{.*\}})", page, re.M))
            yield from (f"metric {name}{{{label}}}" for label in re.findall(r'[{,](\w+)="', samples))


def _flags(release: Release, cli: str) -> Iterator[str]:
    helps = {f"kubectl-gpushare {verb}": run(cli, verb, "--help") for verb in ("top", "doctor")}
    for component, commands in COMMANDS.items():
        pod = release.pods(f"app.kubernetes.io/component={component}")[0]
        helps |= {command: pod.exec(*command.split(), "--help") for command in commands}
    for command, text in helps.items():
        yield from (f"flag {command} {flag}" for flag in re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", text, re.M))


def cli_names(ns: Namespace, cli: str) -> Iterator[str]:
    """The JSON fields of `top` and `doctor`, as the program `cli` prints them."""
    yield from _fields("top", json.loads(run(cli, "top", "-n", ns.name, "-ojson")))
    for pod in ("running", "waiting"):
        # Its exit status says whether a check failed, and one does for the pod that waits.
        done = subprocess.run([cli, "doctor", pod, "-n", ns.name, "-ojson"], capture_output=True, text=True)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        yield from _fields("doctor", report)
        yield from (f"doctor check {finding['check']}" for finding in report["findings"])


def public_names(running: Pod, ns: Namespace, node: Node, release: Release, cli: str = "kubectl-gpushare") -> set[str]:
    """Needs the pods of `start_sample_pods` in `ns`."""
    # The webhook's metrics have no series before its first review.
    ns.pod("trial", share="every-field", dry_run=True)
    sources = [_api_objects(ns, node), _pod(running), _chart(release), _metrics(release), _flags(release, cli)]
    return {name for source in [*sources, cli_names(ns, cli)] for name in source}


def recorded_names() -> set[str]:
    return set((RECORDED / "names.txt").read_text().splitlines())


def assert_keeps_old_names(running: Pod, ns: Namespace, node: Node, release: Release, **options: str) -> None:
    """Waits, since some metrics and fields appear only after a component's first write."""
    __tracebackhide__ = True
    # The operator puts this label back, which gives its metric of node changes a series.
    node.label({"gpushare.dev/keeper": None})

    def none_missing() -> bool:
        missing = recorded_names() - public_names(running, ns, node, release, **options)
        assert not missing, f"these names of release 0.1 are missing: {sorted(missing)}"
        return True

    wait_for(none_missing, "every name of release 0.1")
