"""`gpushare run` as an ordinary user has it, on the simulated driver or a real one. As root:

GPUSHARE=target/debug/gpushare e2e/simulated-driver/with-gpus --gpus 2x16 pytest e2e/workstation
"""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from users import User

from harness import ROOT


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """Under `nohup` or in a script's background job, pytest ignores these signals, and so would its children.

    A handler that does nothing has the same effect on pytest, but `exec` resets it to the default.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def installed():
    """A folder outside the checkout, which any user can read, with `gpushare` and the test programs."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        shutil.copytree(ROOT / "e2e/programs", folder, dirs_exist_ok=True)
        shutil.copy(os.environ["GPUSHARE"], folder / "gpushare")
        folder.chmod(0o755)
        yield folder


@pytest.fixture
def shared_tmp():
    """Stands for /tmp, which the tests of other suites use too."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o1777)
        yield Path(name)


@pytest.fixture
def user(installed, shared_tmp):
    with User(4001, installed, shared_tmp) as user:
        yield user


@pytest.fixture
def other_user(installed, shared_tmp):
    with User(4002, installed, shared_tmp) as user:
        yield user
