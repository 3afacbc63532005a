"""Programs whose children fail today, since CUDA had started before the fork."""

import textwrap

import pytest
from sandbox import PRELUDE, quiet

POOL = """
def square(x):
    return gpu(x * x)
if __name__ == "__main__":
    gpu()
    with mp.Pool(2) as pool:
        print(pool.map(square, range(4)))
"""


def test_a_pool_maps_a_gpu_function(box):
    assert box.output(POOL) == "[0, 1, 4, 9]"


def test_that_program_fails_with_never(forking):
    assert "CUDA error 3" in forking.run(POOL, mode="never").stderr


def test_a_guarded_script_that_starts_cuda_at_its_top_level(box):
    assert box.output("gpu()" + POOL) == "[0, 1, 4, 9]"


@pytest.mark.parametrize(
    "how", [["-c", PRELUDE + POOL], ["-"], ["-m", "app"], ["-m", "package"], ["package"]], ids=lambda how: how[-1][:7]
)
def test_however_the_script_is_given(forking, how):
    forking.write("app.py", POOL, prelude=True)
    forking.write("package/__main__.py", POOL, prelude=True)
    assert quiet(forking.command(forking.python, *how, stdin=PRELUDE + POOL)) == "[0, 1, 4, 9]"


@pytest.mark.parametrize(
    ("pool", "use"),
    [
        ("ProcessPoolExecutor(2)", "pool.map(square, range(4))"),
        ("ProcessPoolExecutor(1)", "[pool.submit(square, x=x).result() for x in range(4)]"),
        ("mp.Pool(2)", "pool.imap(functools.partial(apply, square), range(4))"),
        ("mp.Pool(1, maxtasksperchild=2)", "pool.starmap(apply, zip([abs, square, square, square], range(4)), 1)"),
        ("mp.Pool(2, initializer=gpu)", "pool.map(square, range(4))"),
        ("mp.get_context().Pool(2)", "pool.map(Squarer(), range(4))"),
    ],
)
def test_every_kind_of_pool(box, pool, use):
    program = f"""
        import functools
        from concurrent.futures import ProcessPoolExecutor
        def square(x): return gpu(x * x)
        def apply(function, x): return function(x)
        class Squarer:
            def __call__(self, x): return self.square(x)
            def square(self, x): return square(x)
        if __name__ == "__main__":
            gpu()
            with {pool} as pool:
                print(list({use}))
    """
    assert box.output(program) == "[0, 1, 4, 9]"


def test_a_pool_made_before_cuda_starts_and_its_later_workers(box):
    program = """
        if __name__ == "__main__":
            with mp.Pool(1, maxtasksperchild=1) as pool:
                gpu()
                print(pool.map(gpu, range(3), 1))
    """
    assert box.output(program) == "[0, 1, 2]"


def test_a_worker_keeps_its_id_and_what_its_initializer_and_earlier_tasks_did(box):
    program = """
        def begin(base):
            global total
            total = base
            print("initializer", flush=True)
        def add(x):
            global total
            total += x
            return os.getpid(), total
        def add_on_gpu(x):
            return gpu(add(x))
        if __name__ == "__main__":
            gpu()
            with mp.Pool(1, begin, (100,)) as pool:
                pids, totals = zip(*(pool.apply(task, (1,)) for task in (add, add_on_gpu, add)))
            print(len(set(pids)), totals)
    """
    assert box.output(program) == "initializer\n1 (101, 102, 103)"


@pytest.mark.parametrize("context", ["mp", "mp.get_context('fork')"])
def test_locks_queues_and_values_from_before_cuda_started(box, context):
    if context != "mp" and box.version >= (3, 14):
        pytest.skip("Python itself refuses to give these to its fork server")
    program = f"""
        def work(lock, queue, value):
            gpu()
            for _ in range(100):
                with lock:
                    value.value += 1
            queue.put("done")
        if __name__ == "__main__":
            shared = lock, queue, value = {context}.Lock(), {context}.Queue(), {context}.Value("i", 0)
            gpu()
            workers = [mp.Process(target=work, args=shared) for _ in range(2)]
            [worker.start() for worker in workers]
            print(queue.get(), queue.get())
            [worker.join() for worker in workers]
            print(value.value, [worker.exitcode for worker in workers])
    """
    assert box.output(program) == "done done\n200 [0, 0]"


def test_the_top_level_of_no_module_runs_twice_and_changed_globals_stay_changed(forking):
    forking.write("lib/settings/__init__.py", "print('package')")
    forking.write("lib/settings/values.py", "print('module')\nOFFSET = 0\ndef offset(): return OFFSET")
    program = """
        import settings.values
        print("script", flush=True)
        SCALE = 1
        def work(x):
            from settings.values import offset
            return gpu(x * SCALE + offset())
        SCALE, settings.values.OFFSET = 5, 100
        gpu()
        with mp.Pool(2) as pool:
            SCALE = 7
            print(pool.map(work, range(3)))
    """
    assert forking.output(program, PYTHONPATH="lib") == "package\nmodule\nscript\n[100, 105, 110]"


@pytest.mark.parametrize("folder", ["site-packages", "app"])
def test_an_installed_application_is_a_program_too(forking, folder):
    forking.write(f"{folder}/service-1.dist-info/RECORD", "service.py,,")
    service = """
        print("imported", flush=True)
        SCALE = 1
        def work(x): return gpu(x * SCALE)
        def main():
            global SCALE
            SCALE = gpu(5)
            with mp.Pool(2) as pool:
                print(pool.map(work, range(3)))
    """
    forking.write(f"{folder}/service.py", service, prelude=True)
    assert forking.output("import service; service.main()", PYTHONPATH=folder) == "imported\n[0, 5, 10]"


def test_a_library_is_imported_afresh_but_keeps_the_values_it_was_given(forking):
    library = """
        SCALE, OFFSET = 1, 0
        def configure(scale):
            global SCALE
            SCALE = scale
        def apply(x): return x * SCALE + OFFSET
    """
    forking.write("site-packages/library.py", library)
    program = """
        import library
        def work(x): return gpu(library.apply(x))
        library.configure(gpu(5))
        library.OFFSET = 100
        with mp.Pool(1) as pool:
            print(pool.map(work, [1, 2]))
    """
    assert forking.output(program, PYTHONPATH="site-packages") == "[105, 110]"


def test_what_a_script_changes_in_a_library_reaches_the_fork_servers_children_too(box):
    box.write("site-packages/library.py", "OFFSET, CONFIG = 0, {}\ndef apply(x): return x * CONFIG['scale'] + OFFSET")
    program = """
        import library
        library.OFFSET, library.CONFIG["scale"] = gpu(100), 5
        def work(x): return gpu(library.apply(x))
        if __name__ == "__main__":
            with mp.Pool(1) as pool:
                print(pool.map(work, [1, 2]))
    """
    assert box.output(program, PYTHONPATH="site-packages") == "[105, 110]"


@pytest.mark.parametrize("pool", ["mp.Pool(1, begin, [ended])", "ProcessPoolExecutor(1, None, begin, [ended])"])
def test_a_worker_keeps_its_buffered_writes_and_finalizers(box, pool):
    program = f"""
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing.util import Finalize
        def begin(ended):
            global out, cancelled
            out = open("out", "w")
            out.write("header ")
            Finalize(out, out.close, exitpriority=1), Finalize(None, out.write, ["footer"], exitpriority=1)
            cancelled = Finalize(None, print, ["cancelled"], exitpriority=2)
            Finalize(None, ended.set, exitpriority=1), mp.Value("i")
        def work(word): out.write(gpu(word)), cancelled.cancel()
        if __name__ == "__main__":
            ended = gpu(mp.Event())
            pool = {pool}
            list(pool.map(work, ["body "]))
            pool.shutdown() if hasattr(pool, "shutdown") else (pool.close(), pool.join())
            print(open("out").read(), ended.is_set())
    """
    assert box.output(program) == "header body footer True"


def test_what_a_worker_has_put_on_a_queue_is_not_lost(forking):
    program = """
        queue = mp.Queue()
        def work(text): queue.put(gpu(text))
        gpu()
        with mp.Pool(1, lambda: [queue.put(bytes(50_000)) for _ in range(9)]) as pool:
            pool.apply_async(work, ("last",))
            print([len(queue.get()) for _ in range(10)])
    """
    assert forking.output(program) == str([50_000] * 9 + [4])


@pytest.mark.parametrize("first", ["", "driver.cuCtxSetCurrent(context) or "])
def test_a_child_may_rely_on_the_start_and_context_that_it_inherits(forking, first):
    program = f"""
        driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        allocate = driver.cuMemAlloc_v2
        allocate.argtypes = [ctypes.POINTER(ctypes.c_uint64), ctypes.c_size_t]
        driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), driver.cuCtxSetCurrent(context)
        def work(size): return {first}allocate(ctypes.c_uint64(), size)
        with mp.Pool(1) as pool:
            print(pool.map(work, [1 << 20, 1 << 40]))
    """
    assert forking.output(program) == "[0, 2]"


def test_gpu_code_in_a_module_that_only_the_child_imports(box):
    box.write("kernels.py", "", prelude=True)
    program = """
        def work(x):
            import kernels
            return kernels.gpu(x)
        if __name__ == "__main__":
            gpu()
            with mp.Pool(1) as pool:
                print(pool.map(work, [1]))
    """
    assert box.output(program) == "[1]"


def test_a_spawned_child_has_children_and_exit_codes_like_any_other(box):
    program = """
        class Worker(mp.Process):
            def run(self):
                gpu()
                self.depth -= 1
                if self.depth:
                    child = Worker()
                    child.depth = self.depth
                    child.start(), child.join()
                    print(child.name, child.exitcode, flush=True)
                sys.exit(40 + self.depth)
        if __name__ == "__main__":
            worker = Worker()
            worker.depth = gpu(2)
            worker.start(), worker.join()
            print(worker.name, worker.exitcode)
    """
    assert box.output(program) == "Worker-1:1 40\nWorker-1 41"


def test_a_thread_may_start_children_while_others_do(forking):
    program = """
        from concurrent.futures import ThreadPoolExecutor
        def start(_):
            child = mp.Process(target=gpu)
            child.start()
            return child
        gpu()
        children = list(ThreadPoolExecutor(4).map(start, range(4)))
        print([child.join() or child.exitcode for child in children])
    """
    assert forking.output(program) == "[0, 0, 0, 0]"


def test_a_thread_that_exits_once_the_program_forks_loads_no_library(forking):
    """A child that is forked during such a load dies in `dlopen`."""
    program = """
        import threading, time
        def libraries():
            return {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
        gpu()
        os.fork() or os._exit(0)
        before = libraries()
        (thread := threading.Thread()).start()
        while os.path.exists(f"/proc/self/task/{thread.native_id}"):
            time.sleep(0.01)
        print(libraries() - before)
    """
    assert forking.output(program) == "set()"


ASKS = """
def available():
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value
"""


THREAD = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()\n"


@pytest.mark.parametrize("first", ["", THREAD], ids=["alone", "thread"])
def test_a_parent_that_only_asks_stays_clean_for_any_fork(box, first):
    program = """
        print(available(), available(), flush=True)
        if os.fork() == 0:
            print(gpu("child"), flush=True)
            os._exit(0)
        os.wait()
        print(ctypes.CDLL("libcuda.so.1").cuDeviceGet(ctypes.byref(ctypes.c_int()), 0), gpu("parent"))
    """
    output = box.output(first + ASKS + textwrap.dedent(program), PYTHONWARNINGS="ignore::DeprecationWarning")
    assert output == "1 1\nchild\n0 parent"


def test_a_framework_is_asked_beside_a_thread_too(box):
    box.write("site-packages/numba/__init__.py", "")
    box.write("site-packages/numba/cuda/cudadrv/driver.py", "class Driver:\n def ensure_initialized(self): pass")
    box.write(
        "site-packages/numba/cuda/__init__.py",
        "from .cudadrv import driver\ndef is_available(): return gpu(True)",
        True,
    )
    program = """
        from numba import cuda
        print(cuda.is_available(), flush=True)
        os.wait() if os.fork() else print(gpu("child"))
    """
    variables = {"PYTHONPATH": "site-packages", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert box.output(THREAD + textwrap.dedent(program), **variables) == "True\nchild"


def test_the_answer_is_the_drivers_own_when_there_is_no_gpu(box):
    assert box.output(ASKS + "print(available())", CUDA_VISIBLE_DEVICES="") == "False"


def test_a_lone_cuinit_is_not_put_off(box):
    program = """
        driver = ctypes.CDLL("libcuda.so.1")
        native = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("cu" + sys.argv[1], driver))
        print(driver.cuInit(0), native(ctypes.byref(ctypes.c_int())))
    """
    assert box.output(program, "DeviceGetCount") == "0 0"


@pytest.mark.parametrize("call", ["work, docs", "apply, docs, work, docs", "Work(), docs"])
def test_a_large_argument_does_not_hide_the_function(forking, call):
    program = f"""
        from concurrent.futures import ProcessPoolExecutor
        STEPS = dict(last=gpu)
        def work(docs): return [step(len(docs)) for step in STEPS.values()]
        def apply(docs, function, _): return function(docs)
        class Work:
            def __call__(self, docs): return work(docs)
        docs = gpu([[[(i, j) for i in range(20)] for j in range(20)] for _ in range(200)])
        with ProcessPoolExecutor(1) as pool:
            print(pool.submit({call}).result())
    """
    assert forking.output(program) == "[200]"


def test_a_parent_that_asks_for_the_capability_stays_clean(box):
    program = """
        def capability():
            driver, device, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(7), ctypes.c_int(), ctypes.c_int()
            driver.cuInit(0), driver.cuDeviceGet(ctypes.byref(device), 0)
            driver.cuDeviceGetAttribute(ctypes.byref(major), 75, device)
            driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)
            return major.value, minor.value
        print(capability(), flush=True)
        os.wait() if os.fork() else print(gpu("child"))
    """
    assert box.output(program) == box.run(program, mode=None).stdout + "child"


@pytest.mark.parametrize("setting", [{}, {"PYTHONHASHSEED": "0"}, {"PYTHONMALLOC": "malloc"}, {"PYTHONDEVMODE": "1"}])
def test_hashes_and_the_order_of_sets_stay_the_same(box, setting):
    program = """
        WORDS = {str(number) for number in range(500)}
        for number in range(0, 500, 3): WORDS.remove(str(number))
        FROZEN = frozenset(WORDS)
        def see(touch=gpu):
            touch(), WORDS.update("abcdef")
            return hash("text"), hash(b"bytes"), list(WORDS), list(FROZEN), dict(os.environ)
        gpu()
        if __name__ == "__main__":
            with mp.Pool(1) as pool:
                before, after = pool.apply(see, [str]), pool.apply(see)
                print(before == after, sys.version_info >= (3, 14) or after == see())
    """
    assert box.output(program, **setting) == "True True"
