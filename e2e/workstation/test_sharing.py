"""A run gets all that a pod gets."""

import json
import os
import signal
import subprocess
from collections import Counter

from users import DRIVER, PYTHON, python

from harness import run as run_as_root
from harness import wait_for

SHOW = python("gpu = Gpu(); gpu.compute(); report(**gpu.identify()); sys.stdin.read()")


def server(user, *options, flags="--gpu 0 --memory 2Gi"):
    run = user.run(flags, [PYTHON, "-m", "serve", *options])
    run.report()
    return run


def assert_unharmed(neighbour):
    neighbour.terminate()
    status, output, errors = neighbour.finish()
    assert (status, errors) == (0, "") and "failed" not in output


def test_twenty_runs_started_at_once_share_one_daemon_and_overbook_no_gpu(user):
    runs = [user.run("--memory 4Gi", SHOW) for _ in range(20)]
    started = [json.loads(line) for line in (run.stdout.readline() for run in runs) if line]
    assert sorted(Counter(seen["uuid"] for seen in started).values()) == [3, 3]
    assert all(seen["mps"] and seen["free_mib"] < 4096 for seen in started)
    assert len(user.named("gpushare-daemon")) == 1
    results = [run.finish() for run in runs]
    assert sorted(status for status, _, _ in results) == [0] * 6 + [125] * 14
    assert all("4 GiB by run" in errors if status else errors == "" for status, _, errors in results)


def test_waiting_runs_start_in_their_order_as_room_comes_free(user):
    holder = user.run("--gpu 0 --memory 10Gi", SHOW)
    holder.report()
    waiting = []
    for size in (12, 4):
        waiting.append(user.run(f"--gpu 0 --memory {size}Gi --wait", SHOW))
        assert "waiting" in waiting[-1].stderr.readline()
    assert [row["pod"] for row in user.view("top")["waiting"]] == [str(run.pid) for run in waiting]
    for finishing, following in zip([holder, waiting[0]], waiting, strict=True):
        assert finishing.finish()[0] == 0
        assert following.report()["mps"]


def test_a_waiting_run_gets_its_memory_although_the_run_before_it_is_slow_to_exit(user):
    # Its exit lasts as long as Linux needs to free its host memory.
    code = "gpu = Gpu(); gpu.allocate(12000); weights = b'x' * (4 << 30); report(); input(); os._exit(0)"
    holder = user.run("--gpu 0", python(code))
    holder.report()
    wait_for(lambda: user.view("top")["pods"][0]["usedMib"] > 12000, "the daemon to see its memory")
    waiting = user.run("--gpu 0 --memory 10Gi --wait", python("report(got=Gpu().can_allocate(9000))"))
    assert "waiting" in waiting.stderr.readline()
    print(file=holder.stdin, flush=True)
    assert waiting.report() == {"got": True}


def test_the_flags_reach_cuda_and_an_unsafe_cap_is_lowered_aloud(user):
    code = """
        priority, mib = os.environ["CUDA_MPS_CLIENT_PRIORITY"], os.environ["GPUSHARE_MEMORY_MIB"]
        report(**Gpu().identify(), priority=priority, mib=mib)
    """
    flags = "--memory 4Gi --memory-per-process 2Gi --compute-limit 43% --compute-priority LOW"
    run = user.run(flags, python(code), env={"CUDA_VISIBLE_DEVICES": "1"})
    seen = run.report()
    assert (seen["devices"], seen["multiprocessors"], seen["priority"], seen["mib"]) == (1, 34, "1", "3456")
    assert seen["free_mib"] < 2048 and seen["uuid"] == user.view("top")["gpus"][1]["uuid"]
    assert "the compute limit is 27" in run.finish()[2]


def test_the_limit_covers_a_process_that_leaves_its_parent_and_its_environment(user):
    code = """
        Gpu().allocate(1024)
        hog = "import os; os.fork() or (os.setsid(), __import__('gpu').Gpu().allocate(3072), os.read(0, 1))"
        os.system(f'env -u CUDA_MPS_PINNED_DEVICE_MEM_LIMIT {sys.executable} -c "{hog}"')
        sys.stdin.read()
    """
    run = user.run("--memory 4Gi", python(code))
    assert "over its limit of 4096 MiB, so 1 of its 2 CUDA processes were killed" in run.stderr.readline()
    assert run.finish()[0] == 0


def test_a_run_with_no_size_may_use_only_what_others_have_not_booked(user):
    code = "gpu = Gpu(); report(); input(); gpu.allocate(8 * 1024); idle()"
    grower = user.run("--gpu 0", python(code))
    grower.report()
    booked = user.run("--gpu 0 --memory 10Gi", SHOW)
    booked.report()
    print(file=grower.stdin, flush=True)
    assert "over its limit of 5120 MiB" in grower.stderr.readline()
    assert (grower.wait(), booked.finish()[0]) == (-signal.SIGKILL, 0)


def test_runs_with_no_size_that_follow_each_other_can_each_fill_the_card(user):
    code = "Gpu().allocate(12 * 1024); report(visible=os.environ['CUDA_VISIBLE_DEVICES']); input(); os._exit(0)"
    for _ in range(2):
        run = user.run("--gpu 0", python(code))
        assert run.report() == {"visible": "0"}
        # A process that exits before its descriptors are held would leave no memory behind.
        wait_for(lambda: any(row["usedMib"] for row in user.view("top")["pods"]), "the daemon to see the process")
        assert run.communicate("\n") == ("", "")


def test_a_forked_python_worker_can_use_cuda(user, shared_tmp):
    (shared_tmp / "forks.py").write_text(
        "import multiprocessing\nfrom gpu import Gpu\n"
        "def work():\n    Gpu().compute()\n"
        "if __name__ == '__main__':\n"
        "    work()\n"
        "    child = multiprocessing.Process(target=work)\n"
        "    child.start(); child.join(); raise SystemExit(child.exitcode)\n"
    )
    status, _, errors = user.run("", [PYTHON, "forks.py"]).finish()
    assert status == 0, errors
    assert "cuInit gave CUDA error 3" in user.run("--python-spawn never", [PYTHON, "forks.py"]).finish()[2]


def test_runs_killed_in_mid_kernel_fail_no_request_of_a_neighbour(user):
    neighbour = server(user)
    for kill in (os.kill, os.killpg) * 3:
        victim = user.run("--gpu 0 --memory 1Gi", python("Gpu().launch_long(2); report(); idle()"))
        victim.report()
        kill(victim.pid, signal.SIGKILL)
        victim.finish()
    user.wait_until_only(1, "gpu-supervisor")
    assert_unharmed(neighbour)


def test_a_run_that_is_slow_to_exit_in_mid_kernel_fails_no_request_of_a_neighbour(user):
    # A slow exit leaves time between the end of a process's descriptors and its death.
    code = "gpu = Gpu(); time.sleep(1); gpu.launch_long(4); os.closerange(3, 1024); time.sleep(0.5); os._exit(0)"
    neighbour = server(user)
    victims = [user.run("--gpu 0 --memory 1Gi", python(code)) for _ in range(3)]
    assert [victim.finish()[0] for victim in victims] == [0, 0, 0]
    user.wait_until_only(1, "gpu-supervisor")
    assert_unharmed(neighbour)


# Makes pidfd_getfd fail with EPERM, as Docker's default profile does, and runs its arguments.
SANDBOX = """
import ctypes, struct
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 438), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(program)), 0, 0) == 0
os.execvp(sys.argv[1], sys.argv[1:])
"""


def test_a_system_that_allows_no_kill_protection_is_named_once(user):
    script = f"{PYTHON} -m gpu; {PYTHON} -m gpu; cat"
    run = user.start(*python(SANDBOX), "gpushare", "run", "sh", "-c", script)
    assert [run.report()["mps"] for _ in range(2)] == [True, True]
    assert "NoKillProtection" in [finding.get("reason") for finding in user.view("doctor")["findings"]]
    status, _, errors = run.finish()
    assert (status, len(errors.splitlines())) == (0, 1) and "ptrace_scope" in errors


def test_without_that_protection_a_killed_run_does_break_its_neighbour(user):
    neighbour = server(user)
    code = python("Gpu().launch_long(60); report(); idle()")
    victim = user.start(*python(SANDBOX), "gpushare", "run", "--gpu=0", *code)
    victim.report()
    victim.kill()
    assert "fatal GPU error" in neighbour.finish()[2]


def test_a_fault_is_explained_restarts_nothing_and_the_next_run_works(user):
    elsewhere = server(user, flags="--gpu 1")
    for _ in range(3):
        neighbour = server(user, "--stay-broken")
        culprit = user.run("--gpu 0", python("Gpu().illegal_access()"))
        for run in (culprit, neighbour):
            status, _, errors = run.finish()
            assert status != 0 and "on GPU 0 a process caused a fatal GPU error" in errors, errors
    assert user.run("--gpu 0", SHOW).report()["mps"]
    assert "RecentFaults" in [finding.get("reason") for finding in user.view("doctor")["findings"]]
    assert_unharmed(elsewhere)


def test_another_user_can_neither_read_nor_steer_the_runs(user, other_user):
    ours = server(user, "--allocate-mib=3000", flags="--gpu 0 --memory 4Gi")
    for attempt in ("os.listdir(sys.argv[1])", "socket.socket(socket.AF_UNIX).connect(sys.argv[1] + '/daemon.sock')"):
        assert "PermissionError" in other_user.start(*python(f"import socket; {attempt}"), user.state).finish()[2]
    seen = other_user.view("top")
    assert seen["pods"] == [] and seen["gpus"][0]["externalGib"] >= 3
    assert "by other programs" in other_user.run("--gpu 0 --memory 14Gi", ["true"]).finish()[2]
    assert other_user.run("--gpu 0", SHOW).finish()[0] == 0
    assert_unharmed(ours)


def test_a_folder_that_another_user_has_made_is_refused(user, other_user):
    other_user.start("mkdir", "--mode=777", user.state).finish()
    status, _, errors = user.run("", ["true"]).finish()
    assert status == 125 and "not a folder that only you can use" in errors
    user.state.rmdir()


def test_an_mps_daemon_that_gpushare_did_not_start_is_left_alone(user, shared_tmp):
    own = {"CUDA_MPS_PIPE_DIRECTORY": str(shared_tmp / "own")}
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    daemon = user.start("nvidia-cuda-mps-control", "-f", env=own, **quiet)
    wait_for((shared_tmp / "own/control").exists, "the user's own daemon")
    client = user.start(PYTHON, "-m", "serve", env=own)
    assert client.report()["mps"]
    assert user.run("--gpu 0", SHOW, env=own).finish()[0] == 0
    wait_for(lambda: not user.state.exists(), "gpushare's daemon to leave")
    assert daemon.poll() is None
    assert_unharmed(client)
    os.killpg(daemon.pid, signal.SIGKILL)


def test_one_user_needs_no_driver_with_a_multi_user_server(user):
    try:
        (DRIVER / "version").write_text("535.261.03")
        assert user.run("", SHOW).finish()[0] == 0
        user.wait_until_nothing_is_left()
        (DRIVER / "version").write_text("470.256.02")
        assert "install driver 525 or later" in user.run("", SHOW).finish()[2]
    finally:
        (DRIVER / "version").unlink()


def test_top_and_doctor_show_the_runs_and_a_lost_gpu(user):
    assert user.view("doctor")["healthy"]
    run = user.run("--gpu 1 --memory 4Gi", python("Gpu().allocate(1024); report(); idle()"))
    run.report()
    wait_for(lambda: user.view("top")["pods"][0]["usedMib"] > 1024, "the run's use")
    [row] = user.view("top")["pods"]
    assert (row["pod"], row["gpuIndex"], row["limitGib"], row["mps"]) == (str(run.pid), 1, 4, "Attached")
    text = user.start("gpushare", "top").finish()[1]
    assert "11/15Gi" in text and "COMMAND" in text and len(text.splitlines()) == 6, text
    assert "--memory" in user.start("gpushare", "completion", "bash").finish()[1]
    try:
        run_as_root("simulated-gpu", "lose", 1)
        assert "GPU 1 is out of service" in run.stderr.readline()
        status, output, _ = user.start("gpushare", "doctor").finish()
        assert status == 1 and "GPU 1" in output
    finally:
        run_as_root("simulated-gpu", "restore", 1)
