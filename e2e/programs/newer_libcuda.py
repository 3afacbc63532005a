"""Runs a command with a libcuda that is newer than the driver, as many of NVIDIA's images do.

    python3 newer_libcuda.py COMMAND...

NEWER_LIBCUDA names a folder with a real one. Otherwise the simulated driver's is copied under a later version.
"""

import ctypes
import os
import shutil
import sys
import tempfile
from pathlib import Path


def copy_of_the_simulated_one() -> str:
    ctypes.CDLL("libcuda.so.1")
    library = Path(next(word for word in Path("/proc/self/maps").read_text().split() if "/libcuda.so" in word))
    driver = Path(tempfile.mkdtemp())
    # The library finds the simulated kernel driver in the lib64 beside its own folder.
    (driver / "lib64").symlink_to(library.parent)
    folder = driver / "compat"
    folder.mkdir()
    shutil.copy(library, folder / "libcuda.so.595.45.04")
    (folder / "libcuda.so.1").symlink_to("libcuda.so.595.45.04")
    return str(folder)


def run(*command: str) -> None:
    folder = os.environ.get("NEWER_LIBCUDA") or copy_of_the_simulated_one()
    os.environ["LD_LIBRARY_PATH"] = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    os.execvp(command[0], command)


if __name__ == "__main__":
    run(*sys.argv[1:])
