"""Who is on this GPU, and why is my pod waiting? Each way of asking gives the answer."""

import fcntl
import json
import os
import pty
import re
import select
import shutil
import struct
import subprocess
import termios
from contextlib import contextmanager

from harness import kubectl, manifests, run, wait_for


def holding(mib):
    return f"gpu = Gpu(); gpu.allocate({mib}); report(**gpu.identify()); idle()"


def top(*flags):
    return json.loads(kubectl("gpushare", "top", "-ojson", *flags))


@contextmanager
def on_a_terminal(*arguments, **env):
    """Runs the plugin, and yields a function that returns all that it has drawn so far."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 160, 0, 0))
    env = {**os.environ, "TERM": "xterm", **env}
    if env["NO_COLOR"] is None:
        del env["NO_COLOR"]
    process, drawn = subprocess.Popen(["kubectl-gpushare", *arguments], stdout=theirs, env=env), bytearray()

    def read():
        while select.select([ours], [], [], 0)[0]:
            drawn.extend(os.read(ours, 65536))
        return drawn.decode(errors="replace")

    try:
        yield read
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_every_view_says_who_is_on_the_gpu_and_why_a_pod_waits(ns, new_namespace, node, api):
    other = new_namespace()
    ns.share("models", memory="6Gi")
    other.share("theirs", memory="4Gi")
    serving, neighbour = (
        ns.pod("serving", holding(2048), share="models"),
        other.pod("next-door", holding(1024), share="theirs"),
    )
    uuid, _ = serving.report()["uuid"], neighbour.report()
    ns.pod("queued", share="models").wait_unschedulable()

    def settled():
        status = ns.get("GpuShare", "models")["status"]
        return status["pods"][0]["usedMib"] >= 2048 and status["waiting"][0]["reason"] == "Unschedulable" and status

    [entry] = wait_for(settled, "the share's status")["pods"]
    used, model = entry["usedMib"], entry["model"]
    assert used < 3072, "it is the pod's own use, with its context"

    def described(*words):
        return " ".join(kubectl("describe", *words).split())

    share = described("gpushare", "models", "-n", ns.name)
    for fact in (
        "Name: serving",
        f"Gpu: {uuid}",
        "Limit Gib: 6",
        f"Used Mib: {used}",
        f"Peak Mib: {used}",
        "Mps: Attached",
    ):
        assert fact in share
    for fact in ("Name: queued", "no GPU has room for 6 GiB", "Largest Free Gib: 5", "Largest Possible Gib: 15"):
        assert fact in share
    gpu_node = described("gpunode", node.name)
    for fact in (uuid, "Health: Healthy", "Mode: Shared", "Free Gib: 5", "Pod: serving", "Pod: next-door"):
        assert fact in gpu_node
    log = ns.kubectl("logs", "serving", "-c", "gpushare")
    for fact in (uuid, model, "memory limit 6 GiB", "compute cap", "the GPU is healthy"):
        assert fact in log

    report = top("-n", ns.name)
    [gpu], [mine], [waiting] = report["gpus"], report["pods"], report["waiting"]
    assert (gpu["uuid"], gpu["freeGib"], gpu["health"]) == (uuid, 5, "Healthy")
    assert [mine[key] for key in ("pod", "usedMib", "peakMib", "limitGib", "suggestedGib")] == [
        "serving",
        used,
        used,
        6,
        3,
    ]
    assert waiting["pod"] == "queued" and "no GPU has room for 6 GiB" in waiting["message"]
    assert {row["pod"] for row in top("-A")["pods"]} == {"serving", "next-door"}
    as_yaml = kubectl("gpushare", "top", "-n", ns.name, "-o", "yaml") + "\napiVersion: a/v1\nkind: Top\n"
    assert manifests(as_yaml)[0]["pods"] == report["pods"]

    piped = kubectl("gpushare", "top", "-n", ns.name)
    assert re.search(r"A█+░+", piped) and re.search(r"\*█*░+", piped) and "·" * 15 + " " in piped
    assert re.search(r"\nserving +main +models +node-1/0:A +2\.\dGi +2\.\dGi +6Gi +3Gi +\d+% +\d+% +Attached\n", piped)
    assert "\x1b" not in piped and "next-door" not in piped

    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"}
    binding = {"metadata": {"name": "ada"}, "roleRef": role, "subjects": [{"kind": "User", "name": "ada"}]}
    ns.create({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", **binding})
    ada = ("--as=ada", "-n", ns.name)
    limited = wait_for(lambda: top(*ada), "the role to hold")
    assert (limited["gpus"], limited["pods"], limited["waiting"]) == ([], [{**mine, "gpuIndex": None}], [waiting])
    assert "computes through MPS" in kubectl("gpushare", "doctor", "serving", *ada)
    assert "no GPU has room for 6 GiB" in kubectl("gpushare", "doctor", "pod/queued", *ada, fails=True)
    for command in ("top", "doctor"):
        assert "pass -n" in kubectl("gpushare", command, "--as=ada", "-n", other.name, fails=True)

    with (
        on_a_terminal("top", "-n", ns.name, NO_COLOR="1") as plain,
        on_a_terminal("top", "-A", "--watch", "--interval=1s", NO_COLOR=None) as live,
    ):
        assert "\x1b" not in wait_for(lambda: "queued" in plain() and plain(), "the picture")
        assert "\x1b[36m" in wait_for(lambda: "next-door" in live() and live(), "the first frame")
        neighbour.delete()
        wait_for(lambda: re.search(r"queued\S* +main", live().split("\x1b[H")[-1]), "the queued pod in the picture")


def test_a_users_text_stays_text(ns):
    ns.share("odd", memory="1Gi")
    ns.pod("odd", share="odd", schedulerName="own")
    refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "\x1b[2J\x9b\u202e"}
    ns.patch("Pod", "odd/status", {"status": {"conditions": [refusal]}})
    for flags in ([], ["-ojson"], ["-oyaml"]):
        shown = kubectl("gpushare", "top", "-n", ns.name, *flags)
        shown += kubectl("gpushare", "doctor", "odd", "-n", ns.name, *flags, fails=True)
        assert shown.count("[2J") == 2 and not set(shown) & set("\x1b\x9b\u202e")


def test_the_plugin_follows_kubectls_flags_and_says_what_is_wrong_with_them(ns, tmp_path):
    config = json.loads(open(os.environ["KUBECONFIG"]).read())
    config["contexts"].append({"name": "team", "context": {**config["contexts"][0]["context"], "namespace": ns.name}})
    file = tmp_path / "config"
    file.write_text(json.dumps(config))
    assert top(f"--kubeconfig={file}", "--context=team")["namespace"] == ns.name
    for flags, advice in (
        (["top", "--context=absent"], "get-contexts"),
        (["top", f"--kubeconfig={tmp_path}/absent"], "cannot read the kubeconfig"),
        (["top", "--token=stale"], "log in again"),
        (["top", "--node=absent"], "no node absent"),
        (["doctor", "absent"], "has no pod absent"),
        (["doctor", "-n", "absent"], "no namespace absent"),
    ):
        assert advice in run("kubectl-gpushare", *flags, fails=True)

    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run(["kubectl-gpushare", "top", "--watch"], stdout=writer, stderr=subprocess.PIPE, timeout=180)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (0, b"")


def test_kubectl_and_bash_complete_the_plugins_words(ns, tmp_path, monkeypatch):
    (tmp_path / "kubectl_complete-gpushare").symlink_to(shutil.which("kubectl-gpushare"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    ns.pod("gpu-pod", main={"resources": {"limits": {"gpushare.dev/memory-gib": 99}}})
    ns.pod("cpu-pod", nodeSelector={"no": "where"})
    for typed, offered in (
        (["do"], "doctor"),
        (["top", "-n", ns.name[:-1]], ns.name),
        (["doctor", "-n", ns.name, ""], "gpu-pod"),
    ):
        assert kubectl("__complete", "gpushare", *typed).split() == [offered, ":4"]
    script = """
        source <(kubectl gpushare completion bash)
        COMP_WORDS=(kubectl-gpushare top --wa) COMP_CWORD=2
        $(complete -p kubectl-gpushare | grep -o '_kubectl[^ ]*') kubectl-gpushare --wa top
        echo "${COMPREPLY[@]}"
    """
    assert run("bash", "-c", script) == "--watch\n"
