"""Programs made from pieces keep their answers, or fail aloud. GPUSHARE_TEST_PROGRAMS says how many are tried."""

import os

import generated
import pytest
from sandbox import RESTARTED, Sandbox, our_lines, quiet

SEEDS = range(int(os.environ.get("GPUSHARE_TEST_PROGRAMS", 30)))


def run(box, program, name, *arguments, mode):
    """In a folder of its own, since the program writes files."""
    box = Sandbox(box.python, box.library, box.folder / name)
    box.write("site-packages/library.py", generated.LIBRARY)
    return box.run(program.text(), *arguments, mode=mode, PYTHONPATH="site-packages", OPENBLAS_NUM_THREADS="1")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_keeps_its_answer_or_fails_aloud(own, seed):
    program = generated.program(seed)
    expected = quiet(run(own, program, "reference", *["alone"] * program.is_taken, mode="never"))
    # A server's steps come from a queue, so their values are never known.
    is_known = program.is_known and (program.child in ("pool", "map", "executor") or not program.is_taken)
    for mode in ("auto", "strict"):
        result, about = run(own, program, mode, mode=mode), f"{mode}: {program}"
        is_restarted = RESTARTED in result.stderr
        if not program.is_taken:
            may_guess = mode == "auto" and not is_known and program.has_lasting_effect
            assert may_guess or result.stderr == "", about
        if result.returncode != 0:
            is_too_late = mode == "strict" and not is_known and program.has_lasting_effect
            is_too_late = is_too_late or "inside a library" in program.state  # A replay shows the difference.
            assert program.is_taken and (is_too_late or generated.NOT_CARRIED & set(program.state)), (
                about + result.stderr
            )
            assert "CUDA error 3" in result.stderr, about + result.stderr
            assert len(our_lines(result.stderr)) == 1, about + result.stderr
        elif not (is_restarted and "inside a library" in program.state):
            assert quiet(result) == expected, about
