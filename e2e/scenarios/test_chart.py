"""What the chart renders from administrators' values, and for the tools that deploy it. Nothing here is installed."""

import json
import re
import shutil

import pytest

from harness import ROOT, helm, kubectl, manifests
from harness.compatibility import recorded

DIGEST = "sha256:" + "5e" * 32
PARTS = {"operator", "scheduler", "plugin", "keeper", "clean-up"}
PLATFORM = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
OPTIONAL = {
    "openShift": True,
    "networkPolicy": {"enabled": True},
    "monitoring": {part: {"enabled": True} for part in ("podMonitor", "alerts", "dashboard")},
}


@pytest.fixture
def template(release, tmp_path):
    def template(values, *flags, fails=False):
        (tmp_path / "values.json").write_text(json.dumps(values))
        return release.helm("template", release.chart, f"--values={tmp_path / 'values.json'}", *flags, fails=fails)

    return template


def by_part(rendered, *kinds):
    objects = [found for found in manifests(rendered) if found["kind"] in kinds]
    return {found["metadata"]["name"].removeprefix("gpushare-"): found for found in objects}


def pods(rendered):
    owners = by_part(rendered, "Deployment", "DaemonSet", "Job")
    assert owners.keys() == PARTS
    return {part: owner["spec"]["template"] for part, owner in owners.items()}


def in_zone(zone):
    return {"key": "zone", "operator": "In", "values": [zone]}


def test_digests_replace_every_tag_and_the_sidecars(template):
    rendered = template({"image": {"digest": DIGEST, "tag": "x"}, "scheduler": {"image": {"digest": DIGEST}}})
    containers = [container for pod in pods(rendered).values() for container in pod["spec"]["containers"]]
    assert {c["image"] for c in containers} == {f"gpushare@{DIGEST}", f"registry.k8s.io/kube-scheduler@{DIGEST}"}
    admission = pods(rendered)["operator"]["spec"]["containers"][0]["args"][-1].removeprefix("--admission=")
    assert json.loads(admission)["sidecar"]["image"] == f"gpushare@{DIGEST}"
    assert "digest" in template({"image": {"digest": "5e" * 32}}, fails=True)


def test_common_labels_are_on_every_object_and_pod_and_in_no_selector(template):
    labels = {"example.com/team": "ml", "no": "010"}
    rendered = template({**OPTIONAL, "commonLabels": labels})
    for found in manifests(rendered) + list(pods(rendered).values()):
        assert labels.items() <= found["metadata"]["labels"].items(), found["metadata"]
        assert "example.com/team" not in json.dumps(found.get("spec", {}).get("selector"))
    assert "the chart sets itself" in template({"commonLabels": {"app.kubernetes.io/name": "x"}}, fails=True)


def test_each_part_has_its_own_annotations_and_place(template, release):
    text = 'a: "b"\n{{ .c }} #'
    apart = {"podAntiAffinity": {REQUIRED: [{"topologyKey": "zone", "labelSelector": {}}]}}
    zones = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [in_zone(z)]} for z in "ab"]}}}
    values = {part: {"podAnnotations": {part: text}} for part in PARTS - {"clean-up"}}
    values["operator"] |= {"nodeSelector": {"pool": "system"}, "affinity": apart | zones}
    values["scheduler"] |= {"nodeSelector": {"pool": "other"}}
    values |= {"node": {"nodeSelector": {"pool": "gpu"}, "affinity": zones}, "networkPolicy": {"enabled": True}}
    rendered = template(values)

    pools = {"operator": "system", "clean-up": "system", "scheduler": "other", "plugin": "gpu", "keeper": "gpu"}
    found = pods(rendered)
    for part, pod in found.items():
        own = {name: value for name, value in pod["metadata"]["annotations"].items() if name in PARTS}
        assert own == {part.replace("clean-up", "operator"): text}
        assert pod["spec"]["nodeSelector"] == {"pool": pools[part], **PLATFORM}
    assert "checksum/config" in found["scheduler"]["metadata"]["annotations"]
    assert [found[part]["spec"]["affinity"] for part in ("operator", "scheduler")] == [apart | zones, zones]
    # A zone narrows our terms. As a term of its own, it would add nodes that nobody has enabled.
    for part in ("plugin", "keeper"):
        ours = release.get("DaemonSet", f"gpushare-{part}")["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]
        terms = ours[REQUIRED]["nodeSelectorTerms"]
        narrowed = [{"matchExpressions": [*term["matchExpressions"], in_zone(z)]} for term in terms for z in "ab"]
        assert found[part]["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] == narrowed
    kubectl("apply", "--server-side", "--force-conflicts", "--dry-run=server", "--filename=-", input=rendered)


def test_the_other_parts_values_leave_the_keeper_as_it_is(template):
    others = {part: {"podAnnotations": {"a": "b"}} for part in ("operator", "scheduler", "plugin")}
    others["operator"]["nodeSelector"] = {"pool": "system"}
    others |= {"networkPolicy": {"enabled": True}, "keeper": {"holdSeconds": 9}}
    assert pods(template(others))["keeper"] == pods(template({}))["keeper"]


def test_the_network_policies_open_each_port_of_a_pod_and_no_other(template):
    monitoring = [{"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}]
    rendered = template({"networkPolicy": {"enabled": True, "metricsFrom": monitoring}, "webhook": {"port": 9443}})
    policies = by_part(rendered, "NetworkPolicy")
    for part, pod in pods(rendered).items():
        policy = policies[part]["spec"]
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        ports = [port for container in pod["spec"]["containers"] for port in container.get("ports", [])]
        opened = {port["port"]: rule.get("from") for rule in policy.get("ingress", []) for port in rule["ports"]}
        assert opened == {port["containerPort"]: monitoring if port["name"] == "metrics" else None for port in ports}
        assert ("egress" in policy) == (part != "keeper")
    assert by_part(template({}), "NetworkPolicy") == {}


def test_on_openshift_only_the_node_pods_need_more_than_a_restricted_scc(template):
    openshift = "--api-versions=security.openshift.io/v1"
    rendered = template({}, openshift)
    scc = by_part(rendered, "SecurityContextConstraints")["node"]
    users = {subject["name"] for subject in by_part(rendered, "RoleBinding")["node"]["subjects"]}
    assert users <= {account["metadata"]["name"] for account in by_part(rendered, "ServiceAccount").values()}
    for part, pod in pods(rendered).items():
        spec = pod["spec"]
        contexts = [container["securityContext"] for container in spec["containers"]]
        assert (spec["serviceAccountName"] in users) == (part in ("plugin", "keeper"))
        if spec["serviceAccountName"] in users:
            assert {kind for volume in spec["volumes"] for kind in volume} - {"name"} <= set(scc["volumes"])
            assert all(bool(spec.get(f"host{name}")) == scc[f"allowHost{name}"] for name in ("PID", "IPC", "Network"))
            assert all(context["readOnlyRootFilesystem"] == scc["readOnlyRootFilesystem"] for context in contexts)
        else:
            assert not any("runAsUser" in context or context.get("privileged") for context in contexts)
    assert "SecurityContextConstraints" not in template({}) + template({"openShift": False}, openshift)


def test_new_values_can_be_added_to_those_of_0_1(release, template, tmp_path):
    release.chart = shutil.copytree(release.chart, tmp_path / "chart")
    (release.chart / "values.yaml").write_text(json.dumps(recorded("values")))
    assert by_part(template(OPTIONAL), "NetworkPolicy")["operator"]["spec"]["egress"]


@pytest.mark.parametrize(
    ("version", "tag"),
    [("v1.34", "v1.34.0"), ("1.31.4", "v1.31.4"), ("v1.32.9-eks-113cf36", "v1.32.9"), ("v1.33.5+k3s1", "v1.33.5")],
)
def test_the_schedulers_image_follows_any_spelling_of_the_clusters_version(template, version, tag):
    assert f'image: "registry.k8s.io/kube-scheduler:{tag}"' in template({}, f"--kube-version={version}")


def test_kustomize_takes_the_chart_with_its_hooks(template, tmp_path):
    rendered = template(OPTIONAL)
    (tmp_path / "rendered.yaml").write_text(rendered)
    (tmp_path / "kustomization.yaml").write_text("resources: [rendered.yaml]")
    built = manifests(kubectl("kustomize", tmp_path))
    assert len(built) == len(manifests(rendered))
    hooks = {found["metadata"].get("annotations", {}).get("helm.sh/hook") for found in built}
    assert hooks == {None, "pre-delete", "post-delete"}


def test_the_chart_takes_the_values_of_the_gitops_examples(template, release):
    found = {o["kind"]: o for file in (ROOT / "examples/gitops").glob("*.yaml") for o in manifests(file.read_text())}
    argo, flux = found["Application"]["spec"]["source"], found["HelmRelease"]["spec"]
    for values in (argo["helm"]["valuesObject"], flux["values"]):
        assert f'image: "{values["image"]["repository"]}:' in template(values)
    [version] = re.findall("^version: (.*)", helm("show", "chart", release.chart), re.MULTILINE)
    assert argo["targetRevision"] == found["OCIRepository"]["spec"]["ref"]["tag"] == version


def test_the_notes_of_an_upgrade_are_not_those_of_a_first_install(release):
    notes = release.helm("upgrade", release.chart, "--dry-run=client").partition("\nNOTES:")[2]
    assert "old keeper" in notes and "kubectl label node" not in notes
    assert "kubectl label node" in helm("get", "notes", "gpushare", "--revision=1", f"--namespace={release.name}")
