"""What is handed to users works away from the checkout."""

import pytest

from harness import ROOT, helm, run, wait_for

pytestmark = pytest.mark.cluster(install=False, exclusive=True, slow=True)

REPOSITORY, TAG = "registry.test/team/gpushare", "shipped"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    file = tmp_path_factory.mktemp("shipped") / "image.tar"
    run("cargo", "xtask", "image", "--dev", f"--name={REPOSITORY}:{TAG}", f"--output={file}", cwd=ROOT)
    return file


def packaged(folder):
    helm("package", ROOT / "charts/gpushare", f"--destination={folder}")
    [chart] = folder.glob("gpushare-*.tgz")
    return chart


def cloned(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("the sources are no git repository")
    run("git", "clone", "--quiet", "--depth=1", ROOT.as_uri(), folder / "clone")
    return folder / "clone/charts/gpushare"


@pytest.mark.parametrize("ship", [packaged, cloned])
def test_the_chart_and_the_image_archive_share_a_gpu(ship, archive, release, node, ns, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("ctr", "images", "import", archive)
    release.chart = ship(tmp_path)
    release.upgrade({"image": {"repository": REPOSITORY, "tag": TAG, "pullPolicy": "Never"}})

    ns.share("pair", memory="4Gi")
    code = "gpu = Gpu(); gpu.compute(); report(**gpu.identify(), beyond=gpu.can_allocate(4200)); idle()"
    pods = [ns.pod(name, code, share="pair") for name in ("first", "second")]
    seen = [pod.report() for pod in pods]
    assert [(pod["mps"], pod["beyond"]) for pod in seen] == [(True, False)] * 2
    assert seen[0]["uuid"] == seen[1]["uuid"]
    containers = [
        c for pod in pods + release.pods() for c in pod.spec["containers"] + pod.spec.get("initContainers", [])
    ]
    assert {c["image"] for c in containers if "gpushare" in c["image"]} == {f"{REPOSITORY}:{TAG}"}

    for pod in pods:
        pod.delete()
    release.helm("uninstall")
    wait_for(lambda: not release.list("Pod") and node.allocatable() == 0, "the release to go")
