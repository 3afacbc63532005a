"""Sorts scenarios into clusters by their `cluster` marks, for `cargo xtask test` to run side by side."""

import json
import os
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import pytest

# The longest clusters start first. Being slow counts as this many more tests.
SLOW = 10
# A second replica of the operator takes CPU from every test, so only scenarios that need it ask for it.
VALUES = {"operator.replicas": 1}


@dataclass
class _ClusterSpec:
    gpus: str = "16"
    values: dict[str, object] = field(default_factory=dict)
    """As for `helm --set`."""
    install: bool = True
    exclusive: bool = False
    """The file restarts or changes things, so no other file runs in its cluster."""
    slow: bool = False
    """It takes far longer than its number of tests suggests."""
    kubernetes: str | None = None
    helm: str | None = None
    """These two are as for `cargo xtask test`, and override its flags."""

    @classmethod
    def of(cls, item: pytest.Item) -> "_ClusterSpec":
        marker = item.get_closest_marker("cluster")
        spec = cls(*marker.args, **marker.kwargs) if marker else cls()
        return replace(spec, values={**VALUES, **spec.values})


def pytest_collection_finish(session: pytest.Session) -> None:
    if not (plan := os.environ.get("GPUSHARE_WRITE_PLAN")):
        return
    by_file: dict[tuple[str, Path], list[str]] = defaultdict(list)
    for item in session.items:
        by_file[json.dumps(asdict(_ClusterSpec.of(item)), sort_keys=True), item.path].append(item.nodeid)

    groups: list[tuple[str, list[str]]] = []
    for (needs, _), tests in by_file.items():
        shared = not json.loads(needs)["exclusive"]
        for other_needs, others in groups:
            if shared and other_needs == needs:
                others += tests
                break
        else:
            groups.append((needs, tests))
    groups.sort(key=lambda group: len(group[1]) + SLOW * json.loads(group[0])["slow"], reverse=True)
    Path(plan).write_text(json.dumps([{**json.loads(needs), "tests": tests} for needs, tests in groups]))


def pytest_runtest_setup(item: pytest.Item) -> None:
    needed, present = _ClusterSpec.of(item).gpus, os.environ.get("GPUSHARE_GPUS")
    if present not in (None, "real", needed):
        pytest.skip(f"needs a cluster with --gpus {needed}")
