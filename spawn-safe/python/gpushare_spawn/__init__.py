"""Makes Python's processes safe around CUDA, and fits engines into their share.

This file is compiled at every start of Python (its folder is read-only), so it only arranges for the others to be
loaded when the program imports what they are about:

- `cuda` knows whether CUDA has started, and explains a failed fork. `ctypes_driver` and `frameworks` feed it, and keep
  a parent clean that only asks about CUDA.
- `processes` and `children` decide for each child. `reach` tells whether its work leads to the GPU.
- `renewal` replaces such a child with a fresh interpreter. `snapshot` says what it takes along, `carry` how.
- `tensors` and `lending` pass GPU data between processes. `engines` sets memory defaults.
"""

import atexit
import os
import sys

# After each of these modules is imported, these functions of ours are called with it.
HOOKS = {
    "ctypes": ["ctypes_driver.watch"],
    "multiprocessing.context": ["processes.install"],
    "multiprocessing.synchronize": ["locks.install"],
    "torch.cuda": ["frameworks.torch_cuda"],
    "torch.multiprocessing": ["tensors.install"],
    "numba.cuda": ["frameworks.numba_cuda"],
    "cupy": ["frameworks.cupy", "engines.cupy"],
    "jaxlib.xla_client": ["frameworks.jax", "engines.jax"],
    "tensorflow.python.eager.context": ["frameworks.tensorflow", "engines.tensorflow"],
    "vllm.engine.arg_utils": ["engines.vllm_arguments"],
    "vllm.entrypoints.llm": ["engines.vllm_llm"],
}


def call(name: str, *arguments: object) -> object:
    """Calls one of our functions. Its failure never stops the program."""
    module, function = name.split(".")
    try:
        return getattr(__import__(__name__ + "." + module, fromlist=[function]), function)(*arguments)
    except Exception as error:
        if os.environ.get("GPUSHARE_PYTHON_VERBOSE") == "1":
            print("gpushare: skipped", name, repr(error), file=sys.stderr)
        return None


class Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        return call("imports.find", self, name, path, target) if name in HOOKS else None


def start() -> None:
    """Runs before the program does."""
    if os.environ.get("GPUSHARE_PYTHON_SPAWN", "auto") != "auto" or HOOKS.keys() & sys.modules:
        call("imports.catch_up")
    sys.meta_path.insert(0, Finder())  # type: ignore[arg-type]
    os.register_at_fork(before=lambda: call("cuda.before_fork"), after_in_child=lambda: call("cuda.after_fork"))
    # Registered first, so it runs last: after multiprocessing has ended the children.
    atexit.register(lambda: "gpushare_spawn.tensors" in sys.modules and call("tensors.take_back"))
