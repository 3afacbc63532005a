"""What a call or an object says about the GPU, and about effects outside the process."""

from __future__ import annotations

import ctypes
import enum
import io
import mmap
import re
import sys
from typing import Any

from ... import origin
from ...hooks import ctypes_driver


class Need(enum.IntEnum):
    NONE = 0
    HIDDEN = 1
    """It runs code that cannot be read from here."""
    POSSIBLE = 2
    CERTAIN = 3


class Effect(enum.IntEnum):
    NONE = 0
    CLOCK = 1
    """It has read the time or drawn a seed, so a replay would send something else next, or wait for less time."""
    SEEN = 2
    """It cannot be replayed, which `effects` would notice."""
    UNSEEN = 3
    """Nothing would notice this effect, or the failure of this CUDA call."""


# Their failure in a fork is noticed in time.
WATCHED = re.compile(r"(torch\.(cuda|accelerator)|numba[._]cuda|cupyx?|cupy_backends|triton|vllm)(\.|$)")
UNWATCHED = re.compile(
    r"(jax|jaxlib|tensorflow|cuda|pycuda|tensorrt|cudf|cuml|warp|libcudart)(\.|$)|faster_whisper.*WhisperModel$"
)
CHOOSES_THE_GPU = re.compile(
    r"(sentence_transformers|whisper|ultralytics|easyocr|transformers)\b.*"
    r"\.(SentenceTransformer|CrossEncoder|load_model|YOLO|predict|Reader|pipeline|Trainer)$"
)
WORKS_IN_A_FORK = re.compile(
    r"jax(\._src)?\.tree|torch\.cuda.*\.(manual_seed|seed|is_available|device_count|is_initialized|empty_cache)"
)
FAILS_IN_A_FORK = re.compile(
    r"torch\.cuda\.(\w+\.)?(init|synchronize|set_device|current_device|mem_get_info|get_device_\w+|Stream)$"
    r"|cupy\b.*\.(array|asarray|zeros|ones|full|arange)$|numba.cuda.*\.(to_device|device_array|stream|synchronize)$"
    r"|.* on the GPU\.(item|tolist|cpu|clone|sum|mean|max|get|copy_to_host)$"
)
TENSOR_FACTORY = re.compile(r"torch\.(tensor|as_tensor|(zeros|ones|empty|full|rand|randn|randint)(_like)?|arange|eye)$")
DRIVER_CALL = re.compile(r"cu(da)?(Init|Device|Ctx|Mem|Malloc|Launch|Stream|Module)")
GPU_WORD = re.compile(r"cuda(:\d*)?$|(.*/)?libcud(a|art)\.so[.\d]*$|(CUDA|Tensorrt)ExecutionProvider$")
TAKES_DEVICE = re.compile(r"(to|to_empty|CDLL|(\w+_)?(devices?|device_map|map_location|providers?|accelerator))$")
# A string such as "cuda" is only a word, unless it is given to one of these or to what `TAKES_DEVICE`.
TORCH_PACKAGES = ("torch", "transformers", "diffusers", "sentence_transformers", "whisper", "ultralytics", "easyocr")
NATIVE_PACKAGES = ("onnxruntime", "xgboost", "lightgbm", "ctranslate2", "faster_whisper")
METADATA = ("shape", "dtype", "ndim", "size", "dim", "numel", "is_cuda", "requires_grad")
# These use the GPU only if they are given a device or data on it.
CPU_PACKAGES = ("torch", "torchvision", "numpy", "scipy", "pandas", "sklearn", "PIL", "cv2", "tqdm", "multiprocess")
POOL_PACKAGES = ("multiprocess", "joblib", "pathos", "pebble", "mpire", "datasets")

CLOCK = re.compile(r"time\.(time|perf_counter|monotonic|strftime|ctime)|_?datetime\..*(now|today)")
SEEDS = re.compile(r"(numpy\.)?random\b.*\.(default_rng|seed|RandomState|Random)$")
SENDS = re.compile(r"builtins\.print$|.*\.(put|put_nowait|send|write)$|multiprocess.*\.(get|recv)$")
SEEN_EFFECT = re.compile(
    r"posix\.(write|writev|pwrite)$|_?signal\.(raise_signal|pause|alarm|setitimer)$"
    # Libraries' ways of writing a file from native code.
    r"|.*\.(save\w*|imwrite|tofile|write_\w+|to_(parquet|hdf|feather)|create_dataset)$"
)
UNSEEN_EFFECT = re.compile(
    r"posix\.(read|readv|urandom|mkfifo)$|(uuid|secrets|psycopg2?|MySQLdb|grpc|zmq|pycurl|confluent_kafka|lmdb)\."
)
SHARED_CLASSES = re.compile(r"multiprocess(ing)?\.(synchronize|sharedctypes|managers|shared_memory)$|socket$|ssl$")


def names_a_gpu(value: Any) -> bool:
    text = value if type(value) is str else str(value) if origin.is_instance(value, "torch", "device") else ""
    return len(text) < 200 and bool(GPU_WORD.match(text))


def is_gpu_data(value: Any) -> bool:
    if origin.is_instance(value, "torch", "Tensor"):
        return bool(sys.modules["torch"].Tensor.is_cuda.__get__(value))
    module, name = str(type(value).__module__), type(value).__name__
    return name in ("ndarray", "ArrayImpl", "DeviceNDArray") and bool(WATCHED.match(module) or UNWATCHED.match(module))


def describe_gpu_data(value: Any) -> str:
    return f"{'torch.Tensor' if origin.is_instance(value, 'torch', 'Tensor') else name_of(value)} on the GPU"


def name_of(value: Any) -> str:
    """The dotted name of a module, class or function, or else of the object's class."""
    kind = type(value)
    if issubclass(kind, type(sys)):
        return str(origin.namespace_of(value).get("__name__"))
    if issubclass(kind, ctypes.CDLL):
        return str(vars(value).get("_name")).rpartition("/")[2].partition(".")[0]
    if "is_cuda_driver" in vars(kind):
        return f"libcuda.{value.__name__}"
    is_named = issubclass(kind, type) or kind.__name__ in ("function", "builtin_function_or_method")
    named: Any = value if is_named else kind
    return f"{named.__module__ or getattr(getattr(named, '__self__', None), '__module__', 'builtins')}.{named.__name__}"


def in_name(name: str) -> Need:
    """What merely having this function or object means."""
    last = name.rpartition(".")[2]
    if WORKS_IN_A_FORK.match(name) or (DRIVER_CALL.match(last) and not ctypes_driver.shows_need(last)):
        return Need.NONE
    found = WATCHED.match(name) or UNWATCHED.match(name) or CHOOSES_THE_GPU.match(name) or DRIVER_CALL.match(last)
    return Need.POSSIBLE if found or last in ("cuda", "pin_memory", "libcuda") else Need.NONE


def in_call(name: str, arguments: list[Any], keywords: dict[str, Any]) -> Need:
    """`name` starts with a dot if it is a method of an unknown object."""
    last = name.rpartition(".")[2]
    in_torch = name.startswith("torch.") or (name[:1] == "." and origin.loaded("torch") is not None)
    to_gpu = any(map(names_a_gpu, [*arguments[:1], keywords.get("device")]))
    moves = last == "cuda" or (to_gpu and (last == "to" or TENSOR_FACTORY.match(name)))
    if FAILS_IN_A_FORK.match(name) or (in_torch and moves) or (name.startswith("libcuda.") and in_name(name)):
        return Need.CERTAIN
    by_index = type(keywords.get("device")) is int and keywords["device"] >= 0 and takes_device(name, [])
    if CHOOSES_THE_GPU.match(name) and (by_index or names_a_gpu(keywords.get("device"))):
        return Need.CERTAIN
    return Need.POSSIBLE if by_index else in_name(name)


def is_unwatched(name: str) -> bool:
    """Before version 2.8, PyTorch raises a plain `RuntimeError` for work on an inherited tensor."""
    is_old_torch = name.startswith("torch.Tensor") and not hasattr(sys.modules["torch"], "AcceleratorError")
    return is_old_torch or bool(UNWATCHED.match(name)) or "Provider" in name or name.startswith(NATIVE_PACKAGES)


def takes_device(name: str, parameters: list[str]) -> bool:
    is_known = origin.package_of(name) in (*TORCH_PACKAGES, *NATIVE_PACKAGES)
    return is_known or any(map(TAKES_DEVICE.match, [name.rpartition(".")[2], *parameters]))


def effect_of_call(name: str, has_arguments: bool, so_far: int) -> Effect:
    if UNSEEN_EFFECT.match(name):
        return Effect.UNSEEN
    if SEEN_EFFECT.match(name) or (so_far == Effect.CLOCK and SENDS.match(name)):
        return Effect.SEEN
    return Effect.CLOCK if CLOCK.match(name) or (SEEDS.match(name) and not has_arguments) else Effect.NONE


def is_shared(value: Any) -> bool:
    """Whether using this object can change what another process sees, other than through the journal."""
    while origin.is_instance(value, "numpy", "ndarray") and value.flags.writeable:
        value = value.base
    value = value.obj if type(value) is memoryview else value
    if origin.is_instance(value, "torch", "Tensor"):
        return bool(value.device.type == "cpu" and not value.is_sparse and value.untyped_storage().is_shared())
    if issubclass(type(value), io.IOBase):
        return type(value) not in (io.StringIO, io.BytesIO) and value not in (sys.__stdout__, sys.__stderr__)
    if issubclass(type(value), (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)):
        return "_wrapper" in vars(value)
    if issubclass(type(value), mmap.mmap):
        return not value.closed and not memoryview(value).readonly
    return any(SHARED_CLASSES.match(str(cls.__module__)) for cls in type(value).__mro__)
