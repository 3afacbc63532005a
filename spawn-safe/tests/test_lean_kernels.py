"""The library of cuda-shim/: small products get an SM count target, and all else reaches cuBLAS as it was."""

import shutil
import textwrap

import pytest
from cublas import stand_in
from sandbox import BUILT, with_lean_kernels

LEAN = 8
both_routes = pytest.mark.parametrize("route", ["linked", "lookup"])


@pytest.fixture
def check(own, cublas):
    """Runs a program of assertions. In it, `functions` are all those that we replace."""

    def run(program, route="lookup", folder=cublas, before_cuda="", **options):
        load = f"functions = [Function('{folder}', name, '{route}') for name in FUNCTIONS]"
        steps = [load, before_cuda, "start_cuda()"] if before_cuda else ["start_cuda()", load]
        own.write("app.py", "\n".join(["from stand_in import *", *steps, textwrap.dedent(program)]))
        shutil.copy(stand_in.__file__, own.folder)
        with_lean_kernels(own, own.python, "app.py", **options)

    return run


@both_routes
def test_a_small_product_gets_the_target_and_a_large_one_does_not(check, route):
    program = f"""
    for function in functions:
        targets = [function(), function(4096, 4096, 4096), function(), function(1, 1, 2**22, transposed=True)]
        assert targets == [{LEAN}, 0, {LEAN}, 0], (function.name, targets)
        assert function.handle[0] == 0
        arguments = PRODUCTS.get(function.name, "TB")
        assert function(data_type=FP64) == (0 if "T" in arguments else {LEAN}), function.name
        assert function(batches=10**6) == (0 if "B" in arguments else {LEAN}), function.name
        takes_fp16 = "T" in arguments or "Hgemm" in function.name
        assert function(512, 512, 512) == (32 if takes_fp16 else 0), function.name
        assert function(256, 256, 256) == ({LEAN} if takes_fp16 else 16), function.name
    """
    check(program, route)


@both_routes
def test_a_target_that_the_program_set_wins(check, route):
    program = """
    for function in functions:
        assert (function(own_target=40), function.handle[0]) == (40, 40 if function.name in PRODUCTS else 0)
    """
    check(program, route)


def test_a_product_that_is_refused_with_the_target_runs_without_it_but_one_that_failed_does_not_run_twice(check):
    check("""
    NOT_SUPPORTED, EXECUTION_FAILED = 15, 13
    for function in functions:
        function.variable("status_with_target").value = NOT_SUPPORTED
        assert function() == 0, function.name
    for function in functions[:-1]:
        function.variable("status_with_target").value = EXECUTION_FAILED
        function.variable("calls").value = 0
        function(status=EXECUTION_FAILED)
        assert (function.variable("calls").value, function.handle[0]) == (1, 0), function.name
    heuristic = functions[-1]
    heuristic.variable("status_with_target").value = heuristic.variable("algorithms_with_target").value = 0
    assert heuristic() == 0
    """)


def test_threads_that_share_a_handle_each_get_their_own_products_target(check):
    check(f"""
    from concurrent.futures import ThreadPoolExecutor
    gemm = functions[0]
    gemm.variable("microseconds").value = 200
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(gemm, [64, 2**24] * 200)) == [{LEAN}, 0] * 200
    """)


UNTOUCHED = "assert [function() for function in functions] == [0] * len(functions)"


@both_routes
@pytest.mark.parametrize("switch", ["off", "false", ""])
def test_the_switch_turns_it_off(check, route, switch):
    check(UNTOUCHED, route, GPUSHARE_LEAN_KERNELS=switch)


@pytest.mark.parametrize("gpus", ["16:H100-PCIe", "16:B200", "2x16:H200"])
def test_a_gpu_that_was_not_checked_is_left_alone(check, gpus):
    check(UNTOUCHED, gpus=gpus)


@both_routes
def test_a_version_that_was_not_checked_is_left_alone(check, route, tmp_path):
    newer = "for function in functions: (ctypes.c_int * 3).in_dll(function.library, 'version')[1] = 2"
    check(UNTOUCHED, route, before_cuda=newer)
    check(UNTOUCHED, route, folder=stand_in.build(tmp_path / "12", major=12))


@both_routes
@pytest.mark.parametrize(
    ("major", "suffix", "mode"), [(13, "-4f2a", "RTLD_LOCAL"), (13, "-4f2a", "RTLD_GLOBAL"), (12, "", "RTLD_GLOBAL")]
)
def test_each_caller_reaches_its_own_copy_of_cublas(check, route, tmp_path, major, suffix, mode):
    program = f"""
    for first in functions:
        folder = "{stand_in.build(tmp_path / "other", major, suffix)}"
        second = Function(folder, first.name, "{route}", ctypes.{mode})
        first.variable("calls").value = second.variable("calls").value = 0
        assert [first(), second(), first()] == [{LEAN}, 0, {LEAN}]
        assert (first.variable("calls").value, second.variable("calls").value) == (2, 1)
    """
    check(program, route)


def test_the_program_runs_as_it_was_if_the_shim_cannot_be_loaded(check, tmp_path):
    (tmp_path / "libgpushare_cuda_shim.so").write_text("not a library")
    check(UNTOUCHED, "linked", CUDA_INJECTION64_PATH=shutil.copy(BUILT / "libgpushare_cuda_hook.so", tmp_path))


def test_a_library_that_was_loaded_before_cuda_started_is_covered_and_its_got_is_read_only_again(check):
    mappings = "[line for line in open('/proc/self/maps') if 'caller.so' in line]"
    program = f"assert {{function() for function in functions}} == {{{LEAN}}} and {mappings} == before"
    check(program, "linked", before_cuda=f"before = {mappings}")


def test_a_product_on_another_thread_neither_blocks_a_forked_child_nor_undoes_a_new_target(check):
    check(f"""
    import os, threading, warnings
    warnings.simplefilter("ignore")
    gemm = functions[0]
    gemm.variable("is_stalled").value = 1
    (thread := threading.Thread(target=gemm)).start()
    while not gemm.variable("calls").value:
        pass
    assert gemm.handle[0] == {LEAN}
    gemm.handle[0] = 40
    child = os.fork()
    gemm.variable("is_stalled").value = 0
    if child == 0:
        os._exit(gemm())
    thread.join()
    assert (os.waitstatus_to_exitcode(os.wait()[1]), gemm.handle[0]) == (40, 40)
    """)
