"""From creating a pod to its first line, and where that time goes. Plain and share pods take turns."""

import random
import re
import time
from datetime import datetime
from pathlib import Path
from statistics import mean

from harness import Namespace, Object, Pod, container, wait_for
from results import Target

ROUNDS = 30
COMMAND = ["sh", "-c", "trap exit TERM; echo started; sleep 600 & wait"]


def _seconds(stamp: str) -> float:
    return datetime.fromisoformat(re.sub(r"(\.\d{6})\d*", r"\1", stamp).replace("Z", "+00:00")).timestamp()


def first_line(pod: Pod) -> float:
    """From the log's file: the API has no log until the kubelet has noticed the container."""

    def stamp() -> list[str]:
        files = Path("/var/log/pods").glob(f"{pod.namespace}_{pod.name}_*/main/0.log")
        return [word for file in files for word in file.read_text().split()[:1]]

    return _seconds(wait_for(stamp, f"the first line of {pod}")[0])


def _stages(pod: Pod, created: float, admitted: float, started: float) -> dict[str, float]:
    """How long each step took, by containerd's log."""
    log = Path("/var/log/containerd.log").read_text()

    def logged(pattern: str) -> re.Match[str]:
        found = re.search(rf'^time="(\S+)".*{pattern}', log, re.MULTILINE)
        assert found, f"containerd has not logged {pattern}"
        return found

    sandbox = logged(rf"RunPodSandbox for .*Name:{pod.name},.*returns sandbox id \W+(\w+)")

    def creating(container: str) -> float:
        return _seconds(logged(rf"CreateContainer within sandbox \W+{sandbox[2]}.*Name:{container},")[1])

    ends = {
        "admission": admitted,
        "scheduling and volumes": _seconds(logged(rf"RunPodSandbox for .*Name:{pod.name},")[1]),
        "sandbox": _seconds(sandbox[1]),
    }
    if "initContainers" in pod.spec:
        sidecar = logged(rf"within sandbox \W+{sandbox[2]}.*Name:gpushare,.*returns container id \W+(\w+)")[2]
        ends["sidecar"] = _seconds(logged(rf"StartContainer for \W+{sidecar}\W+ returns")[1])
        ends["its hook, and the kubelet's next relist"] = creating("main")
    ends["container"] = started
    return {stage: end - began for (stage, end), began in zip(ends.items(), [created, *ends.values()], strict=False)}


def _start(ns: Namespace, name: str, pause: float, bound: str = "requests", **options: object) -> dict[str, float]:
    time.sleep(pause)
    created = time.time()
    main = {"command": COMMAND, "resources": {bound: {"cpu": "100m", "memory": "64Mi"}}}
    pod = ns.pod(name, "", False, main=main, automountServiceAccountToken=True, **options)
    admitted = time.time()
    started = first_line(pod)
    ns.delete("Pod", name)
    return {"total": started - created, **_stages(pod, created, admitted, started)}


def measure(ns: Namespace) -> tuple[Object, list[Target]]:
    ns.share("small", memory="1Gi")
    # The third kind shows what Kubernetes charges for any sidecar.
    other = {"name": "gpushare", "restartPolicy": "Always", "command": COMMAND}
    kinds: dict[str, Object] = {
        "plain": {},
        "share": {"share": "small"},
        "any sidecar": {"initContainers": [container() | other]},
        "plain, with limits": {"bound": "limits"},
        "share, with limits": {"bound": "limits", "share": "small"},
    }
    starts: dict[str, list[dict[str, float]]] = {kind: [] for kind in kinds}
    # The kubelet relists its containers about once a second, and evenly spaced starts fall into step with it.
    pauses = random.Random(1)
    for number in range(-1, ROUNDS):
        for index, (kind, options) in enumerate(kinds.items()):
            stages = _start(ns, f"kind-{index}-{number + 1}", 0.5 + pauses.random(), **options)
            starts[kind] += [stages] if number >= 0 else []
    facts: Object = {
        kind: {
            "mean_ms": {stage: round(1000 * mean(start[stage] for start in each)) for stage in each[0]},
            "least_ms": {stage: round(1000 * min(start[stage] for start in each)) for stage in each[0]},
            "total_ms_each": [round(1000 * start["total"]) for start in each],
        }
        for kind, each in starts.items()
    }
    total = {kind: facts[kind]["mean_ms"]["total"] for kind in kinds}
    ratios = {kind: round(total["share"] / total[kind], 3) for kind in ("plain", "any sidecar")}
    # What any native sidecar adds is the kubelet's cost, so only the second ratio has a target.
    what = f"a share pod's start ({ratios['plain']} times a plain pod's) against that of a pod with any native sidecar"
    return facts | {"share_against": ratios}, [Target(what, ratios["any sidecar"], most=1.1)]
