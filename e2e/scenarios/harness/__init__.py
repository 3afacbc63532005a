"""What scenarios are written with. The fixtures are in `fixtures`; docs/testing.md has an example."""

from .api import Api, ApiError, Object, condition, refusal
from .machine import MachinePython
from .namespace import Namespace
from .node import Node, Release
from .pods import WORKLOAD, Pod, container, deployment, pod_template
from .scale import SCALE
from .tools import ROOT, helm, kubectl, manifests, run
from .waiting import StopWaiting, stays, wait_for

__all__ = [
    "ROOT",
    "SCALE",
    "WORKLOAD",
    "Api",
    "ApiError",
    "MachinePython",
    "Namespace",
    "Node",
    "Object",
    "Pod",
    "Release",
    "StopWaiting",
    "condition",
    "container",
    "deployment",
    "helm",
    "kubectl",
    "manifests",
    "pod_template",
    "refusal",
    "run",
    "stays",
    "wait_for",
]
