"""Makes Python's processes safe around CUDA, and fits engines into their share.

This file runs at every start of Python, so it only arranges for the rest to load when the program needs it:

- `hooks` follow CUDA's start, forks and failures, and keep CUDA from starting in a parent that only asks about it.
- `repair` restarts a forked child that needs the GPU in a new interpreter, with its state.
- `engines` sets memory defaults.
"""

import _imp
import atexit
import os
import sys
from _frozen_importlib_external import PathFinder, SourceFileLoader

MODE = os.environ.get("GPUSHARE_PYTHON_SPAWN", "").lower() or "auto"
# After each of these modules is imported, these functions of ours are called with it.
SPAWN_HOOKS = {
    "ctypes": "hooks.ctypes_driver.install",
    **dict.fromkeys(("multiprocessing.context", "multiprocess.context"), "hooks.processes.install"),
    **dict.fromkeys(("multiprocessing.synchronize", "multiprocess.synchronize"), "hooks.locks.install"),
    "torch.cuda": "hooks.frameworks.torch_cuda",
    "torch.multiprocessing": "hooks.tensors.install",
    "numba.cuda": "hooks.frameworks.numba_cuda",
    "cupy": "hooks.frameworks.cupy",
    "jaxlib.xla_client": "hooks.frameworks.jax",
    "tensorflow.python.eager.context": "hooks.frameworks.tensorflow",
}
ENGINE_HOOKS = {
    "cupy": "engines.defaults.cupy",
    "jaxlib.xla_client": "engines.defaults.jax",
    **dict.fromkeys(
        ("sglang.srt.utils", "sglang.srt.utils.common", "sglang.srt.utils.device"), "engines.defaults.sglang"
    ),
    "tensorflow.python.eager.context": "engines.defaults.tensorflow",
    "vllm.engine.arg_utils": "engines.defaults.vllm_arguments",
    "vllm.entrypoints.llm": "engines.defaults.vllm_llm",
    "vllm.v1.worker.gpu_worker": "engines.defaults.vllm_worker",
}
HOOKS: "dict[str, list[str]]" = {}
"""Those that are switched on."""


def call(name: str, *arguments: object) -> object:
    """Calls one of our functions. Its failure never stops the program."""
    module, _, function = name.rpartition(".")
    try:
        return getattr(__import__(f"{__name__}.{module}", fromlist=[function]), function)(*arguments)
    except Exception as error:
        # The cause may be that our files are out of reach: deleted from the node, or hidden by a `chroot`.
        if module != "report":
            call("report.skipped", name, error)
        return None


def _hide(code: object, module_name: str) -> None:
    """Gives our code a name that is no file's, so that `coverage` and the like do not count it as the program's."""
    _imp._fix_co_filename(code, f"<{module_name}>")  # type: ignore[attr-defined]


class OwnLoader(SourceFileLoader):
    def get_code(self, name: str) -> object:  # type: ignore[override]
        code = super().get_code(name)
        _hide(code, name)
        return code


class Finder:
    def find_spec(self, name: str, path: "list[str] | None" = None, target: object = None) -> object:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin:
            spec.loader = OwnLoader(name, spec.origin)
        return call("hooks.imports.find", self, name, path, target) if name in HOOKS else spec


def _at_exit() -> None:
    if f"{__name__}.hooks.tensors" in sys.modules:
        call("hooks.tensors.take_back")


def start() -> None:
    """Runs before the program does."""
    for function in (call, _hide, OwnLoader.get_code, Finder.find_spec, _at_exit, start):
        _hide(function.__code__, __name__)
    sizing = os.environ.get("GPUSHARE_ENGINE_SIZING", "").lower() or ("off" if MODE == "never" else "on")
    for hooks, is_on in ((SPAWN_HOOKS, MODE != "never"), (ENGINE_HOOKS, sizing != "off")):
        for name in hooks if is_on else ():
            HOOKS.setdefault(name, []).append(hooks[name])
    sys.meta_path.insert(0, Finder())  # type: ignore[arg-type]
    if MODE not in ("auto", "strict") or sizing not in ("on", "off") or HOOKS.keys() & sys.modules:
        call("hooks.imports.catch_up", sizing)
    if MODE != "never":
        os.register_at_fork(
            before=lambda: call("hooks.cuda.before_fork"), after_in_child=lambda: call("hooks.cuda.after_fork")
        )
        atexit.register(_at_exit)  # Registered first, so it runs last: after multiprocessing has joined the children.
