"""A real Prometheus, set up from the chart's own monitor and rules, scrapes the cluster."""

import json
import math
import os
import re

import pytest

from harness import ROOT, helm, manifests, wait_for
from harness.prometheus import ask, fetch, promtool, query, running

# The reference lists the series that this cluster has, so no other file may leave its traces here.
pytestmark = pytest.mark.cluster(exclusive=True, values={"operator.replicas": 2})

MIB, GIB = 2**20, 2**30
ALL_ON = [f"monitoring.{part}.enabled=true" for part in ("podMonitor", "alerts", "dashboard")]


def rendered(*values, fails=False):
    chart = [
        "gpushare",
        ROOT / "charts/gpushare",
        "--namespace=gpushare-system",
        "--show-only=templates/monitoring.yaml",
    ]
    text = helm("template", *chart, *(f"--set={value}" for value in values), fails=fails)
    return text if fails else {resource["kind"]: resource for resource in manifests(text)}


@pytest.fixture(scope="module")
def stack():
    return rendered(*ALL_ON, "monitoring.podMonitor.interval=2s")


@pytest.fixture(scope="module")
def rules(stack, tmp_path_factory):
    file = tmp_path_factory.mktemp("rules") / "rules.json"
    file.write_text(json.dumps(stack["PrometheusRule"]["spec"]))
    return file


@pytest.fixture(scope="module")
def prometheus(stack, rules, tmp_path_factory):
    with running(stack["PodMonitor"], rules, tmp_path_factory.mktemp("prometheus")):
        yield


@pytest.fixture
def tenants(ns, prometheus):
    ns.share("small", memory="2Gi", computeBurst=True)
    ns.share("large", memory="5Gi", computeBurst=True)
    idle = ns.pod("idle", "gpu = Gpu(); gpu.allocate(1024); report(); idle()", share="small")
    work = "gpu = Gpu(); gpu.allocate(3072); report()\nwhile True: gpu.launch_long(0.5); gpu.synchronize()"
    busy = ns.pod("busy", work, share="large")
    idle.report(), busy.report()
    return idle, busy


def blocks(language, word):
    """The examples of the manual's page on monitoring that have this word."""
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.S)
    return [block for block in found if word in block]


def by_pod(expression):
    return {labels["pod"]: value for labels, value in query(expression)}


def test_each_pod_has_its_own_series_and_they_are_removed_with_it(tenants, ns, node):
    idle, _ = tenants
    whose = f'{{namespace="{ns.name}", container="main", gpu="{node.gpu_node()["status"]["gpus"][0]["uuid"]}"}}'

    def allocated():
        used = by_pod("gpushare_container_memory_used_bytes" + whose)
        return used["idle"] >= GIB and used["busy"] >= 3 * GIB and used

    used = wait_for(allocated, "both pods' use")
    assert used["idle"] < GIB + 640 * MIB and used["busy"] - used["idle"] == 2 * GIB
    assert by_pod("gpushare_container_memory_limit_bytes" + whose) == {"idle": 2 * GIB, "busy": 5 * GIB}
    wait_for(lambda: query(f"gpushare_gpu_memory_used_bytes >= {sum(used.values())}"), "the whole card's use")
    assert query('{job="gpushare", __name__!~"gpushare_container_.*", pod!=""}') == []
    assert query('{exported_namespace!=""}') == []

    idle.delete()
    wait_for(lambda: query('{pod="idle"}') == [] and query('{pod="busy"}'), "only the deleted pod's series to go")


def test_the_recipes_for_autoscaling_and_charging_tell_a_busy_pod_from_an_idle_one(tenants, ns):
    [values] = manifests("apiVersion: v1\nkind: Values\n" + blocks("yaml", "metricsQuery")[0])
    [rule] = values["rules"]["custom"]
    expression = rule["metricsQuery"]
    filled = {"Series": rule["seriesQuery"], "LabelMatchers": f'namespace="{ns.name}"', "GroupBy": "pod"}
    for name, value in filled.items():
        expression = expression.replace(f"<<.{name}>>", value)
    wait_for(lambda: (busy := by_pod(expression))["busy"] > 0.02 and busy["idle"] == 0, "only one pod to be busy")

    [autoscaler] = manifests(blocks("yaml", "HorizontalPodAutoscaler")[0])
    assert ns.create(autoscaler, dry_run=True)["spec"]["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]

    [charging] = blocks("promql", "GPU-hours")
    for text in charging.split("\n\n"):
        # These series are seconds old, so the steps shrink with them.
        recipe = text.replace("[30d:5m]", "[1m:2s]")
        wait_for(lambda r=recipe: any(s["namespace"] == ns.name and value > 0 for s, value in query(r)), recipe)


def test_every_query_of_the_dashboard_and_the_alerts_finds_data(stack, tenants, ns):
    dashboard = json.loads(stack["ConfigMap"]["data"]["gpushare.json"])
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    assert len(expressions) >= 20

    def finds_data(expression):
        # A rate needs an admission between two scrapes.
        ns.pod("trial", share="small", dry_run=True)
        for variable, value in {"$node": "node-1", "$namespace": ns.name, "$__rate_interval": "5m"}.items():
            expression = expression.replace(variable, value)
        return any(math.isfinite(value) for _, value in query(expression))

    for expression in expressions:
        wait_for(lambda expression=expression: finds_data(expression), expression)
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert ask(f"label/{label}/values", **{"match[]": metric})

    [group] = ask("rules")["groups"]
    for rule in group["rules"]:
        [selector] = re.findall(r"gpushare_\w+|up\{.*\}", rule["query"])
        assert query(selector), rule["name"]
    wait_for(lambda: all(rule["health"] == "ok" for rule in ask("rules")["groups"][0]["rules"]), "the rules to run")
    wait_for(lambda: ask("alerts")["alerts"] == [], "a healthy cluster to raise no alert")


def metrics_table(pages):
    """A row for each metric, from the text that each part serves."""
    rows = {}
    for part, page in pages:
        for name, meaning, kind in re.findall(r"^# HELP (\w+) (.*)\n# TYPE \w+ (\w+)", page, re.M):
            samples = "".join(re.findall(rf"^{name}(?:_total|_bucket)?(\{{.*\}})", page, re.M))
            labels = [f"`{label}`" for label in dict.fromkeys(re.findall(r'[{,](\w+)="', samples)) if label != "le"]
            row = f"| `{name}` | {kind} | {part} | {', '.join(labels)} | {meaning.rstrip('.')}. |\n"
            rows[name] = max(row, rows.get(name, ""), key=len)
    return "| Metric | Type | From | Labels | Meaning |\n|---|---|---|---|---|\n" + "".join(sorted(rows.values()))


def test_promtool_passes_the_metrics_and_the_reference_lists_them(tenants, release):
    addresses = {
        pod.name: (pod.get()["metadata"]["labels"]["app.kubernetes.io/component"], pod.get()["status"]["podIP"])
        for pod in release.pods("app.kubernetes.io/component != keeper")
    }

    def scraped():
        pages = [(part, fetch(f"http://{address}:8080/metrics")) for part, address in addresses.values()]
        # These two have no series before the leader's first writes.
        text = "".join(page for _, page in pages)
        return "gpushare_status_writes_total{" in text and "gpushare_node_chores_total{" in text and pages

    pages = wait_for(scraped, "the operator to have written")
    for _, page in pages:
        promtool("check", "metrics", input=page)
    reference = ROOT / "docs/reference.md"
    listed = re.search(r"<!-- generated: metrics -->\n(.*?)<!-- end -->", text := reference.read_text(), re.S)
    if os.environ.get("GPUSHARE_WRITE_REFERENCE"):
        reference.write_text(text[: listed.start(1)] + metrics_table(pages) + text[listed.end(1) :])
    else:
        assert listed[1] == metrics_table(pages), "run `GPUSHARE_WRITE_REFERENCE=1 cargo xtask test promtool`"


def test_each_alert_fires_on_its_trouble_and_not_before(stack, rules, tmp_path):
    """Each series is normal for ten minutes, and then is not."""
    falls, rises, counts = "1+0x10 0+0x50", "0+0x10 1+0x50", "0+0x10 1+1x50"
    troubles = {
        "GpushareOperatorDown": ("gpushare_operator_leading", falls),
        "GpushareSchedulerDown": ("gpushare_placement_waiting_pods", "0+0x10"),
        "GpushareCertificateNotRenewed": ("gpushare_webhook_certificate_expiry_timestamp_seconds", "648700+0x60"),
        "GpusharePluginDown": ('up{job="gpushare", component="plugin"}', falls),
        "GpusharePluginGone": ("gpushare_node_plugin_gone", rises),
        "GpushareEvictionPaused": ("gpushare_eviction_paused", rises),
        "GpushareNodeNotReady": ("gpushare_node_ready", falls),
        "GpushareNoKillProtection": ("gpushare_node_kill_protection", falls),
        "GpushareGpuUnhealthy": ("gpushare_gpu_healthy", falls),
        "GpushareGpuFault": ("gpushare_gpu_faults_total", counts),
        "GpushareGpuFaultsRepeat": ("gpushare_gpu_faults_repeat", rises),
        "GpusharePodQuarantined": ("gpushare_container_quarantined", rises),
        "GpushareFewContexts": ("gpushare_gpu_mps_contexts", "43+0x10 44+0x50"),
        "GpushareExternalMemory": ("gpushare_gpu_memory_external_bytes", rises),
        "GpushareMemoryExceeded": ("gpushare_container_memory_kills_total", counts),
        "GpushareProcessOutsideMps": ("gpushare_container_processes_outside_mps", rises),
        "GpusharePodsWaiting": ("gpushare_share_waiting_pods", rises),
    }
    assert [rule["alert"] for rule in stack["PrometheusRule"]["spec"]["groups"][0]["rules"]] == list(troubles)
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    every = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in troubles]
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": values} for series, values in troubles.values()],
        "promql_expr_test": [
            {"expr": "ALERTS", "eval_time": "10m", "exp_samples": []},
            {"expr": firing, "eval_time": "50m", "exp_samples": every},
        ],
    }
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(rules)], "tests": [test]}))
    promtool("check", "rules", rules, ROOT / "charts/gpushare/files/alerts.yaml")
    promtool("test", "rules", tmp_path / "test.json")
    assert all(f"`{name}`" in (ROOT / "docs/monitoring.md").read_text() for name in troubles)


def test_the_alerts_follow_the_charts_values():
    values = ["scheduler.enabled=false", "webhook.certificateLifetimeSeconds=4000", "monitoring.labels.release=stack"]
    rule = rendered(*ALL_ON, *values, "monitoring.alerts.omit={GpusharePodsWaiting}")["PrometheusRule"]
    alerts = {alert["alert"]: alert["expr"] for alert in rule["spec"]["groups"][0]["rules"]}
    assert not {"GpushareSchedulerDown", "GpusharePodsWaiting"} & set(alerts)
    assert alerts["GpushareCertificateNotRenewed"].endswith("< 1000")
    assert rule["metadata"]["labels"]["release"] == "stack"
    assert "the alerts are GpushareOperatorDown" in rendered(*ALL_ON, "monitoring.alerts.omit={Typo}", fails=True)
