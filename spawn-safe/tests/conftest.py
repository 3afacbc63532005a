"""Runs real programs under the preload library. As root, after `cargo build --workspace`:

e2e/simulated-driver/with-gpus pytest spawn-safe/tests

GPUSHARE_TEST_PYTHONS lists the interpreters to try, separated by colons; the default is the one that runs pytest.
GPUSHARE_TEST_ENGINES is a folder with the packages of requirements-no-deps.txt.
GPUSHARE_TEST_OLD_GLIBC is a system root with glibc 2.17.
"""

import os
import sys

import pytest
from cublas import stand_in
from sandbox import Sandbox, install

PYTHONS = os.environ.get("GPUSHARE_TEST_PYTHONS", sys.executable).split(":")


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return install(tmp_path_factory.mktemp("spawn-safe"))


@pytest.fixture(scope="session")
def cublas(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("cublas") / "13")


@pytest.fixture
def own(library, tmp_path):
    """With the interpreter that runs pytest, which has PyTorch and the libraries of requirements.txt."""
    return Sandbox(sys.executable, library, tmp_path)


@pytest.fixture(params=PYTHONS, ids=lambda python: python.split("/")[-3].split("-")[0])
def box(request, library, tmp_path):
    """With each interpreter in turn."""
    return Sandbox(request.param, library, tmp_path)


@pytest.fixture
def forking(box):
    """With each interpreter whose default is to fork."""
    if box.version >= (3, 14):
        pytest.skip("the default is a fork server, so this program does not work even without CUDA")
    return box
