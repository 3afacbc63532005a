"""Carries arrays in host memory as a fork has them: views stay views, maps stay maps, and shared memory stays shared.

An array with no other owner for its memory goes by its address. Memory that overlaps is copied once, as a region.
"""

from __future__ import annotations

import array
import bisect
import ctypes
import mmap
import sys
from typing import Any, BinaryIO, Callable

from ... import origin
from . import descriptors
from .by_value import Call, Reduced, set_attributes

BUFFERS = (bytearray, array.array, mmap.mmap, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
ALIGNMENT = 64

_regions: list[tuple[int, int, memoryview]] = []
"""In the new interpreter: each region's old address, its number of users, and its memory."""


def address_of(buffer: Any) -> int:
    description = (ctypes.c_void_p * 10)()  # A Py_buffer, which begins with the address.
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), description, 0x11C)
    address = description[0]
    ctypes.pythonapi.PyBuffer_Release(description)
    return address or 0


class Memory:
    """The memory that one pickle refers to."""

    def __init__(self, take_room: Callable[[int], None]) -> None:
        self._take_room = take_room
        self._spans: list[tuple[int, int, Any]] = []  # Each with the object that keeps it alive.
        self._buffers: dict[int, Any] = {}
        self._storages: dict[int, Any] = {}

    def note_buffer(self, value: Any) -> None:
        self._buffers[id(value)] = value

    def reduce(self, value: Any) -> Reduced | None:
        if type(value) is mmap.mmap:
            return descriptors.reduce_map(address_of(value), len(value), value.tell())
        if type(value) is memoryview and value.c_contiguous:
            start = address_of(value) - address_of(value.obj)
            return _memoryview, (value.obj, start, value.nbytes, value.format, value.shape, value.readonly)
        if origin.is_instance(value, "numpy", "ndarray"):
            return self._numpy(value)
        if origin.is_instance(value, "torch", "Tensor"):
            # PyTorch's own way between processes would move everything to shared memory.
            leaf = value if value.is_leaf else value.detach()
            return complete_tensor, (
                Call(*_unpacked(leaf.__reduce_ex__(5))),
                value.grad if value.is_leaf else None,
                value.is_leaf,
            )
        if origin.is_instance(value, "torch", "TypedStorage"):
            untyped = self._storages.setdefault(value._untyped_storage._cdata, value._untyped_storage)
            return sys.modules["torch.multiprocessing.reductions"].rebuild_typed_storage, (untyped, value.dtype)
        if origin.is_instance(value, "torch", "UntypedStorage") and not value.is_shared():
            if value.device.type != "cpu":
                raise TypeError(f"cannot pickle a storage on {value.device}")
            # A storage that can be resized has no view outside PyTorch.
            return _storage, (self._span(value.data_ptr(), value.nbytes(), value), value.resizable())
        return None

    def _span(self, address: int, size: int, keeper: Any) -> Any:
        if size == 0:
            return bytearray()
        self._take_room(size)
        self._spans.append((address, address + size, keeper))
        return Call(_region, address, size)

    def _numpy(self, value: Any) -> Reduced | None:
        numpy, root = sys.modules["numpy"], value
        while type(root) is memoryview or getattr(root, "base", None) is not None:
            root = root.obj if type(root) is memoryview else root.base
        if value.dtype.hasobject or value.dtype.kind == "T" or not value.size:
            if root is value or not value.size or not isinstance(root, numpy.ndarray):
                return None
            return _object_view, (root, value.ctypes.data - root.ctypes.data, value.shape, value.strides)
        address = value.ctypes.data
        reaches = [(count - 1) * stride for count, stride in zip(value.shape, value.strides)]
        low, high = (
            sum(each for each in reaches if each < 0),
            sum(each for each in reaches if each > 0) + value.itemsize,
        )
        owner: Any
        if isinstance(root, (*BUFFERS, bytes)):
            owner, offset = root, address - address_of(root)
        elif origin.is_instance(root, "torch", "Tensor") and root.is_shared():
            owner, offset = Call(_bytes_of, root), address - root.untyped_storage().data_ptr()
        else:
            owner, offset = self._span(address + low, high - low, value), -low
        layout = value.shape, value.dtype, owner, offset, value.strides
        attributes = getattr(value, "__dict__", None) or None
        return (
            _ndarray,
            (type(value), layout, value.flags.writeable, root is value and address),
            attributes,
            None,
            None,
            set_attributes,
        )

    def regions(self) -> list[tuple[int, int, int]]:
        """The start, end and number of users of each."""
        merged: list[tuple[int, int, int]] = []
        for start, end, _ in sorted(self._spans, key=lambda span: span[:2]):
            if merged and start < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1]), merged[-1][2] + 1
            else:
                merged.append((start, end, 1))
        for buffer in self._buffers.values():
            start = address_of(buffer)
            if any(low < start + memoryview(buffer).nbytes and start < high for low, high, _ in merged):
                raise TypeError(
                    f"cannot pickle a tensor that shares its memory with a {type(buffer).__name__!r} object"
                )
        return merged


def _unpacked(reduced: Reduced) -> tuple[Any, ...]:
    return reduced[0], *reduced[1]


def describe(region: tuple[int, int, int]) -> Call | None:
    """The map that a region lies in, if the new interpreter must map it too and not copy it."""
    found = descriptors.mapping_at(region[0])
    if "s" not in found.permissions:
        return None
    page = region[0] - region[0] % mmap.PAGESIZE
    return Call(*_unpacked(descriptors.reduce_map(page, region[1] - page)))


def contents(region: tuple[int, int, int]) -> memoryview:
    return memoryview((ctypes.c_char * (region[1] - region[0])).from_address(region[0])).cast("B")


def load_regions(regions: list[tuple[tuple[int, int, int], Any]], stream: BinaryIO) -> None:
    for (start, end, users), mapped in regions:
        if mapped is None:
            memory = bytearray(end - start + ALIGNMENT)
            view = memoryview(memory)[(start - address_of(memory)) % ALIGNMENT :][: end - start]
            stream.readinto(view)  # type: ignore[attr-defined]
        _regions.append(
            (start, users, view) if mapped is None else (start, 0, memoryview(mapped)[start % mmap.PAGESIZE :])
        )


def forget_regions() -> None:
    _regions.clear()


def _find(address: int) -> tuple[int, int, memoryview]:
    return _regions[bisect.bisect(_regions, (address + 1,)) - 1]


def _region(address: int, size: int) -> memoryview:
    start, _, memory = _find(address)
    return memory[address - start :][:size]


def _ndarray(cls: Any, layout: tuple[Any, ...], is_writable: bool, owned_address: int) -> Any:
    numpy = sys.modules["numpy"]
    made = numpy.ndarray.__new__(cls, *layout)
    if owned_address and _find(owned_address)[1] == 1:  # No view refers to it, so it can own its memory again.
        made = numpy.ndarray.copy(made, "K")
    made.flags.writeable = is_writable
    return made


def _object_view(root: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    from numpy.lib.stride_tricks import as_strided

    return as_strided(root.ravel("K")[offset // root.itemsize :], shape, strides)


def _memoryview(owner: Any, start: int, size: int, format: Any, shape: Any, is_read_only: bool) -> memoryview:
    view = memoryview(owner).cast("B")[start:][:size].cast(format, shape)
    return view.toreadonly() if is_read_only else view


def _bytes_of(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def _storage(memory: Any, is_resizable: bool) -> Any:
    import torch

    tensor = torch.frombuffer(memory, dtype=torch.uint8) if len(memory) else torch.empty(0, device="cpu")
    return (tensor.clone() if is_resizable else tensor).untyped_storage()


def complete_tensor(tensor: Any, gradient: Any, is_leaf: bool) -> Any:
    """What PyTorch's own pickling drops without a word."""
    if gradient is not None:
        tensor.grad = gradient
    if not is_leaf:
        tensor.requires_grad_().register_hook(_no_history)
    return tensor


def _no_history(_: Any) -> None:
    raise RuntimeError("gpushare could not carry a tensor's autograd history into this restarted process")
