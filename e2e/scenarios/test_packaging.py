"""The release folder works away from the checkout, by the manual's own commands.

GPUSHARE_RELEASE names a folder from `cargo xtask release` to test, in place of one with unoptimised programs.
"""

import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import pytest

from harness import ROOT, manifests, run, wait_for

pytestmark = pytest.mark.cluster(install=False, exclusive=True, slow=True)

# The cluster has a network of its own.
REGISTRY = "localhost:5000"
# What a reader does: stops watching, and asks again while a node is still starting.
AT_A_TERMINAL = {
    " --watch": "",
    "kubectl gpushare doctor": "timeout 180 sh -c 'until kubectl gpushare doctor; do sleep 1; done'",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped") / "a release"
    if given := os.environ.get("GPUSHARE_RELEASE"):
        return shutil.copytree(given, folder)
    run("cargo", "xtask", "release", "--dev", f"--output={folder}", cwd=ROOT)
    return folder


@pytest.fixture(scope="module")
def registry():
    hosts = Path("/var/lib/node/registries", REGISTRY, "hosts.toml")
    hosts.parent.mkdir()
    hosts.write_text(f'server = "http://{REGISTRY}"\n[host]\n')

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", 5000)) == 0

    serve = [os.environ["GPUSHARE_CRANE"], "registry", "serve", f"--address={REGISTRY}"]
    with subprocess.Popen(serve, stderr=subprocess.DEVNULL) as server:
        try:
            yield wait_for(listens, "the registry")
        finally:
            server.terminate()


@pytest.fixture
def follow(folder, registry, node, tmp_path):
    """Runs the commands of one section of the folder's manual, with the names that a reader would fill in."""
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "crane").symlink_to(os.environ["GPUSHARE_CRANE"])
    for tool in ("kubectl", "helm"):
        (tools / tool).symlink_to(shutil.which(tool))
    names = {"registry.example.com": REGISTRY, "NODE": node.name, "/usr/local/bin": str(tools), "sudo ": ""}

    def follow(page, heading, fails=False):
        section = re.split("^#+ ", (folder / "docs" / page).read_text().partition(f"# {heading}\n")[2], flags=re.M)[0]
        script = "".join(map(textwrap.dedent, re.findall(r"```sh\n(.*?) *```", section, re.S)))
        assert script, f"{page} has no commands under {heading}"
        for name, filled_in in (names | AT_A_TERMINAL).items():
            script = script.replace(name, filled_in)
        # The checkout's programs are not on this PATH.
        return run("env", f"PATH={tools}:/usr/bin:/bin", "bash", "-ec", script, cwd=folder, fails=fails)

    return follow


def assert_two_pods_share_a_gpu(ns, release, image):
    ns.share("pair", memory="4Gi")
    code = "gpu = Gpu(); gpu.compute(); report(**gpu.identify(), beyond=gpu.can_allocate(4200)); idle()"
    pods = [ns.pod(name, code, share="pair") for name in ("first", "second")]
    seen = [pod.report() for pod in pods]
    assert [(pod["mps"], pod["beyond"]) for pod in seen] == [(True, False)] * 2
    assert seen[0]["uuid"] == seen[1]["uuid"]
    containers = [
        c for pod in pods + release.pods() for c in pod.spec["containers"] + pod.spec.get("initContainers", [])
    ]
    assert {c["image"] for c in containers if "gpushare" in c["image"]} == {image}


def test_the_folder_has_a_checksum_for_each_file_and_describes_its_programs(folder, release):
    listed = {line.partition("  ")[2] for line in (folder / "SHA256SUMS").read_text().splitlines()}
    assert listed == {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()} - {"SHA256SUMS"}

    version = release.image.partition(":")[2]
    [krew] = manifests((folder / "gpushare-krew.yaml").read_text())
    [platform] = krew["spec"]["platforms"]
    archive = folder / platform["uri"].rpartition("/")[2]
    assert platform["sha256"] == hashlib.sha256(archive.read_bytes()).hexdigest()
    assert krew["spec"]["version"] == f"v{version}"
    with tarfile.open(archive) as cli:
        assert cli.getmember(platform["bin"]).mode & 0o111
        notices = cli.extractfile("third-party-licenses.txt").read().decode()
    assert "\nkube " in notices and "Permission is hereby granted" in notices and "\ntonic " not in notices

    with tarfile.open(folder / f"gpushare-{version}-image.tar") as image:
        [entry] = json.load(image.extractfile("manifest.json"))
        labels = json.load(image.extractfile(entry["Config"]))["config"]["Labels"]
    labels = {name.removeprefix("org.opencontainers.image."): value for name, value in labels.items()}
    assert (labels["version"], labels["licenses"]) == (version, "Apache-2.0")
    assert not (ROOT / ".git").exists() or re.fullmatch("[0-9a-f]{40}(-dirty)?", labels["revision"])

    components = json.loads((folder / f"gpushare-{version}.cdx.json").read_text())["components"]
    kinds = {component["name"]: component["purl"].partition("/")[0] for component in components}
    assert [kinds[name] for name in ("tonic", "console", "libc6")] == ["pkg:cargo", "pkg:cargo", "pkg:deb"]
    assert not kinds.keys() & {"proptest", "protox", "serde_derive", "xtask"}


def test_the_wheel_shares_a_gpu_with_no_cluster(folder, tmp_path):
    [wheel] = folder.glob("gpushare-*-py3-none-manylinux_2_*_x86_64.whl")
    run(sys.executable, "-m", "pip", "install", "--no-index", "--target", tmp_path, wheel)
    driver = "LD_LIBRARY_PATH=/run/nvidia/driver/lib64"
    command = [tmp_path / "bin/gpushare", "run", "--memory=2Gi", "--", sys.executable, ROOT / "e2e/programs/gpu.py"]
    seen = json.loads(run("env", driver, "GPUSHARE_TMPDIR=/run", *command, cwd=tmp_path))
    assert seen["mps"] and seen["free_mib"] < 2048


def test_a_release_replaces_no_folder_and_leaves_none_half_written(tmp_path):
    (tmp_path / "mine").write_text("kept")
    assert "new or empty" in run("cargo", "xtask", "release", "--dev", f"--output={tmp_path}", cwd=ROOT, fails=True)
    tagged = ["--dev", f"--output={tmp_path / 'new'}", "--repository=gpushare:1"]
    assert "--repository needs" in run("cargo", "xtask", "release", *tagged, cwd=ROOT, fails=True)
    assert [file.name for file in tmp_path.iterdir()] == ["mine"]


def test_the_first_steps_of_the_manual_share_a_gpu(follow, folder, api, release, node, ns):
    node.label({"gpushare.dev/enabled": None})
    assert "classifiers" in follow("install.md", "A first shared GPU")
    # The example's own image cannot be pulled here, so its pods get as far as their GPU.
    wait_for(lambda: len([p for p in api.list("Pod", "default") if p["spec"].get("nodeName")]) == 2, "the example")
    run("kubectl", "delete", "--filename=examples/two-models.yaml", "--cascade=foreground", cwd=folder)
    assert_two_pods_share_a_gpu(ns, release, f"{REGISTRY}/{release.image}")

    ns.clear()
    wait_for(lambda: release.helm("uninstall"), "the uninstall")
    wait_for(lambda: not release.list("Pod") and node.allocatable() == 0, "the release to go")


def test_the_plain_manifests_share_a_gpu_and_are_removed_without_the_shares(follow, folder, api, release, node, ns):
    [archive] = folder.glob("*-image.tar")
    run(os.environ["GPUSHARE_CRANE"], "push", archive, f"{REGISTRY}/{release.image}")
    api.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": release.name}})
    node.label({"gpushare.dev/enabled": "true"})
    follow("gitops.md", "Installing with kubectl")
    release.wait()
    assert_two_pods_share_a_gpu(ns, release, f"{REGISTRY}/{release.image}")

    assert f"{ns.name}/first" in follow("gitops.md", "Removing with kubectl", fails=True)
    ns.pods()[0].python("Gpu().compute()")
    ns.clear()
    wait_for(lambda: follow("gitops.md", "Removing with kubectl"), "the removal")
    wait_for(lambda: not release.list("Pod") and node.allocatable() == 0, "the release to go")
    assert not api.list("GpuNode") and ns.get("GpuShare", "pair")


def test_the_image_can_be_built_alone(tmp_path):
    run("cargo", "xtask", "image", "--dev", "--name=team.test/gpushare:own", f"--output={tmp_path / 'a.tar'}", cwd=ROOT)
    run("ctr", "images", "import", tmp_path / "a.tar")
    assert "team.test/gpushare:own" in run("ctr", "images", "list", "--quiet").split()


def test_git_has_every_file_of_the_chart():
    if not (ROOT / ".git").exists():
        pytest.skip("the sources are no git repository")
    ignored = run("git", "ls-files", "--others", "--ignored", "--exclude-standard", "charts", cwd=ROOT)
    assert ignored == ""
