"""`gpushare run` behaves as `env` does, and leaves nothing behind."""

import fcntl
import os
import pty
import signal
import termios
from pathlib import Path

import pytest
from users import python

from harness import wait_for

WITH_WORKER = python("""
    if os.fork() == 0:
        Gpu()
        report(worker=os.getpid())
    while True:
        signal.pause()
""")


def catches_signals(pid):
    caught = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "SigCgt" in line)
    return int(caught.split()[1], 16) & 1 << signal.SIGWINCH - 1


def test_input_output_descriptors_and_status_are_the_commands(user):
    reading, writing = os.pipe()
    script = f'cat; echo error >&2; echo "$1" >&{writing}; exit 7'
    run = user.run("", ["bash", "-c", script, "-", "--memory é"], pass_fds=[writing])
    os.close(writing)
    assert run.communicate("input") == ("input", "error\n")
    with open(reading) as pipe:
        assert (run.returncode, pipe.read()) == (7, "--memory é\n")
    for number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGINT):
        assert user.run("", ["sh", "-c", f"kill -{int(number)} $$"]).finish() == (-number, "", "")


def test_each_mistake_has_its_message_and_the_status_that_env_would_give(user):
    for flags, command, env, status, words in [
        ("", ["no-such-program"], {}, 127, "cannot run no-such-program"),
        ("", ["/etc/passwd"], {}, 126, "Permission denied"),
        ("", [], {}, 125, "<COMMAND>"),
        ("--memory 8GB", ["true"], {}, 125, "write 8Gi"),
        ("--memory 99Gi", ["true"], {}, 125, "lower --memory to 15Gi"),
        ("--memory 1Gi --memory-per-process 2Gi", ["true"], {}, 125, "more than --memory"),
        ("--compute-limit 0", ["true"], {}, 125, "from 1 to 100"),
        ("--gpu 7", ["true"], {}, 125, "names none of the GPUs: 0 (NVIDIA"),
        ("", ["true"], {"GPUSHARE_DRIVER_ROOT": "/nowhere"}, 125, "no NVIDIA driver under /nowhere: install it"),
    ]:
        found, output, errors = user.run(flags, command, env=env).finish()
        assert (found, output) == (status, "") and words in errors, errors
        user.wait_until_nothing_is_left()


def is_asleep(pid):
    """Whether it has taken up every signal so far. Until then, Linux merges another of the same number with it."""
    threads = sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda thread: thread.name != str(pid))
    return all("State:\tS" in (thread / "status").read_text() for thread in threads)


def reporting_signals(user):
    code = """
        numbers = {signal.SIGINT, signal.SIGUSR2}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        report()
        while True:
            report(got=signal.sigwait(numbers))
    """
    run = user.run("", python(code))
    run.report()
    wait_for(lambda: all(map(catches_signals, [run.pid, *user.named("signal-witness")])), "the handlers")
    return run


def assert_signals_arrive_once(run):
    for send in (os.kill, os.killpg) * 5:
        send(run.pid, signal.SIGINT)
        assert run.report() == {"got": signal.SIGINT}
        wait_for(lambda: is_asleep(run.pid), "gpushare to take up the signal")
        # A second SIGINT would come before this one.
        os.kill(run.pid, signal.SIGUSR2)
        assert run.report() == {"got": signal.SIGUSR2}


def test_a_signal_arrives_once_whether_it_is_sent_to_gpushare_or_to_its_group(user):
    assert_signals_arrive_once(reporting_signals(user))


def test_one_late_answer_of_the_witness_does_not_confuse_later_signals(user):
    run = reporting_signals(user)
    [witness] = user.named("signal-witness")
    os.kill(witness, signal.SIGSTOP)
    os.kill(run.pid, signal.SIGUSR2)
    assert run.report() == {"got": signal.SIGUSR2}
    os.kill(witness, signal.SIGCONT)
    assert_signals_arrive_once(run)


def test_a_command_that_has_left_the_group_gets_its_signals_and_outlives_a_sigterm_to_every_helper(user):
    code = """
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        report()
        report(got=signal.sigwait({signal.SIGINT}))
    """
    run = user.run("", python(code))
    run.report()
    wait_for(lambda: catches_signals(run.pid), "the handlers")
    for pid in user.named("gpu-supervisor") + user.named("gpushare-daemon"):
        os.kill(pid, signal.SIGTERM)
    wait_for(lambda: all(map(catches_signals, user.named("signal-witness"))), "the witness's handlers")
    os.killpg(run.pid, signal.SIGINT)
    assert (run.report(), run.finish()) == ({"got": signal.SIGINT}, (0, "", ""))


def test_a_signal_that_nohup_ignores_stays_ignored(user):
    code = "report(ignored=signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)"
    assert user.start("nohup", "gpushare", "run", *python(code)).report() == {"ignored": True}


class Terminal:
    """An interactive shell."""

    def __init__(self, user):
        self.master, slave = pty.openpty()
        self.seen = ""
        os.set_blocking(self.master, False)
        self.shell = user.start(
            *("bash", "--norc", "--noediting", "-i"),
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
        )
        os.close(slave)

    def type(self, keys, answer):
        os.write(self.master, keys.encode())

        def has_answered():
            try:
                self.seen += os.read(self.master, 65536).decode()
            except BlockingIOError:
                pass
            assert answer in self.seen
            return True

        wait_for(has_answered, f"{answer!r} in the terminal")
        self.seen = self.seen.split(answer, 1)[1]


ECHO = "from snippet import *\nGpu(); print('up', 1 + 1)\nwhile True: print(input().upper())"


@pytest.mark.parametrize("end", ["Ctrl-C", "closing"])
def test_the_terminal_and_job_control_are_the_commands(user, shared_tmp, end):
    (shared_tmp / "echo.py").write_text(ECHO)
    terminal = Terminal(user)
    terminal.type("gpushare run /usr/bin/python3 echo.py\n", "up 2")
    terminal.type("one\n", "ONE")
    [command] = user.named("python3")
    terminal.type("\x1a", "Stopped")
    # The shell knows only of gpushare. Until the command has stopped too, its `read` could take the next line.
    wait_for(lambda: "(stopped)" in Path(f"/proc/{command}/status").read_text(), "the command to stop")
    terminal.type("echo $((6 * 7))\n", "42")
    terminal.type("fg\n", "echo.py")
    terminal.type("two\n", "TWO")
    if end == "Ctrl-C":
        terminal.type("\x03", "KeyboardInterrupt")
        wait_for(lambda: not user.named("gpushare"), "the run to exit")
        terminal.type("echo status $?; exit\n", "status 130")
    os.close(terminal.master)
    user.wait_until_nothing_is_left()


@pytest.mark.parametrize("victim", ["gpushare", "gpu-supervisor", "gpushare-daemon"])
def test_nothing_is_left_after_a_sigkill_of_any_part(user, victim):
    run = user.run("", WITH_WORKER)
    run.report()
    user.wait_until_only(1, victim)
    user.kill(victim)
    status, _, errors = run.finish()
    assert status != 0 and (victim == "gpushare" or "was killed" in errors), errors
    user.wait_until_nothing_is_left()
    assert user.run("", python("report(**Gpu().identify())")).report()["mps"]


def test_the_files_that_cuda_leaves_in_dev_shm_are_removed_and_no_others(user):
    code = """
        Gpu()
        names = [f"/dev/shm/cuda.shm.{os.getuid():x}.{pid:x}.1" for pid in (os.getpid(), 2**30)]
        for name in names: open(name, "w").close()
        report(names=names); idle()
    """
    run = user.run("", python(code))
    own, other = map(Path, run.report()["names"])
    wait_for(lambda: user.view("top")["pods"][0]["usedMib"], "the daemon to see the process")
    run.kill()
    user.wait_until_nothing_is_left()
    assert (own.exists(), other.exists()) == (False, True)
    other.unlink()


def test_a_program_left_in_the_background_keeps_the_runs_share(user, shared_tmp):
    script = "(until [ -e go ]; do sleep 0.1; done; touch done) >/dev/null 2>&1 &"
    assert user.run("--gpu 0 --memory 10Gi", ["sh", "-c", script]).finish() == (0, "", "")
    assert user.run("--gpu 0 --memory 10Gi", ["true"]).finish()[0] == 125
    (shared_tmp / "go").touch()
    assert user.run("--gpu 0 --memory 10Gi --wait", ["test", "-e", "done"]).finish()[0] == 0
