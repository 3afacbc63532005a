"""A kernel in Triton, for frameworks.py."""

import triton
import triton.language as tl


@triton.jit
def _double(values, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(values + offsets, 2 * tl.load(values + offsets, offsets < count), offsets < count)


def double(tensor):
    _double[(triton.cdiv(tensor.numel(), 1024),)](tensor, tensor.numel(), 1024)
    return tensor
