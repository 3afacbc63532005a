"""Memory defaults for engines that would otherwise size themselves by the whole card.

Each is applied at the moment the engine reads its settings, so that whatever the user set before then wins.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Callable, Iterator

from .. import report
from ..hooks import frameworks
from . import usable

VLLM_SETTING = "gpu_memory_utilization"
# SGLang sets about 4 GiB aside on the smallest card, and would have nothing left of one much smaller than this.
SGLANG_SMALLEST_CARD_MIB = 8192


def _rounded_down(fraction: float) -> float:
    return int(fraction * 100_000) / 100_000


@contextlib.contextmanager
def _defaults(engine: str, choose: Callable[[], dict[str, str]]) -> Iterator[None]:
    """Sets those of the variables that the user has not, and only for now: a child chooses for itself."""
    ours: dict[str, str] = {}
    with report.harmless(f"sizing {engine}"):
        ours = {name: value for name, value in choose().items() if not os.environ.get(name)}
    for name, value in ours.items():
        report.verbose(f"sized {engine} with {name}={value}")
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            os.environ.pop(name, None)


def jax(xla_client: Any) -> None:
    real = xla_client.generate_pjrt_gpu_plugin_options

    def choose() -> dict[str, str]:
        if os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"):
            return {}
        preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "") not in ("", "false", "False", "0")
        fraction = _rounded_down(usable()[1] * (0.75 if preallocates else 1))
        return {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(fraction), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    @functools.wraps(real)
    def generate_pjrt_gpu_plugin_options(*arguments: Any, **options: Any) -> Any:
        with _defaults("JAX", choose):
            return real(*arguments, **options)

    xla_client.generate_pjrt_gpu_plugin_options = generate_pjrt_gpu_plugin_options


def tensorflow(module: Any) -> None:
    real = module.Context.ensure_initialized

    def choose(context: Any) -> dict[str, str]:
        reserve = min(usable()[0] // 8, 1536)
        options = context.config.gpu_options
        # Both variables override the program's own settings.
        if options.per_process_gpu_memory_fraction or options.experimental.virtual_devices:
            return {}
        # TensorFlow's own reserve is up to 1.5 GiB, which is much of a small share.
        chosen = {"TF_DEVICE_MIN_SYS_MEMORY_IN_MB": str(reserve)}
        if all(growth is None for growth in context._memory_growth_map.values()):
            chosen["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
        return chosen

    @functools.wraps(real)
    def ensure_initialized(self: Any) -> Any:
        if self._initialized:
            return real(self)
        with _defaults("TensorFlow", lambda: choose(self)):
            return real(self)

    module.Context.ensure_initialized = ensure_initialized


def cupy(module: Any) -> None:
    def limit_pool() -> None:
        with report.harmless("sizing CuPy"):
            pool = module.get_default_memory_pool()
            if "CUPY_GPU_MEMORY_LIMIT" not in os.environ and not pool.get_limit():
                pool.set_limit(size=usable()[0] << 20)
                report.verbose(f"sized CuPy with a pool limit of {usable()[0]} MiB")

    frameworks.on_first_allocation(module, limit_pool)


def sglang(module: Any) -> None:
    """Gives SGLang the share as the card's size.

    It applies `mem_fraction_static` to free memory, which is already the share. But it chooses that fraction, its
    prefill chunk and its CUDA graphs by the card's size. What the fraction leaves of a share would not hold those two.
    """
    real = vars(module).get("get_nvgpu_memory_capacity")
    # Which of the hooked modules defines it depends on the version.
    if real is None or real.__module__ != module.__name__:
        return

    @functools.wraps(real)
    def get_nvgpu_memory_capacity() -> Any:
        with report.harmless("sizing SGLang"):
            mib, fraction = usable()
            size = min(max(mib, SGLANG_SMALLEST_CARD_MIB), round(mib / fraction))
            report.verbose(f"sized SGLang as for a card of {size} MiB")
            return float(size)
        return real()

    module.get_nvgpu_memory_capacity = get_nvgpu_memory_capacity


def _vllm_default() -> float:
    # As on a whole card, a tenth is left for what vLLM does not count.
    return _rounded_down(usable()[1] * 0.9)


def vllm_arguments(module: Any) -> None:
    default = _vllm_default()
    for arguments in (module.EngineArgs, module.AsyncEngineArgs):
        _set_default(arguments.__init__, VLLM_SETTING, default)
    real = module.EngineArgs.add_cli_args

    @functools.wraps(real)
    def add_cli_args(*arguments: Any, **options: Any) -> Any:
        parser = real(*arguments, **options)
        parser.set_defaults(**{VLLM_SETTING: default})
        return parser

    module.EngineArgs.add_cli_args = staticmethod(add_cli_args)
    report.verbose(f"sized vLLM with a default {VLLM_SETTING} of {default}")


def vllm_llm(module: Any) -> None:
    _set_default(module.LLM.__init__, VLLM_SETTING, _vllm_default())


def vllm_worker(_: Any) -> None:
    """Explains why the V1 engine of an old vLLM is about to find no memory for its cache."""
    vllm = sys.modules["vllm"]
    # A build from sources without tags calls itself 0.1.
    if (0, 6) <= vllm.__version_tuple__[:3] < (0, 9, 1):
        report.say(
            f"vLLM {vllm.__version__} counts all of the card outside this share as memory that it has used, and will "
            "find none for its cache: use vLLM 0.9.1 or later, or set VLLM_USE_V1=0"
        )


def _set_default(function: Any, name: str, value: float) -> None:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    if name in (function.__kwdefaults__ or ()):
        function.__kwdefaults__[name] = value
    else:
        defaults = list(function.__defaults__)
        defaults[function.__code__.co_varnames.index(name) - function.__code__.co_argcount] = value
        function.__defaults__ = tuple(defaults)
