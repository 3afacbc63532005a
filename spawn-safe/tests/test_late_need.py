"""A child whose need of the GPU cannot be known beforehand runs as a fork until a CUDA call fails."""

import pytest
from sandbox import RESTARTED, line_of, our_lines, quiet

# No analysis can tell what `late` returns.
LATE = "import zlib\ndef late(value=True): return zlib.adler32(bytes(value)) > 1\n"


def run(box, program, *arguments, **options):
    box.write("late.py", LATE)
    return box.run(program, *arguments, **options)


@pytest.fixture(params=["auto", "strict"])
def mode(request):
    return request.param


@pytest.mark.parametrize("flags", [{}, {"PYTHONUNBUFFERED": "1"}], ids=["buffered", "unbuffered"])
def test_a_server_repeats_and_loses_no_request_answer_or_line(box, mode, flags):
    program = """
        import logging, queue
        from late import late
        logging.basicConfig(format="%(asctime)s %(message)s", level="INFO")
        def serve(requests, answers, stop):
            total, pid = 0, os.getpid()
            print("ready", end=" ")
            while not stop.is_set():
                try: number = requests.get(timeout=0.01)
                except queue.Empty: continue
                total += number
                print("got", number, flush=number == 2), logging.info("at %d", number)
                answers.put((gpu(total) if late(number == 3) else total, pid == os.getpid()))
                requests.task_done()
        if __name__ == "__main__":
            shared = requests, answers, stop = gpu((mp.JoinableQueue(), mp.Queue(), mp.Event()))
            child = mp.Process(target=serve, args=shared)
            child.start()
            got = [requests.put(number) or answers.get() for number in range(1, 6)]
            requests.join(), stop.set(), child.join()
            print(got, answers.empty(), child.exitcode)
    """
    result = run(box, program, mode=mode, **flags)
    totals = [(total, True) for total in (1, 3, 6, 10, 15)]
    assert result.stdout == f"ready got 1\ngot 2\ngot 3\ngot 4\ngot 5\n{totals} True 0\n", result.stderr
    assert [line[-4:] for line in result.stderr.splitlines() if RESTARTED not in line] == [
        f"at {n}" for n in range(1, 6)
    ]
    assert "ahead of need" not in result.stderr


def test_a_pool_worker_that_needs_the_gpu_after_many_small_tasks(forking, mode):
    program = """
        from late import late
        total = 0
        def add(number):
            global total
            total += number
            return gpu(total) if late(number == 2500) else total
        with mp.Pool(gpu(1)) as pool:
            print(pool.map(add, range(3000), 1) == [n * (n + 1) // 2 for n in range(3000)])
    """
    assert quiet(run(forking, program, mode=mode)) == "True"


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_loader_worker_that_needs_the_gpu_in_mid_epoch(own, mode, on_gpu):
    program = f"""
        import torch
        from late import late
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 12
            def __getitem__(self, index): return torch.tensor(gpu(index) if late({on_gpu} and index > 6) else index)
        print([int(row) for row in torch.utils.data.DataLoader(gpu(Rows()), num_workers=2)])
    """
    result = run(own, program, mode=mode)
    assert quiet(result) == str(list(range(12)))
    assert ["ahead of need" in line for line in our_lines(result.stderr)] == [False] * on_gpu


def test_the_gpu_is_reached_only_inside_a_library(forking, mode):
    forking.write("site-packages/engine/__init__.py", "def embed(x):\n    from .backend import run\n    return run(x)")
    forking.write("site-packages/engine/backend.py", "open('cache', 'w').write('x')\nrun = gpu", prelude=True)
    program = """
        import engine
        with mp.Pool(gpu(1)) as pool:
            print(pool.map(engine.embed, range(3)))
    """
    assert quiet(run(forking, program, mode=mode, PYTHONPATH="site-packages")) == "[0, 1, 2]"


LOGS_THEN_SERVES = """
from late import late
def serve(ready, requests, answers):
    with open("log", "a") as log: print("started", file=log)
    ready.set()
    for number in iter(requests.get, None):
        try: answers.put(gpu(number) if late(number) else number)
        except RuntimeError: answers.put("failed")
shared = ready, requests, answers = gpu((mp.Event(), mp.Queue(), mp.Queue()))
child = mp.Process(target=serve, args=shared)
child.start(), ready.wait()
print([requests.put(int(number)) or answers.get() for number in sys.argv[1:]], open("log").read().split())
requests.put(None), child.join()
"""


def test_auto_restarts_ahead_of_an_effect_that_cannot_be_replayed_and_says_so(forking):
    result = run(forking, LOGS_THEN_SERVES, "0", "1")
    assert quiet(result) == "[0, 1] ['started']"
    (line,) = our_lines(result.stderr)
    assert "ahead of need" in line and "Strict" in line and line_of(forking.folder / "app.py", "child.start") in line


@pytest.mark.parametrize(("request_", "answer"), [("0", "0"), ("1", "'failed'")])
def test_strict_leaves_that_child_a_fork_and_names_auto_if_it_fails(forking, request_, answer):
    result = run(forking, LOGS_THEN_SERVES, request_, mode="strict")
    assert result.stdout == f"[{answer}] ['started']\n"
    assert ["pythonSpawn: Auto" in line for line in result.stderr.splitlines()] == [True] * (request_ == "1")


def test_an_effect_after_the_last_gpu_branch_restarts_nothing(forking):
    program = """
        from late import late
        def compute(x): return gpu(x) if late(x) else x
        def work():
            result = compute(0)
            with open("result", "w") as file: print(result, file=file)
        child = gpu(mp.Process(target=work))
        child.start(), child.join()
    """
    assert run(forking, program).stderr == ""
    assert (forking.folder / "result").read_text() == "0\n"


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        ("libc.write(fd, b'x', 1)", "wrote to a file"),
        ("libc.memset(ctypes.c_void_p(int(address)), 1, 1)", "used shared memory"),
        ("libc.socket(1, 1, 0)", "used a socket"),
        ("libc.kill(os.getpid(), signal.SIGUSR1)", "handled a signal"),
        ("print(open('/proc/sys/kernel/random/uuid').read())", "printed something else"),
        ("far.send(open('/proc/sys/kernel/random/uuid').read())", "used its queues or pipes in another way"),
    ],
)
def test_an_effect_that_no_hook_saw_is_not_repeated(forking, mode, effect, reason):
    program = f"""
        import signal
        from late import late
        libc, fd, (near, far) = ctypes.CDLL(None), os.open("file", os.O_CREAT | os.O_WRONLY), mp.Pipe()
        shared = mp.RawValue("i")
        address = str(ctypes.addressof(shared))
        signal.signal(signal.SIGUSR1, lambda *_: None)
        def work():
            {effect}
            if late(): gpu()
        child = gpu(mp.Process(target=work))
        child.start(), child.join()
        sys.exit(child.exitcode)
    """
    result = run(forking, program, mode=mode)
    (line,) = our_lines(result.stderr)
    assert result.returncode == 1 and "CUDA error 3" in result.stderr
    assert reason in line
    assert len((forking.folder / "file").read_text()) <= 1 and len(result.stdout.split()) <= 1


def test_a_checkpoint_shows_in_no_wait_fork_handler_or_pipe(forking, mode):
    program = """
        import gc
        from late import late
        forks, (near, far) = [], mp.Pipe()
        os.register_at_fork(before=lambda: forks.append(1))
        def work():
            if late(False): gpu()
            try: os.waitpid(-1, os.WNOHANG)
            except ChildProcessError: print("no children", len(forks), gc.isenabled(), flush=True)
            far.close(), leave.get()
        leave = gpu(mp.SimpleQueue())
        child = mp.Process(target=work)
        child.start(), far.close()
        try: near.recv()
        except EOFError: leave.put(None), child.join()
    """
    result = run(forking, program, mode=mode, GPUSHARE_PYTHON_VERBOSE="1")
    assert result.stdout == "no children 1 True\n"
    assert "has a checkpoint" in result.stderr and RESTARTED not in result.stderr


def test_the_spares_of_killed_workers_do_not_pile_up_under_a_program_that_is_pid_1(own):
    program = """
        import time
        from late import late
        def work(far): far.send(gpu() if late(0) else 0), far.recv()
        def states(): return [open(f"/proc/{pid}/stat", "rb").read() for pid in os.listdir("/proc") if pid.isdigit()]
        for _ in range(gpu(8)):
            near, far = mp.Pipe()
            child = mp.Process(target=work, args=[far])
            child.start(), near.recv(), child.kill(), child.join()
            while any(b"spare) " in s and b") Z" not in s for s in states()): time.sleep(0.01)
        print(os.getpid(), sum(b"spare) Z" in each for each in states()))
    """
    own.write("late.py", LATE), own.write("app.py", program, prelude=True)
    assert quiet(own.command("unshare", "--pid", "--fork", "--mount-proc", own.python, "app.py")) == "1 1"


def test_each_place_in_the_program_is_announced_once(forking):
    program = """
        gpu()
        for _ in range(2):
            with mp.Pool(2, gpu, maxtasksperchild=1) as pool: pool.map(gpu, range(3), 1)
        child = mp.Process(target=gpu)
        child.start(), child.join()
    """
    said = our_lines(forking.run(program).stderr)
    places = [line_of(forking.folder / "app.py", text) for text in ("mp.Pool", "child.start")]
    assert len(said) == 2 and all(f"{place} " in line for place, line in zip(places, said))


def test_a_pool_goes_on_after_a_replay_that_differs(forking):
    program = """
        from concurrent.futures import ProcessPoolExecutor
        from late import late
        def work(number): return gpu() if late(number == 999) else open("/proc/sys/kernel/random/uuid").read()
        with ProcessPoolExecutor(gpu(1)) as pool:
            futures = [pool.submit(work, number) for number in range(1001)]
            print(len({future.result() for future in futures[:999]}), len(futures[1000].result()))
    """
    assert run(forking, program).stdout == "999 37\n"


@pytest.mark.parametrize(
    "first",
    [
        "del CONFIG['gpu']",
        "[each.update(gpu=False) for each in [CONFIG]]",
        "exec('CONFIG.clear()')",
        "os.environ['DEVICE'] = 'cpu'",
        "open('absent')",
    ],
)
def test_a_need_that_looks_certain_and_never_comes_restarts_nothing(forking, mode, first):
    program = f"""
        CONFIG = dict(gpu=True)
        def work():
            {first}
            if CONFIG.get("gpu") and os.environ.get("DEVICE") != "cpu": gpu()
            print("done", flush=True)
        with mp.Pool(gpu(1)) as pool:
            pool.apply_async(work).wait()
    """
    result = run(forking, program, mode=mode)
    assert (result.stdout, result.stderr) == (forking.run(program, mode="never").stdout, "")


@pytest.mark.parametrize(
    "work",
    [
        "with ThreadPoolExecutor(1) as threads: return threads.submit(use).result()",
        "return asyncio.run(logged())",
        "with tokens: return use(), tokens.get_value()",
        "return os.nice(3) - NICE, use()",
        "return os.setsid(), use()",
        "return ctypes.CDLL(None).write(2, b'', 0), mp.Queue().empty(), use()",
    ],
)
def test_auto_repairs_a_late_need_after(forking, work):
    program = f"""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor
        from late import late
        tokens, NICE = mp.Semaphore(3), os.nice(0)
        def use(): return gpu("used") if late() else None
        async def logged(): return open("log", "w").close(), use()
        def work():
            {work}
        if "gpu" in sys.argv: gpu()
        child = mp.Process(target=lambda: print(work()))
        child.start(), child.join()
        print(child.exitcode, tokens.get_value())
    """
    assert quiet(run(forking, program, "gpu")) == forking.output(program, mode=None)


def test_a_certain_need_is_repaired_although_native_code_writes_first(forking, mode):
    program = """
        child = gpu(mp.Process(target=lambda: gpu(ctypes.CDLL(None).write(1, b"once ", 5))))
        child.start(), child.join()
        print(child.exitcode)
    """
    assert forking.output(program, mode=mode) == "once 0"


def test_a_file_that_has_changed_is_not_read_again(forking, mode):
    program = """
        from late import late
        def serve(far):
            total = 0
            for step in iter(far.recv, None):
                total += int(open("job").read())
                far.send(gpu(total) if late(step == 2) else total)
        near, far = gpu(mp.Pipe())
        mp.Process(target=serve, args=[far], daemon=True).start(), far.close()
        for step in range(3):
            with open("job", "w") as job: job.write(str(10 ** step))
            print(near.send(step) or near.recv())
    """
    result = run(forking, program, mode=mode)
    assert result.stdout.split() == ["1", "11", "111"][: 3 if mode == "auto" else 2]
    assert ("job, which has changed since" in result.stderr) == (mode == "strict")


def test_a_pools_later_task_may_lead_to_the_gpu_by_its_data(forking, mode):
    program = """
        OPERATIONS = {"plain": abs, "fast": gpu}
        def work(name): return OPERATIONS[name](1)
        with mp.Pool(gpu(1)) as pool:
            print(sum(pool.map(work, ["plain"] * 500 + ["fast"], 1)))
    """
    assert forking.output(program, mode=mode) == "501"


@pytest.mark.parametrize("use", ["save()", "pool.apply(save)"])
def test_a_guess_loses_nothing_that_a_later_task_could_read(own, use):
    program = f"""
        from late import late
        numbers = (number for number in [7])
        def save(): return next(numbers)
        def work(): return open("log", "w").close() or (gpu() if late(0) else None)
        with mp.Pool(gpu(1)) as pool:
            print(pool.apply(work), {use})
    """
    result = run(own, program)
    assert quiet(result) == "None 7"
    assert (RESTARTED in result.stderr) == (use == "save()")


def test_the_journal_runs_none_of_the_programs_code_and_keeps_its_patches(forking, mode):
    program = """
        import itertools, threading
        from late import late
        counter, queue = itertools.count(1), mp.Queue()
        class Numbered:
            def __reduce__(self): return int, (next(counter),)
        def work():
            if late(0): gpu()
            queue.put(Numbered()), queue.put(Numbered())
            threading.Thread.start = patch = lambda self: None
            open("file", "w").close(), queue.put(threading.Thread.start is patch)
        gpu(mp.Process(target=work)).start()
        print([queue.get() for _ in range(3)])
    """
    assert quiet(run(forking, program, mode=mode)) == "[1, 2, True]"
