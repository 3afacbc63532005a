"""Spawn safety reaches the Python of a share pod, whatever its settings. Its logic is tested in spawn-safe/tests."""

from harness import WORKLOAD

POOL = """
import multiprocessing
def square(x):
    Gpu().compute()
    return x * x
Gpu().compute()
with multiprocessing.Pool(2) as pool:
    try:
        squares = pool.map(square, range(4))
    except CudaError as error:
        squares = error.code
"""
SQUARES = [0, 1, 4, 9]


def test_each_mode(ns):
    for mode in ("Auto", "Strict", "Always", "Never"):
        ns.share(mode.lower(), memory="3Gi", pythonSpawn=mode)
    code = POOL + "report(squares=squares)"
    auto, strict, never = (ns.pod(mode, code, share=mode) for mode in ("auto", "strict", "never"))
    always = ns.pod("always", "import multiprocessing as mp; report(method=mp.get_start_method())", share="always")
    for pod in (auto, strict):
        said, result = pod.output().splitlines()
        assert "was restarted in a new interpreter" in said
        assert result == f'{{"squares": {SQUARES}}}'
    assert never.report() == {"squares": 3}
    assert always.report() == {"method": "spawn"}


def test_pythonpath_however_it_is_set(ns, node, tmp_path):
    (tmp_path / "srv/lib").mkdir(parents=True)
    (tmp_path / "srv/lib/sitecustomize.py").write_text("OWNER = 'image'")
    plain = node.image("local.test/with-library:latest", WORKLOAD, tmp_path)
    setting = {"PYTHONPATH": "/srv/lib:/srv/more"}
    ns.files("settings", setting)
    reference = {"configMapKeyRef": {"name": "settings", "key": "PYTHONPATH"}}
    script = 'export PYTHONPATH="${PYTHONPATH:-/srv/lib:/srv/more}"; exec python3 -c "$CODE"'
    code = (
        POOL
        + "import sitecustomize\nreport(squares=squares, path=sys.path[1:3], owner=vars(sitecustomize).get('OWNER'))"
    )
    ways = {
        "image": {"image": node.image("local.test/with-path:latest", WORKLOAD, tmp_path, setting)},
        "env": {"env": [{"name": "PYTHONPATH", "value": setting["PYTHONPATH"]}]},
        "value-from": {"env": [{"name": "PYTHONPATH", "valueFrom": reference}]},
        "env-from": {"envFrom": [{"configMapRef": {"name": "settings"}}]},
        "start-script": {
            "command": ["sh", "-c", script],
            "env": [
                {"name": "CODE", "value": "import sys; sys.path.append('/programs'); from snippet import *" + code}
            ],
        },
    }
    ns.share("small", memory="3Gi")
    pods = [ns.pod(name, code, share="small", main={"image": plain, **fields}) for name, fields in ways.items()]
    for pod in pods:
        assert pod.report() == {"squares": SQUARES, "path": ["/srv/lib", "/srv/more"], "owner": "image"}


def test_a_raw_fork_is_explained_in_the_log_and_engines_know_their_limit(ns):
    code = """
        from gpushare_spawn.engines import usable
        report(mib=usable()[0], card_mib=usable()[0] / usable()[1], **Gpu().identify())
        if os.fork() == 0:
            Gpu()
        os.wait()
    """
    ns.share("split", memory="4Gi", memoryPerProcess="2Gi")
    pod = ns.pod("forks", code, share="split")
    assert pod.output().count("gpushare: CUDA was started at /programs/gpu.py:") == 1
    seen = pod.report()
    assert 2048 - 640 == seen["mib"] <= seen["free_mib"]
    assert abs(seen["card_mib"] / seen["total_mib"] - 1) < 0.05
