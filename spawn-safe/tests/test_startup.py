"""The library and `sitecustomize` leave no trace but the package."""

import re
import subprocess

import pytest
from sandbox import Sandbox, install, our_lines, quiet

ACTIVE = "import sys; print('gpushare_spawn' in sys.modules)"
PATHS = """
import os, sys
print(sys.path, repr(os.environ.get("PYTHONPATH")), flush=True)
os.system("echo ${PYTHONPATH-unset}")
"""


def test_the_library_needs_only_glibc_2_17_and_exports_nothing(library):
    def read(option):
        return subprocess.check_output(["readelf", "--wide", option, library], text=True)

    assert re.findall(r"NEEDED.*\[(.*)\]", read("--dynamic")) == ["libc.so.6"]
    assert "RELR" not in read("--dynamic")
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", read("--dyn-syms"))) <= 17
    assert [line for line in read("--dyn-syms").splitlines() if re.match(r" *\d+:", line) and " UND" not in line] == []
    assert library.stat().st_size < 64 << 10


def test_a_start_script_keeps_its_default_path_and_its_python_is_covered(own):
    script = f'export PYTHONPATH=${{PYTHONPATH:-/app}}; echo $PYTHONPATH; exec {own.python} -c "{ACTIVE}"'
    assert quiet(own.command("sh", "-c", script)) == "/app\nTrue"


@pytest.mark.parametrize("path", [None, "", "/srv/lib", "/b:/a:", ":/a", "/a b/"])
def test_the_search_path_and_its_variable_are_as_without_us(box, path):
    variables = {} if path is None else {"PYTHONPATH": path}
    with_us, without = (box.command(box.python, "-c", PATHS, mode=mode, **variables) for mode in ("auto", None))
    assert quiet(with_us) == quiet(without)
    assert quiet(box.command(box.python, "-c", ACTIVE, **variables)) == "True"


@pytest.mark.parametrize(
    ("flags", "active"),
    [("-I", False), ("-uE", False), ("-W ignore -S", False), ("-s", True), ("-Wignore::ImportWarning", True)],
)
def test_flags_that_skip_us_leave_the_variable_alone(own, flags, active):
    program = f"{ACTIVE}; import os; print(os.environ.get('PYTHONPATH'))"
    assert quiet(own.command(own.python, *flags.split(), "-c", program, "-I")) == f"{active}\nNone"


def test_the_images_own_sitecustomize_runs_once_and_is_the_one_imported(box):
    box.write("lib/sitecustomize.py", "print('customized'); MARK = 7")
    program = f"import sitecustomize; print(sitecustomize.MARK); {ACTIVE}"
    assert quiet(box.command(box.python, "-c", program, PYTHONPATH="lib")) == "customized\n7\nTrue"


def test_an_error_in_that_sitecustomize_is_reported_as_without_us(box):
    box.write("lib/sitecustomize.py", "import missing")
    with_us, without = (
        box.command(box.python, "-c", "print(1)", mode=mode, PYTHONPATH="lib") for mode in ("auto", None)
    )
    assert "missing" in without.stderr
    assert (with_us.stdout, with_us.stderr) == (without.stdout, without.stderr)


def test_next_to_nothing_is_imported(box):
    program = "import sys; print(*sys.modules)"
    with_us, without = (
        set(quiet(box.command(box.python, "-c", program, mode=mode)).split()) for mode in ("auto", None)
    )
    assert with_us - without <= {"sitecustomize", "gpushare_spawn", "atexit", "__future__"}


@pytest.mark.parametrize("mode", ["never", "Never"])
def test_never_turns_everything_off(own, mode):
    assert quiet(own.command(own.python, "-c", ACTIVE, mode=mode)) == "False"


def test_an_unknown_mode_is_named_and_taken_as_auto(own):
    result = own.command(own.python, "-c", ACTIVE, mode="off")
    assert result.stdout == "True\n"
    assert our_lines(result.stderr) == [
        "gpushare: GPUSHARE_PYTHON_SPAWN is 'off', not auto, strict, always or never: using auto"
    ]


def test_a_framework_that_is_not_as_we_expect_imports_as_usual(box):
    box.write("cupy/__init__.py", "VALUE = 3")
    assert (
        box.output("import cupy; print(cupy.VALUE, type(cupy.__loader__).__name__)", hooks_may_fail=True)
        == "3 SourceFileLoader"
    )


@pytest.mark.parametrize("loaded", ["", "import ctypes, multiprocessing"], ids=["nothing loaded", "hooks loaded"])
def test_a_program_goes_on_when_our_files_are_deleted(box, tmp_path, loaded):
    box = Sandbox(box.python, install(tmp_path / "ours"), tmp_path)
    program = f"""
        import os, shutil
        {loaded}
        shutil.rmtree("ours/python")
        import ctypes, multiprocessing
        assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
        if os.fork() == 0:
            os._exit(7)
        print(os.WEXITSTATUS(os.wait()[1]))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(abs, [-3]))
    """
    box.write("app.py", program)
    assert quiet(box.command(box.python, "app.py", hooks_may_fail=True)) == "7\n3"
