"""Tells the program's own code from installed libraries."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Iterator

OURS = os.path.dirname(os.path.dirname(__file__)) + "/"
OUR_CODE = f"<{__package__}"
STANDARD = os.path.dirname(os.__file__) + "/"
FRAMEWORKS = ("torch", "torchvision", "numba", "cupy", "cupyx", "jax", "jaxlib", "tensorflow")

_installed_in: dict[str, set[str]] = {}
_verdicts: dict[str, bool] = {}


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_standard(path: str) -> bool:
    return path.startswith((OUR_CODE, "<frozen ")) or (path.startswith(STANDARD) and not is_installed(path))


def is_library(path: str) -> bool:
    """Whether this file is part of Python, or was installed, be it with `pip install --target`."""
    if path not in _verdicts:
        folders = (os.path.abspath(entry) + "/" for entry in sys.path if isinstance(entry, str))
        _verdicts[path] = (
            is_standard(path)
            or is_installed(path)
            or any(path[len(f) :].partition("/")[0] in _records(f) for f in folders if path.startswith(f))
        )
    return _verdicts[path]


def _records(folder: str) -> set[str]:
    """The entries of `folder` that an installer put there."""
    if folder not in _installed_in:
        names = _installed_in[folder] = set()
        for entry in os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
            record = f"{folder}{entry}/RECORD"
            if entry.endswith(".dist-info") and os.access(record, os.R_OK):
                with open(record, encoding="utf-8", errors="replace") as lines:
                    names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return _installed_in[folder]


def interpreter() -> str:
    if not os.path.basename(sys.executable or "").startswith("python"):
        raise RuntimeError("this Python is embedded in another program")
    return sys.executable


def namespace_of(module: object) -> dict[str, Any]:
    """Unlike `vars`, this does not make a lazy module load."""
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def is_lazy(module: object) -> bool:
    return (type(module).__module__, type(module).__name__) == ("importlib.util", "_LazyModule")


def loaded(name: str) -> Any:
    """The module, if it has been imported and is not waiting for its first use."""
    module = sys.modules.get(name)
    return None if is_lazy(module) else module


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Imports nothing, and runs none of the value's code."""
    cls = getattr(loaded(module_name), class_name, None)
    return isinstance(cls, type) and issubclass(type(value), cls)


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From `frame` outwards."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_line() -> str:
    """The line of the program, or else of the nearest library above the frameworks, that is running now."""
    stack = [
        frame
        for frame in frames(sys._getframe())
        if not is_standard(frame.f_code.co_filename) and package_of(frame.f_globals.get("__name__")) not in FRAMEWORKS
    ]
    own = [frame for frame in stack if not is_library(frame.f_code.co_filename)]
    # An installed application's only own file is its launcher, which says nothing.
    if len(own) == 1 and os.path.dirname(own[0].f_code.co_filename).endswith("/bin"):
        own = []
    return next((f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in own or stack), "")


class Program:
    """The user's own code. `adopted` are the installed packages that count as such."""

    def __init__(self) -> None:
        self.adopted: set[str] = set()

    def has_file(self, module_name: object, path: str) -> bool:
        return not is_library(path) or package_of(module_name) in self.adopted

    def has_module(self, module: object) -> bool:
        namespace = namespace_of(module) if issubclass(type(module), type(sys)) else {}
        name, path = namespace.get("__name__"), namespace.get("__file__")
        if name in ("__main__", "__mp_main__"):
            return True
        is_source = isinstance(path, str) and path.endswith((".py", ".pyc")) and package_of(name) != __package__
        return is_source and name not in ("sitecustomize", "usercustomize") and self.has_file(name, str(path))

    def defines(self, definition: object) -> bool:
        """Whether this class or function, or the class of this object, is the program's."""
        return self.has_module(sys.modules.get(str(getattr(definition, "__module__", None))))
