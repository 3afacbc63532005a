"""What release 0.1 stored and named still works, by the records in e2e/upgrade/release-0.1.

These checks are quick and need no git history. `cargo xtask test upgrade` upgrades a running 0.1.
"""

import json
import shutil

from harness import helm, wait_for
from harness.compatibility import assert_keeps_old_names, lost, recorded, start_sample_pods


def test_every_value_metric_label_flag_and_json_field_of_0_1_is_still_there(ns, node, release):
    assert_keeps_old_names(start_sample_pods(ns), ns, node, release)


def test_the_crds_accept_objects_stored_by_0_1_and_prune_nothing(api, ns, node):
    def written(kind, name, status, namespace=None):
        path = api.path(kind, f"{name}/status", namespace)
        replace = [{"op": "add", "path": "/status", "value": status}]
        headers = {"Content-Type": "application/json-patch+json"}
        return api.request("PATCH", path, replace, headers, dryRun="All", fieldValidation="Strict")

    for name in ("share-running", "share-waiting"):
        old = recorded(name)
        ns.share(name, **old["spec"])
        new = written("GpuShare", name, old["status"], ns.name)
        assert lost(old["spec"], new["spec"]) + lost(old["status"], new["status"]) == []
    old = recorded("gpunode")
    assert lost(old["status"], written("GpuNode", node.name, old["status"])["status"]) == []


def test_a_pod_admitted_by_0_1_can_be_restored_from_a_backup(ns, release):
    ns.share("every-field", **recorded("share-running")["spec"])
    old = recorded("pod")
    del old["spec"]["nodeName"]
    # This cluster does not have the old image.
    old["spec"]["initContainers"][0]["image"] = release.image
    ns.create(old)

    [pod] = ns.wait_ready(1)
    assert pod.report()["mps"] is True and pod.report()["free_mib"] < 2048
    wait_for(lambda: ns.get("GpuShare", "every-field")["status"]["runningPods"] == 1, "the share to count the pod")
    assert ns.get("GpuShare", "every-field")["status"]["outdatedPods"] == 0


def test_the_chart_renders_from_the_values_of_0_1_alone(release, tmp_path):
    """`helm upgrade --reuse-values` uses the old chart's defaults in place of the new chart's."""
    chart = shutil.copytree(release.chart, tmp_path / "chart")
    (chart / "values.yaml").write_text(json.dumps(recorded("values")))
    monitoring = [f"--set=monitoring.{part}.enabled=true" for part in ("podMonitor", "alerts", "dashboard")]
    assert f'image: "{release.image}"' in helm("template", "gpushare", chart, *monitoring)
