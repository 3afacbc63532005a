"""The signs that code or data will use the GPU. Each function describes the sign it finds, or returns ""."""

from __future__ import annotations

import re
import sys
from typing import Any, Iterable

from . import origin
from .bytecode import Uses

GPU_PACKAGES = re.compile(
    r"(torch\.cuda|torch\.accelerator|numba\.cuda|numba_cuda|cupyx?|cupy_backends|jax|jaxlib|tensorflow|cuda|pycuda"
    r"|triton|tensorrt|cudf|cuml|warp|vllm)(\.|$)"
)
# These hold data code too, so only the calls that choose the GPU by themselves count.
MIXED_PACKAGES = ("sentence_transformers", "whisper", "faster_whisper", "ultralytics", "easyocr")
CHOOSE_THE_GPU = ("SentenceTransformer", "CrossEncoder", "load_model", "WhisperModel", "YOLO", "predict", "Reader")
# Parts of those that work in a forked child, and that CPU-only data workers often call.
WORK_ANYWAY = re.compile(
    r"(jax(\._src)?\.tree|torch\.cuda.*\.(manual_seed|seed|is_available|device_count|is_initialized|empty_cache))"
)
GPU_WORDS = re.compile(r"cuda(:\d*)?$|(.*/)?libcud(a|art)\.so[.\d]*$|(CUDA|Tensorrt)ExecutionProvider$")
DRIVER_CALL = re.compile(r"cu(da)?(Init|Device|Ctx|Mem|Malloc|Launch|Stream|Module)")
# A string in data is only a word, unless the code has one of these to give it to.
DEVICE_PACKAGES = (
    *origin.FRAMEWORKS,
    *MIXED_PACKAGES,
    "transformers",
    "diffusers",
    "onnxruntime",
    "xgboost",
    "lightgbm",
)
DEVICE_CALL = re.compile(r"(to|to_empty|\w+_device|CDLL|LoadLibrary)$")
DEVICE_PARAMETER = re.compile(r"(\w+_)?(devices?|device_map|device_type|map_location|providers?|accelerator)$")


def in_name(dotted: str) -> str:
    return _in_package(dotted) or _in_call(dotted.split("."))


def _in_call(names: list[str]) -> str:
    return ".".join(names) if names[0] in MIXED_PACKAGES and names[-1] in CHOOSE_THE_GPU else ""


def _in_package(dotted: str) -> str:
    return dotted if GPU_PACKAGES.match(dotted) and not WORK_ANYWAY.match(dotted) else ""


def in_text(text: str) -> str:
    return repr(text) if len(text) < 200 and GPU_WORDS.match(text) else ""


def in_texts(values: list[Any]) -> str:
    likely = (each for each in values if type(each) is str and ("cud" in each or "Provider" in each))
    return next(filter(None, map(in_text, likely)), "")


def in_code(uses: Uses) -> str:
    signs = [f".{method}()" for method in sorted(uses.methods & {"cuda", "pin_memory"})]
    signs += map(in_text, sorted(uses.strings))
    for level, module, taken in sorted(uses.imports):
        signs += [in_name(f"{module}.{name}".rstrip(".")) for name in taken or [""] if level == 0]
    for path in uses.reads:
        names = [name for is_attribute, name in path.steps if is_attribute]
        signs += filter(DRIVER_CALL.match, names)
        signs.append(_in_call([path.root, *names]))
        if path.root == "torch" and names[:1] == ["cuda"]:
            signs.append(in_name(".".join([path.root, *names])))
    return next(filter(None, signs), "")


def has_device_parameter(names: Iterable[str]) -> bool:
    return any(map(DEVICE_PARAMETER.match, names))


def takes_device(uses: Uses) -> bool:
    """Whether this code could put a device's name to use."""
    names = (
        name for path in uses.reads for name in (path.root, *(n for is_attribute, n in path.steps if is_attribute))
    )
    return (
        has_device_parameter(uses.keywords | uses.strings)
        or any(map(DEVICE_CALL.match, names))
        or any(origin.package_of(module) in DEVICE_PACKAGES for _, module, _ in uses.imports)
    )


def in_object(value: Any) -> str:
    kind, torch = type(value), sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        return "a CUDA tensor" if value.is_cuda else ""
    if torch is not None and kind is torch.device:
        return in_text(str(value))
    if kind.__module__ == "ctypes" and "_handle" in getattr(value, "__dict__", ()):
        return in_text(str(value._name))
    if hasattr(kind, "is_cuda_driver"):
        return "the CUDA driver"
    return _in_package(f"{kind.__module__}.{kind.__qualname__}")
