"""Programs that work today behave the same, and a failure that cannot be repaired is explained."""

import pytest
from sandbox import RESTARTED, line_of, our_lines

# Only a fork has its parent's hashes.
IS_FORK = "hash('text') == HASH"
FAILS_TO_LOAD = """
class FailsToLoad(list):
    def __reduce__(self): return divmod, (1, 0)
"""


@pytest.mark.parametrize("first", ["", "gpu()"])
def test_an_unguarded_script_with_work_for_the_cpu(forking, first):
    program = f"""
        with open("lines", "a") as file: print("ran", file=file)
        HASH = hash("text")
        def work(x): return x + 1, {IS_FORK}
        {first}
        with mp.Pool(2) as pool:
            print(pool.map(work, range(2)))
    """
    assert forking.output(program) == "[(1, True), (2, True)]"
    assert (forking.folder / "lines").read_text() == "ran\n"


def test_work_for_the_cpu_stays_forked_beside_a_model_on_the_gpu(forking):
    program = f"""
        SCALE, HASH, CONFIG = 1, hash("text"), {{"device": "cuda", "size": 2}}
        def main():
            global SCALE
            class Model:
                def __init__(self): self.driver, self.device = gpu(ctypes.CDLL("libcuda.so.1")), "cuda"
                def __call__(self): return self.driver.cuCtxSynchronize()
                def collate(self, rows): return list(rows)
            class Dataset:
                def __init__(self, model): self.model, self.offset = model, 1
                def __getitem__(self, index): return index * SCALE + self.offset
                def predict(self): return self.model()
            SCALE, model = 5, Model()
            work = lambda data, collate: print(collate(data[i] for i in range(CONFIG["size"])), {IS_FORK})
            worker = mp.Process(target=work, args=(Dataset(model), model.collate))
            worker.start(), worker.join()
        main()
    """
    assert forking.output(program) == "[1, 6] True"


@pytest.mark.parametrize("mode", ["auto", "always"])
@pytest.mark.parametrize(
    "choice",
    [*(f"mp.set_start_method('{m}') or mp" for m in ("spawn", "forkserver", "fork")), "mp.get_context('fork')"],
)
def test_the_programs_own_choice_wins(box, mode, choice):
    program = f"""
        SCALE = 1
        def work():
            try: return SCALE, gpu("works"), mp.current_process().name
            except RuntimeError as error: return SCALE, str(error), mp.current_process().name
        if __name__ == "__main__":
            context = {choice}
            SCALE = gpu(5)
            with context.Pool(1) as pool:
                print(context.get_start_method(), pool.apply(work))
    """
    assert box.run(program, mode=mode).stdout == box.output(program, mode=None) + "\n"


def test_the_default_looks_like_pythons_own_unless_always(box):
    program = """
        print(mp.get_start_method(True), mp.get_all_start_methods())
        print(mp.get_start_method(), mp.get_context().Process().name)
    """
    assert box.output(program) == box.output(program, mode=None)
    assert box.output("print(mp.get_start_method())", mode="always") == "spawn"


def test_locks_cost_few_descriptors_and_leave_no_file(forking):
    program = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        def count(): return len(os.listdir("/proc/self/fd"))
        before, locks = count(), [mp.Lock() for _ in range(2000)]
        most, names = count(), [line.split()[5] for line in open("/proc/self/maps") if "/dev/shm/sem." in line]
        del locks
        print(most <= 257, count() - before, any(map(os.path.exists, names)))
    """
    assert forking.output(program) == "True 0 False"


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ("(n for n in [7])", "the global state cannot be taken along (cannot pickle 'generator' object)"),
        ("[7, ctypes.c_void_p(id(7))]", "it holds a pointer into the parent's memory"),
        ("FailsToLoad([7])", "its state did not load (ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("uses_gpu", [False, True])
def test_a_child_that_cannot_be_spawned_stays_forked_and_says_why_only_if_it_fails(forking, state, reason, uses_gpu):
    forking.write("site-packages/library.py", FAILS_TO_LOAD)
    program = f"""
        from library import FailsToLoad
        state = {state}
        def work(uses_gpu):
            print(next(iter(state)), flush=True)
            sys.exit(gpu() if uses_gpu else 42)
        gpu()
        child = mp.Process(target=work, args=({uses_gpu},))
        child.start(), child.join()
        print(child.exitcode)
    """
    result = forking.run(program, PYTHONPATH="site-packages")
    assert result.stdout == ("7\n1\n" if uses_gpu else "7\n42\n")
    if uses_gpu:
        (line,) = our_lines(result.stderr)
        assert reason in line
    else:
        assert result.stderr == ""


def test_such_a_child_still_ends_on_a_signal(forking):
    forking.write("site-packages/library.py", FAILS_TO_LOAD)
    program = """
        from library import FailsToLoad
        def work(_, running, never):
            running.set(), never.wait(), gpu()
        gpu()
        for end in ("terminate", "kill"):
            running = mp.Event()
            child = mp.Process(target=work, args=(FailsToLoad(), running, mp.Event()))
            child.start(), running.wait(), getattr(child, end)(), child.join()
            print(child.exitcode)
    """
    assert forking.output(program, PYTHONPATH="site-packages") == "-15\n-9"


def test_a_global_left_behind_is_loud_when_later_work_needs_it(forking):
    program = """
        numbers = (n for n in [1])
        def later(): return list(numbers)
        gpu()
        with mp.Pool(1) as pool:
            pool.apply(gpu), pool.apply(later)
    """
    assert "gpushare could not take numbers into this spawned process: cannot pickle" in forking.run(program).stderr


@pytest.mark.parametrize(("work", "lines"), [("pass", 0), ("gpu()", 1)])
def test_a_raw_fork_says_where_cuda_started_once_and_only_if_it_touches_cuda(box, work, lines):
    program = f"""
        gpu()
        if os.fork() == 0:
            for _ in range(2):
                try: {work}
                except RuntimeError: pass
            os._exit(0)
        os.wait()
    """
    said = box.run(program, PYTHONWARNINGS="ignore::DeprecationWarning").stderr.splitlines()
    assert len(said) == lines
    assert all(line_of(box.folder / "app.py", "cuInit") in line and '"spawn"' in line for line in said)


def test_verbose_says_what_happened_to_each_child(forking):
    program = """
        gpu()
        for target in (gpu, str):
            child = mp.Process(target=target)
            child.start(), child.join()
    """
    said = our_lines(forking.run(program, GPUSHARE_PYTHON_VERBOSE="1").stderr)
    assert [line for line in said if RESTARTED not in line] == [
        "gpushare: Process-1 is spawned: it uses libcuda.so.1",
        "gpushare: Process-2 stays forked: nothing in its work leads to the GPU",
    ]


@pytest.mark.parametrize("start", ["work()", "mp.Process(target=lambda: gpu(work())).start()"])
def test_a_locks_methods_outlive_it(forking, start):
    program = f"""
        import gc, operator
        held = [mp.Semaphore(0)]
        def work():
            acquire, release = operator.attrgetter("acquire", "release")(held.pop())
            gc.collect(), release()
            print(acquire(False), acquire(False))
        gpu(), {start}
    """
    assert forking.output(program) == "True False"


def test_a_lock_given_to_another_context_fares_as_without_us(box):
    program = """
        if __name__ == "__main__":
            child = mp.get_context("spawn").Process(target=id, args=(mp.get_context("fork").Lock(),))
            try: child.start(), child.join(), print(child.exitcode)
            except RuntimeError as error: print(error)
    """
    assert box.output(program) == box.output(program, mode=None)


def test_the_words_of_a_task_are_not_looked_at_one_by_one(forking):
    program = """
        calls = []
        def count(frame, event, _): calls.extend([event] * (event == "call"))
        def work(docs): return len(calls)
        gpu()
        with mp.Pool(1, sys.setprofile, [count]) as pool:
            tasks = [[[f"w{i}" for i in range(words)] for _ in range(50)] for words in (1, 1, 1, 100)]
            *_, start, few, many = [pool.apply(work, [docs]) for docs in tasks]
        print(many - few <= 2 * (few - start))
    """
    assert forking.output(program) == "True"


def test_a_task_whose_text_names_a_framework_is_only_text(forking):
    program = """
        lines = ["text", "jax._src.array", "rebuild_cuda_tensor", "cupy._core", "cuda", "text"]
        with mp.Pool(gpu(1)) as pool:
            print(pool.map(hash, lines, 1) == list(map(hash, lines)))
    """
    result = forking.run(program)
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_a_gzip_file_of_a_pools_initializer_stays_whole(forking):
    program = """
        import gzip
        from multiprocessing.util import Finalize
        def begin():
            global out
            out = gzip.open("out.gz", "wt")
            Finalize(out, out.close, exitpriority=1)
        def work(word, on_gpu=False): out.write(gpu(word) if on_gpu else word)
        pool = mp.Pool(gpu(1), begin)
        pool.map(work, "abc"), pool.close(), pool.join()
        print(gzip.open("out.gz").read())
    """
    result = forking.run(program)
    assert (result.stdout, result.stderr) == ("b'abc'\n", "")


def test_values_and_files_fit_the_descriptor_limit_as_without_us(forking):
    program = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        values, files = [mp.Value("i") for _ in range(300)], [open(os.devnull) for _ in range(900)]
        print(len(os.listdir("/proc/self/fd")))
    """
    assert forking.output(program) == forking.output(program, mode=None)


def test_the_analysis_keeps_none_of_the_programs_objects_alive(forking):
    program = """
        import gc, weakref
        class Data:
            def use(self, other): return gpu() if os.getppid() == 0 else [self, other]
        gc.disable()
        data = gpu(Data())
        reference, child = weakref.ref(data), mp.Process(target=data.use, args=[data])
        child.start(), child.join()
        del data
        print(reference())
    """
    assert forking.output(program) == "None"


def test_the_memory_of_locks_is_given_back(forking):
    program = """
        for _ in range(10_000): mp.Lock()
        print(open("/proc/self/maps").read().count("/SYSV") <= 3)
    """
    assert forking.output(program) == "True"


@pytest.mark.parametrize("work", ["str", "gpu", "lambda: gpu() if os.getppid() == 0 else lazy"])
def test_a_lazy_module_is_not_loaded(forking, work):
    for name in ("cupy", "heavy", "own_module"):
        forking.write(f"{'lib' if name == 'own_module' else 'site-packages'}/{name}.py", "print('loaded')")
    program = f"""
        import importlib.util
        def lazily(name):
            spec = importlib.util.find_spec(name)
            spec.loader = importlib.util.LazyLoader(spec.loader)
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
        lazy, others = lazily("cupy"), [lazily("heavy"), lazily("own_module")]
        child = mp.Process(target=gpu({work}))
        child.start(), child.join()
        print(child.exitcode)
    """
    assert forking.output(program, PYTHONPATH="site-packages:lib") == "0"


def test_a_cpu_worker_does_not_free_its_parents_gpu_garbage(forking):
    program = """
        import gc, weakref
        class Memory:
            def __del__(self):
                if ctypes.CDLL("libcuda.so.1").cuMemFree_v2(ctypes.c_uint64(0)) == 3: os.abort()
        class Plain: pass
        gc.disable()
        cycle, plain = [gpu(Memory())], Plain()
        cycle.append(cycle)
        plain.me, reference = plain, weakref.ref(plain)
        del cycle, plain
        def work(): gc.collect(0), gc.collect(1), gc.collect(), print(reference() is None)
        child = mp.Process(target=work)
        child.start(), child.join()
        print(child.exitcode)
    """
    assert forking.output(program) == "True\n0"
